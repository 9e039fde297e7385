"""Measured points, and interpolation between them.

What is interpolated is the ratio of measurement to formula. So a measured point is reproduced,
and beyond the table the formula gives the trend.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from autopar.costmodel.hardware.device import DTYPE_BYTES, SHAPES, Device, KernelShape
from autopar.costmodel.hardware.links import OPS, Spread
from autopar.records import Count, Natural, NotNegative, Positive, one_of


@dataclass(frozen=True)
class KernelPoint:
    kind: Annotated[str, one_of(*SHAPES)]
    dtype: Annotated[str, one_of(*DTYPE_BYTES)]
    shape: tuple[Natural, ...]
    seconds: Positive
    # Interquartile range of the samples, over their median.
    spread: NotNegative = 0.0


@dataclass(frozen=True)
class CollectivePoint:
    op: Annotated[str, one_of(*OPS)]
    ranks: Count
    bytes: Count
    seconds: Positive
    nodes: Count = 1
    sharing: Count = 1
    spread: NotNegative = 0.0

    @property
    def group(self) -> Spread:
        return Spread(self.ranks, self.nodes, self.sharing)


def _weighted(values: np.ndarray, places: np.ndarray, place: Sequence[float]) -> float:
    """Inverse-distance weighting, steep enough that only the neighbours count."""
    squared = ((places - place) ** 2).sum(axis=1)
    weights = (squared + 1e-6) ** -2.5
    return float(weights @ values / weights.sum())


class _BySize:
    """Piecewise linear in the logarithm of size, and level beyond both ends."""

    def __init__(self, pairs: Iterable[tuple[int, float]]) -> None:
        by_size = defaultdict(list)
        for size, value in pairs:
            by_size[size].append(value)
        self._sizes = np.log(np.array(sorted(by_size), dtype=float))
        self._values = np.array([np.median(by_size[size]) for size in sorted(by_size)])

    def __call__(self, size: float) -> float:
        return float(np.interp(math.log(max(size, 1)), self._sizes, self._values))


def _place(kind: str, shape: KernelShape) -> list[float]:
    if kind == "matmul":
        m, n, k, batch = shape
        return [math.log(m), math.log(n), math.log(k), math.log(batch) / 2]
    batch, heads, _, q_len, kv_len, head_dim, causal = shape
    length = math.log(q_len * kv_len) / 2
    return [math.log(batch * heads) / 3, length, math.log(head_dim), 2.0 * causal]


class KernelTable:
    """Corrects a device's formula for one kind and dtype."""

    def __init__(self, device: Device, points: Sequence[KernelPoint]) -> None:
        ratios = [math.log(p.seconds / device.formula_s(p.kind, p.dtype, p.shape)) for p in points]
        self._kind = points[0].kind
        if len(points[0].shape) == 1:
            self._by_size = _BySize(zip((p.shape[0] for p in points), ratios))
        else:
            self._ratios = np.array(ratios)
            self._places = np.array([_place(p.kind, p.shape) for p in points])

    def correction(self, shape: KernelShape) -> float:
        if len(shape) == 1:
            return math.exp(self._by_size(shape[0]))
        return math.exp(_weighted(self._ratios, self._places, _place(self._kind, shape)))


def _group_place(group: Spread) -> list[float]:
    nodes = group.nodes
    return [math.log(group.ranks / nodes), math.log(nodes), math.log(group.sharing) / 2]


class CollectiveTable:
    """Corrects the formula for one op on one link level."""

    def __init__(
        self, formula_s: Callable[[CollectivePoint], float], points: Sequence[CollectivePoint]
    ) -> None:
        by_group = defaultdict(list)
        for point in points:
            by_group[point.group].append((point.bytes, math.log(point.seconds / formula_s(point))))
        self._curves = [_BySize(pairs) for pairs in by_group.values()]
        self._places = np.array([_group_place(group) for group in by_group])

    def correction(self, nbytes: float, group: Spread) -> float:
        ratios = np.array([curve(nbytes) for curve in self._curves])
        return math.exp(_weighted(ratios, self._places, _group_place(group)))
