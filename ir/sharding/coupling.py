"""Micro-batches where the rows of a batch meet, as in a load-balancing or a contrastive loss.

What meets is *collected* over the micro-batches. The ops after it, the *tail*, run whole in each of
them, and each passes on the gradient of its own rows. Where gradients depend on the tail, a first
pass does the collecting. Otherwise the step itself does, and the last micro-batch has the result.
"""

import math
from typing import NamedTuple

from autopar.ir.graph import Graph, Node, Value, ancestors, derived
from autopar.ir.placement import PARTIAL, REPLICATE, Placement
from autopar.ir.rules import Option, is_pointwise
from autopar.ir.sharding.data_axes import split_rows
from autopar.ir.sharding.dist_attr import WHOLE, AxisAttrs

# Ops that raise on no content, and so may run before all rows are in.
_HARMLESS = {"to", "detach", "reshape", "permute", "expand", "select", "slice", "unbind", "cat"}
_HARMLESS |= {"sum", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all", "sort", "topk"}
_HARMLESS |= {"linear", "fp8_linear", "matmul", "softmax", "log_softmax", "stack"}
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}


class InTime(NamedTuple):
    attrs: AxisAttrs
    # For each block, the values of its pattern that the first pass needs. Empty if there is none.
    first_pass: tuple[frozenset[Value], ...] = ()
    meeting: str = ""  # Where the rows first meet in a way that needs that pass, or is refused.
    is_refused: bool = False


@derived
def split_in_time(graph: Graph) -> InTime:
    by_rows = split_rows(graph)
    steps = [
        (node, option, _exchanges(like, option))
        for block, options in zip(graph.blocks, by_rows)
        for node, like, option in zip(block.nodes, graph.blocks[block.pattern].nodes, options)
    ]
    early = {
        *ancestors(*(value for value in graph.outputs if graph.trains and value.requires_grad))
    }
    forced: set[Value] = set()
    while True:
        tail, later = _sweep(steps, early, forced)
        first = [node for node in tail if not early.isdisjoint(node.outputs)]
        collected = [value for node in first for value in tail[node]]
        if touchy := [n for n in tail if early.isdisjoint(n.outputs) and not _is_harmless(n)]:
            early.update(ancestors(*(value for node in touchy for value in node.outputs)))
        elif again := later.intersection(collected):  # That would take yet another pass.
            forced.update(ancestors(*again))
        else:
            break
    if not tail:
        return InTime(by_rows)
    main = first if graph.trains else [*tail]  # Metrics may read what they like.
    if any(_holds_weights(value) for node in main for value in node.inputs):
        return InTime(by_rows, (), _name(main[0]), True)
    alike: dict[object, tuple[Option | None, ...]] = {}
    marked = (
        tuple(WHOLE if node in tail else option for node, option in zip(block.nodes, options))
        for block, options in zip(graph.blocks, by_rows)
    )
    attrs = tuple(alike.setdefault(options, options) for options in marked)
    if not collected:
        return InTime(attrs)
    return InTime(attrs, _by_block(graph, {*ancestors(*collected)}), _name(first[0]))


def _exchanges(node: Node, option: Option | None) -> bool:
    return bool(option and option.is_own and not option.is_apart and node.rule.rule.exchanges)


def _sweep(
    steps: list[tuple[Node, Option | None, bool]], early: set[Value], forced: set[Value]
) -> tuple[dict[Node, list[Value]], set[Value]]:
    """The tail, with what each node collects, and all that depends on something collected."""
    placed: dict[Value, Placement] = {}
    tail: dict[Node, list[Value]] = {}
    later: set[Value] = set()
    for node, option, exchanges in steps:
        wanted = option.inputs if option else (REPLICATE,) * len(node.inputs)
        read = [(v, where) for v, where in zip(node.inputs, wanted) if where is not PARTIAL]
        is_whole = exchanges or any(placed.get(value, where) != where for value, where in read)
        if not later.isdisjoint(node.inputs):
            later.update(node.outputs)
            # One micro-batch would bring only a part of the gradient that the tail must have.
            is_whole |= any(v.requires_grad for v in node.outputs) and any(
                value.requires_grad and value.node in tail for value, _ in read
            )
            is_whole |= early.isdisjoint(node.outputs) or not forced.isdisjoint(node.outputs)
        if is_whole:
            tail[node] = [value for value in node.inputs if value in placed]
            later.update(node.outputs if tail[node] else ())
        elif option:
            placed.update(
                pair for pair in zip(node.outputs, option.outputs) if pair[1] != REPLICATE
            )
    return tail, later


def _by_block(graph: Graph, needed: set[Value]) -> tuple[frozenset[Value], ...]:
    def values(at: int) -> list[Value]:
        block = graph.blocks[at]
        return [*block.inputs, *(value for node in block.nodes for value in node.outputs)]

    patterns = {at: values(at) for at in graph.patterns}
    return tuple(
        frozenset(like for like, own in zip(patterns[block.pattern], values(at)) if own in needed)
        for at, block in enumerate(graph.blocks)
    )


def _is_harmless(node: Node) -> bool:
    name = node.op_name.partition(".")[0]
    if name in _DIVISIONS:
        return node.outputs[0].dtype.is_floating_point
    return name in _HARMLESS or (is_pointwise(node.op) and not node.random)


def _holds_weights(value: Value) -> bool:
    """A tail with more than a temperature is the model itself, which nothing would then split."""
    if value.hoisted or value.has_data or all(size == 1 for size in value.shape):
        return False
    weights = (source for source in ancestors(value) if source.kind == "parameter")
    return any(math.prod(weight.shape) > 1 for weight in weights)  # type: ignore[arg-type]


def _name(node: Node) -> str:
    return f"{node.op_name} in {node.module or 'the loss'}"
