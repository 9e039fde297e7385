"""Pipeline schedules as tables of actions, which the executor runs and the simulator times.

Sends and receives are placed here, in the same way for all schedules.
"""

import functools
from collections.abc import Iterator

from autopar.errors import PlanError, did_you_mean
from autopar.ir.plan.schedules import SCHEDULE_NAMES, SCHEDULES, Action

Table = tuple[tuple[Action, ...], ...]
# Typical relative times. They decide where messages go, never whether a table is correct.
_TICKS = {"F": 1, "B": 2, "BX": 1, "BW": 1}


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


def in_dependency_order(order: Table, last: int) -> Iterator[tuple[Action, int]]:
    """Each action after all that it waits for, with the place of the one whose message it needs.

    Places count from 1; 0 stands for no message. `last` is the last chunk.
    """
    pp, count = len(order), 0
    places: dict[tuple[bool, int, int], int] = {}  # By whether it is a forward, chunk and micro.
    done, awake = [0] * pp, set(range(pp))
    while awake:
        rank = awake.pop()
        row = order[rank]
        while done[rank] < len(row):
            kind, chunk, micro = action = row[done[rank]]
            forward = kind == "F"
            step = 1 if forward else -1
            remote = kind != "BW" and 0 <= chunk - step <= last
            sender = places.get((forward, chunk - step, micro)) if remote else 0
            if sender is None:
                break
            done[rank] += 1
            count += 1
            if kind != "BW":
                places[forward, chunk, micro] = count
                awake.add((chunk + step) % pp)
            yield action, sender
    assert done == [len(row) for row in order], "the schedule's ranks wait for each other"


def _end_ticks(order: Table, last: int) -> Iterator[tuple[Action, int]]:
    """When each action ends, if it starts as soon as it can and messages take no time."""
    ends, clocks = [0], [0] * len(order)
    for action, sender in in_dependency_order(order, last):
        rank = action.chunk % len(order)
        clocks[rank] = max(clocks[rank], ends[sender]) + _TICKS[action.kind]
        ends.append(clocks[rank])
        yield action, clocks[rank]
