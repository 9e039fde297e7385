"""How quick and how good the search is on large models, with no GPU.

    python benchmarks/search.py [speed] [scaling] [quality] [mcmc] [--out results/search.json]

speed:   the whole command from a cold start, and its peak memory.
scaling: ten times the layers, and ten times the devices.
quality: against a grid of hand layouts, the bound, other seeds, random search and a dry run.
mcmc:    what the chain gains over its start, under tight memory caps.
"""

import argparse
import gc
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from autopar.planner.search.screen import Screen

import autopar
from autopar.costmodel.profiles import load_cluster
from autopar.files import write_atomically
from autopar.planner.predict import hand_layout
from autopar.planner.report.phrases import describe
from autopar.planner.search.score import make_scorer
from autopar.planner.search.space import LEVEL, MICRO_BATCHES, MODE, SEQUENCE, STAGE
from autopar.runtime.checks.dry_run import dry_run

CONFIGS = Path(__file__).parent / "configs"
CASES = {  # devices, batch, sequence
    "llama-3-8b": (64, 512, 4096),
    "llama-70b": (512, 1024, 4096),
    "llama-405b": (8192, 2048, 8192),
    "mixtral-8x7b": (128, 512, 4096),
}
TIGHT = [  # model, cluster, batch, cap, mesh, pinned schedule; the sequence is 4096
    ("llama-3-8b", "8xh100", 64, "30GiB", "pp=8", "1f1b"),
    ("llama-3-8b", "8xh100", 64, "30GiB", "pp=8", None),
    ("llama-70b", "32xh100", 64, "50GiB", "pp=8", "1f1b"),
    ("mixtral-8x7b", "32xa100-40g", 64, None, None, None),
]
BF16 = {"amp.dtype": "bf16"}


def cold_command(config, devices, batch, seq, again=False):
    """With `again`, also a second run that finds the capture cached, and no study."""
    flags = f"--batch {batch} --seq {seq} --cluster {devices}xh100 --precision bf16 --json".split()
    command, figures = [sys.executable, "-m", "autopar", "tune", f"hf:{config}", *flags], {}
    with tempfile.TemporaryDirectory() as folder:
        for run in ("cold", "cached")[: 1 + again]:
            started = time.perf_counter()
            process = subprocess.Popen(
                [*command, "--out", f"{folder}/{run}"],
                env=os.environ | {"AUTOPAR_CACHE": folder},
                stdout=subprocess.DEVNULL,
            )
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit(f"{command} failed")
            figures[f"{run}_s"] = round(time.perf_counter() - started, 1)
            figures[f"{run}_cpu_s"] = round(usage.ru_utime + usage.ru_stime, 1)
            figures.setdefault("peak_rss_mib", usage.ru_maxrss >> 10)
    return figures


def speed(names):
    return {
        name: cold_command(CONFIGS / f"{name}.json", *CASES[name], again=True) for name in names
    }


def scaling(names):
    config, runs = json.loads((CONFIGS / "llama-3-8b.json").read_text()), {}
    with tempfile.TemporaryDirectory() as folder:
        for layers, devices in ((16, 64), (160, 64), (16, 640)):
            path = Path(folder, f"{layers}.json")
            path.write_text(json.dumps(config | {"num_hidden_layers": layers}))
            runs[f"{layers} layers on {devices}"] = cold_command(path, devices, 8 * devices, 4096)
    return runs


def best_hand_layout(job, cluster):
    """Every dp×tp×pp, sharding stage, recompute mode and micro-batch count, with tp up to 8.

    One is skipped only if it cannot win: its busiest stage's blocks alone take too long, or the
    same layout with full recompute does not fit.
    """
    scorer = make_scorer(job, load_cluster(cluster), {"sep": 1, "ep": 1}, BF16 | {LEVEL: "O2"})
    screen, total = Screen(scorer), 0
    sketches = [s for mesh in scorer.space.meshes if mesh.tp <= 8 for s in screen.sketches(mesh)]

    def floor_s(sketch):
        return sketch.row_s * sketch.rows * sketch.count / (sketch.mesh.tp * sketch.mesh.pp)

    for sketch, stage in itertools.product(sorted(sketches, key=floor_s), range(4)):
        total += 3
        if scorer.best and floor_s(sketch) > scorer.best.time_s:
            continue
        for mode in ("full", "selective", "none"):
            pins = {toggle: sketch.settings[toggle] for toggle in (MICRO_BATCHES, LEVEL, SEQUENCE)}
            strategy = autopar.Strategy(pins | {STAGE: stage, MODE: mode})
            if not scorer.fits(scorer.score(hand_layout(screen, sketch.mesh, strategy), "hand")):
                break
    best = scorer.best
    return best.time_s, describe(best.candidate.mesh, scorer.strategy(best.candidate)), total


def job_of(name, batch, seq):
    return autopar.Job.from_file(f"hf:{CONFIGS / name}.json", batch, seq)


def mcmc_gain(search):
    return round(search["mcmc"]["start_s"] / search["mcmc"]["end_s"] - 1, 4)


def mcmc(names):
    figures = {}
    for name, cluster, batch, cap, mesh, schedule in (case for case in TIGHT if case[0] in names):
        strategy = BF16 | ({"pipeline.schedule": schedule} if schedule else {})
        job = job_of(name, batch, 4096)
        result = autopar.tune(job, cluster, mesh=mesh, strategy=strategy, memory=cap)
        figures[", ".join(filter(None, [f"{name} on {cluster}", cap, mesh, schedule]))] = {
            "winner": describe(result.best.mesh, result.best.strategy),
            "step_time_s": round(result.best.predicted["step_time_s"], 4),
            "mcmc_gain": mcmc_gain(result.facts["search"]),
        }
    return figures


def quality_of(name, seeds):
    devices, batch, seq = CASES[name]
    job, cluster = job_of(name, batch, seq), f"{devices}xh100"
    results = [autopar.tune(job, cluster, strategy=BF16, seed=seed) for seed in range(seeds)]
    best, search = results[0].best, results[0].facts["search"]
    times = [result.best.predicted["step_time_s"] for result in results]
    hand_s, hand, layouts = best_hand_layout(job, cluster)
    try:
        drawn = autopar.tune(
            job, cluster, strategy=BF16, sampler="random", trials=search["evaluations"]
        )
        over_random = round(drawn.best.predicted["step_time_s"] / times[0], 3)
    except autopar.AutoparError:
        over_random = "no random plan fits"
    memory = best.predicted["memory_bytes"]
    tensors = max(
        s["peak_memory_bytes"] - s["memory_bytes"]["reserve"] for s in best.predicted["stages"]
    )
    dry = dry_run(job, best)["peak_memory_bytes"]
    return {
        "winner": describe(best.mesh, best.strategy),
        "step_time_s": round(times[0], 4),
        "best_hand_layout": hand,
        "hand_layouts": layouts,
        "hand_over_winner": round(hand_s / times[0], 4),
        "winner_over_bound": round(times[0] / search["lower_bound_s"], 3),
        "seeds": seeds,
        "seed_spread": round(max(times) / min(times) - 1, 4),
        "evaluations": search["evaluations"],
        "random_over_winner": over_random,
        "mcmc_gain": mcmc_gain(search),
        "tensor_bytes_over_dry_run": round(tensors / dry, 4),
        "with_reserve_over_dry_run": round(sum(memory.values()) / dry, 4),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["speed", "scaling", "quality", "mcmc"])
    parser.add_argument("--models", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="parts that were not run keep their figures")
    args = parser.parse_args()
    gc.set_threshold(100_000, 20, 100)  # As the command does.
    parts = {
        "speed": speed,
        "scaling": scaling,
        "mcmc": mcmc,
        "quality": lambda names: {n: quality_of(n, args.seeds) for n in names},
    }
    for part in args.parts:
        figures = parts[part](args.models)
        print(part, json.dumps(figures, indent=1), flush=True)
        if args.out:
            results = json.loads(args.out.read_text()) if args.out.exists() else {}
            results[part] = results.get(part, {}) | figures
            write_atomically(args.out, json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
