"""Ops that make a tensor from its shape."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar.ir.ops.base import aten, rewrite, rule
from autopar.ir.rules import Part, Rule


@rule(aten.full.default, aten.rand.default, aten.randn.default)
def filled(size: Any, *args: Any, **kwargs: Any) -> Rule:
    return Rule(" -> ...", shape_arg=0)


@rule(aten.randint.default)
def random_below(high: Any, size: Any, **kwargs: Any) -> Rule:
    return Rule(" -> ...", shape_arg=1)


@rule(aten.randint.low)
def random_between(low: Any, high: Any, size: Any, **kwargs: Any) -> Rule:
    return Rule(" -> ...", shape_arg=2)


def _counting_from_offset(part: Part, end: int, **kwargs: Any) -> Tensor:
    return torch.arange(part.offset, part.offset + part.length, **kwargs)


@rule(aten.arange.default)
def arange(end: Any, **kwargs: Any) -> Rule:
    return Rule(" -> n", own={} if isinstance(end, float) else {"n": _counting_from_offset})


@rewrite(aten.arange.start, aten.arange.start_step)
def arange_from_zero(start: Any, end: Any, step: Any = 1, **kwargs: Any) -> Any:
    plain = isinstance(start, int) and isinstance(step, int) and (start, step) == (0, 1)
    return aten.arange.default(end, **kwargs) if plain else NotImplemented


def _like(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Cut the tie to a tensor that only lends its shape, so that the result can be hoisted."""

    def express(x: Tensor, *args: Any, dtype: Any = None, **kwargs: Any) -> Tensor:
        return make(x.shape, *args, dtype=dtype or x.dtype)

    return express


def _integers_like(x: Tensor, *bounds: Any, dtype: Any = None, **kwargs: Any) -> Tensor:
    arguments: tuple[Any, ...] = (*bounds, x.shape)
    return torch.randint(*arguments, dtype=dtype or x.dtype)


def _new(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def express(x: Tensor, *args: Any, dtype: Any = None, **kwargs: Any) -> Tensor:
        return make(*args, dtype=dtype or x.dtype)

    return express


def _full_of(value: int) -> Callable[..., Tensor]:
    def express(size: Any, dtype: Any = None, **kwargs: Any) -> Tensor:
        return torch.full(size, value, dtype=dtype or torch.get_default_dtype())

    return express


rewrite(aten.zeros.default, aten.empty.memory_format)(_full_of(0))
rewrite(aten.ones.default)(_full_of(1))
rewrite(aten.zeros_like.default, aten.empty_like.default)(_like(torch.zeros))
rewrite(aten.ones_like.default)(_like(torch.ones))
rewrite(aten.full_like.default)(_like(torch.full))
rewrite(aten.rand_like.default)(_like(torch.rand))
rewrite(aten.randn_like.default)(_like(torch.randn))
rewrite(aten.randint_like.default, aten.randint_like.low_dtype)(_integers_like)
rewrite(aten.new_zeros.default, aten.new_empty.default)(_new(torch.zeros))
rewrite(aten.new_ones.default)(_new(torch.ones))
rewrite(aten.new_full.default)(_new(torch.full))


@rewrite(aten.copy.default)
def copy(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        return torch.full(x.shape, source, dtype=x.dtype)
    while source.ndim > x.ndim:
        source = source.squeeze(0)
    return source.to(x.dtype).expand(x.shape).clone()


rewrite(aten.fill.Scalar, aten.fill.Tensor)(copy)
rewrite(aten.zero.default)(torch.zeros_like)
