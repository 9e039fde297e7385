"""Pipeline schedules. Each says only in which order one stage computes.

A stage is a rank's index along pp, and a chunk is a run of blocks. A chunk lives on the stage whose
order lists it.
"""

import functools
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from autopar.errors import PlanError


class Action(NamedTuple):
    """`kind` is F, B (the whole backward), BX (input gradients), BW (weight gradients), SEND_F,
    RECV_F, SEND_B or RECV_B. A message carries the local chunk that made it or will use it."""

    kind: str
    chunk: int
    micro: int

    def __str__(self) -> str:
        return f"{self.kind}{self.chunk}.{self.micro}"


Table = tuple[tuple[Action, ...], ...]  # A row for each stage.
Order = Callable[[int, int, int, int], Iterator[Action]]  # stage, pp, virtual, micro-batches
SCHEDULES: dict[str, tuple[Order, Container[int]]] = {}


def register_schedule(name: str, *, virtual: Container[int] = (1,)) -> Callable[[Order], Order]:
    """`virtual` holds the numbers of chunks that it can run on a stage."""

    def register(order: Order) -> Order:
        SCHEDULES[name] = order, virtual
        return order

    return register


class Schedule(NamedTuple):
    name: str
    pp: int
    virtual: int
    trains: bool = True

    @classmethod
    def of(cls, name: str, pp: int, chunks: int, trains: bool = True) -> "Schedule":
        virtual = max(chunks // pp, 1)
        if pp > 1 and virtual not in SCHEDULES[name][1]:
            others = [other for other, (_, counts) in SCHEDULES.items() if virtual in counts]
            raise PlanError(
                f"the {name} schedule cannot run {virtual} chunk(s) on a stage. "
                f"Set pipeline.schedule={others[0]}, or change pipeline.virtual_stages."
            )
        return cls(name, pp, virtual, trains)

    @property
    def homes(self) -> tuple[int, ...]:
        """Each chunk's stage."""
        return _homes(self.name, self.pp, self.virtual)

    def chunks_on(self, stage: int) -> list[int]:
        return [chunk for chunk, home in enumerate(self.homes) if home == stage]

    def row(self, stage: int, count: int) -> Iterator[Action]:
        """One stage's compute actions, for `count` micro-batches."""
        name, pp, virtual, trains = self
        if not trains:
            chunks = self.chunks_on(stage)
            return (Action("F", c, m) for run in _rounds(pp, count) for c in chunks for m in run)
        # With no bubble to fill, the least memory is best.
        order = SCHEDULES[name][0] if pp > 1 else one_forward_one_backward
        return order(stage, pp, virtual, count)

    @property
    def kinds(self) -> set[str]:
        return {action.kind for action in self.row(0, 1)}


@functools.cache
def _homes(name: str, pp: int, virtual: int) -> tuple[int, ...]:
    rows = ((stage, Schedule(name, pp, virtual).row(stage, 1)) for stage in range(pp))
    homes = sorted({(action.chunk, stage) for stage, row in rows for action in row})
    assert [chunk for chunk, _ in homes] == [*range(pp * virtual)], "each chunk needs one stage"
    return tuple(stage for _, stage in homes)


@register_schedule("1f1b")
def one_forward_one_backward(stage: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    forwards = [Action("F", stage, micro) for micro in range(count)]
    backwards = [Action("B", stage, micro) for micro in range(count)]
    return _alternate(forwards, backwards, warm_up=pp - 1 - stage)


@register_schedule("gpipe")
def gpipe(stage: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    return (Action(kind, stage, micro) for kind in ("F", "B") for micro in range(count))


@register_schedule("interleaved", virtual=range(1, 1 << 30))
def interleaved(stage: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    if virtual == 1:
        return one_forward_one_backward(stage, pp, virtual, count)
    rounds = _rounds(pp, count)
    chunks = range(stage, pp * virtual, pp)
    forwards = [Action("F", c, micro) for micros in rounds for c in chunks for micro in micros]
    backwards = [Action("B", c, m) for micros in rounds for c in reversed(chunks) for m in micros]
    longest = max(map(len, rounds))
    return _alternate(forwards, backwards, warm_up=(virtual - 1) * longest + 2 * (pp - 1 - stage))


@register_schedule("zero_bubble")
def zero_bubble(stage: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    """ZB-H1: later stages put off weight gradients, until each holds what 1F1B's first does."""
    for action in one_forward_one_backward(stage, pp, virtual, count):
        if action.kind == "F":
            yield action
            continue
        yield Action("BX", stage, action.micro)
        if action.micro >= stage:
            yield Action("BW", stage, action.micro - stage)
    yield from (Action("BW", stage, micro) for micro in range(max(0, count - stage), count))


def _alternate(forwards: list[Action], backwards: list[Action], warm_up: int) -> Iterator[Action]:
    yield from forwards[:warm_up]
    for index, backward in enumerate(backwards):
        if warm_up + index < len(forwards):
            yield forwards[warm_up + index]
        yield backward


def _rounds(pp: int, count: int) -> list[range]:
    """Near-equal runs of micro-batches. One shorter than `pp` would leave stages idle."""
    rounds = max(1, count // pp)
    return [range(count * i // rounds, count * (i + 1) // rounds) for i in range(rounds)]
