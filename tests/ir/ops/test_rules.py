"""Each rule under every sharding. A new rule needs one line here."""
# ruff: noqa: E501

import functools

import pytest
import torch
import torch.nn.functional as F
from shardings import assert_every_sharding_matches, captured, nodes_of

from autopar.ir.ops import dispatch, fused_loss
from autopar.ir.ops.base import aten
from autopar.ir.ops.experts import ExpertForm, experts
from autopar.ir.ops.fp8_linear import fp8_linear
from autopar.ir.ops.matmul import linear
from autopar.ir.ops.reductions import count_in_bins
from autopar.ir.rules import RULES
from autopar.ir.sharding.annotations import Shard, shard_tensor

_CHANCE = torch.Generator().manual_seed(0)


def x(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=_CHANCE)


def ids(*shape, high):
    return torch.randint(high, shape, generator=_CHANCE)


def labels(*shape, high):
    return ids(*shape, high=high).masked_fill(ids(*shape, high=4) == 0, -100)


def mask(*shape):
    return ids(*shape, high=2).bool()


def changed(change):
    """`change(copy, *others)` works in place."""

    def run(first, *others):
        copy = first.clone()
        change(copy, *others)
        return copy

    return run


def rotate(q, angles):
    cos, sin = angles.detach().cos(), angles.detach().sin()
    return q * cos + torch.cat([-q[..., 2:], q[..., :2]], -1) * sin


def rnn(op, gates, states):
    def run(steps, first, *weights):
        start = [first, first * 2] if states == 2 else first
        return op(steps, start, weights, True, 1, 0.0, True, False, True)

    return run, x(5, 3, 2), x(1, 5, 4), x(gates * 4, 2), x(gates * 4, 4), x(gates * 4), x(gates * 4)


def routed(transposed):
    def activate(hidden):
        return hidden[:, ::2] * hidden[:, 1::2].sigmoid() if transposed else F.glu(hidden, -1)

    form = ExpertForm(activate, transposed, splittable=True, interleaved=transposed)
    up, down = (x(3, 2, 8), x(3, 4, 2)) if transposed else (x(3, 8, 2), x(3, 2, 4))
    operands = (x(5, 2), ids(5, 2, high=3), x(5, 2), up, down, x(3, 8), x(3, 2))
    return lambda rows, to, share, *matrices: experts(rows, to, share, form, *matrices), *operands


def rows_of(a):
    return torch.arange(a.shape[0])


def pools(dims):
    def run(a):
        def op(name):
            return getattr(F, name.format(dims))

        best, places = op("max_pool{}d")(a, 2, return_indices=True)
        windows = [op(name)(a, 2) for name in ("max_pool{}d", "avg_pool{}d")]
        fitted = [op(name)(a, 3) for name in ("adaptive_avg_pool{}d", "adaptive_max_pool{}d")]
        return windows, fitted, op("max_unpool{}d")(best, places, 2)

    return run, x(3, 2, *[4] * dims)


def resampled(*modes, **options):
    return lambda a: [F.interpolate(a, mode=mode, **options) for mode in modes]


def each(*functions):
    return lambda *tensors: [function(*tensors) for function in functions]


sdpa = F.scaled_dot_product_attention
NEAREST = ("nearest", "nearest-exact")
CASES = {
    # Products and tables
    "linear": (F.linear, x(5, 3, 4), x(6, 4), x(6)),
    "shard_tensor": (lambda a: shard_tensor(a * 2, Shard(1)), x(5, 4)),
    "addmm": (torch.addmm, x(6), x(5, 4), x(4, 6)),
    "matmul": (torch.matmul, x(5, 2, 3, 4), x(1, 2, 4, 3)),
    "matmul with vectors": (lambda a, b: (a @ b, b @ a.mT), x(5, 3, 4), x(4)),
    "baddbmm": (lambda *t: torch.baddbmm(*t, beta=2, alpha=3), x(5, 1, 2), x(5, 3, 4), x(5, 4, 2)),
    "einsum": (lambda a, b: torch.einsum("bhid,hjd->bij", a, b), x(5, 2, 3, 4), x(2, 3, 4)),
    "einsum implied": (lambda a, b: torch.einsum("...ji,jk", a, b), x(5, 2, 3), x(2, 4)),
    "einsum diagonal": (lambda a, b: torch.einsum("bii,bi->b", a, b), x(5, 3, 3), x(5, 1)),
    "cdist": (torch.cdist, x(5, 3, 4), x(5, 2, 4)),
    "embedding": (lambda i, w: F.embedding(i, w, 2), ids(5, 3, high=7), x(7, 4)),
    "embedding by frequency": (lambda i, w: F.embedding(i, w, scale_grad_by_freq=True), ids(5, 3, high=7), x(7, 4)),
    "bags": (lambda i, w: [F.embedding_bag(i, w, mode=m, padding_idx=1) for m in ("sum", "mean", "max")], ids(5, 2, high=3), x(7, 4)),
    "ragged bags": (lambda i, o, w: F.embedding_bag(i, w, o), ids(6, high=7), torch.tensor([0, 2, 2, 5]), x(7, 3)),
    "weighted bags": (lambda i, o, w, s: F.embedding_bag(i, w, o, mode="sum", per_sample_weights=s, include_last_offset=True), ids(6, high=7), torch.tensor([0, 2, 6]), x(7, 4), x(6)),
    "experts": routed(transposed=False),
    "transposed, interleaved experts": routed(transposed=True),
    # Attention
    "attention": (lambda *t: sdpa(*t, is_causal=True), x(5, 2, 3, 4), x(5, 2, 3, 4), x(5, 2, 3, 4)),
    "attention with a bias": (sdpa, x(5, 4, 3, 2), x(5, 4, 6, 2), x(5, 4, 6, 2), x(1, 4, 3, 6)),
    "grouped heads": (lambda q, k, m: sdpa(q, k, k * 2, m | (torch.arange(3) == 0), enable_gqa=True), x(5, 4, 3, 2), x(5, 2, 3, 2), mask(5, 1, 3, 3)),
    "rotary": (rotate, x(5, 2, 3, 4), x(1, 1, 3, 4)),
    # Convolution and other ops over space
    "conv1d": (lambda *t: F.conv1d(*t, stride=2, padding=1), x(5, 4, 7), x(6, 4, 3), x(6)),
    "conv2d same": (lambda *t: F.conv2d(*t, padding="same", dilation=(2, 1)), x(5, 2, 4, 4), x(3, 2, 3, 2)),
    "conv3d": (F.conv3d, x(5, 2, 3, 3, 3), x(3, 2, 2, 2, 2), x(3)),
    "conv without rows": (F.conv1d, x(4, 7), x(6, 4, 3), x(6)),
    "grouped conv": (lambda *t: F.conv2d(*t, groups=4), x(5, 8, 3, 3), x(12, 2, 2, 2), x(12)),
    "depthwise conv": (lambda *t: F.conv1d(*t, groups=4), x(5, 4, 6), x(4, 1, 3), x(4)),
    "transposed conv": (lambda *t: F.conv_transpose2d(*t, 2, 1, 1), x(5, 4, 3, 3), x(4, 3, 3, 3), x(3)),
    "grouped transposed conv": (lambda *t: F.conv_transpose1d(*t, groups=2), x(5, 4, 3), x(4, 3, 2), x(6)),
    "pool1d": pools(1),
    "pool2d": pools(2),
    "pool3d": pools(3),
    "resample1d": (resampled(*NEAREST, "linear", scale_factor=1.5), x(5, 2, 4)),
    "resample2d": (resampled(*NEAREST, "bilinear", "bicubic", size=5), x(3, 2, 3, 4)),
    "resample3d": (resampled(*NEAREST, "trilinear", scale_factor=2), x(3, 2, 2, 2, 2)),
    "antialias": (resampled("bilinear", "bicubic", size=2, antialias=True), x(3, 2, 5, 4)),
    "grid sample": (lambda a, g: F.grid_sample(a, g, align_corners=False), x(5, 2, 3, 3), x(5, 2, 2, 2)),
    "pixel shuffle": (lambda a: (F.pixel_shuffle(a, 2), F.pixel_unshuffle(a, 2)), x(5, 4, 2, 2)),
    "patches": (lambda a: F.fold(F.unfold(a, 2), 3, 2), x(5, 2, 3, 3)),
    "fourier": (lambda a: torch.fft.irfft(torch.fft.fft(torch.fft.rfft(a), dim=1)), x(5, 3, 4)),
    "lstm": rnn(torch.lstm, gates=4, states=2),
    "gru": rnn(torch.gru, gates=3, states=1),
    "rnn": rnn(torch.rnn_tanh, gates=1, states=1),
    # Norms
    "layer norm": (lambda a, w, b: F.layer_norm(a, (4,), w, b), x(5, 3, 4), x(4), x(4)),
    "rms norm": (lambda a, w: F.rms_norm(a, (4,), w), x(5, 3, 4), x(4)),
    "batch norm": (lambda a, w, b: F.batch_norm(a, None, None, w, b, True), x(5, 4, 3), x(4), x(4)),
    "group norm": (lambda a, w, b: F.group_norm(a, 4, w, b), x(5, 8, 3, 2), x(8), x(8)),
    "instance norm": (lambda a, w: F.instance_norm(a, weight=w), x(5, 4, 3), x(4)),
    "weight norm": (lambda v, g: torch._weight_norm(v, g, 0), x(5, 4, 3), x(5, 1, 1)),
    "normalize": (lambda a, b: (F.normalize(a), F.cosine_similarity(a, b)), x(5, 4), x(5, 4)),
    # Indexing
    "index rows": (lambda i, a: a[i], ids(5, 2, high=7) - 3, x(7, 4)),
    "index adjacent": (lambda a, i, j: a[:, i, j], x(5, 3, 4, 2), ids(2, 1, high=3), ids(3, high=4)),
    "index apart": (lambda a, i, j: a[:, i, :, j], x(5, 3, 4, 2), ids(3, high=3), ids(3, high=2)),
    "index own rows": (lambda a, i: a[rows_of(a), i], x(6, 3, 4), ids(6, high=3)),
    "index own rows widely": (lambda a, i: a[rows_of(a)[:, None], i], x(6, 3, 4), ids(6, 2, high=3)),
    "index a diagonal": (lambda a: a[rows_of(a), rows_of(a)], x(4, 4, 2)),
    "put": (changed(lambda a, i, v: a.index_put_((rows_of(a), i), v)), x(6, 3, 4), ids(6, high=3), x(4)),
    "put and add": (lambda a, i, v: a.index_put((i,), v, True), x(5, 4), ids(6, high=5), x(6, 4)),
    "put by mask": (changed(lambda a, m, v: a.__setitem__(m, v)), x(5, 3, 4), mask(5, 3), x(4)),
    "index select": (lambda a, i: a.index_select(1, i), x(5, 3, 4), ids(6, high=3)),
    "index add": (lambda a, i, v: a.index_add(1, i, v, alpha=2), x(5, 3), ids(4, high=3), x(5, 4)),
    "index copy": (lambda a, i, v: a.index_copy(1, i, v).index_fill(0, i, 2), x(5, 3), torch.tensor([2, 0]), x(5, 2)),
    "gather": (lambda a, i: a.gather(1, i), x(5, 3, 4), ids(5, 6, 4, high=3)),
    "gather from a corner": (lambda a, i: a.gather(2, i), x(5, 3, 4), ids(1, 2, 2, high=4)),
    "scatter": (lambda a, i, v: (a.scatter(1, i, v), a.scatter(1, i, 2.0)), x(5, 3), ids(5, 1, high=3), x(5, 1)),
    "scatter add": (lambda a, i, v: a.scatter_add(0, i, v), x(5, 3), ids(4, 3, high=5), x(4, 3)),
    "scatter reduce": (lambda a, i, v: a.scatter_reduce(1, i, v, "amax"), x(5, 3), ids(5, 4, high=3), x(5, 4)),
    "one hot": (lambda i: F.one_hot(i, 4), ids(5, 3, high=4)),
    "look-ups": (lambda i, t: (torch.bucketize(i, t), torch.searchsorted(t, i), torch.isin(i, t)), ids(5, 3, high=9), torch.tensor([1, 4, 6, 7])),
    "search each row": (lambda t, i: torch.searchsorted(t.cumsum(1), i), ids(5, 4, high=3), ids(5, 3, high=6)),
    # Shapes
    "reshape": (lambda a: (a.view(-1, 2, 2), a.flatten(1), a.reshape(-1, 4, 3)), x(5, 3, 4)),
    "reshape across factors": (lambda a: a.reshape(5, 2, 2, 3, 2), x(5, 6, 2, 2)),
    "permute": (lambda a: a.permute(2, 0, 1).mT, x(5, 3, 4)),
    "expand": (lambda a: a.expand(2, -1, 4), x(5, 1)),
    "slices": (lambda a: (a[:, 1:], a[..., ::2], a[:, -1], a[..., 2:]), x(5, 3, 4)),
    "splits": (lambda a: (a.chunk(3, 1), a.split([1, 5], 1), a.unbind(1)), x(5, 6)),
    "cat": (lambda a, b: (torch.cat([a, b], 1), torch.stack([a, b], -1)), x(5, 4), x(5, 4)),
    "pad": (lambda a: [F.pad(a, (1, 2), m) for m in ("constant", "reflect", "replicate", "circular")], x(5, 2, 4)),
    "pad with a number": (lambda a: aten.constant_pad_nd(a, (0, 0, 1, -1), 3.0), x(5, 3, 4)),
    "write a slice": (changed(lambda a, b: a[:, 1:3].add_(b)), x(5, 4), x(5, 2)),
    "write a column": (changed(lambda a, b: a[:, 1].copy_(b)), x(5, 4), x(5)),
    "diagonals": (changed(lambda a, b: a.diagonal(0, 1, 2).add_(b.diag_embed().sum(1))), x(5, 3, 3), x(5, 3)),
    "repeat": (lambda a: (a.repeat(2, 1, 3), a.repeat_interleave(2, 0), a.tile(2)), x(5, 2)),
    "roll": (lambda a: (a.roll((1, -1), (1, 2)), a.roll(2), a.flip(1)), x(5, 3, 4)),
    "windows": (lambda a: a.unfold(1, 3, 2), x(5, 7, 2)),
    "triangles": (each(torch.tril, torch.triu), x(5, 3, 4)),
    # Reductions
    "narrow values": (lambda q, v: F.scaled_dot_product_attention(q, q * 2, v, is_causal=True), x(5, 2, 3, 6), x(5, 2, 3, 4)),
    "histograms": (lambda a, i: (a.detach().histc(4, -1, 1), a.detach().histc(3), count_in_bins(i, 3, 1, 7)), x(5, 3), ids(5, 4, high=9)),
    "counts added": (lambda a, i: a.sum(0) + i.sum(0), x(5, 3), ids(5, 3, high=9)),
    "images among words": (lambda a, m, b: a.masked_scatter(m, b), x(5, 4, 2), (ids(5, 1, high=4) != torch.arange(4)).unsqueeze(2), x(5, 3, 2)),
    "uneven images": (lambda a, m, b: a.masked_scatter(m.expand_as(a), b), x(5, 4, 2), mask(5, 4, 1), x(20, 2)),
    "sums": (lambda a: (a.sum(), a.sum(1, True), a.mean((0, 2)), a.nansum(1)), x(5, 3, 4)),
    "spread": (lambda a: (a.var(1), a.std(0, correction=0), torch.var_mean(a), torch.std_mean(a, 2, keepdim=True)), x(5, 3, 4)),
    "no spread": (lambda a: a.std(1), torch.ones(5, 3, dtype=torch.float64)),
    "extremes": (lambda a: (a.max(1), a.min(1), a.amax(1), a.amin((1, 2)), a.argmax(1), a.argmin(), a.max(), a.min()), x(5, 3, 4)),
    "ranks": (lambda a: (a.median(1), a.kthvalue(2, 1), a.topk(2), a.sort(), a.argsort(stable=True)), x(5, 3, 4)),
    "truth": (lambda m: (m.any(1), m.all(1), m.any(), m.all((1, 2)), m.count_nonzero(1)), mask(5, 3, 2)),
    "norms": (lambda a: (a.norm(dim=1), aten.norm(a, 3, [1]), a.prod(1), a.logsumexp(1)), x(5, 4)),
    "softmax": (lambda a: (a.softmax(1), a.log_softmax(0), aten._softmax(a, 1, False), aten._log_softmax(a, 1, False), F.glu(a)), x(5, 4)),
    "scans": (lambda a: (a.cumsum(1), a.cumprod(1), a.cummax(1), a.cummin(1), a.logcumsumexp(1)), x(5, 4)),
    # Element by element
    "arithmetic": (lambda a, b: (a + b, a - b, a * b, a / b, -a, 1 - a, a.detach() // 2, a.sum() + 2), x(5, 4), x(4)),
    "casts": (lambda a, i: (a.long(), i.double(), a.detach()), x(5, 4), ids(5, high=9)),
    "logic": (lambda m, n: (m & n, m | n, m ^ n, m + n), mask(5, 4), mask(4)),
    "choices": (lambda m, a, b: (torch.where(m, a, b), torch.where(m, a, 0.0), a.masked_fill(m, 1), a.isclose(b)), mask(5, 1), x(5, 4), x(4)),
    "gates": (each(F.hardswish, F.hardsigmoid, F.hardtanh, F.relu6, F.elu, F.celu, F.gelu), x(5, 4)),
    "more gates": (each(F.mish, F.leaky_relu, F.softplus, F.logsigmoid, F.softshrink, F.hardshrink), x(5, 4)),
    "gates with settings": (lambda a, w: (F.prelu(a, w), F.threshold(a, 0.1, 2)), x(5, 4, 3), x(4)),
    "complex": (lambda a, b: torch.view_as_real((torch.view_as_complex(a) * torch.polar(b.exp(), b)).conj().resolve_conj()), x(5, 3, 2), x(3)),
    "factories": (lambda a: (torch.full_like(a, 2), a.new_ones(3, 4), rows_of(a), torch.arange(0, 4)), x(5, 4)),
    "dropout": (each(F.dropout, F.dropout2d, lambda a: F.alpha_dropout(a, training=True)), x(5, 4, 2, 2)),
    "draws": (each(torch.rand_like, torch.randn_like, lambda a: torch.randint_like(a, 5), lambda a: torch.randint_like(a, 1, 5)), x(5, 4)),
    "draws from tensors": (lambda a: [f(a.detach().sigmoid()) for f in (torch.bernoulli, torch.poisson, torch.normal)], x(5, 4)),
    "draws in place": (lambda a: [f(a.detach().clone()) for f in (torch.Tensor.normal_, torch.Tensor.uniform_, torch.Tensor.exponential_)], x(5, 4)),
    # Losses
    "cross entropy": (F.cross_entropy, x(5, 7, 3), labels(5, 3, high=7)),
    "smoothed cross entropy": (lambda a, y, w: F.cross_entropy(a, y, w.detach().exp(), label_smoothing=0.1), x(5, 7), labels(5, high=7), x(7)),
    "soft cross entropy": (lambda a, y: F.cross_entropy(a, y.softmax(1)), x(5, 4), x(5, 4)),
    "nll": (F.nll_loss, x(5, 7), labels(5, high=7)),
    "regression": (each(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss), x(5, 4), x(5, 4)),
    "binary": (lambda a, y: (F.binary_cross_entropy(a.sigmoid(), y.sigmoid()), F.binary_cross_entropy_with_logits(a, y.sigmoid(), pos_weight=y.detach()[0]), F.soft_margin_loss(a, y.detach())), x(5, 4), x(5, 4)),
    "kl": (lambda a, y: F.kl_div(a, y.softmax(1), reduction="batchmean"), x(5, 4), x(5, 4)),
    "margins": (lambda a, b, y: (F.triplet_margin_loss(a, b, a * b), F.multi_margin_loss(a, y), F.cosine_embedding_loss(a, b, y % 2 * 2 - 1), F.margin_ranking_loss(a, b, a.sign())), x(5, 4), x(5, 4), ids(5, high=4)),
    "ctc": (lambda a, y, n: F.ctc_loss(a.transpose(0, 1).log_softmax(2), y + 1, n + 4, n + 1), x(5, 6, 4), ids(5, 2, high=3), ids(5, high=2)),
}  # fmt: skip


@functools.cache
def graph_of(name):
    function, *tensors = CASES[name]
    return captured(function, tuple(tensors))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_every_sharding_matches(name):
    assert_every_sharding_matches(*CASES[name], graph=graph_of(name))


def test_every_rule_has_a_case():
    def family(op):
        op = getattr(op, "described_by", op)
        return getattr(op, "overloadpacket", op)

    covered = {family(node.op) for name in CASES for node in nodes_of(graph_of(name))}
    lowered = (dispatch.__name__, fused_loss.__name__)  # No capture has them; real ranks test them.
    assert RULES[fp8_linear] is RULES[linear]
    ops = [op for op in RULES if op.__module__ not in lowered and op is not fp8_linear]
    assert not {family(op).__name__ for op in ops if family(op) not in covered}


def test_whole_numbers_fall_into_the_bins_of_histc():
    numbers = ids(200, high=23) - 5
    for bins, low, high in [(8, 0, 8), (3, -2, 10), (16, 1, 5)]:
        expected = numbers.double().histc(bins, low, high).long()
        assert torch.equal(count_in_bins(numbers, bins, low, high), expected)


def test_no_case_needs_the_static_fallback():
    sized = [name for name, (_, first, *_) in CASES.items() if first.ndim]
    assert [name for name in sized if "b" not in graph_of(name).example] == []
