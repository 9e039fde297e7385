"""A step's useful work: its tokens and FLOPs, whatever the plan."""

import functools
import math
from collections import Counter
from typing import Any

import torch

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.presets import gpu_for_model, preset
from autopar.costmodel.simulate.probe import probes
from autopar.frontend.tidy.fp8 import is_fp8
from autopar.ir.graph import Graph, Node, Value, derived
from autopar.ir.ops.attention import CAUSAL, attention
from autopar.ir.ops.attention_cost import form_of
from autopar.ir.ops.base import aten
from autopar.ir.ops.cost import FP8, dtype_name
from autopar.ir.ops.experts import experts
from autopar.ir.ops.fp8_linear import fp8_linear
from autopar.ir.ops.fused_loss import linear_cross_entropy
from autopar.ir.ops.matmul import linear
from autopar.ir.ops.spans import Spans
from autopar.ir.sizes import concrete
from autopar.runtime.lower.hoisted.masks import planned_mask_form

_OTHER_BOARDS = ("pcie", "nvl")  # Their data sheets differ from those of the presets.


def throughput(graph: Graph, cluster: Cluster, devices: int, step_s: float) -> dict[str, Any]:
    tokens, by_dtype = batch_tokens(graph), model_flops(graph)
    usual = max(by_dtype, key=by_dtype.__getitem__, default=torch.float32)
    dtype = FP8 if FP8 in by_dtype else usual
    device_s = devices * step_s
    return {
        "tokens_per_s_per_device": tokens and tokens / device_s,
        "mfu": sum(by_dtype.values()) / device_s / _peak_flops(cluster, dtype_name(dtype)),
    }


@derived
def _peak_flops(cluster: Cluster, dtype: str) -> float:
    """Calibration keeps the best rate that it saw, which is below the data sheet's."""
    model = cluster.device.model
    is_standard = not any(board in model.lower() for board in _OTHER_BOARDS)
    if cluster.basis == "measured" and is_standard and (gpu := gpu_for_model(model)):
        cluster = preset(gpu, 1)
    return cluster.peak_flops(dtype)


@derived
def batch_tokens(graph: Graph) -> int | None:
    """The batch's ids that are looked up in the largest table. Positions have smaller ones."""
    read: dict[Value, int] = {}
    for node in (node for node in graph.nodes() if node.op is aten.embedding.default):
        table, ids = node.args[:2]
        if ids.has_data and ids.ndim > 1:
            read[ids] = max(concrete(table.shape, graph.example)[0], read.get(ids, 0))
    tokens = (ids for ids, words in read.items() if words == max(read.values()))
    return sum(_elements(graph, ids) for ids in tokens) or None


@derived
def model_flops(graph: Graph) -> dict[torch.dtype, float]:
    """Of the matrix products, forward and backward, without recompute."""
    flops: dict[torch.dtype, float] = {}
    for pattern, repeats in Counter(block.pattern for block in graph.blocks).items():
        for node in graph.blocks[pattern].nodes:
            if own := _flops(graph, pattern, node):
                dtype = (node.inputs if node.op is linear_cross_entropy else node.outputs)[0].dtype
                dtype = FP8 if is_fp8(node) else dtype
                flops[dtype] = flops.get(dtype, 0) + repeats * own
    return flops


def _flops(graph: Graph, pattern: int, node: Node) -> float:
    learns = node.outputs[0].requires_grad

    def passes(*operands: Value) -> int:
        return 1 + learns * sum(value.requires_grad for value in operands)

    if node.op in (linear, fp8_linear):
        x, weight = node.args[:2]
        width = concrete(x.shape, graph.example)[-1]
        return 2 * _elements(graph, node.outputs[0]) * width * passes(x, weight)
    if node.op is linear_cross_entropy:
        x, weight = node.args[1:3]
        return (
            2 * concrete(x.shape, graph.example)[0] * _elements(graph, weight) * passes(x, weight)
        )
    if node.op is experts:
        x, ids, _, _, up, down = node.args[:6]
        first, second = (_elements(graph, matrices) / matrices.shape[0] for matrices in (up, down))
        later = passes(down) + learns * (x.requires_grad or up.requires_grad)
        return 2 * _elements(graph, ids) * (first * passes(x, up) + second * later)
    if node.op is attention:
        q, _, v = (concrete(x.shape, graph.example) for x in node.args[:3])
        return 2 * q[0] * q[1] * _pairs(graph, node, q[2], v[2]) * (q[3] + v[3]) * (1 + 2 * learns)
    probe = probes(graph, pattern)[node]
    kernels = (*probe.forward.kernels, *probe.backward.kernels)
    return sum(2 * math.prod(kernel.product) for kernel in kernels if kernel.product)


def _pairs(graph: Graph, node: Node, queries: int, keys: int) -> float:
    """Of a query and a key that it sees, in one row and head."""
    form, is_causal = form_of(node, functools.partial(planned_mask_form, graph)), node.args[5]
    if isinstance(form, Spans):
        return form.fitted(queries, is_causal).pairs
    return queries * keys / (2 if is_causal or form == CAUSAL else 1)


def _elements(graph: Graph, value: Value) -> int:
    return math.prod(concrete(value.shape, graph.example))
