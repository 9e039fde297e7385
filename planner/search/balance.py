"""Cuts a chain of blocks into chunks of nearly equal time."""

import bisect
import itertools
from collections.abc import Sequence

from autopar.ir.plan.cuts import Cuts


def balanced_cuts(seconds: Sequence[float], chunks: int) -> Cuts:
    """The slowest chunk is as quick as it can be; within that, cuts fall near equal shares."""
    if chunks == 1:
        return ()
    sums, count = [0.0, *itertools.accumulate(seconds)], len(seconds)

    def earliest_starts(limit: float) -> list[int]:
        """Where each chunk must start, at the earliest, if all later ones are filled up."""
        starts = [count]
        for _ in range(chunks):
            starts.append(bisect.bisect_left(sums, sums[starts[-1]] - limit))
        return starts[:0:-1]

    low = max(max(seconds), sums[-1] / chunks) * (1 - 1e-9)
    high = (sums[-1] / chunks + max(seconds)) * (1 + 1e-9)
    while high - low > high * 1e-6:
        middle = (low + high) / 2
        low, high = (middle, high) if earliest_starts(middle)[0] else (low, middle)
    cuts, starts = [0], earliest_starts(high)
    for chunk in range(1, chunks):
        done = sums[cuts[-1]]
        target = sums[-1] * chunk / chunks
        near = bisect.bisect_left(sums, target)
        near -= near > 0 and target - sums[near - 1] < sums[min(near, count)] - target
        latest = min(
            bisect.bisect_right(sums, done + high * (1 + 1e-9)) - 1, count - chunks + chunk
        )
        cuts.append(max(min(max(near, starts[chunk]), latest), cuts[-1] + 1))
    return tuple(cuts[1:])
