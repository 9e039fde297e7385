"""Matrix products and table look-ups: the ops that hold most weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ir.graph import Value
from autopar.ir.ops.base import (
    Gradients,
    Keep,
    aten,
    gradients,
    is_traced,
    primitive,
    rewrite,
    rule,
)
from autopar.ir.ops.cost import (
    FUNCTION_CALLS,
    OpCost,
    Site,
    Work,
    prices,
)
from autopar.ir.ops.cpu_product import product
from autopar.ir.rules import Part, Rule
from autopar.torch_internals import assert_async


def _out_by_in(weight: Tensor, transposed: bool, like: Tensor) -> Tensor:
    return (weight.t() if transposed else weight).to(like.dtype)


@primitive
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """`weight` is [out, in], or [in, out] if `transposed`; it is cast to the input's dtype."""
    if is_traced(x):
        inner, outer = weight.shape if transposed else reversed(weight.shape)
        if x.shape[-1] == inner and (bias is None or bias.dtype == x.dtype):
            return x.new_empty((*x.shape[:-1], outer))
    return F.linear(x, _out_by_in(weight, transposed, x), bias)


def unrecorded_linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """Only where no pass records history: a replay must round as the first pass did."""
    return product(x, _out_by_in(weight, transposed, x), bias)


@rule(linear)
def linear_rule(x: Value, weight: Value, bias: Value | None, transposed: bool) -> Rule:
    spec = f"... i, {'i o' if transposed else 'o i'}, o -> ... o"
    return Rule(spec, sums="i", addends=(2,))


@rewrite(aten.linear.default)
def as_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if weight.ndim == 2 and (bias is None or bias.ndim == 1):
        return linear(x, weight, bias, False)
    return x @ weight.t() if bias is None else x @ weight.t() + bias


@rewrite(aten.addmm.default)
def addmm(bias: Tensor, x: Tensor, weight: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if bias.ndim == 1 and bias.shape[0] == weight.shape[1] and beta == alpha == 1:
        return linear(x, weight, bias, True)
    return baddbmm(bias, x, weight, beta, alpha)


@rewrite(aten.baddbmm.default)
def baddbmm(bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    result = a @ b if alpha == 1 else a @ b * alpha
    return result if beta == 0 else result + (bias if beta == 1 else bias * beta)


@rewrite(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def as_matmul(a: Tensor, b: Tensor) -> Any:
    if b.ndim == 2:
        return linear(a, b, None, True)
    return Keep((a, b), aten.matmul.default)


@rule(aten.matmul.default)
def matmul(a: Value, b: Value) -> Rule:
    if a.ndim == 1 or b.ndim == 1:
        spec = "... k, k -> ..." if b.ndim == 1 else "k, ... k n -> ... n"
    else:
        spec = "... m k, ... k n -> ... m n"
    # A contraction that broadcasts does not exist, so k is a true sum.
    return Rule(spec, sums="k")


@rule(aten.einsum.default)
def einsum(equation: str, tensors: Sequence[Value], path: Any = None) -> Rule:
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    letters = sorted(set(left) - {",", "."})
    if not arrow:
        right = "." * ("." in left) + "".join(c for c in letters if left.count(c) == 1)
    terms = [[c.replace(".", "...") for c in operand] for operand in (*left.split(","), right)]
    return Rule((terms[:-1], terms[-1:]), sums=" ".join(c for c in letters if c not in right))


@rewrite(aten.einsum.default)
def einsum_in_one_dtype(equation: str, tensors: Sequence[Tensor], path: Any = None) -> Any:
    """Autocast on a CPU leaves einsum alone, and casts only the products inside it."""
    dtype = min((tensor.dtype for tensor in tensors), key=lambda dtype: dtype.itemsize)
    if dtype.itemsize != 2 or not dtype.is_floating_point:
        return NotImplemented
    return Keep((equation, [tensor.to(dtype) for tensor in tensors]))


@rule(aten.cdist.default)
def distances(a: Value, b: Value, *settings: Any) -> Rule:
    return Rule("... m _, ... n _ -> ... m n")


def rows_in_shard(part: Part, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each id's row in this shard of a table, and whether the shard holds it."""
    assert_async(((ids >= 0) & (ids < part.size)).all(), "an index is out of range")
    rows = ids - part.offset
    held = (rows >= 0) & (rows < part.length)
    return rows * held, held


def masked_lookup(part: Part, table: Tensor, ids: Tensor, padding: int, *args: Any) -> Tensor:
    rows, held = rows_in_shard(part, ids)
    if part.length == 0:
        table = F.pad(table, (0, 0, 0, 1))
    padding -= part.offset
    found = F.embedding(rows, table, padding if 0 <= padding < part.length else None)
    return found.masked_fill_(~held.unsqueeze(-1), 0)


@rule(aten.embedding.default)
def embedding(table: Value, ids: Value, padding: int, by_frequency: bool, sparse: bool) -> Rule:
    if by_frequency:  # The gradient then depends on the counts in the whole batch.
        return Rule(([["_", "d"], ["_"] * ids.ndim], [["_"] * ids.ndim + ["d"]]))
    # Splitting v leaves zeros for ids outside the shard, so the output is a partial sum.
    return Rule("v d, ... -> ... d", sums="v", own={"v": masked_lookup})


@rewrite(aten.embedding.default)
def dense_embedding(table: Tensor, ids: Tensor, padding: int, by_frequency: bool, _: bool) -> Any:
    return Keep((table, ids, padding, by_frequency, False))


def _add_dx(total: Tensor, grad: Tensor, _: Any, weight: Tensor, __: Any, transposed: bool) -> None:
    rows = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1])
    cast = _out_by_in(weight, transposed, grad)
    total.view(len(rows), cast.shape[1]).addmm_(rows, cast)


@gradients(
    linear,
    weight=1,
    saves_for_weight=(0,),
    is_product=True,
    adds_input_grad=_add_dx,
    forward=unrecorded_linear,
)
def linear_gradients(
    grad: Tensor,
    needed: Sequence[bool],
    _: None,
    x: Any,
    weight: Tensor,
    __: None,
    transposed: bool,
) -> Gradients:
    rows, grads = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1]), {}
    if needed[0]:
        dx = unrecorded_linear(rows, weight, None, not transposed)
        grads[0] = dx.view(*grad.shape[:-1], dx.shape[1])
    if needed[2]:
        grads[2] = rows.sum(0)
    x = x.reshape(len(rows), x.shape[-1]) if needed[1] else None

    def add(target: Tensor, fresh: bool) -> None:
        add_product(target, fresh, *((x.t(), rows) if transposed else (rows.t(), x)))

    return grads, add


def add_product(target: Tensor, fresh: bool, left: Tensor, right: Tensor) -> None:
    """`fresh`: the target holds nothing yet."""
    if target.dtype == left.dtype:
        torch.mm(left, right, out=target) if fresh else target.addmm_(left, right)
    else:
        target.copy_(left @ right) if fresh else target.add_(left @ right)


@gradients(aten.embedding.default, weight=0, saves_for_weight=(1,), unless=lambda *args: args[3])
def embedding_gradients(
    grad: Tensor, needed: Any, part: Part | None, _: Tensor, ids: Tensor, padding: int, *args: Any
) -> Gradients:
    ids = ids.reshape(-1).long()

    def add_rows(target: Tensor, fresh: bool) -> None:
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

    return {}, add_rows


@prices(linear)
def linear_cost(site: Site, cost: OpCost) -> None:
    x, weight, *bias = site.node.inputs
    m, k, n = math.prod(site.shapes[0][:-1]), site.shapes[0][-1], site.shapes[-1][-1]
    narrow = n * k * x.dtype.itemsize
    cast = site.copies(cost.sizes[1] + narrow) if weight.dtype != x.dtype else Work()
    overhead = Work(0, FUNCTION_CALLS)
    cost.forward, cost.backward = site.matmul(m, n, k, x.dtype).plus(cast).plus(overhead), overhead
    cost.forward_scratch = cost.backward_scratch = narrow if cast.calls else 0
    cost.saved = frozenset([0] * weight.requires_grad + [1] * (not site.direct))
    cost.saved_bytes = 0
    if x.requires_grad:
        cost.backward = cost.backward.plus(site.matmul(m, k, n, x.dtype)).plus(cast)
    if bias and bias[0].requires_grad:
        cost.backward = cost.backward.plus(site.copies(cost.sizes[-1]))
    if weight.requires_grad:
        cost.weight_grad = site.matmul(n, k, m, x.dtype)
        wide = site.grad_dtype or weight.dtype
        if wide != x.dtype:
            cost.weight_grad = cost.weight_grad.plus(
                site.copies(narrow + 2 * n * k * wide.itemsize)
            )
            cost.backward_scratch = narrow
        if not site.direct:
            cost.backward, cost.weight_grad = cost.backward.plus(cost.weight_grad), Work()


@prices(aten.embedding.default)
def embedding_cost(site: Site, cost: OpCost) -> None:
    table, rows = site.node.inputs[0], cost.sizes[-1]
    masked = site.shapes[0][0] != table.shape[0]
    cost.forward = site.copies(*[2 * rows] * (1 + masked)).plus(
        Work(0, FUNCTION_CALLS + 8 * masked)
    )
    cost.forward_scratch, cost.backward_scratch, cost.backward = 0, rows * masked, Work()
    if table.requires_grad and site.direct:
        cost.weight_grad = site.copies(*[3 * rows] * (1 + masked)).plus(Work(0, FUNCTION_CALLS))
    elif table.requires_grad:
        cost.backward = site.copies(cost.sizes[0], 3 * rows)
