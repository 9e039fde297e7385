"""Time matmuls, attention, memory, the optimizer and collectives on the devices at hand.

The profile replaces this machine's cached one. Under torchrun it covers all the job's nodes.

example: autopar calibrate --out cluster.json
"""

import argparse
import sys
from typing import Any

from autopar.cli.cluster_tables import show
from autopar.errors import AutoparError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="FILE", help="also write the profile here")
    parser.add_argument(
        "--devices",
        type=int,
        metavar="N",
        help="ranks to start (default: every GPU, else one per core, at most 8)",
    )
    parser.add_argument(
        "--effort",
        type=float,
        default=1.0,
        help="scales the time spent, from 0.01 to 100; below 1 the result is not cached",
    )


def execute(args: argparse.Namespace) -> dict[str, Any] | None:
    import torch.distributed as dist

    from autopar.costmodel.calibration.calibrate import calibrate, remember
    from autopar.costmodel.hardware.cluster import Cluster

    if not 0.01 <= args.effort <= 100:
        raise AutoparError(f"--effort must be from 0.01 to 100, not {args.effort:g}.")
    if args.out:
        Cluster.check_replaceable(args.out)
    cluster = calibrate(args.devices, args.effort)
    if dist.is_initialized() and dist.get_rank() > 0:
        return None
    written: list[object] = [remember(cluster)] if args.effort >= 1 else []
    if out := args.out or ("cluster.json" if cluster.nodes > 1 and not args.json else None):
        Cluster.check_replaceable(out)
        cluster.save(out)
        written.append(out)
    document = show(cluster, args.json)
    for path in filter(None, written):
        print(f"wrote {path}", file=sys.stderr)
    return document
