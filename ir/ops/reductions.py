"""Ops that work along dims. Only a sum can be split along the dims that it reduces."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ir.graph import Value
from autopar.ir.ops.base import aten, is_traced, named, primitive, rewrite, rule
from autopar.ir.rules import Part, Rule

Dims = Sequence[int] | int | None


def chosen_dims(ndim: int, dims: Dims) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims
    return sorted({dim % ndim for dim in dims or range(ndim)}) if ndim else []


def _reduced(x: Value, dims: Dims, keepdim: bool) -> list[str]:
    names = named(x, chosen_dims(x.ndim, dims))
    return names if keepdim else [name for name in names if name != "_"]


@rule(aten.sum.default, aten.sum.dim_IntList)
def sum_rule(x: Value, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Rule:
    summed = " ".join(f"d{dim}" for dim in chosen_dims(x.ndim, dims))
    if dtype == torch.bool:
        summed = ""
    linear = (0,) if x.dtype.is_floating_point and dtype in (None, torch.float32) else ()
    return Rule(([named(x)], [_reduced(x, dims, keepdim)]), sums=summed, linear=linear)


@primitive
def count_in_bins(x: Tensor, bins: int, low: int, high: int) -> Tensor:
    """`histc` of whole numbers, which torch has only for GPUs."""
    if is_traced(x):
        return x.new_empty(bins)
    flat = x.flatten().long()
    places = ((flat - low) * bins // (high - low)).clamp_(0, bins - 1)
    return x.new_zeros(bins).scatter_add_(0, places, ((flat >= low) & (flat <= high)).to(x.dtype))


@rewrite(aten.histc.default)
def histogram_of_integers(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Any:
    is_whole = not x.is_floating_point() and isinstance(low, int) and isinstance(high, int)
    return count_in_bins(x, bins, low, high) if is_whole and low < high else NotImplemented


@rule(aten.histc.default, count_in_bins)
def histogram(x: Value, bins: int = 100, low: Any = 0, high: Any = 0) -> Rule:
    """Equal bounds stand for those of the data."""
    return Rule(([named(x)], [["_"]]), sums=" ".join(named(x)) if low != high else "")


@rewrite(aten.mean.default, aten.mean.dim)
def mean(x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    dims, count = chosen_dims(x.ndim, dims), 1
    for dim in dims:
        count = count * x.shape[dim]
    dtype = dtype or x.dtype
    wide = torch.float32 if dtype.itemsize < 4 else dtype  # The sum alone could overflow fp16.
    total = x.sum(dims, keepdim, dtype=None if wide == x.dtype else wide)
    return (total / count).to(dtype)


def _spread(op: Any, root: bool, with_mean: bool) -> None:
    """Capture a variance as sums, which split along any dim."""

    @rewrite(op)
    def express(x: Tensor, dims: Dims, correction: Any = None, keepdim: bool = False) -> Any:
        if x.is_complex() or x.ndim == 0:
            return NotImplemented
        dims = chosen_dims(x.ndim, dims)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        centre = mean(wide, dims, True)
        freedom = math.prod(x.shape[dim] for dim in dims) - (
            1 if correction is None else correction
        )
        spread = (wide - centre).square().sum(dims, keepdim) / freedom
        if root:  # As in torch, the gradient at a deviation of zero is zero.
            spread = spread.masked_fill(spread == 0, 1).sqrt().masked_fill(spread == 0, 0)
        spread = spread.to(x.dtype)
        return (spread, centre.reshape(spread.shape).to(x.dtype)) if with_mean else spread


_spread(aten.var.correction, root=False, with_mean=False)
_spread(aten.std.correction, root=True, with_mean=False)
_spread(aten.var_mean.correction, root=False, with_mean=True)
_spread(aten.std_mean.correction, root=True, with_mean=True)


@rule(
    aten.amax.default,
    aten.amin.default,
    aten.argmax.default,
    aten.argmin.default,
    aten.max.dim,
    aten.min.dim,
    aten.any.dim,
    aten.all.dim,
    aten.max.default,
    aten.min.default,
    aten.any.default,
    aten.all.default,
    aten.any.dims,
    aten.all.dims,
    aten.median.dim,
    aten.nansum.default,
    aten.count_nonzero.default,
    aten.count_nonzero.dim_IntList,
    aten.prod.default,
    aten.prod.dim_int,
    aten.logsumexp.default,
)
def reduction(x: Value, dims: Dims = None, keepdim: bool = False, **kwargs: Any) -> Rule:
    return Rule(([named(x, chosen_dims(x.ndim, dims))], [_reduced(x, dims, keepdim)] * 2))


@rule(aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim, aten.kthvalue.default)
def vector_norm(x: Value, order: Any, dims: Dims, keepdim: bool, **kwargs: Any) -> Rule:
    return reduction(x, dims, keepdim)


@rule(
    aten.softmax.int,
    aten.log_softmax.int,
    aten._softmax.default,
    aten._log_softmax.default,
    aten.cumsum.default,
    aten.cumprod.default,
    aten.cummax.default,
    aten.cummin.default,
    aten.logcumsumexp.default,
    aten.glu.default,
    aten.flip.default,
    aten.sort.default,
)
def along(x: Value, dims: Dims, *args: Any, **kwargs: Any) -> Rule:
    names = named(x, chosen_dims(x.ndim, dims))
    return Rule(([names], [names] * 2))


@rule(aten.sort.stable)
def stable_sort(x: Value, dim: int = -1, **kwargs: Any) -> Rule:
    return along(x, dim)


@rule(aten.topk.default, aten.roll.default)
def top_k(x: Value, k: Any, dim: Dims, *args: Any) -> Rule:
    return along(x, dim)


def _triangle(op: Any) -> None:
    def some_rows(part: Part, x: Tensor, diagonal: int) -> Tensor:
        return op(x, diagonal + part.offset)

    rule(op)(lambda *args: Rule("... r _ -> ... r _", linear=(0,), own={"r": some_rows}))


_triangle(aten.tril.default)
_triangle(aten.triu.default)
