"""Which products `amp.dtype=fp8` changes: those of the layers' activations with their weights."""

from dataclasses import replace

import torch

from autopar.ir.graph import Node, Value
from autopar.ir.ops.base import aten
from autopar.ir.ops.experts import experts
from autopar.ir.ops.fp8_linear import fp8_linear
from autopar.ir.ops.matmul import linear
from autopar.ir.ops.scaled import ALIGNMENT

_CHOICES = (aten.topk, aten.sort, aten.argsort, aten.argmax)


def with_fp8_products(nodes: list[Node]) -> list[Node]:
    """A weight is in fp8 in all of its products, or in none."""
    products = [node for node in nodes if node.op in (linear, experts)]
    routers = _routers(nodes)
    unfit = {w for n in products if n in routers or not _fits(n) for w in weights_of(n)}
    changed = {node for node in products if unfit.isdisjoint(weights_of(node))}
    return [_in_fp8(node) if node in changed else node for node in nodes]


def weights_of(product: Node) -> tuple[Value, ...]:
    return product.args[4:6] if product.op is experts else product.args[1:2]


def is_fp8(node: Node) -> bool:
    return node.op is fp8_linear or (node.op is experts and node.args[3].fp8)


def _fits(node: Node) -> bool:
    x, weights = node.args[0], weights_of(node)
    return (
        bool(node.unit)
        and x.has_data
        and x.dtype == torch.bfloat16
        and all(weight.kind == "parameter" for weight in weights)
        and all(n % ALIGNMENT == 0 for weight in weights for n in weight.shape[-2:])  # type: ignore[operator]
    )


def _routers(nodes: list[Node]) -> set[Node]:
    """The products whose results decide a choice in their layer, which fp8 would often flip."""
    deciding: set[tuple[Value, str]] = set()
    found = set()
    for node in reversed(nodes):
        decides = any((value, node.unit) in deciding for value in node.outputs)
        if node.op is experts:
            deciding.add((node.args[1], node.unit))
        elif decides and node.op is linear:
            found.add(node)
        elif decides or getattr(node.op, "overloadpacket", None) in _CHOICES:
            deciding.update((value, node.unit) for value in node.inputs)
    return found


def _in_fp8(node: Node) -> Node:
    if node.op is linear:
        return node.calling(fp8_linear, *node.args)
    return node.calling(experts, *node.args[:3], replace(node.args[3], fp8=True), *node.args[4:])
