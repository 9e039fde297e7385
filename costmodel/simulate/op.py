"""One local op's time and memory: from its probe, and from what the op itself states."""

import functools
import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.simulate.probe import Direction, Probe
from autopar.ir.graph import Graph, derived
from autopar.ir.ops.cost import PRICERS, OpCost, Pricer, Site, Work, dtype_name, slowdown
from autopar.ir.placement import Place, Shard, layout_of, window
from autopar.ir.sharding.dist_attr import OpAttr
from autopar.runtime.lower.hoisted.counted_rows import counted_share
from autopar.runtime.lower.hoisted.masks import planned_mask_form
from autopar.runtime.lower.local import FactorPart


class Local(NamedTuple):
    """A rank's part of an op."""

    shapes: list[tuple[int, ...]]  # Of its operands.
    share: float  # Of its work.
    ranks: int  # Among which a stage's rows are routed.
    part: FactorPart | None


@derived
def repricers(graph: Graph) -> list[Pricer]:
    """Corrections for a graph that another trainer's kernels will run. Set before any pricing."""
    return []


def op_cost(
    graph: Graph,
    op: OpAttr,
    direct: bool,
    probe: Probe,
    local: Local,
    cluster: Cluster,
    grad_dtype: torch.dtype | None,
) -> OpCost:
    node, shapes, share = op.node, local.shapes, local.share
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
        site = Site(
            node=node,
            direct=direct,
            shapes=[*shapes],
            cluster=cluster,
            grad_dtype=grad_dtype,
            env=graph.example,
            mask_form=functools.partial(planned_mask_form, graph),
            counted_share=functools.partial(counted_share, graph),
            ranks=local.ranks,
            part=local.part,
        )
        pricer(site, cost)
    if cluster.paging and not op.whole:
        made = [*cost.sizes[len(node.inputs) :] * (not cost.views), cost.saved_bytes]
        grads = [
            size
            for at, (value, size) in enumerate(zip(node.inputs, cost.sizes))
            if value.requires_grad and not (direct and value.kind == "parameter")
            if at not in cost.passed_grads | cost.recycled_grads
        ]
        cost.forward = cost.forward.plus(Work(paging_s(cluster, *made, cost.forward_scratch)))
        cost.backward = cost.backward.plus(Work(paging_s(cluster, *grads, cost.backward_scratch)))
    return cost


def paging_s(cluster: Cluster, *sizes: float) -> float:
    """What new tensors of these sizes take, beyond the work that fills them."""
    return sum(map(cluster.paging.seconds, sizes)) if cluster.paging else 0.0


def share_of(op: OpAttr, place: Place) -> float:
    """A rank's part of each factor that is split, multiplied. Routed factors count as one."""
    splits: dict[Any, dict[str, Shard]] = defaultdict(dict)
    routes = op.node.rule.rule.routes
    for axis, option in op.options.items():
        if not option.passes_partial:
            factor = routes.get(option.factor, option.factor)
            splits[factor, option.outer, option.size][axis] = Shard(0, 1, option.size)
    parts = (window((size,), layout_of(by), place) for (_, _, size), by in splits.items())
    return math.prod(part.numel / part.shape[0] for part in parts)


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
