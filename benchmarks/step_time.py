"""The searched plan beside the fastest hand-written mode that fits, eager or compiled.

    python benchmarks/step_time.py [JOB…] [--rounds 15] [--out results/step_time.json]
    python benchmarks/step_time.py --device cuda [JOB…]    # on all GPUs; first a 1B Llama in bf16

Each mode runs in a launch of its own, and the best setting of each kind also compiled, unless it
is far behind. The plan and the close contenders then take turns at each step, and the one with the
lowest median is the rival. DeepSpeed's modes run if it is installed.
"""

import argparse
import dataclasses
import importlib.util
import itertools
import json
import math
import os
import re
import statistics
import sys
import time
from pathlib import Path

import by_hand
import jobs
import torch
import torch.distributed as dist
from scipy.stats import binom

import autopar
from autopar.costmodel.calibration.calibrate import calibrate, remember
from autopar.costmodel.profiles import load_cluster
from autopar.errors import AutoparError
from autopar.files import write_atomically
from autopar.planner.report.phrases import describe
from autopar.runtime.ranks.launch import RankFailed
from autopar.runtime.ranks.process import DEVICE_VARIABLE, start_process_group, usable_gpus

BRIEFLY = ("--warmup=1", "--steps=3")
WORTH_COMPILING, CLOSE, CONTENDERS = 1.4, 1.2, 3
PRODUCTS = re.compile(r"aten::(b?mm|addmm_?|_grouped_mm|_scaled_dot_product.*)|mkldnn::.*")
OURS = "ours"


def hand_modes(shape, ranks):
    """Each is a list of flags, whose first says what kind it is."""
    if ranks == 1:
        kernels = by_hand.EXPERT_KERNELS[: 3 if shape.experts else 1]
        yield from (["--mode=serial", f"--kernel={kernel}"] for kernel in kernels)
        yield ["--mode=fsdp2"]  # It keeps weights in bf16, where the job is.
        return
    if importlib.util.find_spec("deepspeed"):
        yield from ([f"--mode=zero{stage}"] for stage in (1, 2, 3))
        yield from (["--mode=autotp"], ["--mode=autotp", "--split-vocab"])
    if shape.experts:
        for mode, kernel in itertools.product(("ddp", "fsdp2"), by_hand.EXPERT_KERNELS):
            yield [f"--mode={mode}", f"--kernel={kernel}"]
        return
    # More micro-batches only cost time, unless they save memory or keep tensors in cache.
    rows = shape.batch // ranks
    worth_it = shape.memory_share or shape.batch * shape.seq >= 1024
    for micro in (1, 2, 4, 8) if worth_it else (1,):
        if micro <= rows:
            yield ["--mode=ddp", f"--micro={micro}"]
        if micro <= min(rows, 2):
            yield ["--mode=fsdp2", f"--micro={micro}"]
        if micro <= min(shape.batch, 2):
            yield ["--mode=tp", f"--micro={micro}"]
    if shape.memory_share:
        yield ["--mode=fsdp2", "--reshard"]
    counts = (ranks * times for times in (1, 2, 4))
    yield from (["--mode=pp", f"--micro={micro}"] for micro in counts if micro <= shape.batch)


def find_rivals(shape, cap, ranks):
    """The quickest modes that fit, as many as one launch each cannot tell apart."""
    times, failures = {}, {}

    def run(mode):
        try:
            found = jobs.launch(jobs.run_by_hand, shape, [*mode.split(), *BRIEFLY], ranks=ranks)
            times[mode] = found[0]["quickest_s"]
        except RankFailed as failure:
            failures[mode] = str(failure).splitlines()[0][:200]
            print(f"{mode} failed: {failures[mode]}", file=sys.stderr)

    for mode in hand_modes(shape, ranks):
        run(" ".join(mode))
    eager = []
    for mode in sorted(times, key=times.get):
        if eager and times[mode] > WORTH_COMPILING * times[eager[0]]:
            break
        if not cap or jobs.peak_bytes(shape, mode.split(), ranks) <= cap:
            eager.append(mode)
    kinds = {}
    for mode in eager:  # The best, and of those that noise cannot tell from it, the plainest.
        kind = mode.split()[0].rstrip("123")
        alike = (m for m in times if m in eager and m.startswith(kind))
        plainest = next(m for m in alike if times[m] <= 1.1 * times[mode])
        kinds.setdefault(kind, {mode, plainest})
    compiled = sorted(f"{mode} --compile" for modes in kinds.values() for mode in modes)
    for mode in compiled:  # It is taken to fit as its eager form does.
        run(mode)
    ranked = sorted([*eager, *times.keys() & compiled], key=times.get)
    close = [mode for mode in ranked if times[mode] < CLOSE * times[ranked[0]]]
    # DeepSpeed keeps its groups in globals, so a launch has room for one of its modes.
    surplus = [m for m in close if m.split()[0].split("=")[1] in by_hand.DEEPSPEED_MODES][1:]
    return [mode for mode in close if mode not in surplus][:CONTENDERS], times, failures


def take_turns(shape, plan, modes, rounds):
    """Each one's seconds and losses, and the share of the plan's step that multiplies matrices."""
    arguments = jobs.hand_arguments(shape, ["--mode=serial"])
    engine = jobs.engine_for(arguments, plan)
    steps = {OURS: lambda batch: (float(engine.step(batch)), None)}
    steps |= {mode: by_hand.trainer(shape.arguments(*mode.split())) for mode in modes}
    times, losses = ({name: [] for name in steps} for _ in range(2))

    def timed(name, batch):
        dist.barrier()
        began = time.perf_counter()
        loss, _ = steps[name](batch)
        dist.barrier()
        return time.perf_counter() - began, loss

    for turn in range(jobs.WARM_UP + rounds):
        batch = by_hand.make_batch(arguments, turn)
        for name in sorted(steps, reverse=turn % 2 == 1):
            seconds, loss = timed(name, batch)
            times[name].append(seconds)
            losses[name].append(loss)
    shares = []
    for _ in range(3 if start_process_group().type == "cpu" else 0):
        with torch.profiler.profile() as profile:
            seconds, _ = timed(OURS, batch)
        products = (one for one in profile.key_averages() if PRODUCTS.fullmatch(one.key))
        shares.append(round(sum(one.self_cpu_time_total for one in products) / 1e6 / seconds, 3))
    return times, losses, statistics.median(shares) if shares else None


def median_interval(values):
    """The order statistics that hold the median with a chance of 95% or more, if any do."""
    ordered = sorted(values)
    skipped = max(int(binom.ppf(0.025, len(ordered), 0.5)) - 1, 0)
    return [round(ordered[skipped], 3), round(ordered[-1 - skipped], 3)]


def compare(shape, cluster, rounds, known=None):
    """`known` are an earlier run's figures, whose contenders then stand."""
    ranks, is_bf16 = cluster.devices, "--bf16" in shape.flags
    cap, strategy = jobs.cap_bytes(shape, ranks), {"amp.dtype": "bf16"} if is_bf16 else {}
    plan = autopar.tune(jobs.job_of(shape), cluster, memory=cap, strategy=strategy).best
    known = known and (known["contenders"], known["every_mode_s"], known["failed"])
    rivals, modes, failures = known or find_rivals(shape, cap, ranks)
    stolen = jobs.host_share()
    times, losses, share = jobs.launch(take_turns, shape, plan, rivals, rounds, ranks=ranks)[0]
    first_s, times = times[OURS][0], {name: all_s[jobs.WARM_UP :] for name, all_s in times.items()}
    rival = min(rivals, key=lambda mode: statistics.median(times[mode]))
    pairs = [*zip(losses[OURS], losses[rival])][: jobs.WARM_UP + jobs.TIMED]  # Rounding grows.
    if not all(math.isclose(*pair, rel_tol=2e-2 if is_bf16 else 1e-3) for pair in pairs):
        raise SystemExit(f"the two do not train alike: {losses}")
    ratios = [theirs / ours for ours, theirs in zip(times[OURS], times[rival])]
    figures = {
        "speedup": round(statistics.median(ratios), 3),
        "interval": median_interval(ratios),
        "plan": describe(plan.mesh, plan.strategy),
        "rival": rival,
        "contenders": rivals,
        "ratios": [round(ratio, 3) for ratio in ratios],
        "plan_s": round(statistics.median(times[OURS]), 4),
        "predicted_s": round(plan.predicted["step_time_s"], 4),
        "rival_s": round(statistics.median(times[rival]), 4),
        "first_step_s": round(first_s, 1),
        "matmul_and_attention_share": share,
        "stolen_share": stolen(),
        "every_mode_s": modes,
        "failed": failures,
    }
    if cap:
        found = jobs.launch(jobs.run_plan, shape, plan, True, ranks=ranks)
        figures |= {"cap_bytes": cap, "plan_peak_bytes": max(r["peak_bytes"] for r in found)}
    return figures


def shape_for(name, device, ranks):
    shape = jobs.LLAMA_1B if name == "llama-1b" else jobs.shape_of(name)
    flags, rows = (*shape.flags, f"--device={device}"), -(-shape.batch // ranks) * ranks
    return dataclasses.replace(shape, flags=flags, batch=rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", help=jobs.shape_of.__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--cluster", help="this machine's profile, in place of calibrating")
    parser.add_argument("--same-rivals", action="store_true", help="those that --out lists")
    parser.add_argument("--out", type=Path, help="jobs that were not run keep their figures")
    args = parser.parse_args()
    os.environ[DEVICE_VARIABLE] = args.device
    try:
        ranks = usable_gpus() or jobs.RANKS
    except AutoparError as error:
        parser.error(str(error))
    on_gpus = args.device == "cuda"
    machine = f"{ranks} x {torch.cuda.get_device_name()}" if on_gpus else jobs.machine()
    before = json.loads(args.out.read_text()) if args.out and args.out.exists() else {}
    results = before if before.get("machine") == machine else {"machine": machine, "jobs": {}}
    cluster = load_cluster(args.cluster) if args.cluster else calibrate(ranks)
    if not args.cluster:
        remember(cluster)  # As `autopar calibrate` does, so that the search times its finalists.
    every = [name for name, shape in jobs.SHAPES.items() if ranks > 1 or not shape.memory_share]
    for name in args.jobs or ["llama-1b"] * on_gpus + every:
        shape, known = shape_for(name, args.device, ranks), results["jobs"].get(name)
        results["jobs"][name] = compare(shape, cluster, args.rounds, args.same_rivals and known)
        speedups = [job["speedup"] for job in results["jobs"].values()]
        results["geometric_mean"] = round(statistics.geometric_mean(speedups), 3)
        print(name, json.dumps(results["jobs"][name]), flush=True)
        if args.out:
            write_atomically(args.out, json.dumps(results, indent=1) + "\n")
    print("geometric mean", results["geometric_mean"])


if __name__ == "__main__":
    main()
