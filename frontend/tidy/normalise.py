"""Tidies a trace once: drops what does nothing, shares what repeats, fuses patterns of ops."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from autopar.ir.graph import Node, Value, frozen
from autopar.ir.ops.attention import attention, rotary
from autopar.ir.ops.base import aten
from autopar.ir.ops.matmul import linear
from autopar.ir.ops.norms import rms_norm

_COPIES = (aten.clone.default, aten.alias.default)
_SHARED = (aten.to.dtype, aten.reshape.default, aten.permute.default, aten.unbind.int)
Fusion = Callable[[Node], Node | None]
FUSIONS: dict[Any, list[Fusion]] = defaultdict(list)
_NOTHING = (None,) * 8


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
    nodes: list[Node], results: list[Value], seeded: int
) -> tuple[list[Node], dict[Value, Value]]:
    """The nodes that the results need, and the values that others now stand for.

    Gradients start from the first `seeded` results.
    """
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
    needed, differentiated = set(results), set(results[:seeded])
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


def fusion(op: Any) -> Callable[[Fusion], Fusion]:
    def register(fuse: Fusion) -> Fusion:
        FUSIONS[op].append(fuse)
        return fuse

    return register


def args_of(value: Any, *ops: Any) -> tuple[Any, ...]:
    """The arguments of the node that made `value`, if it ran one of `ops`; else Nones."""
    made = isinstance(value, Value) and value.node is not None and value.node.op in ops
    return (
        (*value.node.args, *_NOTHING) if made and not value.node.kwargs.get("alpha") else _NOTHING
    )


def _both_orders(args: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    return [(args[0], args[1]), (args[1], args[0])]


@fusion(aten.reshape.default)
def one_reshape(node: Node) -> Node | None:
    source = args_of(node.args[0], aten.reshape.default)[0]
    return source and node.calling(node.op, source, node.args[1])


@fusion(aten.cat.default)
def taken_apart_and_joined(node: Node) -> Node | None:
    """As a model does that hands on its images' features as a list. The rows then stay split."""
    parts, dim = node.args[:2]
    whole, along = args_of(parts[0], aten.unbind.int)[:2]
    if whole is None or tuple(parts) != parts[0].node.outputs:
        return None
    if along % whole.ndim != dim % parts[0].ndim:
        return None
    return node.calling(aten.reshape.default, whole, list(node.outputs[0].shape))


@fusion(linear)
def read_weight_directly(node: Node) -> Node | None:
    """Look through a cast or a transpose, so that no copy of the weight is kept for backward."""
    x, weight, bias, transposed = node.args
    while weight.kind != "parameter":
        if source := args_of(weight, aten.permute.default)[0]:
            weight, transposed = source, not transposed
        elif (source := args_of(weight, aten.to.dtype)[0]) and weight.dtype == x.dtype:
            weight = source
        else:
            return None
    return node.calling(linear, x, weight, bias, transposed)


@fusion(attention)
def grouped_heads(node: Node) -> Node | None:
    """Undo the repetition of KV heads."""
    sources = []
    for repeated in node.args[1:3]:
        cast = args_of(repeated, aten.to.dtype)[0]
        expanded = args_of(cast or repeated, aten.reshape.default)[0]
        unsqueezed = args_of(expanded, aten.expand.default)[0]
        source = args_of(unsqueezed, aten.reshape.default)[0]
        if source is None or source.ndim != 4:
            return None
        batch, heads, length, width = source.shape
        if unsqueezed.shape != (batch, heads, 1, length, width) or expanded.ndim != 5:
            return None
        if (*expanded.shape[:2], *expanded.shape[3:]) != source.shape:
            return None
        if (repeated.shape[0], *repeated.shape[2:]) != (batch, length, width):
            return None
        sources.append(source)
    if sources[0].shape[1] != sources[1].shape[1]:
        return None
    return node.calling(attention, node.args[0], *sources, *node.args[3:])


def _half(value: Any) -> tuple[Value | None, int]:
    """The tensor of whose last dim `value` is one half, and which half."""
    halves, dim = args_of(value, aten.unbind.int)[:2]
    whole = args_of(halves, aten.reshape.default)[0]
    if whole is None or dim % halves.ndim != halves.ndim - 2 or halves.shape[-2] != 2:
        return None, 0
    return (whole if whole.shape[:-1] == value.shape[:-1] else None), value.node.outputs.index(
        value
    )


@fusion(aten.add.Tensor)
def rotate_halves(node: Node) -> Node | None:
    x, cos = args_of(node.args[0], aten.mul.Tensor)[:2]
    turned, sin = args_of(node.args[1], aten.mul.Tensor)[:2]
    parts, dim = args_of(turned, aten.cat.default)[:2]
    if node.kwargs or not parts or len(parts) != 2 or dim % turned.ndim != turned.ndim - 1:
        return None
    if _half(args_of(parts[0], aten.neg.default)[0]) != (x, 1) or _half(parts[1]) != (x, 0):
        return None
    fixed = all(
        isinstance(t, Value) and not t.requires_grad and t.shape[-1:] == x.shape[-1:]
        for t in (cos, sin)
    )
    if not fixed or cos.dtype != sin.dtype or x.shape != node.outputs[0].shape:
        return None
    return node.calling(rotary, x, cos, sin)


@fusion(aten.mul.Tensor)
def root_mean_square(node: Node) -> Node | None:
    for x, scale in _both_orders(node.args):
        mean, eps = args_of(args_of(scale, aten.rsqrt.default)[0], aten.add.Tensor)[:2]
        total, count = args_of(mean, aten.div.Tensor)[:2]
        squares, dims, keepdim = args_of(total, aten.sum.dim_IntList)[:3]
        base, power = args_of(squares, aten.pow.Tensor_Scalar)[:2]
        if base is not x or x is None or power != 2 or not isinstance(eps, float):
            continue
        if (
            keepdim
            and list(dims) == [x.ndim - 1]
            and count == x.shape[-1]
            and total.dtype == x.dtype
        ):
            return node.calling(rms_norm, x, None, eps)
    return None


@fusion(aten.to.dtype)
def norm_in_half_precision(node: Node) -> Node | None:
    """The norm computes in fp32 by itself, so the casts around it can go."""
    wide, weight, eps = args_of(node.args[0], rms_norm)[:3]
    x = args_of(wide, aten.to.dtype)[0]
    if x is None or weight is not None or x.dtype != node.args[1] or wide.dtype != torch.float32:
        return None
    return node.calling(rms_norm, x, None, eps)


@fusion(aten.mul.Tensor)
def norm_with_gain(node: Node) -> Node | None:
    for normed, gain in _both_orders(node.args):
        x, weight, eps = args_of(normed, rms_norm)[:3]
        if x is None or weight is not None or not isinstance(gain, Value):
            continue
        if gain.shape == x.shape[-1:] and gain.dtype == x.dtype:
            return node.calling(rms_norm, x, gain, eps)
    return None
