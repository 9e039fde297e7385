"""Pipeline schedules. Each says only in which order one rank computes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple


class Action(NamedTuple):
    """`kind` is F, B (the whole backward), BX (input gradients), BW (weight gradients), SEND_F,
    RECV_F, SEND_B or RECV_B. `chunk` counts all stages, and lives on pipeline rank `chunk % pp`;
    a message carries the local chunk that made it or will use it."""

    kind: str
    chunk: int
    micro: int

    def __str__(self) -> str:
        return f"{self.kind}{self.chunk}.{self.micro}"


RankOrder = Callable[[int, int, int, int], Iterator[Action]]  # rank, pp, virtual, micro-batches


class Schedule(NamedTuple):
    order: RankOrder
    virtual_stages: bool
    trains: bool


SCHEDULES: dict[str, Schedule] = {}
SCHEDULE_NAMES: list[str] = []  # Those that train, and so may stand in a Strategy.


def register_schedule(
    name: str, *, virtual_stages: bool = False, trains: bool = True
) -> Callable[[RankOrder], RankOrder]:
    def register(order: RankOrder) -> RankOrder:
        SCHEDULES[name] = Schedule(order, virtual_stages, trains)
        if trains and name not in SCHEDULE_NAMES:
            SCHEDULE_NAMES.append(name)
        return order

    return register


@register_schedule("1f1b")
def one_forward_one_backward(rank: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    forwards = [Action("F", rank, micro) for micro in range(count)]
    backwards = [Action("B", rank, micro) for micro in range(count)]
    return _alternate(forwards, backwards, warm_up=pp - 1 - rank)


@register_schedule("gpipe")
def gpipe(rank: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    return (Action(kind, rank, micro) for kind in ("F", "B") for micro in range(count))


@register_schedule("interleaved", virtual_stages=True)
def interleaved(rank: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    if virtual == 1:
        return one_forward_one_backward(rank, pp, virtual, count)
    rounds = _rounds(pp, count)
    chunks = range(rank, pp * virtual, pp)
    forwards = [Action("F", c, micro) for micros in rounds for c in chunks for micro in micros]
    backwards = [Action("B", c, m) for micros in rounds for c in reversed(chunks) for m in micros]
    longest = max(map(len, rounds))
    return _alternate(forwards, backwards, warm_up=(virtual - 1) * longest + 2 * (pp - 1 - rank))


@register_schedule("zero_bubble")
def zero_bubble(rank: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    """ZB-H1: later ranks put off weight gradients, until each holds what 1F1B's first rank does."""
    for action in one_forward_one_backward(rank, pp, virtual, count):
        if action.kind == "F":
            yield action
            continue
        yield Action("BX", rank, action.micro)
        if action.micro >= rank:
            yield Action("BW", rank, action.micro - rank)
    yield from (Action("BW", rank, micro) for micro in range(max(0, count - rank), count))


@register_schedule("forward_only", virtual_stages=True, trains=False)
def forward_only(rank: int, pp: int, virtual: int, count: int) -> Iterator[Action]:
    chunks = range(rank, pp * virtual, pp)
    return (Action("F", c, m) for micros in _rounds(pp, count) for c in chunks for m in micros)


def _alternate(forwards: list[Action], backwards: list[Action], warm_up: int) -> Iterator[Action]:
    yield from forwards[:warm_up]
    for index, backward in enumerate(backwards):
        if warm_up + index < len(forwards):
            yield forwards[warm_up + index]
        yield backward


def _rounds(pp: int, count: int) -> list[range]:
    """Near-equal runs of micro-batches. One shorter than `pp` would leave ranks idle."""
    rounds = max(1, count // pp)
    return [range(count * i // rounds, count * (i + 1) // rounds) for i in range(rounds)]
