"""Matrix products and table look-ups: the ops that hold most weights."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from autopar.ir.graph import Value
from autopar.ir.ops.base import Keep, aten, is_traced, primitive, rewrite, rule
from autopar.ir.rules import Part, Rule
from autopar.torch_internals import assert_async


@primitive
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """`weight` is [out, in], or [in, out] if `transposed`; it is cast to the input's dtype."""
    if is_traced(x):
        inner, outer = weight.shape if transposed else reversed(weight.shape)
        if x.shape[-1] == inner and (bias is None or bias.dtype == x.dtype):
            return x.new_empty((*x.shape[:-1], outer))
    return F.linear(x, (weight.t() if transposed else weight).to(x.dtype), bias)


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
