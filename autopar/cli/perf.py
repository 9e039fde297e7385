"""Time a collective on each of a mesh's groups. Exit status 1 if one is over its limit.

1M and 1MiB are 2^20 bytes, as in nccl-tests; 1MB is 10^6.

example: autopar perf allreduce --mesh dp=2,tp=2 --max-time 1M=0.02
"""

import argparse
import dataclasses
from typing import TYPE_CHECKING, Any

from autopar.cli.terminal import print_rows, warn
from autopar.costmodel.hardware.links import OPS
from autopar.errors import AutoparError
from autopar.rows import Rows
from autopar.units import parse_bytes

if TYPE_CHECKING:
    from autopar.costmodel.calibration.perf import PerfResult


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", help=", ".join(OPS))
    parser.add_argument("--mesh", help="such as dp=2,tp=2; default: all ranks in one group")
    parser.add_argument("--devices", type=int, metavar="N", help="ranks to start on this machine")
    parser.add_argument(
        "--max-time",
        action="append",
        default=[],
        metavar="SIZE=SECONDS",
        help="a size and the most time that it may take; repeatable",
    )
    parser.add_argument(
        "--size",
        action="append",
        default=[],
        help="a size with no limit, such as 64M; repeatable (default: 1M to 1G, doubling)",
    )
    parser.add_argument(
        "--rounds", "--round", type=int, default=50, metavar="N", help="calls to average (50)"
    )


def _limits(args: argparse.Namespace) -> dict[int, float | None]:
    limits: dict[int, float | None] = {
        parse_bytes(s): None for a in args.size for s in a.split(",")
    }
    for pair in (pair for argument in args.max_time for pair in argument.split(",")):
        size, _, seconds = pair.partition("=")
        try:
            limits[parse_bytes(size)] = float(seconds)
        except ValueError:
            raise AutoparError(
                f"--max-time takes SIZE=SECONDS, as in 1M=0.02, not {pair!r}."
            ) from None
    return limits


def execute(args: argparse.Namespace) -> dict[str, Any] | None:
    import torch.distributed as dist

    from autopar.costmodel.calibration.perf import measure

    results = measure(args.op, args.rounds, _limits(args), args.mesh, args.devices)
    if dist.is_initialized() and dist.get_rank() > 0:
        return None
    if not args.json:
        _show(results)
    slow = [str(result) for result in results if not result.ok]
    warn(slow)
    derived = ("algorithm_bytes_per_s", "bus_bytes_per_s", "ok")
    rows = [dataclasses.asdict(r) | {key: getattr(r, key) for key in derived} for r in results]
    return {"format": 1, "ok": not slow, "results": rows, "warnings": slow}


def _show(results: "list[PerfResult]") -> None:
    body = [
        [
            f"{result.axis} {', '.join(map(str, result.ranks))}",
            f"{result.bytes:,}",
            f"{result.seconds * 1e3:.3f}",
            f"{result.algorithm_bytes_per_s / 1e9:.2f}",
            f"{result.bus_bytes_per_s / 1e9:.2f}",
            "" if result.max_seconds is None else f"{result.max_seconds * 1e3:g}",
        ]
        for result in results
    ]
    header = ["group", "bytes", "time ms", "algbw GB/s", "busbw GB/s", "limit ms"]
    print_rows(Rows(header, body, range(1, 6)), (not result.ok for result in results))
