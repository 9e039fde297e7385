"""Predicted against measured time and memory for varied plans, on two CPU ranks.

    python benchmarks/local_accuracy.py [JOB…] [--out results/local_accuracy.json]

Each job is calibrated afresh. Also reports the searched plan's time over the best measured one.
"""

import argparse
import json
import statistics

import by_hand
import jobs

import autopar
from autopar.costmodel.calibration.calibrate import calibrate
from autopar.files import write_atomically
from autopar.planner.predict import predict
from autopar.planner.report.phrases import describe
from autopar.runtime.checks.memory_meter import measure_peak_bytes

MICRO, STAGE, RECOMPUTE = "gradient_merge.micro_batches", "sharding.stage", "recompute.mode"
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
ROUNDS = 5


def measure_all(shape, plans):
    """The plans take turns within one launch, so that the machine's drift meets them all alike."""
    arguments = shape.arguments("--mode=serial")
    batch = by_hand.make_batch(arguments, 0)
    engines = [jobs.engine_for(arguments, plan) for plan in plans]
    peaks = [measure_peak_bytes(engine, batch) for engine in engines]  # Also the warm-up.
    rounds = [[jobs.timed_step(engine, batch)[0] for engine in engines] for _ in range(ROUNDS)]
    return [
        {"step_s": statistics.median(times), "least_s": min(times), "peak_bytes": peak}
        for times, peak in zip(zip(*rounds), peaks)
    ]


def check(shape):
    """The first row is the searched plan. Under a cap, the others are the layouts that fit."""
    job, cap, cluster = jobs.job_of(shape), jobs.cap_bytes(shape), calibrate(jobs.RANKS)
    picked = autopar.tune(job, cluster, memory=cap).best
    layouts = LAYOUTS + SMALL_LAYOUTS * bool(cap)
    others = [predict(job, cluster, *layout, memory=cap) for layout in layouts]
    plans = [picked, *(plan for plan in others if plan.predicted["fits"])]
    ranks = jobs.launch(measure_all, shape, plans)
    rows = []
    for plan, *measured in zip(plans, *ranks):
        stages = plan.predicted["stages"]
        peaks = [one["peak_bytes"] for one in measured]
        peaks = peaks if len(stages) > 1 else [max(peaks)]
        rows.append(
            {
                "plan": describe(plan.mesh, plan.strategy),
                "predicted_s": round(plan.predicted["step_time_s"], 4),
                "measured_s": round(measured[0]["step_s"], 4),
                "least_s": round(measured[0]["least_s"], 4),
                "memory_errors": [
                    round(s["peak_memory_bytes"] / p - 1, 3) for s, p in zip(stages, peaks)
                ],
            }
        )
    return rows


def median_error(rows, key):
    return round(statistics.median(abs(row["predicted_s"] / row[key] - 1) for row in rows), 3)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=list(jobs.SHAPES))
    parser.add_argument("--out")
    args = parser.parse_args()
    checked, stolen = {}, jobs.host_share()
    for name in args.jobs:
        checked[name] = check(jobs.shape_of(name))
        print(name, *map(json.dumps, checked[name]), sep="\n  ", flush=True)
    rows = [row for job in checked.values() for row in job]
    regrets = {
        n: round(job[0]["measured_s"] / min(r["measured_s"] for r in job), 3)
        for n, job in checked.items()
    }
    summary = {
        "machine": jobs.machine(),
        "plans": len(rows),
        "stolen_share": stolen(),
        "median_time_error": median_error(rows, "measured_s"),
        "median_error_to_quickest_step": median_error(rows, "least_s"),
        "worst_memory_error": max(abs(error) for row in rows for error in row["memory_errors"]),
        "pick_over_best": regrets,
        "median_pick_over_best": statistics.median(regrets.values()),
    }
    print(json.dumps(summary))
    if args.out:
        write_atomically(args.out, json.dumps(summary | {"jobs": checked}, indent=1) + "\n")


if __name__ == "__main__":
    main()
