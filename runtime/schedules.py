"""Pipeline schedules as tables of actions, which the executor runs and the simulator times.

A schedule only says in which order one rank computes. Sends and receives are placed here, in the
same way for all of them.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from autopar.ir.errors import PlanError, did_you_mean
from autopar.ir.strategy import SCHEDULE_NAMES


class Action(NamedTuple):
    """`kind` is F, B (the whole backward), BX (input gradients), BW (weight gradients), SEND_F,
    RECV_F, SEND_B or RECV_B. `chunk` counts all stages, and lives on pipeline rank `chunk % pp`;
    a message carries the local chunk that made it or will use it."""

    kind: str
    chunk: int
    micro: int

    def __str__(self) -> str:
        return f"{self.kind}{self.chunk}.{self.micro}"


Table = tuple[tuple[Action, ...], ...]
RankOrder = Callable[[int, int, int, int], Iterator[Action]]  # rank, pp, virtual, micro-batches


class Schedule(NamedTuple):
    order: RankOrder
    virtual_stages: bool
    trains: bool


SCHEDULES: dict[str, Schedule] = {}
# Typical relative times. They decide where messages go, never whether a table is correct.
_TICKS = {"F": 1, "B": 2, "BX": 1, "BW": 1}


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


@functools.lru_cache(maxsize=64)
def compute_order(name: str, pp: int, virtual: int, micro_batches: int) -> Table:
    """Each pipeline rank's compute actions, in order."""
    if name not in SCHEDULES:
        raise PlanError(
            f"unknown pipeline schedule {name!r}.{did_you_mean(name, SCHEDULE_NAMES)} "
            f"There are {', '.join(SCHEDULE_NAMES)}."
        )
    if min(pp, virtual, micro_batches) < 1:
        raise PlanError("a pipeline needs at least one rank, one stage and one micro-batch.")
    schedule = SCHEDULES[name]
    if pp == 1 and schedule.trains:  # With no bubble to fill, the least memory is best.
        steps = [("F", c) for c in range(virtual)] + [("B", c) for c in reversed(range(virtual))]
        return (tuple(Action(*step, micro) for micro in range(micro_batches) for step in steps),)
    if virtual > 1 and not schedule.virtual_stages:
        raise PlanError(
            f"the {name} schedule runs one stage on a rank, not {virtual}. "
            "Set pipeline.schedule=interleaved, or pipeline.virtual_stages=1."
        )
    return tuple(tuple(schedule.order(rank, pp, virtual, micro_batches)) for rank in range(pp))


@functools.lru_cache(maxsize=16)
def action_table(name: str, pp: int, virtual: int, micro_batches: int) -> Table:
    """`compute_order` with the messages between ranks.

    Both ends of a message go where a run with typical times would finish making it. So all ranks
    follow one global order of messages, and cannot deadlock even if each blocks until it is met.
    """
    order = compute_order(name, pp, virtual, micro_batches)
    if pp == 1:
        return order
    last = pp * virtual - 1
    rows: list[list[tuple[tuple[int, ...], Action]]] = [[] for _ in range(pp)]
    for action, end in _end_ticks(order, last):
        kind, chunk, micro = action
        rows[chunk % pp].append(((end, -1), action))
        way, target = ("F", chunk + 1) if kind == "F" else ("B", chunk - 1)
        if kind != "BW" and 0 <= target <= last:
            # At one tick even links go before odd ones, so no transfer waits for a long chain.
            link = min(chunk, target) % pp
            place = (end, link % 2, link, target - chunk)
            rows[chunk % pp].append((place, Action(f"SEND_{way}", chunk, micro)))
            rows[target % pp].append((place, Action(f"RECV_{way}", target, micro)))
    return tuple(tuple(action for _, action in sorted(row)) for row in rows)


def _end_ticks(order: Table, last: int) -> Iterator[tuple[Action, int]]:
    """When each action ends, if it starts as soon as it can and messages take no time."""
    pp = len(order)
    ends: dict[tuple[bool, int, int], int] = {}  # By whether it is a forward, chunk and micro.
    done, clocks, awake = [0] * pp, [0] * pp, set(range(pp))
    while awake:
        rank = awake.pop()
        while done[rank] < len(order[rank]):
            kind, chunk, micro = action = order[rank][done[rank]]
            forward = kind == "F"
            step = 1 if forward else -1
            remote = kind != "BW" and 0 <= chunk - step <= last
            ready = ends.get((forward, chunk - step, micro)) if remote else 0
            if ready is None:
                break
            clocks[rank] = max(clocks[rank], ready) + _TICKS[kind]
            done[rank] += 1
            if kind != "BW":
                ends[forward, chunk, micro] = clocks[rank]
                awake.add((chunk + step) % pp)
            yield action, clocks[rank]
    assert done == [len(row) for row in order], "the schedule's ranks wait for each other"
