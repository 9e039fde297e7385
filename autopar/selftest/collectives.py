"""Runs each collective that plans use on numbers whose result every rank knows."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.errors import CheckFailed
from autopar.runtime.ranks.agreement import together
from autopar.runtime.ranks.links import Link, world_link
from autopar.runtime.ranks.process import start_process_group

_ELEMENTS = 1 << 18
# Gives what a rank got and what it should have, from the link and each rank's rows.
Trial = Callable[[Link, Callable[[int], Tensor]], tuple[Tensor, Tensor]]


class WrongNumbers(CheckFailed):
    """A collective ended on all ranks, but not with its result."""


def _total(link: Link, rows_of: Callable[[int], Tensor]) -> Tensor:
    return sum(map(rows_of, range(1, link.size)), rows_of(0))


def _broadcast(link: Link, rows_of: Callable[[int], Tensor]) -> tuple[Tensor, Tensor]:
    rows = rows_of(link.index)
    # A link of one rank skips this and the next, which would leave NCCL untried.
    link.broadcast(rows, link.size - 1) if link.size > 1 else dist.broadcast(rows, 0)
    return rows, rows_of(link.size - 1)


def _all_reduce(link: Link, rows_of: Callable[[int], Tensor]) -> tuple[Tensor, Tensor]:
    rows = rows_of(link.index)
    link.all_reduce(rows)() if link.size > 1 else dist.all_reduce(rows)
    return rows, _total(link, rows_of)


def _all_gather(link: Link, rows_of: Callable[[int], Tensor]) -> tuple[Tensor, Tensor]:
    rows = rows_of(link.index)
    link.all_gather(rows, rows[link.index])()
    return rows, torch.stack([rows_of(rank)[rank].clone() for rank in range(link.size)])


def _reduce_scatter(link: Link, rows_of: Callable[[int], Tensor]) -> tuple[Tensor, Tensor]:
    rows = rows_of(link.index)
    link.reduce_scatter(rows[link.index], rows)()
    return rows[link.index], _total(link, rows_of)[link.index]


def _all_to_all(link: Link, rows_of: Callable[[int], Tensor]) -> tuple[Tensor, Tensor]:
    rows = link.all_to_all(rows_of(link.index), [1] * link.size, [1] * link.size)
    return rows, torch.stack([rows_of(rank)[link.index].clone() for rank in range(link.size)])


def _send(link: Link, rows_of: Callable[[int], Tensor]) -> tuple[Tensor, Tensor]:
    """Along the ranks, as a pipeline does."""
    rows, at = rows_of(link.index), link.index
    for parity in (0, 1):
        if at % 2 == parity and at + 1 < link.size:
            link.send([rows_of(at)], at + 1)()
        elif at % 2 != parity and at > 0:
            link.receive([rows], at - 1)()
    return rows, rows_of(max(at - 1, 0))


# Broadcast comes first, since ranks need it to tell each other what they found.
TRIALS: dict[str, Trial] = {
    "broadcast": _broadcast,
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "send": _send,
}


def check_collective(name: str) -> dict[str, object]:
    device = start_process_group()
    link = world_link(device)
    places = torch.arange(link.size * max(_ELEMENTS // link.size, 1), device=device)

    def rows_of(rank: int) -> Tensor:  # Small whole numbers, whose sums are exact in any order.
        return ((places * (2 * rank + 1) + rank) % 251).float().view(link.size, -1)

    got, expected = TRIALS[name](link, rows_of)

    def compare() -> None:
        if wrong := int((got != expected).sum()):
            raise WrongNumbers(f"rank {link.index} got {wrong:,} wrong numbers of {got.numel():,}.")

    together(compare)
    return {}
