"""Cuts a chain of blocks into stages of nearly equal time."""

import bisect
import itertools
from collections.abc import Sequence

from autopar.ir.plan.stages import Cuts


def balanced_cuts(seconds: Sequence[float], stages: int) -> Cuts:
    """The slowest stage is as quick as it can be; within that, cuts fall near equal shares."""
    if stages == 1:
        return ()
    sums, count = [0.0, *itertools.accumulate(seconds)], len(seconds)

    def earliest_starts(limit: float) -> list[int]:
        """Where each stage must start, at the earliest, if all later ones are filled up."""
        starts = [count]
        for _ in range(stages):
            starts.append(bisect.bisect_left(sums, sums[starts[-1]] - limit))
        return starts[:0:-1]

    low = max(max(seconds), sums[-1] / stages) * (1 - 1e-9)
    high = (sums[-1] / stages + max(seconds)) * (1 + 1e-9)
    while high - low > high * 1e-6:
        middle = (low + high) / 2
        low, high = (middle, high) if earliest_starts(middle)[0] else (low, middle)
    cuts, starts = [0], earliest_starts(high)
    for stage in range(1, stages):
        done = sums[cuts[-1]]
        target = sums[-1] * stage / stages
        near = bisect.bisect_left(sums, target)
        near -= near > 0 and target - sums[near - 1] < sums[min(near, count)] - target
        latest = min(
            bisect.bisect_right(sums, done + high * (1 + 1e-9)) - 1, count - stages + stage
        )
        cuts.append(max(min(max(near, starts[stage]), latest), cuts[-1] + 1))
    return tuple(cuts[1:])
