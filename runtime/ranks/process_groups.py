"""Makes torch's process groups. They are costly and never freed, so all Engines share them."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist

from autopar.runtime.ranks.process import group_timeout

_MADE: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def split_world(groups: Iterable[Sequence[int]]) -> Any:
    """This rank's process group among disjoint `groups`. Every rank must call it.

    A rank that is in none gets None, or a group of its own, which goes when the others' do.
    """
    rank, wanted = dist.get_rank(), [sorted(ranks) for ranks in groups]
    mine = next((ranks for ranks in wanted if rank in ranks), None)
    if dist.get_backend() == "nccl" and getattr(dist.group.WORLD, "bound_device_id", None):
        # There every new group stops all ranks, so one split makes them all. torch names later
        # groups by how many a rank has, so those that are left out get one too.
        rest = set(range(dist.get_world_size())).difference(*wanted)
        everyone = wanted + [[alone] for alone in sorted(rest)]
        return dist.split_group(split_ranks=everyone, timeout=group_timeout())
    if dist.get_backend() == "fake":  # It has no peers that would need the other groups.
        wanted = [mine] if mine else []
    made_for = [(ranks, dist.new_group(ranks, group_timeout())) for ranks in wanted]
    return next((group for ranks, group in made_for if ranks is mine), None)


def shared_group(groups: Iterable[Sequence[int]], second: bool = False) -> Any:
    """As `split_world`, but made once, and None for the rest. A `second` one has its own stream."""
    key = frozenset(map(frozenset, groups)), second
    if not second and any(len(ranks) == dist.get_world_size() for ranks in key[0]):
        return dist.group.WORLD
    made = _MADE.setdefault(dist.group.WORLD, {})
    if key not in made:
        made[key] = split_world(sorted(map(sorted, key[0])))
    return made[key] if any(dist.get_rank() in ranks for ranks in key[0]) else None
