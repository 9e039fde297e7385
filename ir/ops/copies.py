"""Ops that repeat elements or lay them out again: tiles, windows and diagonals."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.errors import CaptureError
from autopar.ir.graph import Value
from autopar.ir.ops.base import aten, named, rewrite, rule
from autopar.ir.rules import Rule


@rewrite(aten.repeat.default)
def repeat(x: Tensor, repeats: Sequence[Any]) -> Tensor:
    """As a broadcast, in which the copies and the original dims are factors of their own."""
    sizes = [1] * (len(repeats) - x.ndim) + list(x.shape)
    spaced = x.reshape([n for size in sizes for n in (1, size)])
    tiled = spaced.expand([n for pair in zip(repeats, sizes) for n in pair])
    return tiled.reshape([count * size for count, size in zip(repeats, sizes)]).clone()


@rewrite(aten.repeat_interleave.self_int)
def repeat_each(x: Tensor, count: Any, dim: int | None, output_size: Any = None) -> Tensor:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.ndim)
    sizes = [*x.shape[: dim + 1], count, *x.shape[dim + 1 :]]
    return x.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1).clone()


def strided_copy(x: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Tensor:
    """`as_strided` by indexing, since a plan rearranges memory."""
    shown = [dim for dim in range(x.ndim) if x.shape[dim] != 1]
    order = sorted(shown, key=lambda dim: -x.stride()[dim])
    in_memory = x.permute([*(dim for dim in range(x.ndim) if dim not in shown), *order])
    last = sum((n - 1) * step for n, step in zip(size, stride)) + (storage_offset or 0)
    is_moved = storage_offset is not None and x.storage_offset() != 0
    if not in_memory.is_contiguous() or is_moved or last >= x.numel():
        raise CaptureError("as_strided reads memory outside its tensor. Use unfold, or slices.")
    inner = sum((n - 1) * step for n, step in zip(size[1:], stride[1:])) + (storage_offset or 0)
    by_rows = bool(size) and size[0] * stride[0] == x.numel() and inner < stride[0]
    first = 1 if by_rows else 0  # Rows that stay apart can still be split.
    places = torch.full((), storage_offset or 0, dtype=torch.int64)
    for length, step in zip(size[first:], stride[first:]):
        places = places[..., None] + torch.arange(length) * step
    flat = in_memory.reshape(*size[:first], -1)
    return flat.index_select(first, places.flatten()).reshape(size)


@rule(aten.unfold.default)
def windows(x: Value, dim: int, size: Any, step: Any) -> Rule:
    return Rule(([named(x, [dim])], [[*named(x, [dim]), "_"]]), linear=(0,))


def _off_diagonal(x: Value, first: int, second: int) -> list[str]:
    return [*(name for name in named(x, [first, second]) if name != "_"), "_"]


@rule(aten.diagonal.default)
def diagonal(x: Value, offset: int, *dims: int) -> Rule:
    return Rule(([named(x, dims)], [_off_diagonal(x, *dims)]), linear=(0,))


@rule(aten.diagonal_scatter.default)
def diagonal_scatter(x: Value, source: Value, offset: int, *dims: int) -> Rule:
    return Rule(([named(x, dims), _off_diagonal(x, *dims)], [named(x, dims)]), linear="all")


@rule(aten.diag_embed.default)
def diagonal_matrix(x: Value, offset: int, *dims: int) -> Rule:
    names = named(x)[:-1]
    for dim in sorted(dim % (x.ndim + 1) for dim in dims):
        names.insert(dim, "_")
    return Rule(([named(x, [-1])], [names]), linear=(0,))
