"""Build a cluster profile from other tools' files, or show one.

example: autopar cluster import all_reduce.log topo.txt --base h100 --out cluster.json
         autopar cluster show 64xh100
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from autopar.cli.cluster_tables import show
from autopar.costmodel.importers.merge import import_files
from autopar.costmodel.presets import GPUS
from autopar.costmodel.profiles import load_cluster
from autopar.errors import AutoparError


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="{import,show}")

    def action(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        epilog = f"example: autopar cluster {name} {example}"
        child = actions.add_parser(name, help=summary, description=summary, epilog=epilog)
        # With a default, this would undo a --json given before the action.
        child.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON document"
        )
        return child

    reader = action(
        "import",
        "read nccl-tests and rccl-tests logs, `nvidia-smi topo -m` and Paddle's cluster JSON",
        "all_reduce.log --out cluster.json",
    )
    reader.add_argument("files", nargs="+", metavar="FILE")
    reader.add_argument("--base", help=f"the preset that fills the gaps: {', '.join(GPUS)}")
    reader.add_argument("--op", help="the collective of logs that do not show theirs")
    reader.add_argument("--devices", type=int, metavar="N", help="resize to N, in nodes like these")
    reader.add_argument("--out", metavar="FILE", help="where to write the profile")
    viewer = action("show", "summarise a profile or a preset", "64xh100")
    viewer.add_argument("spec", nargs="?", help="a file or a preset (default: this machine)")
    viewer.add_argument("--devices", type=int, metavar="N", help="only the first N ranks")


def execute(args: argparse.Namespace) -> dict[str, Any]:
    if args.action == "show":
        return show(load_cluster(args.spec, args.devices), args.json)
    if args.out and Path(args.out).resolve() in {Path(file).resolve() for file in args.files}:
        raise AutoparError(f"--out would overwrite the input {args.out}. Choose another name.")
    cluster = import_files(args.files, args.base, args.op, args.devices)
    if args.out:
        cluster.check_replaceable(args.out)
        cluster.save(args.out)
    document = show(cluster, args.json)
    print(f"wrote {args.out}" if args.out else "not saved: add --out FILE", file=sys.stderr)
    return document
