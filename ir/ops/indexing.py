"""Reading and writing by index. The indexed dim stays whole; the indices' own dims can be split."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ir.graph import Node, Value
from autopar.ir.ops.base import aten, named, primitive, rewrite, rule, traced_value
from autopar.ir.rules import Rule
from autopar.torch_internals import statically_known_true

# One for each leading dim: a tensor, None for the whole dim, or a number n for the dim's own
# positions, laid along the n-th dim from the right of the broadcast indices. That is how
# `x[arange(len(x)), ids]` holds for any part of the rows.
Indices = Sequence[Any]
_KEEPS_ORDER = (aten.reshape.default, aten.alias.default, aten.clone.default, aten.to.dtype)


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


def origin(tensor: Tensor) -> Node | None:
    """The node that made a tensor's elements, seen through what only reshapes them."""
    node = traced_value(tensor).node
    while node and (
        node.op in _KEEPS_ORDER
        or (node.op is aten.add.Tensor and isinstance(node.args[1], int) and node.args[1] == 0)
    ):
        node = node.args[0].node
    return node


def marked(x: Tensor, indices: Indices) -> list[Any]:
    """The indices, with a number for each that only counts its dim's positions."""
    found = list(indices)
    for dim, index in enumerate(indices):
        node = None if index is None else origin(index)
        if node is None or node.op is not aten.arange.default:
            continue
        long = [at for at, size in enumerate(index.shape) if not _is_one(size)]
        if len(long) == 1 and statically_known_true(index.shape[long[0]] == x.shape[dim]):
            found[dim] = index.ndim - long[0]
    # A number stands for no dim to its left, so keep the tensors if only they have those.
    return found if _depth(found) == _depth(indices) else list(indices)


def _depth(indices: Indices) -> int:
    return max(i if isinstance(i, int) else i.ndim for i in indices if i is not None)


def _spelt_out(x: Tensor, indices: Indices) -> list[Tensor | None]:
    return [
        torch.arange(size, device=x.device).reshape(size, *[1] * (index - 1))
        if isinstance(index, int)
        else index
        for size, index in zip(x.shape, indices)
    ]


def _terms(x: Value, indices: Indices) -> tuple[list[str], list[list[str]], list[str]]:
    """The factors of `x`, of each index that is a tensor, and of `x[indices]`."""
    own = named(x)
    indexed = [dim for dim, index in enumerate(indices) if index is not None]
    for dim in indexed:
        own[dim] = f"i{indices[dim]}" if isinstance(indices[dim], int) else "_"
    picked = [f"i{n}" for n in range(_depth(indices), 0, -1)]
    rest = [name for dim, name in enumerate(own) if dim not in indexed]
    at = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    tensors = [picked[len(picked) - i.ndim :] for i in indices if isinstance(i, Value)]
    return own, tensors, [*rest[:at], *picked, *rest[at:]]


@primitive
def index(x: Tensor, indices: Indices) -> Tensor:
    return aten.index(x, _spelt_out(x, indices))


@rule(index)
def index_rule(x: Value, indices: Indices) -> Rule:
    own, tensors, result = _terms(x, indices)
    return Rule(([own, *tensors], [result]), linear=(0,))


@primitive
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    return aten.index_put(x, _spelt_out(x, indices), values, accumulate)


@rule(index_put)
def index_put_rule(x: Value, indices: Indices, values: Value, accumulate: bool) -> Rule:
    own, tensors, target = _terms(x, indices)
    written = (["_"] * values.ndim + target)[len(target) :]
    adds = accumulate and x.dtype != torch.bool
    sums = " ".join(name for name in target if adds and name not in own)
    return Rule(([own, *tensors, written], [own]), sums=sums, addends=(0,))


def _with(names: Sequence[str], dim: int, name: str) -> list[str]:
    return [name if at == dim % len(names) else old for at, old in enumerate(names)]


@rule(aten.index_select.default)
def index_select(x: Value, dim: int, ids: Value) -> Rule:
    own = named(x, [dim])
    return Rule(([own, ["n"] * ids.ndim], [_with(own, dim, "n" if ids.ndim else "_")]), linear=(0,))


@rule(aten.index_fill.int_Scalar)
def index_fill(x: Value, dim: int, ids: Value, value: Any) -> Rule:
    return Rule(([named(x, [dim]), ["_"] * ids.ndim], [named(x, [dim])]))


@rule(aten.index_copy.default)
def index_copy(x: Value, dim: int, ids: Value, source: Value, sums: str = "") -> Rule:
    own = named(x, [dim])
    return Rule(([own, ["n"] * ids.ndim, _with(own, dim, "n")], [own]), sums=sums, addends=(0,))


@rule(aten.index_add.default)
def index_add(x: Value, dim: int, ids: Value, source: Value, alpha: Any = 1) -> Rule:
    return index_copy(x, dim, ids, source, "" if x.dtype == torch.bool else "n")


def _alike(dim: int, x: Value, *others: Value) -> list[str]:
    """Indices may be smaller than the tensor, and do not broadcast: such dims stay whole."""
    unequal = [at for at in range(x.ndim) if any(v.shape[at] != x.shape[at] for v in others)]
    return named(x, [dim, *unequal])


@rule(aten.gather.default)
def gather(x: Value, dim: int, ids: Value, sparse_grad: bool = False) -> Rule | None:
    if x.ndim != ids.ndim:
        return None
    own = _alike(dim, x, ids)
    return Rule(([own, _with(own, dim, "n")], [_with(own, dim, "n")]), linear=(0,))


@rule(
    aten.scatter.value,
    aten.scatter.src,
    aten.scatter.reduce,
    aten.scatter.value_reduce,
    aten.scatter_reduce.two,
)
def scatter(x: Value, dim: int, ids: Value, source: Any, *args: Any, **kwargs: Any) -> Rule | None:
    tensors = [value for value in (ids, source) if isinstance(value, Value)]
    if any(value.ndim != x.ndim for value in tensors):
        return None
    own = _alike(dim, x, *tensors)
    return Rule(([own] * 3, [own]))


@rule(aten.scatter_add.default)
def scatter_add(x: Value, dim: int, ids: Value, source: Value) -> Rule | None:
    if ids.shape != source.shape or ids.ndim != x.ndim or x.dtype == torch.bool:
        return scatter(x, dim, ids, source)
    own = _alike(dim, x, ids)
    return Rule(([own, *[_with(own, dim, "n")] * 2], [own]), sums="n", addends=(0,))


@rewrite(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    """As a look-up, which splits by rows. That is how images get into a text's embeddings."""
    shapes_suit = x.ndim == mask.ndim == 3 and x.shape[:2] == mask.shape[:2]
    if not shapes_suit or not traced_value(mask).hoisted or x.dtype != source.dtype:
        return NotImplemented
    rows, length, width = x.shape
    made = origin(mask)
    is_spread = made and made.op is aten.expand.default and made.inputs[0].shape[-1:] == (1,)
    is_spread = is_spread and made.outputs[0].shape == traced_value(mask).shape  # type: ignore[union-attr]
    in_vectors = source.ndim > 1 and statically_known_true(source.shape[-1] == width)
    if not (_is_one(mask.shape[2]) or is_spread) or not in_vectors or not source.numel():
        return NotImplemented
    chosen, count = mask[:, :, 0], source.numel() // width
    # The places that keep `x` read too. They take turns, so that no row's gradient is a hot spot.
    unused = torch.arange(length, device=x.device)
    if statically_known_true(count % rows == 0) and (chosen.sum(1) == count // rows).all():
        places = torch.where(chosen, chosen.cumsum(1) - 1, unused % (count // rows))
        own = torch.arange(rows, device=x.device).unsqueeze(1)
        found = source.reshape(rows, count // rows, width)[own, places]
    else:
        places = chosen.flatten().cumsum(0).reshape(rows, length) - 1
        found = source.reshape(count, width)[torch.where(chosen, places, unused % count)]
    return torch.where(chosen.unsqueeze(2), found, x)


@rule(aten.one_hot.default)
def one_hot(ids: Value, classes: Any) -> Rule:
    return Rule("... -> ... _")


@rewrite(aten.one_hot.default)
def one_hot_of_known_width(ids: Tensor, classes: Any) -> Any:
    if isinstance(classes, int) and classes < 0:
        return aten.one_hot.default(ids, int(ids.max()) + 1)
    return NotImplemented


@rule(aten.bucketize.Tensor, aten.isin.Tensor_Tensor)
def look_up_each(x: Value, table: Value, **kwargs: Any) -> Rule:
    return Rule(([named(x), ["_"] * table.ndim], [named(x)]))


@rule(aten.searchsorted.Tensor)
def search_sorted(table: Value, x: Value, **kwargs: Any) -> Rule:
    return Rule("... _, ... n, ... _ -> ... n")
