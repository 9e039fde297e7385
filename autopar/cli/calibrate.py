"""Time matmuls, attention, memory, the optimizer and collectives on the devices at hand.

The profile replaces this machine's cached one. Under torchrun it covers all the job's nodes.
With a model, the ops of its best plans are timed too, at the shapes that one rank has.
With --cluster only those are timed: on one device, for a cluster of any size.

example: autopar calibrate --out cluster.json
         autopar calibrate examples/gpt.py
         autopar calibrate examples/gpt.py --cluster 1024xh100 --precision bf16 --out cluster.json
"""

import argparse
import sys
from typing import Any

from autopar.cli import planning
from autopar.cli.cluster_tables import show
from autopar.cli.model_file import read_job
from autopar.errors import AutoparError

_OF_A_JOB = (
    "cluster",
    "memory",
    "host_memory",
    "mesh",
    "set",
    "strategy",
    "precision",
    "batch",
    "seq",
)


def configure(parser: argparse.ArgumentParser) -> None:
    planning.add_flags(parser, needs_model=False)
    parser.add_argument("--out", metavar="FILE", help="also write the profile here")
    parser.add_argument(
        "--effort",
        type=float,
        default=1.0,
        help="scales the time spent, from 0.01 to 100; below 1 the result is not cached",
    )


def _check(args: argparse.Namespace) -> None:
    if not 0.01 <= args.effort <= 100:
        raise AutoparError(f"--effort must be from 0.01 to 100, not {args.effort:g}.")
    for name in () if args.model else _OF_A_JOB:
        if getattr(args, name) is not None:
            raise AutoparError(
                f"--{name.replace('_', '-')} says how to plan a model, but none is given. "
                "Add one, as in `autopar calibrate model.py`."
            )
    if args.model and args.effort < 1 and not (args.out or args.json):
        raise AutoparError("below --effort 1 the profile is not cached. Add --out cluster.json.")
    if args.cluster and not (args.out or args.json):
        raise AutoparError("a profile of --cluster is not cached. Add --out cluster.json.")


def execute(args: argparse.Namespace) -> dict[str, Any] | None:
    import torch.distributed as dist

    from autopar.costmodel.calibration.calibrate import calibrate, in_job, remember
    from autopar.costmodel.hardware.cluster import Cluster
    from autopar.costmodel.profiles import load_cluster

    _check(args)
    if args.out:
        Cluster.check_replaceable(args.out)
    if args.model:
        from autopar.costmodel.calibration.own_ops import check_same_device
        from autopar.planner.timed_ops import likely_programs, with_ops_of

        if in_job():
            raise AutoparError(
                "a model's ops are timed by one process. Calibrate under torchrun without it, "
                "and then run `autopar calibrate model.py --cluster FILE --out FILE`."
            )
        pins, job = planning.pins_of(args), read_job(args)
    if args.cluster:
        check_same_device(cluster := load_cluster(args.cluster, args.devices))
    else:
        cluster = calibrate(args.devices, args.effort)
    if dist.is_initialized() and dist.get_rank() > 0:
        return None
    is_cached = args.effort >= 1 and not args.cluster
    written: list[object] = [remember(cluster)] if is_cached else []  # Even if the model fails.
    if args.model:
        print(f"timing the ops of {job.name}...", file=sys.stderr, flush=True)
        cluster = with_ops_of(likely_programs(job, cluster, pins), cluster, args.effort)
        written = [remember(cluster)] if is_cached else []
    if out := args.out or (
        args.start / "cluster.json" if cluster.nodes > 1 and not args.json else None
    ):
        Cluster.check_replaceable(out)
        cluster.save(out)
        written.append(out)
    document = show(cluster, args.json)
    for path in filter(None, written):
        print(f"wrote {path}", file=sys.stderr)
    return document
