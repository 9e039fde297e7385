"""The process mesh: how many ranks lie along each axis, and which ranks they are."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from autopar.aliases import canonical
from autopar.errors import PlanError, did_you_mean


class AxisRole(NamedTuple):
    splits: Literal["rows", "sequence", "features", "blocks"]
    # Deeper axes have more traffic, so their ranks are neighbours, and their shards innermost.
    depth: int
    splits_weights: bool = False  # Along the other axes a block's weights are stored whole.

    @property
    def trades(self) -> bool:
        """By all-to-all: the sequence for heads, or rows for the weights that they need."""
        return self.splits == "sequence" or (self.splits == "rows" and self.splits_weights)


def _axis(*role: Any, **more: Any) -> int:
    return field(default=1, metadata={"role": AxisRole(*role, **more)})


@dataclass(frozen=True)
class ProcessMesh:
    dp: int = _axis("rows", depth=1)
    tp: int = _axis("features", depth=5, splits_weights=True)
    pp: int = _axis("blocks", depth=0)
    sep: int = _axis("sequence", depth=4)
    ep: int = _axis("rows", depth=2, splits_weights=True)
    order: tuple[str, ...] = field(default_factory=lambda: DEFAULT_ORDER)  # Outermost first.
    ranks: tuple[int, ...] = ()  # The rank at each position, where they are not simply in order.

    def __getitem__(self, axis: str) -> int:
        size: int = getattr(self, axis)
        return size

    def __str__(self) -> str:
        return ",".join(f"{a}={self[a]}" for a in AXES if self[a] > 1) or "one device"

    @property
    def world_size(self) -> int:
        return self.size(AXES)

    @property
    def replicas(self) -> int:
        return self.size(DATA_AXES)

    @property
    def row_parts(self) -> int:
        return self.size(ROW_AXES)

    @property
    def degrees(self) -> dict[str, int]:
        return {axis: self[axis] for axis in AXES}

    def size(self, axes: Iterable[str]) -> int:
        return math.prod(self[axis] for axis in axes)

    def chunks(self, virtual_stages: int) -> int:
        """How many parts the model is cut into."""
        return self.pp * virtual_stages if self.pp > 1 else 1

    def stride(self, axis: str) -> int:
        return self.size(self.order[self.order.index(axis) + 1 :])

    def coordinates(self, rank: int) -> dict[str, int]:
        position = self._positions[rank] if self.ranks else rank
        return {axis: position // self.stride(axis) % self[axis] for axis in AXES}

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.ranks)}

    def rank_at(self, coordinates: Mapping[str, int]) -> int:
        position = self._position(coordinates)
        return self.ranks[position] if self.ranks else position

    def _position(self, coordinates: Mapping[str, int]) -> int:
        return sum(index * self.stride(axis) for axis, index in coordinates.items())

    def group(self, axes: Iterable[str], rank: int = 0) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`; the last axis runs fastest."""
        axes = tuple(axes)
        ranks = [self._position(self.coordinates(rank) | dict.fromkeys(axes, 0))]
        for axis in axes:
            stride = self.stride(axis)
            ranks = [first + index * stride for first in ranks for index in range(self[axis])]
        return tuple([self.ranks[position] for position in ranks] if self.ranks else ranks)

    def groups(self, axes: Iterable[str]) -> list[tuple[int, ...]]:
        axes = tuple(axes)
        others = [axis for axis in self.order if axis not in axes]
        return [self.group(axes, first) for first in self.group(others, self.rank_at({}))]


AXES: dict[str, AxisRole] = {f.name: f.metadata["role"] for f in fields(ProcessMesh) if f.metadata}
DEFAULT_ORDER: tuple[str, ...] = tuple(sorted(AXES, key=lambda axis: AXES[axis].depth))
TENSOR_AXES = tuple(axis for axis in DEFAULT_ORDER if AXES[axis].splits != "blocks")
DATA_AXES = tuple(axis for axis in TENSOR_AXES if AXES[axis].splits != "features")
ROW_AXES = tuple(axis for axis in TENSOR_AXES if AXES[axis].splits == "rows")
WEIGHT_AXES = tuple(axis for axis in TENSOR_AXES if AXES[axis].splits_weights)


def parse_degrees(degrees: str | Mapping[str, int] | None) -> dict[str, int]:
    """Read `dp=2,tp=2` or a mapping into the degrees that it pins."""
    if isinstance(degrees, str):
        pairs = [part.partition("=")[::2] for part in degrees.split(",") if part.strip()]
    else:
        pairs = [(name, str(size)) for name, size in (degrees or {}).items()]
    pinned: dict[str, int] = {}
    for name, size in pairs:
        axis = canonical(name)
        if axis not in AXES:
            raise PlanError(
                f"unknown mesh axis {axis!r}.{did_you_mean(axis, AXES)} "
                f"The axes are {', '.join(AXES)}, as in dp=2,tp=2."
            )
        if not size.strip().isdecimal() or int(size) < 1:
            raise PlanError(f"mesh axis {axis} needs a whole number of 1 or more, not {size!r}.")
        if pinned.setdefault(axis, int(size)) != int(size):
            raise PlanError(f"mesh axis {axis} is given twice. Keep one.")
    return pinned
