"""A mixture of experts as one op. Tokens travel to their experts, and none is dropped."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopar.ir.graph import Value
from autopar.ir.ops.base import is_traced, primitive, rule
from autopar.ir.ops.cost import (
    OpCost,
    Site,
    Work,
    prices,
)
from autopar.ir.ops.empty import zeros_from
from autopar.ir.placement import portion
from autopar.ir.rules import Exchange, Part, Rule
from autopar.ir.sizes import quotient
from autopar.torch_internals import is_fake

_WAIT_CALLS = 8  # From the end of a wait for a GPU until its next large kernel starts.


@dataclass(frozen=True)
class ExpertForm:
    """How one expert computes: `down(activate(up(x)))`."""

    activate: Callable[[Tensor], Tensor]
    transposed: bool  # The matrices are [in, out].
    splittable: bool  # `activate` works on any columns that are taken alike from each half.
    interleaved: bool = False  # The halves are the even and the odd columns.


def _counts(ids: Tensor, experts: int) -> Tensor:
    """Not `bincount`, for which the host waits twice."""
    return ids.new_zeros(experts).scatter_add_(0, ids, torch.ones_like(ids))


def _read(counts: Tensor, tokens: int) -> Any:
    """The one wait of a layer. A dry run has no routing to read, and assumes it is balanced."""
    if not is_fake(counts):
        return counts.tolist()
    balanced = [portion(tokens, counts.shape[-1], at)[1] for at in range(counts.shape[-1])]
    return balanced if counts.ndim == 1 else [balanced] * len(counts)


def _apply(rows: Tensor, counts: list[int], form: ExpertForm, *matrices: Any) -> Tensor:
    """Run rows that are sorted by expert. Idle experts run too, so all get a gradient."""
    up, down, *biases = (None if m is None else m.to(rows.dtype).unbind() for m in matrices)
    assert up is not None and down is not None
    if not counts:
        return zeros_from(rows.shape, rows, *matrices)
    results = []
    for expert, own in enumerate(rows.split(counts)):
        up_bias, down_bias = (None if bias is None else bias[expert] for bias in biases)
        first, second = (w[expert].t() if form.transposed else w[expert] for w in (up, down))
        hidden = form.activate(torch.nn.functional.linear(own, first, up_bias))
        results.append(torch.nn.functional.linear(hidden, second, down_bias))
    return torch.cat(results)


def _combine(rows: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    per_token = rows.index_select(0, order.argsort()).unflatten(0, weights.shape)
    return (per_token * weights.unsqueeze(-1)).sum(1).to(rows.dtype)


@primitive
def experts(x: Tensor, ids: Tensor, weights: Tensor, form: ExpertForm, *matrices: Any) -> Tensor:
    """Row t is the sum over k of weights[t, k] * expert ids[t, k](x[t]).

    `matrices` are up, down and their biases (or None), each stacked by expert.
    """
    if is_traced(x):
        return torch.empty_like(x)
    order = ids.flatten().argsort(stable=True)
    rows = x.index_select(0, order // ids.shape[1])
    counts = _read(_counts(ids.flatten().long(), len(matrices[0])), ids.numel())
    return _combine(_apply(rows, counts, form, *matrices), order, weights)


def _some_experts(
    part: Part, x: Tensor, ids: Tensor, weights: Tensor, form: ExpertForm, *matrices: Any
) -> Tensor:
    flat = ids.flatten()
    order = flat.argsort(stable=True)
    gathered = part.all_gather(_counts(flat.long(), part.size))
    table = _read(gathered, len(flat))
    mine = table[part.index]
    owners = [portion(part.size, part.ranks, rank) for rank in range(part.ranks)]
    sent = [sum(mine[start : start + length]) for start, length in owners]
    arriving = [counts[part.offset : part.offset + part.length] for counts in table]
    received = [sum(counts) for counts in arriving]
    rows = part.all_to_all(x.index_select(0, order // ids.shape[1]), sent, received)
    # Rows arrive sorted by sender, then by expert.
    expert_of = torch.arange(part.length, device=x.device).repeat(part.ranks)
    repeats = gathered[:, part.offset : part.offset + part.length].flatten()
    by_expert = expert_of.repeat_interleave(repeats, output_size=len(rows)).argsort(stable=True)
    counts = [sum(column) for column in zip(*arriving)]
    rows = _apply(rows.index_select(0, by_expert), counts, form, *matrices)
    rows = part.all_to_all(rows.index_select(0, by_expert.argsort()), received, sent)
    return _combine(rows, order, weights)


def _balanced_traffic(factor: str, ranks: int, x: Any, ids: Any, *rest: Any) -> list[Exchange]:
    rows = Exchange("alltoall", ids.shape[0] * ids.shape[1] * x.shape[1] * x.dtype.itemsize)
    back = rows._replace(backward=True)
    counts = Exchange("allgather", ranks * ranks * rest[1].shape[0] * 8)
    return [counts, rows, rows, back, *([back] if x.requires_grad else [])]


@rule(experts)
def experts_rule(x: Value, ids: Value, weights: Value, form: ExpertForm, *matrices: Any) -> Rule:
    up, down, up_bias, down_bias = matrices
    hidden = down.shape[1 if form.transposed else 2]
    halves = quotient(up.shape[2 if form.transposed else 1], hidden)
    paired = "(f _g)" if form.interleaved else "(_g f)"
    wide, narrow = (paired, "f") if form.splittable and halves else ("_", "_")
    terms = ["t _", "t _", "t _"]
    terms += (
        [f"e _ {wide}", f"e {narrow} _"] if form.transposed else [f"e {wide} _", f"e _ {narrow}"]
    )
    terms += [f"e {wide}"] * (up_bias is not None) + ["e _"] * (down_bias is not None)
    return Rule(
        f"{', '.join(terms)} -> t _",
        sums="f",
        addends=(len(terms) - 1,) if down_bias is not None else (),
        own={"e": _some_experts},
        routes={"e": "t"},
        exchanges=_balanced_traffic,
    )


@prices(experts, probed=False)
def experts_cost(site: Site, cost: OpCost) -> None:
    """With balanced routing, a rank's experts get as many rows as it has tokens times choices."""
    x, _, _, up_weight = site.node.inputs[:4]
    (_, width), (tokens, choices), _, up, down = site.shapes[:5]
    count, rows, size = max(up[0], 1), tokens * choices, x.dtype.itemsize
    wide, hidden = (math.prod(shape[1:]) // width for shape in (up, down))
    each = -(-rows // count)
    routed, inner = rows * width * size, rows * hidden * size
    shuffles = 2 * (up[0] != up_weight.shape[0])
    moves = site.copies(*[2 * routed] * (5 + shuffles), 5 * inner).plus(Work(0, 4 * count + 20))
    both = site.matmul(each, wide, width, x.dtype, count).plus(
        site.matmul(each, width, hidden, x.dtype, count)
    )
    cost.forward, cost.backward = both.plus(moves), both.plus(moves).plus(site.copies(8 * inner))
    if site.cluster.device_type == "cuda":  # The host waits for the routing, and so loses its lead.
        waited = cost.forward.seconds(site.cluster) + _WAIT_CALLS * site.cluster.launch_s
        cost.forward = cost.forward._replace(device_s=waited)
    weights = cost.sizes[3] + cost.sizes[4]
    narrow = weights // up_weight.dtype.itemsize * size if up_weight.dtype != x.dtype else 0
    cost.saved, cost.saved_bytes = (
        frozenset([1, 2]),
        2 * routed + rows * wide * size + 2 * inner + narrow,
    )
    cost.forward_scratch, cost.backward_scratch = 3 * routed, 3 * routed
    if narrow:
        cost.forward = cost.forward.plus(site.copies(weights + narrow))
    if up_weight.requires_grad:
        grads = site.matmul(wide, width, each, x.dtype, count).plus(
            site.matmul(width, hidden, each, x.dtype, count)
        )
        cost.backward = cost.backward.plus(grads).plus(site.copies(2 * weights))
        cost.backward_scratch = max(cost.sizes[3], cost.backward_scratch)
