"""Check this machine: collectives, each kind of plan and precision beside one device, a checkpoint,
calibration, and predicted against measured time and memory. Exit status 1 if a check fails.

It runs on the GPUs here, or else on CPU ranks; under torchrun, on all nodes. Paste its output into
a bug report.

example: autopar selftest
"""

import argparse
from pathlib import Path
from typing import Any

from autopar.errors import AutoparError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices",
        type=int,
        metavar="N",
        help="ranks to start; more than there are GPUs share them (default: every GPU, at least 2)",
    )
    parser.add_argument(
        "--scratch",
        type=Path,
        metavar="DIR",
        help="a folder that all nodes share, for a small checkpoint that is then deleted "
        "(default: a temporary one; under torchrun, the current one)",
    )


def execute(args: argparse.Namespace) -> dict[str, Any] | None:
    if args.devices is not None and args.devices < 1:
        raise AutoparError(f"--devices must be 1 or more, not {args.devices}.")
    if args.scratch and not args.scratch.is_dir():
        raise AutoparError(f"--scratch {args.scratch} is not a folder. Make it, or name another.")
    from autopar.selftest.run import selftest

    return selftest(args.devices, args.scratch)
