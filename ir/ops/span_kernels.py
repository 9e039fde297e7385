"""Attention over spans, call by call. Its results can be merged, which a ring needs.

Tensors are [batch, heads, length, width]. `totals` are each query's log of the sum of exp(score).
A kernel's backward takes those of all keys, and so gives the true gradients of a part of them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ir.ops.attention_kernels import empty_mask, span_kernel
from autopar.ir.ops.base import aten, default_generator
from autopar.ir.ops.spans import NO_LIMIT, Pack, Spans, Tile

_TOTALS_ALIGNMENT = 32  # Of the efficient kernel.


class Settings(NamedTuple):
    dropout: float
    scale: float | None
    allowed: Sequence[str]


class Trace(NamedTuple):
    """What backward needs of a forward, besides its tensors."""

    kernel: str
    states: list[Any]  # Each call's, for dropout.


class _Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    causal: bool
    dropout: float
    scale: float | None


Forward = tuple[Tensor, Tensor, Any]  # The result, the totals and the state.


def _cpu(call: _Call) -> Forward:
    result, totals = aten._scaled_dot_product_flash_attention_for_cpu(
        *call[:3], 0.0, call.causal, attn_mask=call.mask, scale=call.scale
    )
    return result, totals, None


def _cpu_backward(call: _Call, grad: Tensor, result: Tensor, totals: Tensor, _: Any) -> Any:
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, *call[:3], result, totals, 0.0, call.causal, attn_mask=call.mask, scale=call.scale
    )


def _cudnn(call: _Call) -> Forward:
    result, totals, *sizes, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
        *call[:3], None, True, call.dropout, call.causal, scale=call.scale
    )
    return result, totals.reshape(result.shape[:3]), (totals.shape, seed, offset, None, *sizes)


def _cudnn_backward(call: _Call, grad: Tensor, result: Tensor, totals: Tensor, state: Any) -> Any:
    saved = (result, totals.contiguous().view(state[0]), *state[1:])
    return aten._scaled_dot_product_cudnn_attention_backward(
        grad, *call[:3], *saved, call.dropout, call.causal, scale=call.scale
    )


def _ungrouped(call: _Call) -> tuple[Any, ...]:
    q, groups = call.q, call.q.shape[1] // call.k.shape[1]
    k, v = (x.repeat_interleave(groups, 1) if groups > 1 else x for x in (call.k, call.v))
    return q, k, v, None if call.mask is None else call.mask.expand(*q.shape[:3], -1)


def _efficient(call: _Call) -> Forward:
    result, totals, *state = aten._scaled_dot_product_efficient_attention(
        *_ungrouped(call), True, call.dropout, call.causal, scale=call.scale
    )
    return result, totals[..., : result.shape[2]], state


def _efficient_backward(
    call: _Call, grad: Tensor, result: Tensor, totals: Tensor, state: Any
) -> Any:
    totals = F.pad(totals, (0, -totals.shape[2] % _TOTALS_ALIGNMENT), value=torch.inf).contiguous()
    how = (call.dropout, [True, True, True, False], call.causal)
    dq, *of_keys, _ = aten._scaled_dot_product_efficient_attention_backward(
        grad, *_ungrouped(call), by_tokens(result), totals, *state, *how, scale=call.scale
    )
    if call.q.shape[1] > call.k.shape[1]:
        of_keys = [x.unflatten(1, (call.k.shape[1], -1)).sum(2) for x in of_keys]
    return dq, *of_keys


def _grouped(x: Tensor, call: _Call) -> Tensor:
    return x.to(_wide(x)).unflatten(1, (call.k.shape[1], -1))


def _scores(call: _Call) -> tuple[Tensor, Tensor, Tensor]:
    """With the scaled queries, and the keys."""
    q, k = _grouped(call.q, call) * _scale(call), _grouped(call.k, call)
    scores = q @ k.mT
    if call.mask is not None:
        scores.flatten(1, 2).add_(call.mask)
    return scores, q, k


def _scale(call: _Call) -> float:
    return call.q.shape[3] ** -0.5 if call.scale is None else call.scale


def _kept(odds: Tensor, dropout: float) -> Tensor:
    return torch.rand_like(odds).ge_(dropout).mul_(1 / (1 - dropout) if dropout < 1 else 0)


def _math(call: _Call) -> Forward:
    scores, state = _scores(call)[0], None
    totals = scores.logsumexp(-1, keepdim=True)
    odds = scores.sub_(finite(totals)).exp_()
    if call.dropout:
        state = default_generator(odds.device).get_state()
        odds *= _kept(odds, call.dropout)
    result = (odds @ _grouped(call.v, call)).flatten(1, 2).to(call.q.dtype)
    return result, totals.flatten(1, 2).squeeze(3), state


def _math_backward(call: _Call, grad: Tensor, result: Tensor, totals: Tensor, state: Any) -> Any:
    (scores, q, k), grad = _scores(call), _grouped(grad, call)
    odds = used = scores.sub_(_grouped(totals, call)[..., None]).exp_()
    of_scores = grad @ _grouped(call.v, call).mT
    if call.dropout:
        generator = default_generator(odds.device)
        now = generator.get_state()
        generator.set_state(state)
        kept = _kept(odds, call.dropout)
        generator.set_state(now)
        of_scores, used = of_scores.mul_(kept), kept.mul_(odds)
    of_scores.sub_((grad * _grouped(result, call)).sum(-1, keepdim=True)).mul_(odds)
    dq = (of_scores @ k).mul_(_scale(call)).flatten(1, 2)
    return dq, (of_scores.mT @ q).sum(2), (used.mT @ grad).sum(2)


_TILE_KERNELS: dict[str, tuple[Callable[..., Forward], Callable[..., Any]]] = {
    "cpu": (_cpu, _cpu_backward),
    "cudnn": (_cudnn, _cudnn_backward),
    "efficient": (_efficient, _efficient_backward),
    "math": (_math, _math_backward),
}


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def finite(totals: Tensor) -> Tensor:
    """Any number does for a query that sees no key, as all its scores are hidden."""
    return totals.masked_fill(totals == -torch.inf, 0)


def by_tokens(x: Tensor) -> Tensor:
    """With each token's heads side by side in memory, as the kernels and projections like them."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def zeros_by_tokens(like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    rows, heads, length, _ = like.shape
    return like.new_zeros((rows, length, heads, width), dtype=dtype).transpose(1, 2)


def _call(spans: Spans, tile: Tile, q: Tensor, k: Tensor, v: Tensor, how: Settings) -> _Call:
    rows, queries, keys = tile[:3]
    mask = None
    if tile.masked:
        hidden = spans.hidden(tile)
        if spans.bias:
            bias, excess = (x[rows, :, queries] for x in spans.bias)
            mask = empty_mask(bias[..., keys].shape, q.dtype, q.device)
            mask.copy_(bias[..., keys]).sub_(excess)
        else:
            mask = empty_mask(hidden.shape, q.dtype, q.device).zero_()
        mask.masked_fill_(hidden, -torch.inf)
    parts = (q[rows, :, queries], k[rows, :, keys], v[rows, :, keys])
    return _Call(*parts, mask, tile.causal, how.dropout, how.scale)


def _tokens(x: Tensor, chosen: Tensor | None = None) -> Tensor:
    """[batch × length, heads, …]"""
    flat = x.transpose(1, 2).flatten(0, 1)
    return flat if chosen is None else flat.index_select(0, chosen)


def _by_heads(flat: Tensor, rows: int) -> Tensor:
    return flat.unflatten(0, (rows, -1)).transpose(1, 2)


def _packed(pack: Pack, q: Tensor, k: Tensor, v: Tensor, how: Settings) -> tuple[Any, Any, Any]:
    """The kernel's operands, its other arguments, and its options."""
    operands = (_tokens(q, pack.chosen[0]), *(_tokens(x, pack.chosen[1]) for x in (k, v)))
    causal = pack.causal and pack.left == NO_LIMIT
    window = {"window_size_left": pack.left, "window_size_right": 0 if pack.causal else NO_LIMIT}
    return (
        operands,
        (*pack.bounds, *pack.longest, how.dropout, causal),
        window | {"scale": how.scale},
    )


def _calls(spans: Spans, kernel: str, rows: int) -> Sequence[Pack | Tile]:
    return spans.packs(rows) if kernel == "flash" else spans.tiles(kernel)


def attend(
    spans: Spans, q: Tensor, k: Tensor, v: Tensor, how: Settings
) -> tuple[Tensor, Tensor, Trace]:
    """A query that sees no key gets zeros, as in torch, and a total of -inf."""
    kernel = span_kernel(q, k, v, how.dropout, how.allowed, spans.is_plain, bool(spans.bias))
    trace, result = Trace(kernel, []), None
    for part in _calls(spans, kernel, len(q)):
        if isinstance(part, Pack):
            operands, arguments, options = _packed(part, q, k, v, how)
            own, sums, *state, _ = aten._flash_attention_forward(
                *operands, *arguments, False, **options
            )
            trace.states.append(state)
            if part.chosen[0] is None:
                return _by_heads(own, len(q)), _by_heads(sums.T, len(q)), trace
        else:
            call = _call(spans, part, q, k, v, how)
            own, sums, state = _TILE_KERNELS[kernel][0](call)
            trace.states.append(state)
            if call.mask is not None:  # Kernels differ in what they give such queries.
                is_blind = call.mask.amax(-1) == -torch.inf
                own, sums = (
                    own.masked_fill_(is_blind[..., None], 0),
                    sums.masked_fill(is_blind, -torch.inf),
                )
            if call.q.shape == q.shape:
                return own, sums, trace
        if result is None:
            result, totals = nothing_seen(q, v, q.dtype)
        if isinstance(part, Pack):
            assert part.chosen[0] is not None
            _tokens(result).index_copy_(0, part.chosen[0], own)
            _tokens(totals).index_copy_(0, part.chosen[0], sums.T)
        else:
            result[part.rows, :, part.queries], totals[part.rows, :, part.queries] = own, sums
    return (*nothing_seen(q, v, q.dtype), trace) if result is None else (result, totals, trace)


def nothing_seen(q: Tensor, v: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    totals = zeros_by_tokens(q, 1, _wide(q)).squeeze(3).fill_(-torch.inf)
    return zeros_by_tokens(q, v.shape[3], dtype), totals


def gradient_sums(*operands: Tensor) -> list[Tensor]:
    return [zeros_by_tokens(x, x.shape[3], _wide(x)) for x in operands]


def attend_backward(
    spans: Spans,
    operands: Sequence[Tensor],
    how: Settings,
    trace: Trace,
    ends: tuple[Tensor, Tensor, Tensor],
    sums: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """`ends` are the result's gradient, the result and the totals. It adds into `sums`, if any."""
    (q, k, v), (grad, result, totals) = operands, ends
    totals = finite(totals)
    for part, state in zip(_calls(spans, trace.kernel, len(q)), trace.states):
        if isinstance(part, Pack):
            packed, arguments, options = _packed(part, q, k, v, how)
            dy, y, own = (_tokens(x, part.chosen[0]) for x in (grad, result, totals))
            grads = aten._flash_attention_backward(
                dy, *packed, y, own.T.contiguous(), *arguments, *state, **options
            )
            if not sums and part.chosen[0] is None and part.chosen[1] is None:
                return [_by_heads(x, len(q)) for x in grads]
            sums = sums or gradient_sums(q, k, v)
            for total, chosen, one in zip(
                map(_tokens, sums), (*part.chosen, part.chosen[1]), grads
            ):
                total.add_(one) if chosen is None else total.index_add_(
                    0, chosen, one.to(total.dtype)
                )
        else:
            call = _call(spans, part, q, k, v, how)
            own_ends = (x[part.rows, :, part.queries] for x in (grad, result, totals))
            grads = _TILE_KERNELS[trace.kernel][1](call, *own_ends, state)
            if not sums and (call.q.shape, call.k.shape) == (q.shape, k.shape):
                return grads
            sums = sums or gradient_sums(q, k, v)
            for total, along, one in zip(sums, (part.queries, part.keys, part.keys), grads):
                total[part.rows, :, along].add_(one)
    return sums or gradient_sums(q, k, v)


class _OverSpans(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Spans, how: Settings) -> Tensor:
        result, totals, ctx.trace = attend(spans, q, k, v, how)
        ctx.spans, ctx.how = spans, how
        ctx.save_for_backward(q, k, v, result, totals)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        *operands, result, totals = ctx.saved_tensors
        ends = (by_tokens(grad), result, totals)
        grads = attend_backward(ctx.spans, operands, ctx.how, ctx.trace, ends)
        return *(one.to(grad.dtype) for one in grads), None, None


def attention_over_spans(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, causal: bool, how: Settings
) -> Tensor:
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    return _OverSpans.apply(q, k, v, spans.fitted(q.shape[2], causal), how)
