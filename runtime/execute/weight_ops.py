"""Ops that hold a handle to their weight, and write its gradient straight into the bucket.

Computing dW apart from dX is what lets a collective or a pipeline bubble hide it, and holding a
handle rather than a tensor is what lets a gathered weight be freed.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from autopar.ir.ops.matmul import linear, masked_lookup, rows_in_shard
from autopar.ir.rules import Part

Work = Callable[[], None]


class Handle(Protocol):
    data: Tensor
    trained: bool

    def gradient(self) -> tuple[Tensor, bool]:
        """Where the gradient goes, and whether that memory is still unwritten."""


def _add_product(handle: Handle, left: Tensor, right: Tensor) -> None:
    target, fresh = handle.gradient()
    if target.dtype == left.dtype:
        torch.mm(left, right, out=target) if fresh else target.addmm_(left, right)
    else:
        target.copy_(left @ right) if fresh else target.add_(left @ right)


class WeightLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor | None,  # Needs a gradient, so that backward runs even if `x` needs none.
        x: Tensor,
        bias: Tensor | None,
        handle: Handle,
        transposed: bool,
        later: Callable[[Work], None],
        kept: list[Tensor] | None,
    ) -> Tensor:
        ctx.handle, ctx.transposed, ctx.later = handle, transposed, later
        if anchor is not None:
            ctx.save_for_backward(x)
        return kept.pop() if kept else linear.__wrapped__(x, handle.data, bias, transposed)  # type: ignore[attr-defined]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        handle, transposed = ctx.handle, ctx.transposed
        count = grad.shape[:-1].numel()
        rows = grad.reshape(count, grad.shape[-1])
        dx = db = None
        if ctx.needs_input_grad[1]:
            weight = handle.data.to(grad.dtype)
            dx = rows @ (weight.t() if transposed else weight)
            dx = dx.view(*grad.shape[:-1], dx.shape[1])
        if ctx.needs_input_grad[2]:
            db = rows.sum(0)
        if ctx.needs_input_grad[0]:
            (x,) = ctx.saved_tensors
            x = x.detach().reshape(count, x.shape[-1])
            factors = (x.t(), rows) if transposed else (rows.t(), x)
            ctx.later(lambda: _add_product(handle, *factors))
        return None, dx, db, None, None, None, None


class WeightEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor | None,
        ids: Tensor,
        handle: Handle,
        padding: int,
        part: Part | None,
        later: Callable[[Work], None],
    ) -> Tensor:
        ctx.handle, ctx.padding, ctx.part, ctx.later = handle, padding, part, later
        ctx.save_for_backward(ids)
        if part is None:
            return torch.embedding(handle.data, ids)
        return masked_lookup(part, handle.data, ids, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        handle, padding, part = ctx.handle, ctx.padding, ctx.part
        ids = ctx.saved_tensors[0].reshape(-1).long()

        def add_rows() -> None:
            target, fresh = handle.gradient()
            if fresh:
                target.zero_()
            if not target.numel():
                return
            rows, held = rows_in_shard(part, ids) if part else (ids, None)
            if padding >= 0:
                held = ids != padding if held is None else held & (ids != padding)
            source = grad.reshape(len(ids), grad.shape[-1]).to(target.dtype)
            if held is not None:
                source = torch.where(held.unsqueeze(1), source, 0)
            if target.is_cuda:  # index_add_ is not repeatable there.
                target.index_put_((rows,), source, accumulate=True)
            else:
                target.index_add_(0, rows, source)

        ctx.later(add_rows)
        return (None,) * 6
