"""The searched plan beside the fastest hand-written mode that fits, on two CPU ranks.

    python benchmarks/step_time.py [JOB…] [--rounds 9] [--out results/step_time.json]

Every mode runs first, eagerly, to find the close contenders. Then the plan and those take turns,
each in a fresh launch, and the one with the lowest median is the rival.
"""

import argparse
import itertools
import json
import math
import statistics
import sys
from pathlib import Path

import by_hand
import jobs
from jobs import launch
from scipy.stats import binom

import autopar
from autopar.costmodel.calibration.calibrate import calibrate
from autopar.files import write_atomically
from autopar.planner.report.phrases import describe
from autopar.runtime.ranks.launch import RankFailed

BRIEFLY = ("--warmup=1", "--steps=4")


def hand_modes(shape):
    rows = shape.batch // jobs.RANKS
    if shape.experts:
        for mode, kernel in itertools.product(("ddp", "fsdp2"), by_hand.EXPERT_KERNELS):
            yield [f"--mode={mode}", f"--kernel={kernel}"]
        return
    # More micro-batches only cost time, unless they save memory or keep tensors in cache.
    worth_it = shape.memory_share or shape.batch * shape.seq >= 2048
    for micro in (1, 2, 4, 8) if worth_it else (1,):
        if micro <= rows:
            yield ["--mode=ddp", f"--micro={micro}"]
        if micro <= min(rows, 2):
            yield ["--mode=fsdp2", f"--micro={micro}"]
        if micro <= min(shape.batch, 2):
            yield ["--mode=tp", f"--micro={micro}"]
    if shape.memory_share:
        yield ["--mode=fsdp2", "--reshard"]
    yield from (["--mode=pp", f"--micro={micro}"] for micro in (2, 4, 8) if micro <= shape.batch)


def find_rivals(shape, cap):
    """The quickest modes that fit, as many as one launch each cannot tell apart."""
    times = {}
    for mode in map(" ".join, hand_modes(shape)):
        try:
            times[mode] = launch(jobs.run_by_hand, shape, [*mode.split(), *BRIEFLY])[0]["step_s"]
        except RankFailed as failure:
            print(f"{mode} failed: {failure}", file=sys.stderr)
    fitting = (
        mode
        for mode in sorted(times, key=times.get)
        if not cap or jobs.peak_bytes(shape, mode.split()) <= cap
    )
    first = list(itertools.islice(fitting, 3))
    return [mode for mode in first if times[mode] < 1.15 * times[first[0]]], times


def median_interval(values):
    """The order statistics that hold the median with a chance of 95% or more, if any do."""
    ordered = sorted(values)
    skipped = max(int(binom.ppf(0.025, len(ordered), 0.5)) - 1, 0)
    return [round(ordered[skipped], 3), round(ordered[-1 - skipped], 3)]


def compare(shape, cluster, rounds, compiled):
    cap = jobs.cap_bytes(shape)
    strategy = {"compile.enable": compiled}
    plan = autopar.tune(jobs.job_of(shape), cluster, memory=cap, strategy=strategy).best
    rivals, modes = find_rivals(shape, cap)
    runs = {"ours": (jobs.run_plan, shape, plan)}
    runs |= {mode: (jobs.run_by_hand, shape, mode.split(), False, compiled) for mode in rivals}
    times, losses = {name: [] for name in runs}, {}
    stolen = jobs.host_share()
    for turn in range(rounds):
        for name in sorted(runs, reverse=turn % 2 == 1):
            result = launch(*runs[name])[0]
            times[name].append(result["step_s"])
            losses[name] = result["losses"]
    rival = min(rivals, key=lambda mode: statistics.median(times[mode]))
    if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(losses["ours"], losses[rival])):
        raise SystemExit(f"the two do not train alike: {losses}")
    ratios = [theirs / ours for ours, theirs in zip(times["ours"], times[rival])]
    serial_s = launch(jobs.run_by_hand, shape, ["--mode=serial"], ranks=1)[0]["step_s"]
    figures = {
        "speedup": round(statistics.median(ratios), 3),
        "interval": median_interval(ratios),
        "plan": describe(plan.mesh, plan.strategy),
        "rival": rival,
        "ratios": [round(ratio, 3) for ratio in ratios],
        "plan_s": round(statistics.median(times["ours"]), 4),
        "predicted_s": round(plan.predicted["step_time_s"], 4),
        "rival_s": round(statistics.median(times[rival]), 4),
        "half_of_one_rank_s": round(serial_s / 2, 4),
        "stolen_share": stolen(),
        "every_mode_s": modes,
    }
    if cap:
        measured = max(rank["peak_bytes"] for rank in launch(jobs.run_plan, shape, plan, True))
        figures |= {"cap_bytes": cap, "plan_peak_bytes": measured}
    return figures


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=list(jobs.SHAPES), help=jobs.shape_of.__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--compile", action="store_true", help="compile the blocks on both sides")
    parser.add_argument("--out", type=Path, help="jobs that were not run keep their figures")
    args = parser.parse_args()
    results = {
        "machine": jobs.machine(),
        "compiled": args.compile,
        "jobs": json.loads(args.out.read_text())["jobs"] if args.out and args.out.exists() else {},
    }
    cluster = calibrate(jobs.RANKS)
    for name in args.jobs:
        results["jobs"][name] = compare(jobs.shape_of(name), cluster, args.rounds, args.compile)
        speedups = [job["speedup"] for job in results["jobs"].values()]
        results["geometric_mean"] = round(statistics.geometric_mean(speedups), 3)
        print(name, json.dumps(results["jobs"][name]), flush=True)
        if args.out:
            write_atomically(args.out, json.dumps(results, indent=1) + "\n")
    print("geometric mean", results["geometric_mean"])


if __name__ == "__main__":
    main()
