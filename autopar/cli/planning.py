"""The flags that `tune`, `predict` and `size` share."""

import argparse
from pathlib import Path
from typing import Any

from autopar.errors import AutoparError
from autopar.ir.mesh import parse_degrees
from autopar.units import parse_bytes


def add_flags(
    parser: argparse.ArgumentParser, with_cluster: bool = True, needs_model: bool = True
) -> None:
    add = parser.add_argument
    count = None if needs_model else "?"
    add("model", nargs=count, help="a model file, or hf:MODEL_ID_OR_CONFIG_PATH")
    if with_cluster:
        add(
            "--devices",
            type=int,
            metavar="N",
            help="ranks on this machine (default: every GPU, else one a core, at most 8)",
        )
        add("--cluster", metavar="SPEC", help="a profile file, or a preset such as 64xh100")
    add("--memory", metavar="SIZE", help="cap per device, such as 40GiB; 40GB is 40e9 bytes")
    add(
        "--host-memory",
        metavar="SIZE",
        help="what one node has, for offload (default: the profile's)",
    )
    add(
        "--mesh",
        metavar="AXES",
        help="degrees of dp, tp (or mp), pp, sep and ep, such as dp=2,tp=2",
    )
    add("--set", action="append", metavar="FIELD=VALUE", help="pin a Strategy field; repeatable")
    add(
        "--strategy",
        metavar="FILE",
        help="Strategy fields in JSON, YAML or TOML; --set overrides them",
    )
    add(
        "--precision",
        choices=("fp32", "bf16", "fp16", "fp8"),
        help="sets amp.dtype (default: the model's own)",
    )
    add("--batch", type=int, metavar="N", help="rows in the global batch, for an hf: model")
    add("--seq", type=int, metavar="N", help="tokens in a row, for an hf: model")


def pins_of(args: argparse.Namespace) -> dict[str, Any]:
    """Read before the model is, so that a slip is named at once."""
    from autopar import Strategy

    typed = Strategy.from_assignments(args.set)
    if args.precision and typed.amp.dtype not in (None, args.precision):
        raise AutoparError(
            f"--precision {args.precision} contradicts --set amp.dtype={typed.amp.dtype}. Keep one."
        )
    strategy = (Strategy.from_file(args.strategy) if args.strategy else Strategy()).updated(typed)
    return {
        "strategy": strategy.updated({"amp.dtype": args.precision} if args.precision else {}),
        "mesh": parse_degrees(args.mesh),
        "memory": None if args.memory is None else parse_bytes(args.memory),
        "host_memory": None if args.host_memory is None else parse_bytes(args.host_memory),
    }


def folder_of(args: argparse.Namespace, name: str) -> Path:
    folder = Path(args.out or args.start / "results" / name)
    if folder.exists() and not folder.is_dir():
        raise AutoparError(f"--out {folder} is a file. Name a folder.")
    return folder
