"""What attention costs: by its kernel, and by the pairs that the example's mask leaves."""

from collections.abc import Callable
from typing import NamedTuple

from autopar.ir.graph import Node, Value
from autopar.ir.ops.attention import CAUSAL, MaskForm, attention
from autopar.ir.ops.attention_kernels import AttentionCall, cpu_kernel
from autopar.ir.ops.cost import FUNCTION_CALLS, Hiding, OpCost, Site, Work, dtype_name, prices
from autopar.ir.ops.ring import chunks_around, ring_exchanges, work_by_hop
from autopar.ir.ops.spans import SEGMENT_PADDING, STRIP_QUERIES, Spans, most_segments, whole_spans
from autopar.ir.sizes import Env, concrete

_CALLS_AROUND_A_KERNEL = 12  # Slices, and copies or sums of its results.
_CALLS_IN_A_HOP = 20


def planned_call(node: Node, env: Env, form: MaskForm) -> AttentionCall:
    """An attention node as its kernel gets it, if its mask comes to `form`."""
    q, k, v, mask, _, causal = node.args[:6]
    q_shape, k_shape, v_shape = (concrete(x.shape, env) for x in (q, k, v))
    sizes = (q_shape[2], k_shape[2]), (q_shape[3], v_shape[3])
    masked, is_ragged = mask is not None and form is None, isinstance(form, Spans)
    causal = not is_ragged and (causal or form == CAUSAL)
    return AttentionCall(q.dtype.itemsize, *sizes, masked, causal, is_ragged, is_ragged)


def form_of(node: Node, mask_form: Callable[[Value], MaskForm]) -> MaskForm:
    mask = node.args[3]
    return mask_form(mask) if mask is not None and mask.hoisted else None


@prices(attention)
def attention_cost(site: Site, cost: OpCost) -> None:
    node, part = site.node, site.part
    form, mask = form_of(node, site.mask_form), node.args[3]
    call = planned_call(node, site.env, form)
    if part and len(part.lengths) > 1:
        spans = form if isinstance(form, Spans) else whole_spans(call.lengths[1])
        return _in_a_ring(site, cost, call, spans.fitted(part.size, call.causal or node.args[5]))
    if isinstance(form, Spans):
        spans = form.fitted(call.lengths[0], node.args[5])
        own = range(part.offset, part.offset + part.length) if part else None
        return _over_spans(site, cost, call, spans.within(own, own) if own else spans)
    _in_one_call(site, cost, call)
    if form and mask.has_data:  # Another batch may be padded, or have other documents.
        kernel = _Kernel.at(site, call._replace(over_spans=True, is_ragged=True))
        forward, backward = kernel.scratch(cost.sizes, call.lengths[1])
        cost.forward_scratch = max(cost.forward_scratch, forward)
        cost.backward_scratch = max(cost.backward_scratch, backward)
    return None


class _Kernel(NamedTuple):
    site: Site
    name: str

    @classmethod
    def at(cls, site: Site, call: AttentionCall) -> "_Kernel":
        dropout, allowed = site.node.args[4], site.node.args[7]
        if site.cluster.device_type == "cuda":
            return cls(site, call.kernels(allowed, site.cluster.device.fast_cudnn)[0])
        return cls(site, cpu_kernel(call.widths, dropout, allowed))

    def fused_s(self, rows: int, lengths: tuple[int, int], causal: bool, backward: bool) -> float:
        cluster, dtype = self.site.cluster, dtype_name(self.site.node.outputs[0].dtype)
        (_, heads, _, width), (_, kv_heads, _, _) = self.site.shapes[:2]
        shape = (rows, heads, max(min(kv_heads, heads), 1), *lengths, width)
        slowdown = cluster.device.attention_slowdown(self.name, dtype) / cluster.device.sustained
        return cluster.attention_s(*shape, dtype, causal, backward) * slowdown

    def pair_s(self, queries: int, reach: float, backward: bool) -> float:
        """For one pair in each row, where a call has `queries` that see `reach` keys on average."""
        site, (rows, heads, _, width) = self.site, self.site.shapes[0]
        if self.name == "math":
            height, keys = min(queries, STRIP_QUERIES["math"]), max(round(min(reach, queries)), 1)
            product_s = site.cluster.matmul_s(height, keys, width, "fp32", rows * heads)
            passes = (8 if backward else 7) + 7 * bool(site.node.args[4])
            copies_s = site.cluster.memory_s(4 * passes * rows * heads * height * keys)
            return ((5 if backward else 2) * product_s + copies_s) / (height * keys)
        # As documents of the one length that gives that reach.
        causal, length = 2 * reach - 1 <= queries, max(min(round(2 * reach - 1), queries), 1)
        count = max(round(queries / length), 1)
        pairs = count * length * ((length + 1) / 2 if causal else length)
        return self.fused_s(rows * count, (length, length), causal, backward) / pairs

    def scratch(self, sizes: list[int], keys: int) -> tuple[int, int]:
        """Forward and backward, under the mask that needs the most."""
        rows, heads, queries, width = self.site.shapes[0]
        itemsize, operands = self.site.node.outputs[0].dtype.itemsize, sum(sizes[:3])
        sums = operands * max(4 // itemsize, 1)
        if self.name in ("flash", "cudnn"):  # Tokens are gathered, and dQ adds up in fp32.
            padding = SEGMENT_PADDING * most_segments(rows * queries) * heads * width * 4
            dq = 2 * sizes[0] + padding * (self.name == "flash")
            return operands + sizes[-1], operands + sums + 2 * sizes[-1] + dq
        strip = min(STRIP_QUERIES[self.name], queries) * keys
        if self.name == "cpu":  # It takes one row at a time.
            return sizes[-1] // max(rows, 1) + 5 * strip, sums // max(rows, 1) + 5 * strip
        scores = rows * strip * (itemsize + 1 + 12 * heads * (self.name == "math"))
        return sizes[-1] + scores, sums + 2 * sizes[0] + scores


def _in_one_call(site: Site, cost: OpCost, call: AttentionCall) -> None:
    kernel, mask = _Kernel.at(site, call), site.node.args[3]
    on_gpu, is_learnt = site.cluster.device_type == "cuda", mask is not None and mask.requires_grad
    if not on_gpu and (kernel.name == "math" or is_learnt):
        return  # The CPU's fused kernel does not run, so the probe has seen what does.
    (batch, heads, q_len, width), (_, kv_heads, kv_len, _) = site.shapes[:2]
    if kernel.name == "math":
        return _unfused_attention(site, cost, batch * heads, q_len, kv_len, width)
    cost.forward, cost.backward = (
        Work(kernel.fused_s(batch, (q_len, kv_len), call.causal, backward), 4)
        for backward in (False, True)
    )
    cost.saved, cost.saved_bytes = frozenset(range(len(cost.sizes))), batch * heads * q_len * 4
    cost.forward_scratch = cost.backward_scratch = 0
    if on_gpu:
        cost.backward_scratch = 2 * cost.sizes[0]  # dQ adds up in fp32.
        if heads > kv_heads and kernel.name == "efficient":  # It takes no grouped heads.
            cost.saved_bytes += 2 * cost.sizes[0]
            cost.saved -= {1, 2}
    return None


def _over_spans(site: Site, cost: OpCost, call: AttentionCall, spans: Spans) -> None:
    kernel, (batch, heads, queries, _) = _Kernel.at(site, call), site.shapes[0]
    pairs, calls, is_copied = spans.load(kernel.name, batch)
    reach, operands = pairs / max(queries, 1), sum(cost.sizes[:3])
    overhead = Work(0, FUNCTION_CALLS + calls * _CALLS_AROUND_A_KERNEL)
    moved = [cost.sizes[-1]] * 3, [operands] * 4
    cost.forward, cost.backward = (
        Work(pairs * kernel.pair_s(queries, reach, backward))
        .plus(overhead)
        .plus(site.copies(*moved[backward] * is_copied))
        for backward in (False, True)
    )
    cost.saved, cost.saved_bytes = frozenset(range(len(cost.sizes))), batch * heads * queries * 4
    cost.forward_scratch, cost.backward_scratch = kernel.scratch(cost.sizes, spans.keys)


def _in_a_ring(site: Site, cost: OpCost, call: AttentionCall, spans: Spans) -> None:
    """Each hop takes as long as its busiest rank does."""
    assert site.part is not None
    part, (batch, heads, queries, _) = site.part, site.shapes[0]
    chunk, ranks = max(len(chunks_around(part)[0][0]), 1), len(part.lengths)
    kernel = _Kernel.at(site, call._replace(lengths=(chunk, chunk), over_spans=True))
    hops = work_by_hop(spans, chunks_around(part)[0][0].start, part.lengths).max(1)
    calls = 2.0
    if call.is_ragged:  # Tiles also cover some pairs that are hidden.
        pairs, calls, _ = spans.load(kernel.name, batch)
        hops, calls = hops * pairs / max(spans.pairs, 1), max(calls / ranks, 2)
    busy, reach = int((hops > 0).sum()), spans.pairs / part.size
    wide = max(4 // call.itemsize, 1)
    q, held, result = cost.sizes[0], sum(cost.sizes[1:3]), cost.sizes[-1]
    halves = 2 * (q + held + result) + 2 * result * (1 + wide)
    each = [result * (1 + 4 * wide)], [(q + held) * (1 + 2 * wide), 4 * held * wide]
    exchanges = ring_exchanges(part, *map(Value, site.shapes, (v.dtype for v in site.node.inputs)))
    works, hiding = [], []
    for backward in (False, True):
        compute_s = float(hops.sum()) * kernel.pair_s(chunk, reach, backward)
        copies_s = site.copies(halves).device_s + busy * site.copies(*each[backward]).device_s
        launches = FUNCTION_CALLS + ranks * _CALLS_IN_A_HOP + busy * calls * _CALLS_AROUND_A_KERNEL
        works.append(Work(compute_s + copies_s, launches))
        sent = [one for one in exchanges if one.backward == backward]
        share = sum(e.bytes for e in sent if e.overlapped) / max(sum(e.bytes for e in sent), 1)
        # Sends in a hop with no work are not hidden, and the last hop has none.
        hiding.append(Hiding(share * min(busy / (ranks - 1), 1), compute_s * (ranks - 1) / ranks))
    (cost.forward, cost.backward), cost.hiding = works, (hiding[0], hiding[1])
    cost.saved, cost.saved_bytes = frozenset(), q + held + result + batch * heads * queries * 4
    forward, backward_bytes = kernel.scratch([size // 2 for size in cost.sizes], chunk)
    cost.forward_scratch = 2 * held + result * wide + forward
    cost.backward_scratch = result + q * (wide - 1) + held * (1 + 4 * wide) + backward_bytes


def _unfused_attention(
    site: Site, cost: OpCost, heads: int, q_len: int, kv_len: int, width: int
) -> None:
    """torch's math kernel works in fp32 at least, and keeps every score."""
    cluster, itemsize = site.cluster, max(site.node.outputs[0].dtype.itemsize, 4)
    scores, operand = (heads * q_len * n * itemsize for n in (kv_len, width))
    products = Work(
        cluster.matmul_s(q_len, kv_len, width, "fp32", heads)
        + cluster.matmul_s(q_len, width, kv_len, "fp32", heads),
        8,
    )
    cost.forward = products.plus(site.copies(*[2 * scores] * 4))
    cost.backward = products.plus(products).plus(site.copies(3 * scores, 3 * scores))
    cost.saved, cost.saved_bytes = (
        frozenset(),
        scores * (1 + bool(site.node.args[4])) + 3 * operand,
    )
    cost.forward_scratch, cost.backward_scratch = scores + scores // itemsize, 2 * scores
