"""Times a pipeline schedule, and follows each rank's live bytes, from what its actions take."""

import functools
from typing import Any, NamedTuple

import numpy as np

from autopar.costmodel.simulate.tasks import Stretch
from autopar.ir.plan.schedules import Action, Schedule
from autopar.runtime.lower.actions import in_dependency_order

# An action's kind, its chunk, and whether it is special: a forward in the first micro-batch, or a
# backward in the last.
Moment = tuple[str, int, bool]
Stretches = dict[Moment, Stretch]


class Run(NamedTuple):
    """What a schedule comes to on each stage."""

    ends: list[float]
    drained: list[float]  # When its communication stream is done.
    peaks: list[float]


class _Order(NamedTuple):
    """A table's actions, each after those it waits for. Positions count from 1; 0 is the start."""

    actions: list[Action]
    keys: list[Moment]  # The distinct ones.
    key_at: np.ndarray
    link_at: np.ndarray  # The link that an action's message comes over; -1 if it needs none.
    previous: list[int]  # The position of the rank's action before.
    sender: list[int]
    rows: list[np.ndarray]  # Each rank's positions.


@functools.lru_cache(maxsize=256)
def _dependency_order(schedule: Schedule, count: int) -> _Order:
    homes, rows = schedule.homes, [[0] for _ in range(schedule.pp)]
    keys: dict[Moment, int] = {}
    actions, key_at, link_at, previous, senders = [], [], [], [], []
    for action, sender in in_dependency_order(schedule, count):
        kind, chunk, micro = action
        key, row = (kind, chunk, micro == (0 if kind == "F" else count - 1)), rows[homes[chunk]]
        actions.append(action)
        key_at.append(keys.setdefault(key, len(keys)))
        link_at.append(chunk - (kind == "F") if sender else -1)
        previous.append(row[-1])
        senders.append(sender)
        row.append(len(actions))
    positions = [np.array(row[1:]) for row in rows]
    return _Order(
        actions, [*keys], np.array(key_at), np.array(link_at), previous, senders, positions
    )


def run_schedule(
    schedule: Schedule,
    count: int,
    stretches: Stretches,
    message_s: list[float],
    timeline: list[Any] | None = None,
) -> Run:
    order = _dependency_order(schedule, count)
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
            (schedule.homes[action.chunk], *action, max(ends[previous], ends[sender] + delay), end)
            for action, previous, sender, delay, end in zip(
                order.actions, order.previous, order.sender, delays, ends[1:]
            )
        ]
    run = Run([], [], [])
    for positions in order.rows:
        at, drained = order.key_at[positions - 1], 0.0
        for late in np.flatnonzero(tails[at]):
            drained = max(drained, ends[positions[late]]) + float(tails[at[late]])
        growth = growths[at]
        run.ends.append(ends[positions[-1]])
        run.drained.append(drained)
        run.peaks.append(float((growth.cumsum() - growth + peaks[at]).max(initial=0.0)))
    return run


def extrapolate_schedule(
    schedule: Schedule, count: int, stretches: Stretches, message_s: list[float]
) -> Run:
    """Once a pipeline is full, each further round of micro-batches adds the same."""
    run, pp, homes = functools.partial(run_schedule, schedule), schedule.pp, schedule.homes
    short = 2 * pp + count % pp + (pp == 1)
    if count <= 2 * short + pp:
        return run(count, stretches, message_s)
    first, second = (run(n, stretches, message_s) for n in (short, short + pp))
    rounds, busy_s = (count - short - pp) // pp, [0.0] * pp
    for (_, chunk, special), stretch in stretches.items():
        busy_s[homes[chunk]] += 0.0 if special else stretch.seconds
    added_s = rounds * max(max(second.ends) - max(first.ends), pp * max(busy_s))
    peaks = [b + rounds * (b - a) for a, b in zip(first.peaks, second.peaks)]
    return Run(
        [end + added_s for end in second.ends], [end + added_s for end in second.drained], peaks
    )
