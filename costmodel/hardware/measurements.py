"""Measured points, and interpolation between them.

What is interpolated is the ratio of measurement to formula. So a measured point is reproduced,
and beyond the table the formula gives the trend.
"""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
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


Directions = tuple[NotNegative, NotNegative, NotNegative]  # Forward, backward, and weight gradient.


@dataclass(frozen=True)
class OpPoint:
    """One of a job's own ops, at a rank's shapes."""

    op: str  # With its dtype.
    operands: str
    seconds: Directions
    formula_s: Directions  # What it was priced at without this point.

    @functools.cached_property
    def ratios(self) -> list[float]:
        return [s / then if s and then else 1.0 for s, then in zip(self.seconds, self.formula_s)]


@dataclass(frozen=True)
class Waiting:
    """What ranks lose at a collective, beyond its own time, after they have all computed alike."""

    ranks: Count  # How many were measured.
    wake_s: NotNegative  # Even the last to arrive loses this, against collectives in a row.
    # By the seconds since the last collective: the slowest rank's excess, as a share of those.
    shares: tuple[tuple[Positive, NotNegative], ...]

    def share(self, since_s: float, ranks: int) -> float:
        if not self.shares or self.ranks < 2:
            return 0.0
        lengths, shares = zip(*sorted(self.shares))
        measured = np.interp(math.log(max(since_s, 1e-9)), np.log(lengths), shares)
        return float(measured) * _expected_largest(ranks) / _expected_largest(self.ranks)


@functools.cache
def _expected_largest(draws: int) -> float:
    """Of a standard normal distribution, by Blom's approximation."""
    return statistics.NormalDist().inv_cdf((draws - 0.375) / (draws + 0.25))


@dataclass(frozen=True)
class Paging:
    """A CPU's allocator takes each large tensor from the system anew, a page at a time."""

    from_bytes: Count
    bytes_per_s: Positive

    def seconds(self, nbytes: float) -> float:
        return nbytes / self.bytes_per_s if nbytes >= self.from_bytes else 0.0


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


class OpTable:
    """Corrects the prices of ops. One that was not timed follows the nearest of its name, so that
    plans with such ops are not favoured for the formulas' optimism.
    """

    _REACH = 4  # In work over so many times larger, an excess is taken to be a fixed cost.

    def __init__(self, points: Iterable[OpPoint]) -> None:
        self._points: dict[str, dict[str, OpPoint]] = defaultdict(dict)
        for point in points:
            self._points[point.op][point.operands] = point

    def has(self, op: str, operands: str) -> bool:
        return operands in self._points.get(op, ())

    def factors(self, op: str, operands: str, formula_s: Sequence[float]) -> list[float] | None:
        """For each direction. A factor is never below both 1 and all its name's ratios."""
        if not (points := self._points.get(op)):
            return None
        if operands in points:
            return points[operands].ratios

        def growth(point: OpPoint) -> float:
            return (sum(formula_s) + 1e-9) / (sum(point.formula_s) + 1e-9)

        near = min(points.values(), key=lambda point: abs(math.log(growth(point))))
        weight = min(self._REACH / growth(near), 1)
        return [min(ratio, 1 + (ratio - 1) * weight) for ratio in near.ratios]


def quickest_ops(points: Iterable[OpPoint]) -> tuple[OpPoint, ...]:
    """Points by which no op, at any shape, is priced above what these give it."""
    least: dict[str, OpPoint] = {}
    for point in points:
        ratio = min(1, *point.ratios, *least.get(point.op, point).ratios)
        least[point.op] = replace(point, operands="", seconds=(ratio,) * 3, formula_s=(1, 1, 1))
    return tuple(least.values())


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
