"""An output layer and its softmax, in chunks of rows, so that the logits are never whole.

What a loss needs of a row is three numbers: the log of its sum of exponentials, its label's
log-probability, and the sum of its logits. Backward then computes each chunk's logits again. But a
loss that only adds up rows has its gradients, up to a factor, while the chunk is at hand.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.ir.graph import Node, Value
from autopar.ir.ops.base import primitive, rule
from autopar.ir.ops.cost import FUNCTION_CALLS, OpCost, Site, Work, prices
from autopar.ir.ops.losses import label_columns, softmax_of
from autopar.ir.ops.matmul import add_product, unrecorded_linear
from autopar.ir.rules import Exchange, Part, Rule, elementwise

# Fewer rows would not keep a matmul busy, and more would save little time.
_FEWEST_ROWS, _MOST_ROWS = 256, 2048
_USUAL_CHUNKS = 8  # Up to this many may add up in the input's own precision.
_CALLS_IN_A_CHUNK = 40


class Operand(NamedTuple):
    """In a Recipe: one of its inputs, or counting on from those, an earlier step's result."""

    place: int


@dataclass(frozen=True)
class Recipe:
    """Element-wise ops, each with its arguments. The last has the result."""

    steps: tuple[tuple[Any, tuple[Any, ...], dict[str, Any]], ...] = ()

    def __call__(self, *inputs: Tensor) -> Tensor:
        known = list(inputs)
        for op, args, kwargs in self.steps:
            given = [known[x.place] if isinstance(x, Operand) else x for x in args]
            known.append(op(*given, **kwargs))
        return known[-1]

    def __hash__(self) -> int:
        return len(self.steps)


@dataclass(frozen=True)
class Head:
    transposed: bool  # As for `linear`.
    ignored: int | None
    on_logits: Recipe  # As a soft cap or a temperature.
    sums_logits: bool
    on_rows: Recipe | None = None  # From the three numbers and the terms, to what is added up.


def chunk_count(rows: int) -> int:
    return max(min(rows // _FEWEST_ROWS, _USUAL_CHUNKS), -(-rows // _MOST_ROWS), 1)


@primitive
def counted_rows(labels: Tensor, ignored: int) -> Tensor:
    """The runtime gives their indices, which it finds on the host."""
    return labels != ignored


rule(counted_rows)(lambda labels, ignored: elementwise(1))


class _Chunks:
    def __init__(self, head: Head, part: Part | None, *operands: Any) -> None:
        self.x, weight, self.bias, self.labels, self.counted = operands
        self.head, self.part, self.weight = head, part, weight.to(self.x.dtype)
        self.wide, self.count = (
            torch.promote_types(self.x.dtype, torch.float32),
            chunk_count(len(self.x)),
        )
        self.grads: list[Any] = [None] * 3

    def __iter__(self) -> Iterator[slice | Tensor]:
        """Always as many, so that ranks which share a vocabulary send what was predicted."""
        is_all = self.counted is None or len(self.counted) == len(self.x)
        total = len(self.x if is_all else self.counted)
        size = -(-total // self.count)
        for at in range(self.count):
            rows = slice(at * size, (at + 1) * size)
            yield rows if is_all else self.counted[rows]

    def logits(self, x: Tensor, trains: bool) -> tuple[Tensor, Any]:
        """In a buffer of their own, with what carries their gradient back to the matmul."""
        raw, dtype = unrecorded_linear(x, self.weight, self.bias, self.head.transposed), x.dtype
        if not self.head.on_logits.steps:
            return raw.to(self.wide), lambda grad: grad.to(dtype)
        with torch.set_grad_enabled(trains):
            made = self.head.on_logits(raw.requires_grad_(trains))
        own = made.detach().to(self.wide, copy=True)
        return own, lambda grad: torch.autograd.grad(made, raw, grad.to(made.dtype))[0]

    def of_logits(self, odds: Tensor, share: Any, labels: Tensor, grads: Any) -> Tensor:
        """Turns `odds`, of which `share` makes probabilities, into the logits' gradient."""
        columns, held, counted = label_columns(labels, self.head.ignored, odds.shape[1], self.part)
        of_total, of_label, of_sum = grads[0], torch.where(counted, grads[1], 0), grads[2]
        odds.mul_((of_total - of_label).unsqueeze(1) * share)
        if odds.shape[1]:
            odds.scatter_add_(1, columns, torch.where(held, of_label, 0).unsqueeze(1))
        return odds.add_(of_sum.unsqueeze(1)) if self.head.sums_logits else odds

    def add_gradients(self, rows: Any, x: Tensor, grad: Tensor, needed: Sequence[bool]) -> None:
        grads, transposed = self.grads, self.head.transposed
        if needed[0]:
            grads[0] = torch.zeros_like(self.x) if grads[0] is None else grads[0]
            grads[0][rows] = unrecorded_linear(grad, self.weight, None, not transposed)
        if needed[1]:
            if is_fresh := grads[1] is None:
                dtype = x.dtype if self.count <= _USUAL_CHUNKS else self.wide
                grads[1] = self.weight.new_empty(self.weight.shape, dtype=dtype)
            add_product(grads[1], is_fresh, *((x.t(), grad) if transposed else (grad.t(), x)))
        if needed[2]:
            own = grad.sum(0, dtype=self.wide)
            grads[2] = own if grads[2] is None else grads[2] + own


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Head, Any, bool], *operands: Any) -> Any:
        (head, part, trains), terms, needed = how, operands[5:], ctx.needs_input_grad[1:4]
        chunks, at_once = _Chunks(head, part, *operands[:5]), trains and head.on_rows is not None
        numbers = chunks.x.new_zeros((3, len(chunks.x)), dtype=chunks.wide)
        has_gradient = numbers.new_zeros((), dtype=torch.bool)
        for rows in chunks:
            x, labels = chunks.x[rows], chunks.labels[rows]
            logits, back = chunks.logits(x, at_once)
            sums = logits.sum(1) if head.sums_logits else logits.new_zeros(len(x))
            room = -(-len(chunks.x) // chunks.count)
            softmax = softmax_of(logits, labels, head.ignored, part, sums, room)
            numbers[:, rows] = own = torch.stack([softmax.log_total, -softmax.losses, softmax.sums])
            if at_once:
                assert head.on_rows is not None
                with torch.enable_grad():
                    given = (term[rows] if term.ndim else term for term in terms)
                    total = head.on_rows(*own.requires_grad_(), *given).sum()
                (grads,) = torch.autograd.grad(total, own)
                has_gradient |= grads.any()
                grad = back(chunks.of_logits(logits, softmax.share, labels, grads))
                chunks.add_gradients(rows, x, grad, needed)
                del grad
            del logits, softmax, back
        ctx.head, ctx.part, ctx.terms = head, part, len(terms)
        if head.on_rows is None:
            ctx.save_for_backward(*operands[:5], numbers[0].clone())
            return numbers.unbind()
        ctx.save_for_backward(has_gradient, *chunks.grads)
        return head.on_rows(*numbers, *terms).sum()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        others = [None] * (2 + ctx.terms)
        if ctx.head.on_rows is not None:
            has_gradient, *own = ctx.saved_tensors
            factor = torch.where(has_gradient, grads[0], 0)  # A mean of no labels brings infinity.
            return None, *(x if x is None else x.mul_(factor) for x in own), *others
        *operands, log_totals = ctx.saved_tensors
        chunks = _Chunks(ctx.head, ctx.part, *operands)
        for rows in chunks:
            x = chunks.x[rows]
            logits, back = chunks.logits(x, True)
            odds = logits.sub_(log_totals[rows].unsqueeze(1)).exp_()
            grad = back(chunks.of_logits(odds, 1, chunks.labels[rows], [g[rows] for g in grads]))
            chunks.add_gradients(rows, x, grad, ctx.needs_input_grad[1:4])
            del logits, odds, back, grad
        return None, *chunks.grads, *others


def _some_classes(part: Part | None, head: Head, *operands: Any) -> Any:
    x, weight, bias, labels, counted, *terms = operands
    if counted is not None and counted.dtype == torch.bool:
        counted = counted.nonzero().squeeze(1)
    trains = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (x, weight, bias)
    )
    return _InChunks.apply((head, part, trains), x, weight, bias, labels, counted, *terms)


def linear_cross_entropy(head: Head, *operands: Any) -> Any:
    """Of x [rows, width], a weight, a bias or None, labels, `counted_rows` or None, and the terms.

    It gives the three numbers of each row, or the sum of `head.on_rows`. Rows that are not counted
    are skipped, and have zeros.
    """
    return _some_classes(None, head, *operands)


def saves_most(node: Node) -> bool:
    """One pass serves it, and its logits are far wider than its input."""
    head, x, weight = node.args[:3]
    return head.on_rows is not None and weight.shape[head.transposed] >= 4 * x.shape[1]


def _chunk_statistics(part: Part, x: Value, *_: Value) -> list[Exchange]:
    rows: Any = x.shape[0]
    room, ranks = -(-rows // chunk_count(rows)), len(part.lengths)
    return [Exchange("allgather", ranks * 4 * room * max(4, x.dtype.itemsize))] * chunk_count(rows)


@rule(linear_cross_entropy)
def fused_rule(head: Head, x: Value, weight: Value, bias: Value | None, *by_row: Any) -> Rule:
    inputs = [
        ["n", "_"],
        ["_", "v"] if head.transposed else ["v", "_"],
        *[["v"]] * (bias is not None),
    ]
    inputs += [["n"] * value.ndim for value in by_row if value is not None]
    outputs = [["n"]] * 3 if head.on_rows is None else [[]]
    return Rule((inputs, outputs), sums="n", own={"v": _some_classes}, exchanges=_chunk_statistics)


@prices(linear_cross_entropy, probed=False)
def fused_cost(site: Site, cost: OpCost) -> None:
    head, x, weight, _, _, counted = site.node.args[:6]
    (rows, width), classes = site.shapes[0], site.shapes[1][head.transposed]
    count, size, wide = chunk_count(rows), x.dtype.itemsize, max(x.dtype.itemsize, 4)
    height = max(math.ceil(rows * (site.counted_share(counted) if counted else 1) / count), 1)
    chunk, most = height * classes * wide, -(-rows // count) * classes * wide
    steps, cast = len(head.on_logits.steps), 1.5 * (size < wide)

    def product(m: int, n: int, k: int) -> Work:
        return site._replace(shapes=[(width,), (classes,)]).matmul(m, n, k, x.dtype, count)

    def passes(*each: float) -> Work:
        one = site.copies(*(chunk * times for times in each if times))
        return Work(count * one.device_s, count * (one.calls + _CALLS_IN_A_CHUNK / 2))

    narrow = classes * width * size
    copy = narrow * (weight.dtype != x.dtype)
    logits = product(height, classes, width).plus(site.copies(*[cost.sizes[1] + copy] * bool(copy)))
    logits = logits.plus(passes(cast, *[2] * (steps + bool(steps)), 2, 2)).plus(
        Work(0, FUNCTION_CALLS)
    )
    cost.forward = logits.plus(site.copies(*[chunk] * count * (2 + head.sums_logits)))
    cost.forward_scratch = copy + int(most * (1 + cast / 3 + 2 * bool(steps)))
    if not site.node.outputs[0].requires_grad:
        return
    gradients = passes(2, 2 * head.sums_logits, cast, *[3] * steps)
    total = classes * width * (size if count <= _USUAL_CHUNKS else wide) * weight.requires_grad
    if x.requires_grad:
        gradients = gradients.plus(product(height, width, classes))
    if weight.requires_grad:
        added = [narrow + 2 * total] * count * (total > narrow)
        gradients = gradients.plus(product(classes, width, height)).plus(site.copies(*added))
    scratch = cost.forward_scratch + narrow * (total > narrow) + 2 * most * bool(steps)
    widened = total * (total != cost.sizes[1])  # Autograd casts it to the weight's type.
    if head.on_rows is None:
        cost.backward, cost.saved, cost.saved_bytes = (
            logits.plus(gradients),
            frozenset([0, 1]),
            rows * wide,
        )
        cost.backward_scratch = max(scratch + total - cost.sizes[1], widened)
        return
    cost.forward, cost.forward_scratch = cost.forward.plus(gradients), scratch
    cost.backward = site.copies(
        2 * cost.sizes[0], 2 * total, widened + cost.sizes[1] * bool(widened)
    )
    cost.saved_bytes = total + cost.sizes[0] * x.requires_grad
    cost.recycled_grads = frozenset([0] if widened else [0, 1])
