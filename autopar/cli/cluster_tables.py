"""A cluster profile as the terminal shows it."""

import statistics
from typing import Any

from autopar.cli.terminal import print_rows, show_rows, warn
from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.hardware.device import DTYPE_BYTES
from autopar.costmodel.hardware.links import OPS, bus_factor
from autopar.rows import Rows

_SIZES = {"1 KiB": 1 << 10, "1 MiB": 1 << 20, "64 MiB": 1 << 26}


def show(cluster: Cluster, as_json: bool) -> dict[str, Any]:
    """Print the warnings and, for people, a summary. The document is itself a valid profile."""
    if not as_json:
        print_rows(_facts(cluster))
        show_rows(_collectives(cluster))
    warn(cluster.warnings)
    return cluster.to_dict()


def _facts(cluster: Cluster) -> Rows:
    size = 8192 if cluster.device_type == "cuda" else 1024
    rates = [2 * size**3 / cluster.matmul_s(size, size, size, d) / 1e12 for d in DTYPE_BYTES]
    basis = cluster.basis
    if cluster.kernels or cluster.collectives:
        basis += f": {len(cluster.kernels)} kernel and {len(cluster.collectives)} collective points"
    spreads = [p.spread for p in cluster.kernels] + [p.spread for p in cluster.collectives]
    if any(spreads):
        basis += f", median spread {statistics.median(filter(None, spreads)):.0%}"
    gib, network, device = 2**30, cluster.network, cluster.device
    nodes = f"{cluster.nodes} node{'s' * (cluster.nodes > 1)}"
    facts = {
        "cluster": cluster.name,
        "devices": f"{cluster.devices} x {cluster.device.model}, on {nodes}",
        "basis": basis,
        "memory": f"{cluster.memory_bytes / gib:.1f} GiB, {device.reserve_bytes / gib:.1f} of it "
        f"reserved, {device.memory_bytes_per_s / 1e9:,.1f} GB/s",
        "matmul": ", ".join(f"{d} {rate:.4g}" for d, rate in zip(DTYPE_BYTES, rates))
        + f" TFLOP/s at size {size}",
        "launch": f"{cluster.launch_s * 1e6:.1f} us an op",
        "overlap": f"{cluster.overlap:.0%} of a collective hides behind compute",
    }
    if waiting := cluster.waiting:
        facts["waiting"] = (
            f"{waiting.share(1e-2, waiting.ranks):.0%} for the slowest rank after 10 ms of work, "
            f"and {waiting.wake_s * 1e6:.0f} us to wake"
        )
    if cluster.paging:
        facts["paging"] = f"{cluster.paging.bytes_per_s / 1e9:.3g} GB/s for a large new tensor"
    if compiler := cluster.compiler:
        facts["compiler"] = (
            f"{compiler.slowdown:.2g}× the ops' time a byte, and {compiler.calls:.0f} launches"
        )
    if cluster.ops:
        ratios = [sum(p.seconds) / sum(p.formula_s) for p in cluster.ops if any(p.formula_s)]
        facts["timed ops"] = f"{len(cluster.ops)}"
        if ratios:
            facts["timed ops"] += f", at a median {statistics.median(ratios):.2f}× their formulas"
    if cluster.device_type == "cuda":
        facts["NCCL"] = f"{device.communicator_bytes / gib:.2f} GiB for each communicator"
        host = cluster.host_memory
        held = f"{host.capacity_bytes / gib:,.0f} GiB a node" if host.capacity_bytes else "unknown"
        facts["host"] = f"memory {held}, {host.bytes_per_s / 1e9:.3g} GB/s from each GPU"
        others = {"flash": device.flash_slowdown} if device.fast_cudnn else {}
        others["efficient"] = device.efficient_slowdown
        facts["attention"] = f"{device.attention_kernel}; " + ", ".join(
            f"{kernel} takes {factor:.2g}× as long" for kernel, factor in others.items()
        )
    if cluster.topology:
        kinds = {kind for row in cluster.topology.kinds for kind in row} - {"X"}
        facts["links"] = ", ".join(sorted(kinds))
    if cluster.nodes > 1:
        facts["network"] = f"{network.nics} x {network.bytes_per_s / 1e9:.3g} GB/s a node"
    return Rows(["", ""], [list(row) for row in facts.items()])


def _collectives(cluster: Cluster) -> Rows:
    body = []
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
            body.append(
                [
                    op,
                    str(len(ranks)),
                    str(min(nodes, len(ranks))),
                    *(f"{seconds * 1e3:.3f} ms" for seconds in times),
                    f"{rate / 1e9:.4g}",
                    "table" if (op, nodes > 1) in measured else "formula",
                ]
            )
    return Rows(["collective", "ranks", "nodes", *_SIZES, "bus GB/s", "from"], body, range(1, 7))
