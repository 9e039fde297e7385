"""The report's calibration curves: the rates that the cost model assumes, and those measured."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from autopar.costmodel.cluster import Cluster
from autopar.costmodel.device import DTYPE_BYTES
from autopar.costmodel.links import bus_factor

_OPS = ("allreduce", "allgather", "reduce_scatter", "alltoall")
Curve = dict[str, Any]  # A name, and the (x, y) pairs of its line and of its measured points.


def calibration_curves(cluster: Cluster) -> dict[str, list[Curve]]:
    return {"matmul": list(_matmuls(cluster)), "collectives": list(_collectives(cluster))}


def _matmuls(cluster: Cluster) -> Iterator[Curve]:
    """TFLOP/s against size. An oblong product counts as the square one with as many FLOPs."""
    largest = 14 if cluster.device_type == "cuda" else 11
    sizes = [size for power in range(4, largest) for size in (2 << power, 3 << power)][:-1]
    alike = defaultdict(list)  # One curve would hide another.
    for dtype in DTYPE_BYTES:
        line = tuple((n, 2 * n**3 / cluster.matmul_s(n, n, n, dtype) / 1e12) for n in sizes)
        alike[line].append(dtype)
    for line, dtypes in alike.items():
        points = [p for p in cluster.kernels if p.kind == "matmul" and p.dtype in dtypes]
        yield {
            "name": ", ".join(dtypes),
            "line": line,
            "points": [
                (math.prod(p.shape) ** (1 / 3), 2 * math.prod(p.shape) / p.seconds / 1e12)
                for p in points
            ],
        }


def _collectives(cluster: Cluster) -> Iterator[Curve]:
    """Bus GB/s against bytes, within a node and across all of them."""

    def rate(op: str, size: int, ranks: int, seconds: float) -> tuple[int, float]:
        return size, size * bus_factor(op, ranks) / seconds / 1e9

    levels = {False: max((host.ranks for host in cluster.hosts), key=len)}
    if cluster.nodes > 1:
        levels[True] = tuple(range(cluster.devices))
    for across, ranks in levels.items():
        for op in _OPS if len(ranks) > 1 else ():
            points = [p for p in cluster.collectives if (p.op, p.nodes > 1) == (op, across)]
            yield {
                "name": op,
                "across": across,
                "line": [
                    rate(op, 1 << power, len(ranks), cluster.collective_s(op, 1 << power, ranks))
                    for power in range(10, 31)
                ],
                "points": [rate(op, p.bytes, p.ranks, p.seconds) for p in points],
            }
