"""Checks that all ranks are about to do the same thing, before a mismatch can hang them."""

import hashlib
from collections import defaultdict

import torch
import torch.distributed as dist

from autopar.ir.errors import AutoparError
from autopar.runtime.communication import Link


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
