"""Coefficients from measured points, so that the formulas carry on where a table ends."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.hardware.device import Roofline, attention_work, matmul_work
from autopar.costmodel.hardware.measurements import CollectivePoint, KernelPoint

_LATENCY_BYTES = 64 << 10  # Below this a time says nothing of bandwidth,
_BANDWIDTH_BYTES = 1 << 20  # and above this, little of latency.


def fit_roofline(points: Sequence[KernelPoint], processors: int) -> Roofline:
    """For matmul points, or for attention points of both directions."""
    start = Roofline(1, 1, ramp=100, wave_loss=0.4) if processors else Roofline(1, 1)

    def work(p: KernelPoint) -> tuple[float, float]:
        if p.kind == "matmul":
            return matmul_work(p.shape, p.dtype, processors, start)
        return attention_work(p.shape, p.dtype, processors, start, p.kind != "attention")

    seconds = np.array([point.seconds for point in points])
    flops, nbytes = np.array([work(point) for point in points], dtype=float).T
    overhead_s = 0.7 * seconds.min()
    # Neither limit is below the best rate seen. Try each from there up, on a grid.
    steps = np.geomspace(0.6, 8, 40)
    flop_rates = (flops / seconds).max() * steps[:, None, None]
    byte_rates = (nbytes / seconds).max() * np.geomspace(0.15, 8, 40)[None, :, None]
    best = (math.inf, start)
    for power in (1.0, 2.0, 4.0):
        busy_s = ((flops / flop_rates) ** power + (nbytes / byte_rates) ** power) ** (1 / power)
        # Long kernels weigh more: beyond the table there are only longer ones.
        errors = (np.abs(np.log((overhead_s + busy_s) / seconds)) * seconds**0.25).sum(axis=2)
        i, j = np.unravel_index(errors.argmin(), errors.shape)
        if errors[i, j] < best[0]:
            rates = float(flop_rates[i, 0, 0]), float(byte_rates[0, j, 0])
            line = Roofline(*rates, float(overhead_s), power, start.ramp, start.wave_loss)
            best = (errors[i, j], line)
    return best[1]


def _ends(points: Sequence[CollectivePoint]) -> tuple[list[CollectivePoint], ...]:
    """Each table's smallest and largest point, where they tell of latency and of bandwidth."""
    tables = defaultdict(list)
    for point in sorted(points, key=lambda point: point.bytes):
        tables[point.op, point.group].append(point)
    small = [table[0] for table in tables.values() if table[0].bytes <= _LATENCY_BYTES]
    large = [table[-1] for table in tables.values() if table[-1].bytes >= _BANDWIDTH_BYTES]
    return small, large


def fit_links(cluster: Cluster) -> Cluster:
    """Scale each level's latency and bandwidth to its points, for the ops that have none."""

    def excess(points: Sequence[CollectivePoint]) -> float:
        ratios = [point.seconds / cluster.formula_for(point) for point in points]
        return min(max(statistics.median(ratios), 0.1), 10) if ratios else 1.0

    for across in (False, True):
        small, large = _ends([p for p in cluster.collectives if (p.nodes > 1) == across])
        for _ in range(8):
            latency, rate = excess(small), 1 / excess(large)
            if not across:
                cluster = replace(cluster, node_link=cluster.node_link.scaled(latency, rate))
                continue
            before = excess(large)
            tried = replace(cluster, network=cluster.network.scaled(1, rate))
            cluster, previous = tried, cluster
            if abs(math.log(excess(large) / before)) < 0.3 * abs(math.log(rate)) and rate > 1:
                cluster = previous  # The links within the nodes set the pace, not the network.
            cluster = replace(cluster, network=cluster.network.scaled(latency, 1))
    return cluster
