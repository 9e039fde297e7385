"""Element-wise ops. Those that torch tags as pointwise need no entry, unless they are linear."""

from typing import Any

import torch
from torch import Tensor

from autopar.ir.graph import Value, leaves
from autopar.ir.ops.base import Keep, aten, is_traced, primitive, rewrite, rule, traced_value
from autopar.ir.rules import Rule, elementwise


@rule(
    aten.__and__,
    aten.__or__,
    aten.__xor__,
    aten.where.self,
    aten.where.ScalarSelf,
    aten.where.ScalarOther,
    aten.where.Scalar,
    aten.masked_fill,
    aten.floor_divide,
    aten.hardswish,
    aten.hardsigmoid,
    aten.hardtanh,
    aten.relu6,
    aten.elu,
    aten.gelu,
    aten.mish,
    aten.leaky_relu,
    aten.softplus,
    aten.log_sigmoid,
    aten.rsub,
    aten.isclose,
    aten.bernoulli.default,
    aten.bernoulli.p,
    aten.bernoulli.Tensor,
    aten.normal_functional,
    aten.uniform,
    aten.exponential,
    aten.normal.Tensor_Tensor,
    aten.normal.Tensor_float,
    aten.poisson,
    aten._prelu_kernel,
    aten.complex,
    aten.polar,
    aten._conj,
    aten.resolve_conj,
    aten.softshrink,
    aten.hardshrink,
    aten.celu,
    aten.threshold,
)
def untagged(*args: Any, **kwargs: Any) -> Rule:
    return elementwise(sum(isinstance(leaf, Value) for leaf in leaves((args, kwargs))))


@rule(aten.add.Tensor, aten.sub.Tensor)
def add(a: Any, b: Any, alpha: Any = 1) -> Rule:
    if not (isinstance(a, Value) and isinstance(b, Value)) or torch.bool in (a.dtype, b.dtype):
        return elementwise(2)
    floats = [x.dtype for x in (a, b) if x.dtype.is_floating_point]
    adds_counts = len(floats) == 1 and floats[0].itemsize >= 4
    return elementwise(2, linear="all" if a.dtype == b.dtype or adds_counts else ())


@rewrite(aten.add.Tensor, aten.sub.Tensor)
def add_number(a: Any, b: Any, alpha: Any = 1) -> Any:
    """A number joins a loss as a tensor, which a partial sum can take in once."""
    is_loss = isinstance(a, Tensor) and a.ndim == 0 and traced_value(a).requires_grad
    if is_loss and type(b) in (int, float, bool, torch.SymInt, torch.SymFloat):
        return Keep((a, torch.full((), b, dtype=a.dtype)))
    return NotImplemented


@rule(aten.mul.Tensor, aten.mul.Scalar)
def multiply(a: Any, b: Any) -> Rule:
    operands = [x for x in (a, b) if isinstance(x, Value)]
    floats = tuple(i for i, x in enumerate(operands) if x.dtype.is_floating_point)
    return elementwise(2, linear=floats)


@rule(aten.div.Tensor, aten.div.Scalar)
def divide(a: Any, b: Any) -> Rule:
    return elementwise(2, linear=(0,) if isinstance(a, Value) and a.dtype.is_floating_point else ())


@rule(aten.detach.default, aten.neg.default)
def negate(x: Value) -> Rule:
    return elementwise(1, linear=(0,))


@rule(aten.to.dtype)
def cast(x: Value, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Rule:
    # Rounding the parts of a sum loses accuracy, which only a scalar such as a loss can spare.
    floats = x.dtype.is_floating_point and dtype.is_floating_point
    exact = floats and (dtype.itemsize > x.dtype.itemsize or x.ndim == 0)
    return elementwise(1, linear=(0,) if exact else ())


def _cast(x: Tensor, dtype: torch.dtype | None, copy: bool) -> Tensor:
    """Every tensor of a graph lives on the rank's device, so only the dtype matters."""
    if dtype not in (None, x.dtype):
        return aten.to.dtype(x, dtype)
    return x.clone() if copy else x


@rewrite(aten.to.dtype)
def to_dtype(x: Tensor, dtype: Any, non_blocking: bool, copy: bool, memory_format: Any) -> Any:
    if dtype == x.dtype:
        return _cast(x, dtype, copy)
    return Keep((x, dtype, False, False, None))


@rewrite(aten.to.device)
def to_device(x: Tensor, device: Any, dtype: Any, non_blocking: bool, copy: bool, _: Any) -> Tensor:
    return _cast(x, dtype, copy)


@rewrite(aten.to.other, aten.type_as.default)
def to_other(
    x: Tensor, other: Tensor, non_blocking: bool = False, copy: bool = False, *_: Any
) -> Any:
    return _cast(x, other.dtype, copy)


@rewrite(aten.to.dtype_layout)
def to_layout(x: Tensor, dtype: Any = None, copy: bool = False, **kwargs: Any) -> Tensor:
    return _cast(x, dtype, copy)


@rewrite(aten._to_copy.default)
def to_copy(x: Tensor, dtype: Any = None, **kwargs: Any) -> Tensor:
    return _cast(x, dtype, copy=True)


@primitive
def dropout(x: Tensor, p: float) -> Tensor:
    draws = p > 0 and not is_traced(x) and x.numel() > 0
    return torch.native_dropout(x, p, True)[0] if draws else x * 1


dropout.random = lambda x, p: p > 0  # type: ignore[attr-defined]


@rule(dropout)
def dropout_rule(x: Value, p: float) -> Rule:
    return elementwise(1)


@rewrite(aten.dropout.default)
def dropout_if_training(x: Tensor, p: float, train: bool) -> Tensor:
    return dropout(x, p) if train and p > 0 else x


def _certain_for_a_uniform_draw(op: Any, outcome: bool) -> None:
    """Layer drop branches on `torch.rand([]) < p`. At p = 0 there is nothing to decide."""

    @rewrite(op)
    def compare(x: Tensor, bound: Any) -> Any:
        node = traced_value(x).node
        if node and node.op is aten.rand.default and isinstance(bound, int | float) and bound <= 0:
            return torch.full(x.shape, outcome, dtype=torch.bool)
        return NotImplemented


for _op in (aten.lt.Scalar, aten.le.Scalar, aten.gt.Scalar, aten.ge.Scalar):
    _certain_for_a_uniform_draw(_op, _op in (aten.gt.Scalar, aten.ge.Scalar))


@rewrite(aten.view_as_complex.default)
def as_complex(x: Tensor) -> Tensor:
    """The view needs a memory layout, which a graph does not keep."""
    return torch.complex(x[..., 0], x[..., 1])


@rule(aten.view_as_real.default)
def as_real(x: Value) -> Rule:
    return Rule("... -> ... _")
