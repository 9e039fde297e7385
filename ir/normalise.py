"""Tidies a trace once: drops what does nothing, shares what repeats, applies the fusions."""

from typing import Any

from autopar.ir.fusions import FUSIONS
from autopar.ir.graph import Node, Value, frozen
from autopar.ir.rules.base import aten

_COPIES = (aten.clone.default, aten.alias.default)
_SHARED = (aten.to.dtype, aten.reshape.default, aten.permute.default, aten.unbind.int)


def _does_nothing(node: Node) -> bool:
    if node.op in _COPIES:
        return True
    if len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    source, result = node.inputs[0], node.outputs[0]
    if node.op is aten.permute.default:
        return list(node.args[1]) == list(range(source.ndim))
    if node.op is aten.detach.default:
        return not source.requires_grad
    same = source.shape == result.shape and source.dtype == result.dtype
    return same and node.op in (aten.reshape.default, aten.expand.default)


def normalise(
    nodes: list[Node], results: list[Value], trains: bool
) -> tuple[list[Node], dict[Value, Value]]:
    """The nodes that the results need, and the values that others now stand for."""
    replaced: dict[Value, Value] = {}
    seen: dict[Any, Node] = {}
    kept = []
    for node in nodes:
        node = node.rebuilt(lambda x: replaced.get(x, x) if isinstance(x, Value) else x)
        for fuse in FUSIONS.get(node.op, ()):
            if fused := fuse(node):
                node = fused
                break
        if _does_nothing(node):
            replaced[node.outputs[0]] = node.inputs[0]
            continue
        hoisted = all(output.hoisted for output in node.outputs)
        if hoisted or node.op in _SHARED:
            key = (node.op, frozen((node.args, node.kwargs)), hoisted or node.unit)
            if (earlier := seen.setdefault(key, node)) is not node:
                replaced.update(zip(node.outputs, earlier.outputs))
                continue
        kept.append(node)
    results = [replaced.get(value, value) for value in results]
    needed, differentiated = set(results), set(results[:1] if trains else ())
    live = []
    for node in reversed(kept):
        if needed.isdisjoint(node.outputs):
            continue
        live.append(node)
        needed.update(node.inputs)
        if any(value.requires_grad and value in differentiated for value in node.outputs):
            differentiated.update(node.inputs)
    # From here on, `requires_grad` says that a gradient really arrives.
    for value in needed.union(*(node.outputs for node in live)):
        value.requires_grad &= value in differentiated
    live.reverse()
    for number, value in enumerate(value for node in live for value in node.outputs):
        value.name = f"%{number}"
    return live, replaced
