"""Reading and writing through a boolean mask."""

from typing import Any

import torch
from torch import Tensor

from autopar.ir import selection
from autopar.ir.rules.base import aten, rewrite
from autopar.ir.rules.indexing import Indices, index, index_put, marked


def _masks(indices: Indices) -> list[int]:
    kinds = (torch.bool, torch.uint8)
    return [at for at, ids in enumerate(indices) if ids is not None and ids.dtype in kinds]


def _lone_mask(indices: Indices) -> int | None:
    given = [at for at, ids in enumerate(indices) if ids is not None]
    return given[0] if len(given) == 1 and indices[given[0]].ndim else None


def _as_places(x: Tensor, indices: Indices) -> list[Any]:
    """The indices, with the places that each mask chooses in its stead."""
    places: list[Any] = []
    for at, ids in enumerate(indices):
        if at not in _masks(indices):
            places.append(ids)
        elif x.shape[len(places) : len(places) + ids.ndim] != ids.shape or not ids.ndim:
            raise IndexError(f"a mask of shape {list(ids.shape)} does not fit {list(x.shape)}")
        else:
            places += ids.nonzero().unbind(1)
    return places


@rewrite(aten.index.Tensor, aten._unsafe_index.Tensor)
def read(x: Tensor, indices: Indices) -> Any:
    if not _masks(indices):
        return index(x, marked(x, indices))
    dim = _lone_mask(indices)
    if dim is None or selection.is_counted(indices[dim]):
        return index(x, _as_places(x, indices))
    return selection.chosen_rows(x, dim, indices[dim])


@rewrite(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return read(x, [mask]) if x.ndim else NotImplemented


@rewrite(aten.index_put.default)
def write(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Any:
    if not _masks(indices):
        return index_put(x, marked(x, indices), values, accumulate)
    if (dim := _lone_mask(indices)) is None:
        return index_put(x, _as_places(x, indices), values, accumulate)
    mask = indices[dim]
    trailing = x.ndim - dim - mask.ndim
    if values.ndim > trailing:  # Each chosen place has values of its own.
        if selection.is_counted(mask):
            return index_put(x, _as_places(x, indices), values, accumulate)
        spread = selection.every_row(values, values.ndim - trailing - 1, mask)
        if spread is None:
            return NotImplemented
        values = spread
    mask = mask.bool().reshape(*mask.shape, *[1] * trailing)
    return torch.where(mask, x + values if accumulate else values, x).to(x.dtype)
