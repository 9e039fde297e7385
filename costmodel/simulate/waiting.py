"""What a block loses in waiting for the slowest rank."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from autopar.costmodel.hardware.cluster import Cluster


class Crowd(NamedTuple):
    ranks: int
    stages: int
    micro_batches: int


def waiting_s(cluster: Cluster, crowd: Crowd, work_s: float, groups: Sequence[int]) -> float:
    """`groups` has the ranks of each collective that interrupts the work.

    Those meet each time. The others meet only in the end, so just a lasting slowness counts, and
    another stage's only while the pipeline is full.
    """
    if (waiting := cluster.waiting) is None:
        return 0.0
    near = max(groups, default=1)
    in_group, in_stage, in_all = (
        waiting.share(math.inf, ranks) for ranks in (near, crowd.ranks // crowd.stages, crowd.ranks)
    )
    full = (crowd.micro_batches - 1) / (crowd.micro_batches + crowd.stages - 1)
    share = waiting.share(work_s / max(len(groups), 1), near)
    share += max(in_stage - in_group, 0) + full * (in_all - in_stage)
    return len(groups) * waiting.wake_s + share * work_s


def lateness_s(cluster: Cluster, work_s: float) -> float:
    """Of a pipeline's message after so much work. It costs time where the schedule has no slack."""
    waiting = cluster.waiting
    return waiting.wake_s + waiting.share(work_s, 2) * work_s if waiting else 0.0
