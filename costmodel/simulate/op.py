"""One local op's time and memory: from its shapes for the heavy ops, else from its probe."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.simulate.probe import Direction, Probe
from autopar.ir.graph import Graph
from autopar.ir.ops.attention import attention, rotary
from autopar.ir.ops.base import aten
from autopar.ir.ops.experts import experts
from autopar.ir.ops.losses import cross_entropy
from autopar.ir.ops.matmul import linear
from autopar.ir.ops.norms import rms_norm
from autopar.ir.placement import Place, window
from autopar.ir.sharding.dist_attr import OpAttr
from autopar.ir.sizes import concrete
from autopar.runtime.lower.masks import planned_call, planned_kernel

_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
# An autograd Function in Python takes the host about as long as this many plain ops.
FUNCTION_CALLS = 4
_WAIT_CALLS = 8  # From the end of a wait for a GPU until its next large kernel starts.
_UNALIGNED = 2  # A GPU's fastest half-precision matmuls load 16 bytes at a time.


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPE_NAMES.get(dtype, "fp32")


class Work(NamedTuple):
    device_s: float = 0.0
    calls: float = 0  # Ops that the host launches.

    def plus(self, other: "Work") -> "Work":
        return Work(self.device_s + other.device_s, self.calls + other.calls)

    def seconds(self, cluster: Cluster) -> float:
        """A GPU runs behind its host, so the slower of the two counts; a CPU is its own host."""
        host_s = self.calls * cluster.launch_s
        return (
            self.device_s + host_s if cluster.device_type == "cpu" else max(self.device_s, host_s)
        )


@dataclass
class OpCost:
    sizes: list[int]  # Each operand's local bytes, outputs last.
    forward: Work = field(default_factory=Work)
    backward: Work = field(default_factory=Work)
    weight_grad: Work = field(default_factory=Work)  # The part of backward that can be put off.
    flops: float = 0  # Of matmuls with weights, forward and backward.
    saved: frozenset[int] = frozenset()
    saved_bytes: int = 0
    views: bool = False
    passed_grads: frozenset[int] = frozenset()
    recycled_grads: frozenset[int] = frozenset()
    forward_scratch: int = 0
    backward_scratch: int = 0


@dataclass(frozen=True)
class Site:
    """An op where it runs."""

    graph: Graph
    op: OpAttr
    direct: bool
    probe: Probe
    shapes: list[tuple[int, ...]]  # Local, for inputs and then outputs.
    share: float  # Of the whole op's work.
    cluster: Cluster
    grad_dtype: torch.dtype | None  # Of the buckets, if it differs from the weights' own.


Pricer = Callable[[Site, OpCost], None]
PRICERS: dict[Any, Pricer] = {}


def prices(op: Any) -> Callable[[Pricer], Pricer]:
    """Correct an op's probed cost, where its shapes matter or a GPU runs another kernel."""

    def register(pricer: Pricer) -> Pricer:
        PRICERS[op] = pricer
        return pricer

    return register


def op_cost(
    graph: Graph,
    op: OpAttr,
    direct: bool,
    probe: Probe,
    place: Place,
    cluster: Cluster,
    grad_dtype: torch.dtype | None,
) -> OpCost:
    node = op.node
    values = (*node.inputs, *node.outputs)
    windows = [
        window(v.shape, layout, place) for v, layout in zip(values, (*op.inputs, *op.outputs))
    ]
    share = _share(op, place)
    cost = OpCost(
        [part.numel * value.dtype.itemsize for part, value in zip(windows, values)],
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
    if node.op in PRICERS:
        shapes = [part.local_shape for part in windows]
        PRICERS[node.op](Site(graph, op, direct, probe, shapes, share, cluster, grad_dtype), cost)
    return cost


def _share(op: OpAttr, place: Place) -> float:
    lengths: dict[Any, tuple[int, int]] = {}
    routes = op.node.rule.rule.routes
    for axis, option in op.options.items():
        key = (routes.get(option.factor, option.factor), option.outer, option.size)
        if not option.passes_partial:
            size, length = lengths.get(key) or concrete((option.size,), place.env) * 2
            lengths[key] = size, -(-length // place.degrees[axis])
    return math.prod(length / size for size, length in lengths.values())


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
        seconds += alone_s * _slowdown(cluster, kernel.dtype, n, k)
    return Work(seconds, record.calls)


def _slowdown(cluster: Cluster, dtype: torch.dtype, *widths: int) -> float:
    """Of a matmul in a training step, against a lone one whose rows start every 16 bytes."""
    aligned = cluster.device_type != "cuda" or dtype.itemsize > 2 or math.gcd(8, *widths) == 8
    return (1 if aligned else _UNALIGNED) / cluster.device.sustained


def _copies(site: Site, *sizes: float) -> Work:
    return Work(sum(site.cluster.memory_s(int(size)) for size in sizes), len(sizes))


def _matmul(site: Site, m: int, n: int, k: int, count: int = 1) -> Work:
    cluster, dtype = site.cluster, site.op.node.outputs[0].dtype
    slowdown = _slowdown(cluster, dtype, site.shapes[0][-1], site.shapes[-1][-1])
    return Work(count * slowdown * cluster.matmul_s(m, n, k, dtype_name(dtype)), 2 * count)


@prices(linear)
def _linear(site: Site, cost: OpCost) -> None:
    x, weight, *bias = site.op.node.inputs
    m, k, n = math.prod(site.shapes[0][:-1]), site.shapes[0][-1], site.shapes[-1][-1]
    narrow = n * k * x.dtype.itemsize
    cast = _copies(site, cost.sizes[1] + narrow) if weight.dtype != x.dtype else Work()
    overhead = Work(0, FUNCTION_CALLS)
    cost.forward, cost.backward = _matmul(site, m, n, k).plus(cast).plus(overhead), overhead
    cost.forward_scratch = cost.backward_scratch = narrow if cast.calls else 0
    cost.saved = frozenset([0] * weight.requires_grad + [1] * (not site.direct))
    cost.saved_bytes = 0
    cost.flops = 2 * m * n * k * (1 + x.requires_grad + weight.requires_grad)
    if x.requires_grad:
        cost.backward = cost.backward.plus(_matmul(site, m, k, n)).plus(cast)
    if bias and bias[0].requires_grad:
        cost.backward = cost.backward.plus(_copies(site, cost.sizes[-1]))
    if weight.requires_grad:
        cost.weight_grad = _matmul(site, n, k, m)
        wide = site.grad_dtype or weight.dtype
        if wide != x.dtype:
            cost.weight_grad = cost.weight_grad.plus(
                _copies(site, narrow + 2 * n * k * wide.itemsize)
            )
            cost.backward_scratch = narrow
        if not site.direct:
            cost.backward, cost.weight_grad = cost.backward.plus(cost.weight_grad), Work()


@prices(aten.embedding.default)
def _embedding(site: Site, cost: OpCost) -> None:
    table, rows = site.op.node.inputs[0], cost.sizes[-1]
    masked = site.shapes[0][0] != table.shape[0]
    cost.forward = _copies(site, *[2 * rows] * (1 + masked)).plus(
        Work(0, FUNCTION_CALLS + 8 * masked)
    )
    cost.forward_scratch, cost.backward_scratch, cost.backward = 0, rows * masked, Work()
    if table.requires_grad and site.direct:
        cost.weight_grad = _copies(site, *[3 * rows] * (1 + masked)).plus(Work(0, FUNCTION_CALLS))
    elif table.requires_grad:
        cost.backward = _copies(site, cost.sizes[0], 3 * rows)


@prices(attention)
def _attention(site: Site, cost: OpCost) -> None:
    node, cluster = site.op.node, site.cluster
    mask, dropout, allowed = node.args[3], node.args[4], node.args[7]
    if cluster.device_type == "cuda":
        kernel = planned_kernel(site.graph, node, cluster.device.fast_cudnn)
    elif dropout or (mask is not None and mask.requires_grad) or "flash" not in allowed:
        return  # The CPU's fused kernel does not run, so the probe has seen what does.
    else:
        kernel = "cpu"
    (batch, heads, q_len, width), (_, kv_heads, kv_len, _) = site.shapes[:2]
    if kernel == "math":
        return _unfused_attention(site, cost, batch * heads, q_len, kv_len, width)
    shape = (batch, heads, max(min(kv_heads, heads), 1), q_len, kv_len, width)
    dtype, causal = dtype_name(node.outputs[0].dtype), planned_call(site.graph, node).causal
    slowdown = cluster.device.attention_slowdown(kernel, dtype) / cluster.device.sustained
    cost.forward, cost.backward = (
        Work(cluster.attention_s(*shape, dtype, causal, backward) * slowdown, 4)
        for backward in (False, True)
    )
    cost.saved, cost.saved_bytes = frozenset(range(len(cost.sizes))), batch * heads * q_len * 4
    cost.forward_scratch = cost.backward_scratch = 0
    if cluster.device_type == "cuda":
        cost.backward_scratch = 2 * cost.sizes[0]  # dQ adds up in fp32.
        if heads > kv_heads and kernel == "efficient":  # It takes no grouped heads.
            cost.saved_bytes += 2 * cost.sizes[0]
            cost.saved -= {1, 2}
    return None


def _unfused_attention(
    site: Site, cost: OpCost, heads: int, q_len: int, kv_len: int, width: int
) -> None:
    """torch's math kernel works in fp32 at least, and keeps every score."""
    cluster, itemsize = site.cluster, max(site.op.node.outputs[0].dtype.itemsize, 4)
    scores, operand = (heads * q_len * n * itemsize for n in (kv_len, width))
    products = Work(
        cluster.matmul_s(q_len, kv_len, width, "fp32", heads)
        + cluster.matmul_s(q_len, width, kv_len, "fp32", heads),
        8,
    )
    cost.forward = products.plus(_copies(site, *[2 * scores] * 4))
    cost.backward = products.plus(products).plus(_copies(site, 3 * scores, 3 * scores))
    cost.saved, cost.saved_bytes = (
        frozenset(),
        scores * (1 + bool(site.op.node.args[4])) + 3 * operand,
    )
    cost.forward_scratch, cost.backward_scratch = scores + scores // itemsize, 2 * scores


@prices(rms_norm)
def _rms_norm(site: Site, cost: OpCost) -> None:
    if site.cluster.device_type == "cuda":  # One fused kernel forwards, and two backwards.
        size = cost.sizes[0]
        cost.forward, cost.backward = _copies(site, 2 * size), _copies(site, 3 * size, 2 * size)
        cost.forward_scratch = cost.backward_scratch = 0
    else:
        _python_function(site, cost)


@prices(rotary)
@prices(cross_entropy)
def _python_function(site: Site, cost: OpCost) -> None:
    overhead = Work(0, FUNCTION_CALLS)
    cost.forward, cost.backward = cost.forward.plus(overhead), cost.backward.plus(overhead)


@prices(experts)
def _experts(site: Site, cost: OpCost) -> None:
    """With balanced routing, a rank's experts get as many rows as it has tokens times choices."""
    x, _, _, up_weight = site.op.node.inputs[:4]
    (_, width), (tokens, choices), _, up, down = site.shapes[:5]
    count, rows, size = max(up[0], 1), tokens * choices, x.dtype.itemsize
    wide, hidden = (math.prod(shape[1:]) // width for shape in (up, down))
    each = -(-rows // count)
    routed, inner = rows * width * size, rows * hidden * size
    shuffles = 2 * (up[0] != up_weight.shape[0])
    moves = _copies(site, *[2 * routed] * (5 + shuffles), 5 * inner).plus(Work(0, 4 * count + 20))
    both = _matmul(site, each, wide, width, count).plus(_matmul(site, each, width, hidden, count))
    cost.forward, cost.backward = both.plus(moves), both.plus(moves).plus(_copies(site, 8 * inner))
    if site.cluster.device_type == "cuda":  # The host waits for the routing, and so loses its lead.
        waited = cost.forward.seconds(site.cluster) + _WAIT_CALLS * site.cluster.launch_s
        cost.forward = cost.forward._replace(device_s=waited)
    weights = cost.sizes[3] + cost.sizes[4]
    narrow = weights // up_weight.dtype.itemsize * size if up_weight.dtype != x.dtype else 0
    cost.flops = 2 * rows * width * (wide + hidden) * (2 + up_weight.requires_grad)
    cost.saved, cost.saved_bytes = (
        frozenset([1, 2]),
        2 * routed + rows * wide * size + 2 * inner + narrow,
    )
    cost.forward_scratch, cost.backward_scratch = 3 * routed, 3 * routed
    if narrow:
        cost.forward = cost.forward.plus(_copies(site, weights + narrow))
    if up_weight.requires_grad:
        grads = _matmul(site, wide, width, each, count).plus(
            _matmul(site, width, hidden, each, count)
        )
        cost.backward = cost.backward.plus(grads).plus(_copies(site, 2 * weights))
        cost.backward_scratch = max(cost.sizes[3], cost.backward_scratch)
