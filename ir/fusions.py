"""Patterns of ops that become one op. Each function gets the pattern's last node."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from autopar.ir.graph import Node, Value
from autopar.ir.rules.attention import attention, rotary
from autopar.ir.rules.base import aten
from autopar.ir.rules.matmul import linear
from autopar.ir.rules.norms import rms_norm

Fusion = Callable[[Node], Node | None]
FUSIONS: dict[Any, list[Fusion]] = defaultdict(list)
_NOTHING = (None,) * 8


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
