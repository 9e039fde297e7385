"""Scaled dot-product attention, with grouped KV heads, and rotary position embedding."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from autopar.ir.graph import Node, Value
from autopar.ir.ops.attention_kernels import AttentionCall, attention_on_gpu, enabled_kernels
from autopar.ir.ops.base import aten, is_traced, primitive, rewrite, rule, traced_value
from autopar.ir.ops.cost import (
    OpCost,
    Site,
    Work,
    dtype_name,
    prices,
    python_function,
)
from autopar.ir.rules import Part, Rule
from autopar.ir.sizes import Env, concrete
from autopar.torch_internals import statically_known_true

# What the runtime passes in place of a mask that it knows to hide only the future, or nothing.
CAUSAL, UNMASKED = "causal", "unmasked"
_MASK_ALIGNMENT = 8


@primitive
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: float | None,
    kernels: tuple[str, ...],
) -> Tensor:
    """All are [batch, heads, length, width]; `k` and `v` may have fewer heads.

    `kernels` are those that the model allows at this call.
    """
    if isinstance(mask, str):
        mask, causal = None, causal or mask == CAUSAL
    if is_traced(q):
        return q.new_empty((*q.shape[:-1], v.shape[-1]))
    if q.numel() == 0:  # Kernels reject an empty shard; its gradients must still flow.
        nothing = k.sum() + v.sum() + (mask.sum() if mask is not None else 0)
        return (q.sum(-1, keepdim=True) + nothing).expand(*q.shape[:-1], v.shape[-1]).to(q.dtype)
    k, v = k.to(q.dtype), v.to(q.dtype)
    if q.is_cuda:
        return attention_on_gpu(q, k, v, mask, dropout, causal, scale, kernels)
    # A CPU has two kernels, and takes the fused one wherever it can.
    with contextlib.nullcontext() if "flash" in kernels else sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout, causal, scale=scale, enable_gqa=q.shape[1] > k.shape[1]
        )


attention.random = lambda q, k, v, mask, dropout, *args: dropout > 0  # type: ignore[attr-defined]


def _some_query_heads(part: Part, q: Tensor, k: Tensor, v: Tensor, *args: Any) -> Tensor:
    """More ranks than KV heads: each takes the KV heads that its query heads use."""
    groups = part.size // k.shape[1]
    first, last = part.offset // groups, (part.offset + part.length - 1) // groups
    if part.length and first == last:
        return attention(q, k.narrow(1, first, 1), v.narrow(1, first, 1), *args)
    heads = torch.arange(part.offset, part.offset + part.length, device=q.device) // groups
    return attention(q, k.index_select(1, heads), v.index_select(1, heads), *args)


@rule(attention)
def attention_rule(q: Value, k: Value, v: Value, *args: Any) -> Rule:
    spec = "b (k g) _ _, b k _ _, b k _ _, b (k g) _ _ -> b (k g) _ _"
    if q.shape[1] == k.shape[1]:
        return Rule(spec)
    also = "_ h _ _, _ _ _ _, _ _ _ _, _ h _ _ -> _ h _ _"
    return Rule(spec, sizes={"k": k.shape[1]}, also=also, own={"h": _some_query_heads})


def empty_mask(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A GPU's kernel would copy a mask whose rows are not aligned, and keep that in each layer."""
    spare = -shape[-1] % _MASK_ALIGNMENT if device.type == "cuda" else 0
    return torch.empty(*shape[:-1], shape[-1] + spare, dtype=dtype, device=device)[..., : shape[-1]]


@primitive
def attention_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask in the additive form that kernels take, made once rather than in every layer."""
    if not is_traced(mask) and mask.is_cuda and mask.shape[-1] % _MASK_ALIGNMENT:
        made = empty_mask(mask.shape, dtype, mask.device)
    elif mask.dtype == torch.bool:
        made = torch.empty_like(mask, dtype=dtype)
    else:
        return mask.to(dtype)
    if mask.dtype == torch.bool:
        return made.fill_(-torch.inf).masked_fill_(mask, 0)
    return made.copy_(mask)


@rule(attention_mask)
def attention_mask_rule(mask: Value, dtype: torch.dtype) -> Rule:
    return Rule("b h _ _ -> b h _ _")


@rewrite(aten.scaled_dot_product_attention.default)
def as_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if q.ndim == k.ndim == v.ndim == 3:
        mask = mask.unsqueeze(1) if mask is not None and mask.ndim == 3 else mask
        q, k, v = q.unsqueeze(1), k.unsqueeze(1), v.unsqueeze(1)
        return as_attention(q, k, v, mask, dropout, causal, scale).squeeze(1)
    if not q.ndim == k.ndim == v.ndim == 4 or q.shape[1] % k.shape[1] or k.shape[1] != v.shape[1]:
        return NotImplemented
    if k.shape[2] != v.shape[2] or k.shape[3] != q.shape[3]:
        raise RuntimeError(
            f"attention cannot join {list(q.shape)}, {list(k.shape)}, {list(v.shape)}"
        )
    if statically_known_true(v.shape[3] < q.shape[3]):  # Fused kernels need equal widths.
        wide = F.pad(v, (0, q.shape[3] - v.shape[3]))
        return as_attention(q, k, wide, mask, dropout, causal, scale)[..., : v.shape[3]]
    if not q.shape[0] == k.shape[0] == v.shape[0]:
        rows = torch.broadcast_shapes(q.shape[:1], k.shape[:1], v.shape[:1])
        q, k, v = (x.expand(*rows, -1, -1, -1) for x in (q, k, v))
    if mask is not None:
        mask = mask.reshape([1] * (4 - mask.ndim) + list(mask.shape))
        for dim in (0, 1) if not traced_value(mask).requires_grad else ():
            if statically_known_true(mask.stride(dim) == 0):  # Expanded: let the kernel broadcast.
                mask = mask.narrow(dim, 0, 1)
        mask = attention_mask(mask, q.dtype)
    return attention(q, k, v, mask, dropout, causal, scale, enabled_kernels())


def _rotate(x: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, sign: int) -> Tensor:
    half = x.shape[-1] // 2
    result = x * cos
    result[..., :half].addcmul_(x[..., half:], first_sin, value=-sign)
    result[..., half:].addcmul_(x[..., :half], second_sin, value=sign)
    return result


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first_sin, second_sin = sin.chunk(2, -1)
        return _rotate(x, cos, first_sin, second_sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first_sin, second_sin = sin.chunk(2, -1)
        return _rotate(grad, cos, second_sin, first_sin, -1), None, None


@primitive
def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x * cos + cat(-second half, first half) * sin`, in two passes over memory, not five."""
    return _Rotary.apply(x, cos, sin)


@rule(rotary)
def rotary_rule(x: Value, cos: Value, sin: Value) -> Rule:
    return Rule("... _, ... _, ... _ -> ... _")


def planned_call(node: Node, env: Env, mask_form: Callable[[Value], str | None]) -> AttentionCall:
    """An attention node as its kernel gets it, on a batch like the example."""
    q, k, v, mask, _, causal = node.args[:6]
    form = mask_form(mask) if mask is not None and mask.hoisted else None
    q_shape, k_shape, v_shape = (concrete(x.shape, env) for x in (q, k, v))
    sizes = (q_shape[2], k_shape[2]), (q_shape[3], v_shape[3])
    masked = mask is not None and form is None
    return AttentionCall(q.dtype.itemsize, *sizes, masked, causal or form == CAUSAL)


@prices(attention)
def attention_cost(site: Site, cost: OpCost) -> None:
    node, cluster = site.node, site.cluster
    call = planned_call(node, site.env, site.mask_form)
    mask, dropout, allowed = node.args[3], node.args[4], node.args[7]
    if cluster.device_type == "cuda":
        kernel = call.kernels(allowed, cluster.device.fast_cudnn)[0]
    elif dropout or (mask is not None and mask.requires_grad) or "flash" not in allowed:
        return  # The CPU's fused kernel does not run, so the probe has seen what does.
    else:
        kernel = "cpu"
    (batch, heads, q_len, width), (_, kv_heads, kv_len, _) = site.shapes[:2]
    if kernel == "math":
        return _unfused_attention(site, cost, batch * heads, q_len, kv_len, width)
    shape = (batch, heads, max(min(kv_heads, heads), 1), q_len, kv_len, width)
    dtype, causal = dtype_name(node.outputs[0].dtype), call.causal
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


prices(rotary)(python_function)
