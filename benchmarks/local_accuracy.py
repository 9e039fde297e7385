"""Predicted against measured time and memory for varied plans, on two CPU ranks.

    python benchmarks/local_accuracy.py [JOB…] [--out results/local_accuracy.json]

Also reports the searched plan's measured time over the best measured one.
"""

import argparse
import json
import statistics

import jobs

import autopar
from autopar.costmodel.profiles import load_cluster
from autopar.ir.files import write_atomically
from autopar.planner.predict import predict
from autopar.planner.results import describe
from autopar.runtime.launch import run_ranks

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


def measure_all(shape, plans):
    """In one launch, so that launches' differences in speed do not count against any plan."""
    return [jobs.run_plan(shape, plan, meter=True) for plan in plans]


def check(shape, cluster):
    job = jobs.job_of(shape)
    plans = [
        autopar.tune(job, cluster).best,
        *(predict(job, cluster, *layout) for layout in LAYOUTS),
    ]
    ranks = run_ranks(jobs.on_one_thread, jobs.RANKS, measure_all, shape, plans)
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
                "memory_errors": [
                    round(s["peak_memory_bytes"] / p - 1, 3) for s, p in zip(stages, peaks)
                ],
            }
        )
    return rows


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "jobs", nargs="*", default=[n for n, s in jobs.SHAPES.items() if not s.memory_share]
    )
    parser.add_argument("--out")
    args = parser.parse_args()
    cluster, checked = load_cluster(None, jobs.RANKS), {}
    for name in args.jobs:
        checked[name] = check(jobs.shape_of(name), cluster)
        print(name, *map(json.dumps, checked[name]), sep="\n  ", flush=True)
    rows = [row for job in checked.values() for row in job]
    regrets = {
        n: round(job[0]["measured_s"] / min(r["measured_s"] for r in job), 3)
        for n, job in checked.items()
    }
    summary = {
        "machine": jobs.machine(),
        "plans": len(rows),
        "median_time_error": round(
            statistics.median(abs(r["predicted_s"] / r["measured_s"] - 1) for r in rows), 3
        ),
        "worst_memory_error": max(abs(error) for row in rows for error in row["memory_errors"]),
        "pick_over_best": regrets,
        "median_pick_over_best": statistics.median(regrets.values()),
    }
    print(json.dumps(summary))
    if args.out:
        write_atomically(args.out, json.dumps(summary | {"jobs": checked}, indent=1) + "\n")


if __name__ == "__main__":
    main()
