"""The figures that need a GPU, for scripts/gpu. Without one, a tiny model stands in.

    python benchmarks/on_gpu.py calibration|recompute|speed --out FILE

The file is written after every measurement, so a part that runs out of time keeps what it has.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch

import autopar
from autopar.costmodel.calibration.calibrate import calibrate, local_cluster, remember
from autopar.costmodel.calibration.machine import cpu_model
from autopar.costmodel.presets import gpu_for_model, preset
from autopar.files import write_atomically
from autopar.planner.measure import measure_plans
from autopar.planner.predict import predict
from autopar.runtime.ranks.launch import run_ranks
from autopar.runtime.ranks.process import start_process_group, usable_gpus

CONFIG = Path(__file__).parent / "configs" / "llama-1b.json"
TINY = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 512}
DEVICE_FIELDS = (
    "memory_bytes", "reserve_bytes", "communicator_bytes", "launch_s", "memory_bytes_per_s",
    "attention_kernel", "flash_slowdown", "efficient_slowdown",
)  # fmt: skip
WARM_UP, TIMED = 2, 5


def nearest_preset(cluster):
    return preset(gpu_for_model(cluster.device.model) or "h100", cluster.devices)


def calibration(job, args):
    """Each kind's measured times over the preset's. 1 means that the preset is right."""
    cluster = calibrate(progress=False)
    remember(cluster)
    assumed, ratios = nearest_preset(cluster), defaultdict(list)
    for p in cluster.kernels:
        preset_s = assumed.device.formula_s(p.kind, p.dtype, p.shape)
        ratios[f"{p.kind} {p.dtype}"].append(p.seconds / preset_s)
    for p in cluster.collectives:
        ratios[p.op].append(p.seconds / assumed.formula_for(p))
    yield "preset", assumed.name
    for name in DEVICE_FIELDS:
        pair = {"measured": cluster.device, "preset": assumed.device}
        yield name, {source: getattr(device, name) for source, device in pair.items()}
    for kind, found in ratios.items():
        summaries = {"least": min, "median": statistics.median, "most": max, "points": len}
        yield kind, {name: round(summary(found), 3) for name, summary in summaries.items()}
    yield "profile", cluster.to_dict()


def plan_for(job, cluster, level, mode="none"):
    strategy = {"amp": {"dtype": "bf16", "level": level}, "recompute.mode": mode}
    return predict(job, cluster, strategy=strategy)


def measured(job, plan):
    if not plan.predicted["fits"]:
        raise SystemExit("the job does not fit on this GPU. Lower --batch or --seq.")
    (result,) = measure_plans(job, [plan], rounds=1)
    if "failed" in result:
        raise SystemExit(result["failed"])
    return {name: result[name] for name in ("step_time_s", "peak_memory_bytes")}


def foretold(plan):
    """Memory without the reserve, since only tensors are measured."""
    predicted = plan.predicted
    tensors = predicted["peak_memory_bytes"] - predicted["memory_bytes"].get("reserve", 0)
    return {"step_time_s": predicted["step_time_s"], "peak_memory_bytes": tensors}


def recompute(job, args):
    """Predicted and measured time and memory on one device, in bf16 O2."""
    cluster = local_cluster(1)
    for mode in ("none", "selective", "full"):
        plan = plan_for(job, cluster, "O2", mode)
        figures = {
            "measured": measured(job, plan),
            "calibrated": foretold(plan),
            "preset": foretold(plan_for(job, nearest_preset(cluster), "O2", mode)),
            "attention": plan.predicted.get("attention"),
        }
        yield mode, figures


def plain_transformers(job):
    """The loop that a user would write: autocast, and fused AdamW."""
    device = start_process_group()
    with device:
        model = type(job.model)(job.model.config).train()
    optimizer, times = torch.optim.AdamW(model.parameters(), fused=True), []
    for _ in range(WARM_UP + TIMED):
        began = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**{name: x.to(device) for name, x in job.batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not math.isfinite(loss.item()):  # This also waits for the device.
            raise SystemExit("plain transformers gave a loss that is not finite.")
        times.append(time.perf_counter() - began)
    return statistics.median(times[WARM_UP:])


def speed(job, args):
    """Seconds a step on one device, taking turns. O1 does the same arithmetic as the plain loop."""
    cluster = local_cluster(1)
    plans = {level: plan_for(job, cluster, level) for level in ("O1", "O2")}
    for turn in range(1, args.rounds + 1):
        ours = {level: measured(job, plan)["step_time_s"] for level, plan in plans.items()}
        (plain_s,) = run_ranks(plain_transformers, 1, job)
        speedups = {level: round(plain_s / seconds, 3) for level, seconds in ours.items()}
        yield f"round {turn}", {"step_time_s": ours | {"plain": plain_s}, "speedup": speedups}


def main():
    parts = {part.__name__: part for part in (calibration, recompute, speed)}
    on_gpu = usable_gpus() > 0
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq", type=int, default=2048 if on_gpu else 64)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    results = {
        "device": torch.cuda.get_device_name() if on_gpu else cpu_model(),
        "rehearsal": not on_gpu,
        "torch": torch.__version__,
        "batch": args.batch,
        "seq": args.seq,
    }
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "llama.json")
        config.write_text(json.dumps(json.loads(CONFIG.read_text()) | ({} if on_gpu else TINY)))
        job = autopar.Job.from_file(f"hf:{config}", args.batch, args.seq)
        for name, figures in parts[args.part](job, args):
            results[name] = figures
            write_atomically(args.out, json.dumps(results, indent=1) + "\n")
            print(name, json.dumps(figures)[:400], flush=True)


if __name__ == "__main__":
    main()
