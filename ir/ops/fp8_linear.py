"""`linear`, with all three of its products in fp8."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ir.ops.base import Gradients, gradients, primitive, rule
from autopar.ir.ops.cost import FUNCTION_CALLS, OpCost, Site, Work, prices
from autopar.ir.ops.matmul import linear_rule
from autopar.ir.ops.scaled import Priced, cast_cost, product_cost, scaled_product, to_fp8


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


class _Product(torch.autograd.Function):
    """For a weight that is a tensor, not a handle."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, transposed: bool) -> Tensor:
        ctx.transposed = transposed
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        result = scaled_product(to_fp8(_as_rows(x)), to_fp8(weight, transposed), bias)
        return result.view(*x.shape[:-1], result.shape[1]).detach()  # A model may write to it.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        grads, add = _gradients(grad, needed, None, x, weight, None, ctx.transposed)
        if needed[1]:
            grads[1] = weight.new_empty(weight.shape)
            add(grads[1], True)
        return tuple(map(grads.get, range(4)))


@primitive
def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """From bf16 to bf16. It keeps `x` as it is, which other layers may keep too."""
    return _Product.apply(x, weight, bias, transposed)


rule(fp8_linear)(linear_rule)


@gradients(fp8_linear, weight=1, saves_for_weight=(0,), is_product=True)
def _gradients(
    grad: Tensor,
    needed: Sequence[bool],
    _: None,
    x: Any,
    weight: Tensor,
    __: None,
    transposed: bool,
) -> Gradients:
    rows, grads = _as_rows(grad), {}
    if needed[0]:
        dx = scaled_product(to_fp8(rows), to_fp8(weight, not transposed))
        grads[0] = dx.view(*grad.shape[:-1], dx.shape[1])
    if needed[2]:
        grads[2] = rows.sum(0)

    def add(target: Tensor, fresh: bool) -> None:
        left, right = (_as_rows(x), rows) if transposed else (rows, _as_rows(x))
        product = scaled_product(to_fp8(left, transpose=True), to_fp8(right, transpose=True))
        target.copy_(product) if fresh else target.add_(product)

    return grads, add


def _cast_and_multiply(site: Site, m: int, n: int, k: int, right: torch.dtype) -> Priced:
    first, second = cast_cost(site, m * k), cast_cost(site, n * k, right)
    product = product_cost(site, m, n, k)
    scratch = max(first.scratch, m * k + second.scratch, (m + n) * k + product.scratch)
    return Priced(first.work.plus(second.work).plus(product.work), scratch)


@prices(fp8_linear, probed=False)
def _cost(site: Site, cost: OpCost) -> None:
    x, weight, *bias = site.node.inputs
    m, k, n = math.prod(site.shapes[0][:-1]), site.shapes[0][-1], site.shapes[-1][-1]
    forward, cost.forward_scratch = _cast_and_multiply(site, m, n, k, weight.dtype)
    cost.backward = Work(0, FUNCTION_CALLS)
    cost.forward = forward.plus(cost.backward)
    cost.saved = frozenset([0] * weight.requires_grad + [1] * (not site.direct))
    if x.requires_grad:
        backward, cost.backward_scratch = _cast_and_multiply(site, m, k, n, weight.dtype)
        cost.backward = cost.backward.plus(backward)
    if bias and bias[0].requires_grad:
        cost.backward = cost.backward.plus(site.copies(cost.sizes[-1]))
    if weight.requires_grad:
        work, scratch = _cast_and_multiply(site, n, k, m, x.dtype)
        wide = (site.grad_dtype or weight.dtype).itemsize
        work = work.plus(site.copies(2 * n * k * (1 + wide)))
        cost.backward_scratch = max(cost.backward_scratch, scratch + 2 * n * k)
        if site.direct:
            cost.weight_grad = work
        else:
            cost.backward = cost.backward.plus(work)
