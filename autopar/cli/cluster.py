"""Build a cluster profile from other tools' files, or show one.

example: autopar cluster import all_reduce.log topo.txt --base h100 --out cluster.json
         autopar cluster show 64xh100
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from autopar.costmodel.cluster import Cluster
from autopar.costmodel.device import DTYPE_BYTES
from autopar.costmodel.importers.merge import import_files
from autopar.costmodel.links import OPS, bus_factor
from autopar.costmodel.presets import GPUS
from autopar.costmodel.profiles import load_cluster
from autopar.ir.errors import AutoparError

_SIZES = {"1 KiB": 1 << 10, "1 MiB": 1 << 20, "64 MiB": 1 << 26}


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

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
        cluster.save(args.out)
    document = show(cluster, args.json)
    print(f"wrote {args.out}" if args.out else "not saved: add --out FILE", file=sys.stderr)
    return document


def show(cluster: Cluster, as_json: bool) -> dict[str, Any]:
    """Print the warnings and, for people, a summary. The document is itself a valid profile."""
    if not as_json:
        console = Console(markup=False, highlight=False, emoji=False)
        console.print(_facts(cluster))
        if cluster.devices > 1:
            console.print()
            console.print(_collectives(cluster))
    for warning in cluster.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return cluster.to_dict()


def _facts(cluster: Cluster) -> Table:
    size = 8192 if cluster.device_type == "cuda" else 1024
    rates = [2 * size**3 / cluster.matmul_s(size, size, size, d) / 1e12 for d in DTYPE_BYTES]
    basis = cluster.basis
    if cluster.kernels or cluster.collectives:
        basis += f": {len(cluster.kernels)} kernel and {len(cluster.collectives)} collective points"
    spreads = [p.spread for p in cluster.kernels] + [p.spread for p in cluster.collectives]
    if any(spreads):
        basis += f", median spread {statistics.median(filter(None, spreads)):.0%}"
    gib, network = 2**30, cluster.network
    facts = {
        "cluster": cluster.name,
        "devices": f"{cluster.devices} x {cluster.device.model}, on {cluster.nodes} node(s)",
        "basis": basis,
        "memory": f"{cluster.memory_bytes / gib:.1f} GiB, {cluster.reserve_bytes / gib:.1f} of it "
        f"reserved, {cluster.device.memory_bytes_per_s / 1e9:,.1f} GB/s",
        "matmul": ", ".join(f"{d} {rate:.4g}" for d, rate in zip(DTYPE_BYTES, rates))
        + f" TFLOP/s at size {size}",
        "launch": f"{cluster.launch_s * 1e6:.1f} us an op",
        "overlap": f"{cluster.overlap:.0%} of a collective hides behind compute",
    }
    if cluster.topology:
        kinds = {kind for row in cluster.topology.kinds for kind in row} - {"X"}
        facts["links"] = ", ".join(sorted(kinds))
    if cluster.nodes > 1:
        facts["network"] = f"{network.nics} x {network.bytes_per_s / 1e9:.3g} GB/s a node"
    table = Table(box=None, show_header=False)
    for row in facts.items():
        table.add_row(*row)
    return table


def _collectives(cluster: Cluster) -> Table:
    table = Table("collective", "ranks", "nodes", *_SIZES, "bus GB/s", "from", box=None)
    measured = {(point.op, point.nodes > 1) for point in cluster.collectives}
    widest = max((host.ranks for host in cluster.hosts), key=len)
    levels = {1: widest, cluster.nodes: tuple(range(cluster.devices))}
    for nodes, members in levels.items():
        for op in OPS if len(members) > 1 else ():
            ranks = members
            if op == "sendrecv":
                ranks = members[:2] if nodes == 1 else tuple(h.ranks[0] for h in cluster.hosts[:2])
            times = [cluster.collective_s(op, nbytes, ranks) for nbytes in _SIZES.values()]
            rate = max(_SIZES.values()) * bus_factor(op, len(ranks)) / times[-1]
            table.add_row(
                op,
                str(len(ranks)),
                str(min(nodes, len(ranks))),
                *(f"{seconds * 1e3:.3f}ms" for seconds in times),
                f"{rate / 1e9:.4g}",
                "table" if (op, nodes > 1) in measured else "formula",
            )
    return table
