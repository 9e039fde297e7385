"""Times a pipeline schedule, and follows each rank's live bytes, from what its actions take."""

import functools
from typing import Any, NamedTuple

import numpy as np

from autopar.costmodel.simulate.tasks import Stretch
from autopar.ir.plan.schedules import Schedule
from autopar.runtime.lower.actions import KINDS, Dependencies, dependencies

# A Stretch for each chunk, place in KINDS, and whether the action is special: a forward in the
# first micro-batch, or a backward in the last.
Stretches = np.ndarray


class Run(NamedTuple):
    """What a schedule comes to on each stage."""

    ends: list[float]
    drained: list[float]  # When its communication stream is done.
    peaks: list[float]
    usual_peaks: list[float]  # Outside the special actions, whose peaks do not grow with the count.


@functools.lru_cache(maxsize=64)
def _ordered(schedule: Schedule, count: int) -> tuple[Dependencies, np.ndarray, np.ndarray]:
    """Also each action's place among the Stretches, and the link of its message, or -1."""
    order = dependencies(schedule, count)
    is_forward = order.kinds == 0
    special = order.micros == np.where(is_forward, 0, count - 1)
    moments = (order.chunks * len(KINDS) + order.kinds) * 2 + special
    return order, moments, np.where(order.senders, order.chunks - is_forward, -1)


def run_schedule(
    schedule: Schedule,
    count: int,
    stretches: Stretches,
    message_s: list[float],
    starts: list[float],
    timeline: list[Any] | None = None,
) -> Run:
    order, moments, links = _ordered(schedule, count)
    seconds, _, tails, peaks, growths = stretches.reshape(-1, len(Stretch._fields)).T
    previous = order.previous.copy()
    previous[[row[0] - 1 for row in order.rows]] = np.arange(-len(starts), 0)
    columns = (previous, order.senders, np.array([*message_s, 0.0])[links], seconds[moments])
    ends, at = [0.0] * (len(previous) + 1) + starts, 0
    for before, sender, delay, length in zip(*(column.tolist() for column in columns)):
        free, arrived, at = ends[before], ends[sender] + delay, at + 1
        ends[at] = (free if free > arrived else arrived) + length
    if timeline is not None:
        every = np.array(ends)
        begins = np.maximum(every[previous], every[order.senders] + columns[2])
        stages, kinds = np.array(schedule.homes)[order.chunks], np.array(KINDS)[order.kinds]
        fields = (stages, kinds, order.chunks, order.micros, begins, every[1 : at + 1])
        timeline += zip(*(field.tolist() for field in fields))
    run = Run([], [], [], [])
    for row in order.rows:
        own, drained = moments[row - 1], 0.0
        late = np.flatnonzero(tails[own])
        for action, tail_s in zip(row[late].tolist(), tails[own[late]].tolist()):
            drained = max(drained, ends[action]) + tail_s
        growth = growths[own]
        run.ends.append(ends[row[-1]])
        run.drained.append(drained)
        live = growth.cumsum() - growth + peaks[own]
        run.peaks.append(float(live.max(initial=0.0)))
        run.usual_peaks.append(float(live[own % 2 == 0].max(initial=0.0)))
    return run


def extrapolate_schedule(
    schedule: Schedule,
    count: int,
    stretches: Stretches,
    message_s: list[float],
    starts: list[float],
    timeline: list[Any] | None = None,
) -> Run:
    """Once a pipeline is full, each further round of micro-batches adds the same.

    The timeline may then lack those rounds. `starts` is when each stage is free to begin.
    """
    pp, homes = schedule.pp, schedule.homes

    def run(count: int, timeline: list[Any] | None = None) -> Run:
        return run_schedule(schedule, count, stretches, message_s, starts, timeline)

    # Several chunks on a stage take longer to settle.
    short = (2 if schedule.virtual == 1 else 3) * pp + count % pp + (pp == 1)
    if count <= 2 * short + pp:
        return run(count, timeline)
    events: list[Any] | None = None if timeline is None else []
    first, second = run(short), run(short + pp, events)
    rounds, busy_s = (count - short - pp) // pp, np.bincount(homes, stretches[:, :, 0, 0].sum(1))
    added_s = rounds * max(max(second.ends) - max(first.ends), pp * float(busy_s.max()))
    usual = [b + rounds * (b - a) for a, b in zip(first.usual_peaks, second.usual_peaks)]
    if timeline is not None and events is not None:
        if usual != second.usual_peaks:  # It never gets full.
            return run(count, timeline)
        timeline += [
            (*event[:3], event[3] + rounds * pp, event[4] + added_s, event[5] + added_s)
            if event[3] >= short // 2 + pp // 2
            else event
            for event in events
        ]
    return Run(
        [end + added_s for end in second.ends],
        [end + added_s for end in second.drained],
        [*map(max, second.peaks, usual)],
        usual,
    )
