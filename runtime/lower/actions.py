"""Pipeline schedules as tables of actions, which the executor runs and the simulator times.

Sends and receives are placed here, in the same way for all schedules.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from autopar.ir.plan.schedules import Action, Schedule, Table

# Typical relative times. They decide where messages go, never whether a table is correct.
_TICKS = {"F": 1, "B": 2, "BX": 1, "BW": 1}
KINDS = tuple(_TICKS)
_PLACES = {kind: at for at, kind in enumerate(KINDS)}


@functools.lru_cache(maxsize=16)
def action_table(schedule: Schedule, count: int) -> Table:
    """The schedule's order, with the messages between stages.

    Both ends of a message go where a run with typical times would finish making it. So all stages
    follow one global order of messages, and cannot deadlock even if each blocks until it is met.
    A send to a chunk on the same stage has no receive.
    """
    homes = schedule.homes
    rows: list[list[tuple[tuple[int, ...], Action]]] = [[] for _ in range(schedule.pp)]
    ends, clocks = [0], [0] * schedule.pp  # If actions start at once and messages take no time.
    order = dependencies(schedule, count)
    for place, chunk, micro, _, sender in zip(*(column.tolist() for column in order[:5])):
        action = Action(kind := KINDS[place], chunk, micro)
        end = clocks[homes[chunk]] = max(clocks[homes[chunk]], ends[sender]) + _TICKS[kind]
        ends.append(end)
        rows[homes[chunk]].append(((end, -1), action))
        way, target = ("F", chunk + 1) if kind == "F" else ("B", chunk - 1)
        if kind != "BW" and 0 <= target < len(homes):
            # At one tick even links go before odd ones, so no transfer waits for a long chain.
            link = homes[min(chunk, target)]
            turn = (end, link % 2, link, target - chunk)
            rows[homes[chunk]].append((turn, Action(f"SEND_{way}", chunk, micro)))
            if homes[target] != homes[chunk]:
                rows[homes[target]].append((turn, Action(f"RECV_{way}", target, micro)))
    return tuple(tuple(action for _, action in sorted(row)) for row in rows)


def forwards_of(row: Iterable[Action]) -> list[Action]:
    """With their messages. They keep the table's order, and so cannot deadlock by themselves."""
    return [action for action in row if action.kind.endswith("F")]


class Dependencies(NamedTuple):
    """A schedule's compute actions, each after all that it waits for.

    Actions are numbered from 1, and 0 stands for none.
    """

    kinds: np.ndarray  # Places in KINDS.
    chunks: np.ndarray
    micros: np.ndarray
    previous: np.ndarray  # The stage's action before it.
    senders: np.ndarray  # The action whose message it needs.
    rows: list[np.ndarray]  # Each stage's actions.


def dependencies(schedule: Schedule, count: int) -> Dependencies:
    columns = []
    for stage in range(schedule.pp):
        names, *counts = zip(*schedule.row(stage, count))
        columns.append(np.array([[*map(_PLACES.__getitem__, names)], *counts], dtype=np.int32))
    kinds, chunks, micros = np.concatenate(columns, axis=1)
    starts = np.cumsum([1, *(row.shape[1] for row in columns)]).tolist()
    listed, backward, sends = np.arange(1, starts[-1]), (kinds > 0) * 1, kinds != _PLACES["BW"]
    made = np.zeros((2, len(schedule.homes) + 2, count), dtype=np.int32)
    made[backward[sends], chunks[sends] + 1, micros[sends]] = listed[sends]
    senders = made[backward, chunks + 2 * backward, micros] * sends
    order = np.array(_waiting_order(starts, [0, *senders.tolist()]))
    numbers = np.zeros(starts[-1], dtype=np.int32)
    numbers[order] = listed
    previous = listed - 1
    previous[np.array(starts[:-1]) - 1] = 0
    rows = [numbers[a:b] for a, b in itertools.pairwise(starts)]
    at = order - 1
    return Dependencies(
        kinds[at], chunks[at], micros[at], numbers[previous[at]], numbers[senders[at]], rows
    )


def _waiting_order(starts: list[int], senders: list[int]) -> list[int]:
    """Each stage goes on until it needs a message, and is woken by the action that sends that."""
    order: list[int] = []
    done = [True] + [False] * (len(senders) - 1)
    awake, asleep = list(itertools.pairwise(starts)), dict[int, tuple[int, int]]()
    while awake:
        at, end = awake.pop()
        while at < end and done[senders[at]]:
            done[at] = True
            order.append(at)
            if at in asleep:
                awake.append(asleep.pop(at))
            at += 1
        if at < end:
            asleep[senders[at]] = at, end
    assert not asleep, "the schedule's stages wait for each other"
    return order
