"""Embedding bags."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ir.ops.base import Keep, aten, rewrite
from autopar.ir.ops.indexing import origin
from autopar.torch_internals import statically_known_true

_MEAN, _MAX = 1, 2  # torch's codes for `mode`


def _common_width(ids: Tensor, offsets: Tensor) -> Any:
    """The length of every bag, if torch made the offsets from a matrix of ids."""
    node = origin(offsets)
    if node is None or node.op is not aten.arange.start_step:
        return None
    start, end, step = node.args
    facts = (start == 0, end == ids.shape[0], ids.shape[0] % step == 0)
    return step if all(map(statically_known_true, facts)) else None


@rewrite(aten.embedding_bag.default, aten.embedding_bag.padding_idx)
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    ends_too: bool,
    padding: int | None = None,
) -> Any:
    """As a look-up and a sum, so that the table splits like any embedding."""
    width = None if ends_too else _common_width(ids, offsets)
    even = width is not None
    if by_frequency or (mode == _MAX and not even):
        args = (table, ids, offsets, by_frequency, mode, False, weights, ends_too, padding)
        return Keep(args, aten.embedding_bag.padding_idx)
    ids = ids if width is None else ids.reshape(-1, width)
    padding = None if padding is None else padding % table.shape[0]
    counted = (ids >= 0 if padding is None else ids != padding).unsqueeze(-1)
    rows = F.embedding(ids, table)
    if weights is not None:
        rows = rows * weights.reshape(counted.shape)
    if mode == _MAX:
        best = rows.masked_fill(~counted, -torch.inf).max(1).values
        return best.masked_fill(~counted.any(1), 0), offsets, offsets, offsets

    def per_bag(x: Tensor) -> Tensor:
        if even:
            return x.sum(1)
        bags = torch.searchsorted(offsets, torch.arange(ids.shape[0]), right=True) - 1
        totals = x.new_zeros(offsets.shape[0], x.shape[1]).index_add(0, bags, x)
        return totals[:-1] if ends_too else totals

    total = per_bag(rows if padding is None else rows * counted)
    if mode == _MEAN:
        total = total / per_bag(counted.long()).clamp(min=1)
    return total, offsets, offsets, offsets  # Only backward reads the other three.
