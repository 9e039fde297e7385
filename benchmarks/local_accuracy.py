"""Predicted against measured time and memory for varied plans, on two CPU ranks.

    python benchmarks/local_accuracy.py [JOB…] [--eager] [--out results/local_accuracy.json]

For each job the machine is calibrated afresh and the plans' ops are timed, before any plan runs.
Also reports the searched plan's time over the best measured one.
"""

import argparse
import json
import statistics
import time
from unittest import mock

import by_hand
import jobs
import torch
import torch.distributed as dist

import autopar
from autopar.costmodel.calibration.calibrate import calibrate
from autopar.files import write_atomically
from autopar.frontend.capture_cache import UnchangingJob
from autopar.ir.mesh import AXES, parse_degrees
from autopar.planner.predict import hand_layout, predict
from autopar.planner.report.phrases import describe
from autopar.planner.search.score import make_scorer
from autopar.planner.timed_ops import as_timed, likely_programs, with_ops_of
from autopar.runtime.checks.memory_meter import measure_peak_bytes
from autopar.runtime.execute.program_cache import ProgramCache

MICRO, STAGE, RECOMPUTE = "gradient_merge.micro_batches", "sharding.stage", "recompute.mode"
COMPILE = "compile.enable"
LAYOUTS = [
    ("dp=2", {}),
    ("dp=2", {STAGE: 1}),
    ("dp=2", {STAGE: 2, RECOMPUTE: "selective"}),
    ("dp=2", {STAGE: 3}),
    ("dp=2", {STAGE: 3, RECOMPUTE: "full"}),
    ("tp=2", {}),
    ("tp=2", {"mp_optimization.sequence_parallel": True}),
    ("tp=2", {MICRO: 2, RECOMPUTE: "full"}),
    ("sep=2", {STAGE: 1}),
    ("pp=2", {MICRO: 2, "pipeline.schedule": "gpipe"}),
    ("pp=2", {MICRO: 2, "pipeline.schedule": "zero_bubble"}),
]
SMALL_LAYOUTS = [  # So that ten or more still fit under a cap.
    ("tp=2", {MICRO: 2}),
    ("tp=2", {RECOMPUTE: "selective"}),
    ("pp=2", {MICRO: 4}),
    ("pp=2", {MICRO: 8, "pipeline.schedule": "zero_bubble"}),
]
COMPILED_LAYOUTS = [("dp=2", {COMPILE: True}), ("tp=2", {COMPILE: True})]
ROUNDS = 5
# The least of a dozen noisy medians is too low, so the pick meets its closest rivals again.
RIVALS, RUN_OFF_ROUNDS = 2, 9


def measure_all(shape, plans):
    """The plans take turns within one launch, so that the machine's drift meets them all alike."""
    # As in a long run of one plan: capture is seldom checked anew, and compiled shapes are fixed.
    mock.patch.object(ProgramCache, "_compare_with_new_capture").start()
    torch.compiler.config.automatic_dynamic_shapes = False
    torch.compiler.config.recompile_limit = 256
    arguments = shape.arguments("--mode=serial")
    batch = by_hand.make_batch(arguments, 0)
    engines = [jobs.engine_for(arguments, plan) for plan in plans]
    for engine in engines:
        engine.step(batch)

    def take_turns(chosen, rounds):
        times = {at: [] for at in chosen}
        for turn in range(rounds):
            for at in chosen[:: -1 if turn % 2 else 1]:
                times[at].append(jobs.timed_step(engines[at], batch)[0])
        shared = [times]
        dist.broadcast_object_list(shared)
        return shared[0]

    # A meter cannot see into compiled code. Its step is also the rest of the warm-up.
    peaks = [
        engine.step(batch) * 0 if plan.strategy[COMPILE] else measure_peak_bytes(engine, batch)
        for engine, plan in zip(engines, plans)
    ]
    times = take_turns(range(len(plans)), ROUNDS)
    others = [at for at in times if plans[at].fingerprint != plans[0].fingerprint]
    rivals = sorted(others, key=lambda at: statistics.median(times[at]))[:RIVALS]
    run_off = take_turns([0, *rivals], RUN_OFF_ROUNDS)
    return [
        {"times_s": times[at], "peak_bytes": int(peak), "run_off_s": run_off.get(at)}
        for at, peak in enumerate(peaks)
    ]


def program_of(job, cluster, mesh, strategy):
    strategy = autopar.Strategy(strategy)
    degrees = dict.fromkeys(AXES, 1) | parse_degrees(mesh)
    scorer = make_scorer(job, cluster, degrees, strategy)
    return as_timed(scorer, hand_layout(scorer, scorer.space.meshes[0], strategy))


def check(shape, compiled):
    """The first row is the searched plan. Under a cap, the others are the layouts that fit."""
    job, cap = UnchangingJob(jobs.job_of(shape)), jobs.cap_bytes(shape)
    plain = calibrate(jobs.RANKS, progress=False, compiles=compiled)
    layouts = LAYOUTS + SMALL_LAYOUTS * bool(cap) + COMPILED_LAYOUTS * compiled
    by_formula = [predict(job, plain, *layout, memory=cap) for layout in layouts]
    layouts = [layout for layout, plan in zip(layouts, by_formula) if plan.predicted["fits"]]
    formula_s = [plan.predicted["step_time_s"] for plan in by_formula if plan.predicted["fits"]]
    programs = [program_of(job, plain, *layout) for layout in layouts]
    pins = {"memory": cap, "strategy": {} if compiled else {COMPILE: False}}
    cluster = with_ops_of(programs + likely_programs(job, plain, pins), plain)
    picked = autopar.tune(job, cluster, **pins).best
    plans = [picked, *(predict(job, cluster, *layout, memory=cap) for layout in layouts)]
    ranks = jobs.launch(measure_all, shape, plans)
    rows = []
    for plan, untimed_s, *measured in zip(plans, [None, *formula_s], *ranks):
        stages, times = plan.predicted["stages"], measured[0]["times_s"]
        peaks = [one["peak_bytes"] for one in measured]
        peaks = peaks if len(stages) > 1 else [max(peaks)]
        row = {
            "plan": describe(plan.mesh, plan.strategy),
            "compiled": plan.strategy[COMPILE],
            "predicted_s": round(plan.predicted["step_time_s"], 4),
            "untimed_s": untimed_s and round(untimed_s, 4),
            "measured_s": round(statistics.median(times), 4),
            "least_s": round(min(times), 4),
            "memory_errors": [
                round(s["peak_memory_bytes"] / p - 1, 3) for s, p in zip(stages, peaks) if p
            ],
        }
        if theirs := measured[0]["run_off_s"]:
            ratios = (a / b for a, b in zip(ranks[0][0]["run_off_s"], theirs))
            row["pick_over_it"] = round(statistics.median(ratios), 3)
        rows.append(row)
    return rows


def median_error(rows, predicted="predicted_s", measured="measured_s", size=abs):
    errors = [size(row[predicted] / row[measured] - 1) for row in rows if row[predicted]]
    return round(statistics.median(errors), 3) if errors else None


def summary_of(checked):
    rows = [row for job in checked.values() for row in job if not row["compiled"]]
    compiled = [row for job in checked.values() for row in job if row["compiled"]]
    regrets = {n: max(row.get("pick_over_it", 1) for row in job) for n, job in checked.items()}
    first_regrets = {
        n: job[0]["measured_s"] / min(row["measured_s"] for row in job)
        for n, job in checked.items()
    }
    return {
        "plans": len(rows),
        "median_time_error": median_error(rows),
        "median_signed_error": median_error(rows, size=float),
        "median_error_without_timed_ops": median_error(rows, "untimed_s"),
        "median_error_to_quickest_step": median_error(rows, measured="least_s"),
        "worst_memory_error": max(abs(error) for row in rows for error in row["memory_errors"]),
        "compiled": {
            "plans": len(compiled),
            "median_time_error": median_error(compiled),
            "median_error_without_timed_ops": median_error(compiled, "untimed_s"),
        },
        "pick_over_best": regrets,
        "median_pick_over_best": statistics.median(regrets.values()),
        "pick_over_best_before_run_off": {n: round(r, 3) for n, r in first_regrets.items()},
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=list(jobs.SHAPES))
    parser.add_argument(
        "--eager", action="store_true", help="leave out compiled plans, which start slowly"
    )
    parser.add_argument("--out", help="it is written after each job")
    args = parser.parse_args()
    checked, stolen, began = {}, jobs.host_share(), time.monotonic()
    for name in args.jobs:
        checked[name] = check(jobs.shape_of(name), not args.eager)
        print(name, *map(json.dumps, checked[name]), sep="\n  ", flush=True)
        facts = {"stolen_share": stolen(), "seconds": round(time.monotonic() - began)}
        summary = {"machine": jobs.machine(), **facts, **summary_of(checked)}
        if args.out:
            write_atomically(args.out, json.dumps(summary | {"jobs": checked}, indent=1) + "\n")
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
