"""Keeps ranks in step: all are about to do the same thing, and all succeed or all raise."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from autopar.ir.errors import AutoparError
from autopar.runtime.communication import Link

T = TypeVar("T")


def agree(link: Link, description: str, way_out: str) -> None:
    """One small all-reduce; only if it shows a difference are the descriptions exchanged."""
    if link.size == 1:
        return
    digest = int.from_bytes(hashlib.blake2b(description.encode(), digest_size=7).digest())
    extremes = torch.tensor([digest, -digest])
    link.all_reduce(extremes, dist.ReduceOp.MAX)()
    if dist.get_backend() == "fake" or extremes.tolist() == [digest, -digest]:
        return
    everyone: list[str] = [""] * link.size
    dist.all_gather_object(everyone, description)
    ranks = defaultdict(list)
    for rank, said in enumerate(everyone):
        ranks[said].append(rank)
    lines = "".join(f"\n  rank {having[0]}: {said}" for said, having in list(ranks.items())[:4])
    raise AutoparError(f"the ranks disagree. {way_out}{lines}")


def _alone() -> bool:
    return dist.get_world_size() == 1 or dist.get_backend() == "fake"


def together(work: Callable[[], T]) -> T:
    """Run `work` on every rank. If it refuses on one, all raise that error, and may go on."""
    if _alone():
        return work()
    failure = None
    try:
        result = work()
    except AutoparError as error:
        failure = error
    failures: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(failures, failure)
    if first := failure or next(filter(None, failures), None):
        raise first
    return result


def from_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 only. All ranks get its result, or its error."""
    if _alone():
        return work()
    result: list[Any] = [together(lambda: work() if dist.get_rank() == 0 else None)]
    dist.broadcast_object_list(result, 0)
    return result[0]


def gather_on_rank_zero(value: T) -> list[T]:
    """Each rank's value on rank 0, and an empty list elsewhere."""
    if _alone():
        return [value]
    values: list[Any] = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
    dist.gather_object(value, values or None, 0)
    return values
