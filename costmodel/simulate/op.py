"""One local op's time and memory: from its probe, and from what the op itself states."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.simulate.probe import Direction, Probe
from autopar.ir.graph import Graph, derived
from autopar.ir.ops.cost import PRICERS, OpCost, Pricer, Site, Work, dtype_name, slowdown
from autopar.ir.placement import Place, Shard, is_cut_at_documents, layout_of, window
from autopar.ir.sharding.dist_attr import OpAttr
from autopar.ir.sizes import concrete
from autopar.runtime.lower.hoisted.counted_rows import counted_share
from autopar.runtime.lower.hoisted.masks import planned_mask_form
from autopar.runtime.lower.local import FactorPart


@derived
def repricers(graph: Graph) -> list[Pricer]:
    """Corrections for a graph that another trainer's kernels will run. Set before any pricing."""
    return []


def op_cost(
    graph: Graph,
    op: OpAttr,
    direct: bool,
    probe: Probe,
    shapes: Sequence[tuple[int, ...]],
    share: float,
    cluster: Cluster,
    grad_dtype: torch.dtype | None,
    ranks: int,
    part: FactorPart | None,
) -> OpCost:
    """`shapes` are the operands' local ones, and `share` is a rank's part of the op's work."""
    node = op.node
    whole = (op.whole or op).node
    values = (*whole.inputs, *whole.outputs)
    cost = OpCost(
        [math.prod(shape) * value.dtype.itemsize for shape, value in zip(shapes, values)],
        _scaled(probe.forward, share, cluster),
        _scaled(probe.backward, share, cluster),
        saved=probe.saved,
        saved_bytes=int(probe.saved_bytes * share),
        views=probe.views,
        passed_grads=probe.passed_grads,
        recycled_grads=probe.recycled_grads,
        forward_scratch=int(probe.forward.scratch_bytes * share),
        backward_scratch=int(probe.backward.scratch_bytes * share),
    )
    for pricer in filter(None, (PRICERS.get(node.op), *repricers(graph))):
        form, counted = (functools.partial(f, graph) for f in (planned_mask_form, counted_share))
        facts: Any = (cluster, grad_dtype, graph.example, form, counted, ranks, part)
        pricer(Site(node, direct, [*shapes], *facts), cost)
    return cost


def share_of(op: OpAttr, place: Place) -> float:
    lengths: dict[Any, tuple[int, int]] = {}
    routes = op.node.rule.rule.routes
    for axis, option in op.options.items():
        key = (routes.get(option.factor, option.factor), option.outer, option.size)
        if not option.passes_partial:
            size, length = lengths.get(key) or concrete((option.size,), place.env) * 2
            lengths[key] = size, -(-length // place.degrees[axis])
            if is_cut_at_documents(option.size, axis, place):
                layout = layout_of({a: Shard(0, 1, option.size) for a in _axes_up_to(op, axis)})
                lengths[key] = size, window((option.size,), layout, place).numel
    return math.prod(length / size for size, length in lengths.values())


def _axes_up_to(op: OpAttr, last: str) -> list[str]:
    axes = [axis for axis, option in op.options.items() if option.size == op.options[last].size]
    return axes[: axes.index(last) + 1]


def _scaled(record: Direction, share: float, cluster: Cluster) -> Work:
    seconds = 0.0
    for kernel in record.kernels:
        if kernel.product is None:
            seconds += cluster.memory_s(math.ceil(kernel.bytes * share))
            continue
        m, n, k, batch = kernel.product
        left = batch * share
        rows = m if left >= 1 else math.ceil(m * left)
        alone_s = cluster.matmul_s(rows, n, k, dtype_name(kernel.dtype), max(round(left), 1))
        seconds += alone_s * slowdown(cluster, kernel.dtype, n, k)
    return Work(seconds, record.calls)
