"""The process mesh: how many ranks lie along each axis, and which ranks they are."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from autopar.aliases import canonical
from autopar.errors import PlanError, did_you_mean

AXES = ("dp", "tp", "pp", "sep", "ep")
# Outermost first, so that neighbouring ranks differ along the axis with the most traffic.
DEFAULT_ORDER = ("pp", "dp", "ep", "sep", "tp")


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


@dataclass(frozen=True)
class ProcessMesh:
    dp: int = 1
    tp: int = 1
    pp: int = 1
    sep: int = 1
    ep: int = 1
    order: tuple[str, ...] = DEFAULT_ORDER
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
        return self.size(("dp", "ep", "sep"))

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
