"""Times a pipeline schedule, and follows each rank's live bytes, from what its actions take."""

import functools
from typing import Any, NamedTuple

import numpy as np

from autopar.costmodel.simulate.tasks import Stretch
from autopar.ir.plan.schedules import Action
from autopar.runtime.lower.actions import compute_order, in_dependency_order

# An action's kind, its chunk, and whether it is special: a forward in the first micro-batch, or a
# backward in the last.
Key = tuple[str, int, bool]
Stretches = dict[Key, Stretch]


class Run(NamedTuple):
    """What a schedule comes to on each pipeline rank."""

    ends: list[float]
    drained: list[float]  # When its communication stream is done.
    peaks: list[float]


class _Order(NamedTuple):
    """A table's actions, each after those it waits for. Places count from 1; 0 is the start."""

    actions: list[Action]
    keys: list[Key]  # The distinct ones.
    key_at: np.ndarray
    link_at: np.ndarray  # The link that an action's message comes over; -1 if it needs none.
    previous: list[int]  # The place of the rank's action before.
    sender: list[int]
    rows: list[np.ndarray]  # Each rank's places.


@functools.lru_cache(maxsize=256)
def _dependency_order(schedule: str, pp: int, virtual: int, count: int) -> _Order:
    table, last = compute_order(schedule, pp, virtual, count), pp * virtual - 1
    rows = [[0] for _ in table]
    keys: dict[Key, int] = {}
    actions, key_at, link_at, previous, senders = [], [], [], [], []
    for action, sender in in_dependency_order(table, last):
        kind, chunk, micro = action
        key, row = (kind, chunk, micro == (0 if kind == "F" else count - 1)), rows[chunk % pp]
        actions.append(action)
        key_at.append(keys.setdefault(key, len(keys)))
        link_at.append(chunk - (kind == "F") if sender else -1)
        previous.append(row[-1])
        senders.append(sender)
        row.append(len(actions))
    places = [np.array(row[1:]) for row in rows]
    return _Order(actions, [*keys], np.array(key_at), np.array(link_at), previous, senders, places)


def run_schedule(
    schedule: str,
    pp: int,
    virtual: int,
    count: int,
    stretches: Stretches,
    message_s: list[float],
    timeline: list[Any] | None = None,
) -> Run:
    order = _dependency_order(schedule, pp, virtual, count)
    columns = np.array([stretches[key] for key in order.keys], dtype=float).T
    seconds, _, tails, peaks, growths = columns
    lengths = seconds[order.key_at].tolist()
    delays = np.array([*message_s, 0.0])[order.link_at].tolist()
    ends = [0.0]
    for previous, sender, delay, length in zip(order.previous, order.sender, delays, lengths):
        free, arrived = ends[previous], ends[sender] + delay
        ends.append((free if free > arrived else arrived) + length)
    if timeline is not None:
        timeline += [
            (action.chunk % pp, *action, max(ends[previous], ends[sender] + delay), end)
            for action, previous, sender, delay, end in zip(
                order.actions, order.previous, order.sender, delays, ends[1:]
            )
        ]
    run = Run([], [], [])
    for places in order.rows:
        at, drained = order.key_at[places - 1], 0.0
        for late in np.flatnonzero(tails[at]):
            drained = max(drained, ends[places[late]]) + float(tails[at[late]])
        growth = growths[at]
        run.ends.append(ends[places[-1]])
        run.drained.append(drained)
        run.peaks.append(float((growth.cumsum() - growth + peaks[at]).max(initial=0.0)))
    return run


def extrapolate_schedule(
    schedule: str, pp: int, virtual: int, count: int, stretches: Stretches, message_s: list[float]
) -> Run:
    """Once a pipeline is full, each further round of micro-batches adds the same."""
    run = functools.partial(run_schedule, schedule, pp, virtual)
    short = 2 * pp + count % pp + (pp == 1)
    if count <= 2 * short + pp:
        return run(count, stretches, message_s)
    first, second = (run(n, stretches, message_s) for n in (short, short + pp))
    rounds, busy_s = (count - short - pp) // pp, [0.0] * pp
    for (_, chunk, special), stretch in stretches.items():
        busy_s[chunk % pp] += 0.0 if special else stretch.seconds
    added_s = rounds * max(max(second.ends) - max(first.ends), pp * max(busy_s))
    peaks = [b + rounds * (b - a) for a, b in zip(first.peaks, second.peaks)]
    return Run(
        [end + added_s for end in second.ends], [end + added_s for end in second.drained], peaks
    )
