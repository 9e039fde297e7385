"""Plain PyTorch decoders with the shapes and the kernels of published runs.

They are captured and never trained, so they only have to move the same bytes and do the same FLOPs.
"""

from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopar.ir.ops.experts import ExpertForm, experts


class Shape(NamedTuple):
    layers: int
    hidden: int
    ffn_hidden: int
    heads: int
    kv_heads: int
    vocab: int
    seq_len: int
    head_dim: int
    experts: int
    top_k: int
    moe_ffn_hidden: int
    shared_ffn_hidden: int
    dense_layers: int
    q_lora_rank: int
    kv_lora_rank: int
    qk_rope_dim: int
    sliding_window: int  # Of every second layer.
    tied: bool
    gated: bool  # Llama's MLP and RMS norm; else GPT-2's.
    rotary: bool


class Kernels(NamedTuple):
    flash_attention: bool = True
    fused_norm: bool = True
    fused_rotary: bool = True
    fused_loss: bool = True  # Else the logits are gathered, and go through torch's own ops.
    half_logits: bool = False  # The loss reads them without a cast.
    fused_accumulation: bool = True  # A matmul adds its dW to the gradient as it makes it.
    # One matmul for queries, keys and values, and one for the gate, with one kernel after it.
    fused_projections: bool = False
    dropout: float = 0.0
    bias: bool = False


class UnfusedLinear(nn.Module):
    """Reads its weight through a view, so autograd makes dW first and adds it up after."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1, outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.squeeze(0), self.bias)


def linear(inputs: int, outputs: int, kernels: Kernels) -> nn.Module:
    kind = nn.Linear if kernels.fused_accumulation else UnfusedLinear
    return kind(inputs, outputs, kernels.bias)


class UnfusedRMSNorm(nn.Module):
    """Squares by a product, since capture would turn the usual `pow` into one kernel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        scale = torch.rsqrt((wide * wide).mean(-1, keepdim=True) + 1e-5)
        return (wide * scale).to(x.dtype) * self.weight


def norm(shape: Shape, kernels: Kernels) -> nn.Module:
    if not shape.gated:
        return nn.LayerNorm(shape.hidden, bias=kernels.bias)
    return nn.RMSNorm(shape.hidden) if kernels.fused_norm else UnfusedRMSNorm(shape.hidden)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, fused: bool = True) -> Tensor:
    first, second = x.chunk(2, -1)
    turned = torch.cat([-second, first], -1)
    # Capture fuses only the first order of the terms.
    return x * cos + turned * sin if fused else turned * sin + x * cos


def as_heads(x: Tensor, width: int) -> Tensor:
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


def copied(x: Tensor) -> Tensor:
    """Capture would drop a `clone`."""
    return -x


class Attention(nn.Module):
    def __init__(self, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self.width, self.kv_heads = kernels, shape.head_dim, shape.kv_heads
        q, kv = shape.heads * self.width, shape.kv_heads * self.width
        self.is_grouped = q != kv
        sizes = [q, kv, kv] if self.is_grouped and not kernels.fused_projections else [q + 2 * kv]
        self.qkv = nn.ModuleList(linear(shape.hidden, n, kernels) for n in sizes)
        self.out = linear(q, shape.hidden, kernels)

    def project(self, x: Tensor) -> list[Tensor]:
        parts = [projection(x) for projection in self.qkv]
        if len(parts) == 1 and self.is_grouped:
            groups = parts[0].unflatten(-1, (self.kv_heads, -1))
            q, k, v = groups.split([groups.shape[-1] - 2 * self.width, self.width, self.width], -1)
            return [
                as_heads(q.flatten(2), self.width),
                k.transpose(1, 2),
                copied(v).transpose(1, 2),
            ]
        parts = parts if self.is_grouped else parts[0].chunk(3, -1)
        return [as_heads(part, self.width) for part in parts]

    def forward(self, x: Tensor, angles: list[Tensor], mask: Tensor | None) -> Tensor:
        q, k, v = self.project(x)
        if angles:
            q, k = (rotate(one, *angles, self.kernels.fused_rotary) for one in (q, k))
        dropout, groups = self.kernels.dropout, q.shape[1] // k.shape[1]
        if self.kernels.flash_attention:
            mixed = F.scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=groups > 1
            )
        else:
            if groups > 1:
                k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
            # Megatron scales and masks inside its softmax kernel, so they cost no pass.
            mixed = F.dropout((q @ k.transpose(2, 3)).softmax(-1), dropout) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class LatentAttention(nn.Module):
    def __init__(self, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.shape, width = shape, shape.head_dim
        self.q_down = linear(shape.hidden, shape.q_lora_rank, kernels)
        self.kv_down = linear(shape.hidden, shape.kv_lora_rank + shape.qk_rope_dim, kernels)
        self.q_norm, self.kv_norm = nn.RMSNorm(shape.q_lora_rank), nn.RMSNorm(shape.kv_lora_rank)
        self.q_up = linear(shape.q_lora_rank, shape.heads * (width + shape.qk_rope_dim), kernels)
        self.kv_up = linear(shape.kv_lora_rank, shape.heads * 2 * width, kernels)
        self.out = linear(shape.heads * width, shape.hidden, kernels)

    def forward(self, x: Tensor, angles: list[Tensor], mask: None) -> Tensor:
        width, turning = self.shape.head_dim, self.shape.qk_rope_dim
        q = as_heads(self.q_up(self.q_norm(self.q_down(x))), width + turning)
        q, q_turning = q.split([width, turning], -1)
        latent, k_turning = self.kv_down(x).split([self.shape.kv_lora_rank, turning], -1)
        k, v = as_heads(self.kv_up(self.kv_norm(latent)), 2 * width).split([width, width], -1)
        k_turning = rotate(k_turning.unsqueeze(1), *angles).expand(-1, self.shape.heads, -1, -1)
        q, k = torch.cat([q, rotate(q_turning, *angles)], -1), torch.cat([k, k_turning], -1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    """`glu` and `gelu` move what a fused SwiGLU and a fused squared ReLU do."""

    def __init__(self, shape: Shape, width: int, kernels: Kernels) -> None:
        super().__init__()
        self.is_fused = shape.gated and kernels.fused_projections
        has_gate = shape.gated and not self.is_fused
        self.gate = linear(shape.hidden, width, kernels) if has_gate else None
        self.up = linear(shape.hidden, width * (1 + self.is_fused), kernels)
        self.down = linear(width, shape.hidden, kernels)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_fused:
            return self.down(F.glu(self.up(x).unflatten(-1, (2, -1)), -2).squeeze(-2))
        return self.down(F.silu(self.gate(x)) * self.up(x) if self.gate else F.gelu(self.up(x)))


class Mixture(nn.Module):
    def __init__(self, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.top_k, width = shape.top_k, shape.moe_ffn_hidden
        self.router = nn.Linear(shape.hidden, shape.experts, bias=False)
        self.up = nn.Parameter(torch.empty(shape.experts, 2 * width, shape.hidden))
        self.down = nn.Parameter(torch.empty(shape.experts, shape.hidden, width))
        shared = shape.shared_ffn_hidden
        self.shared = Mlp(shape, shared, kernels) if shared else None

    def forward(self, x: Tensor) -> Tensor:
        tokens, form = x.flatten(0, 1), ExpertForm(F.glu, transposed=False, splittable=True)
        shares, ids = self.router(tokens).softmax(-1).topk(self.top_k)
        routed = experts(tokens, ids, shares, form, self.up, self.down, None, None).view_as(x)
        return routed + self.shared(x) if self.shared else routed


class Layer(nn.Module):
    def __init__(self, shape: Shape, kernels: Kernels, is_dense: bool) -> None:
        super().__init__()
        self.dropout = kernels.dropout
        self.attention_norm, self.mlp_norm = norm(shape, kernels), norm(shape, kernels)
        self.attention = (LatentAttention if shape.kv_lora_rank else Attention)(shape, kernels)
        self.mlp = Mlp(shape, shape.ffn_hidden, kernels) if is_dense else Mixture(shape, kernels)

    def forward(self, x: Tensor, angles: list[Tensor], mask: Tensor | None) -> Tensor:
        x = x + F.dropout(self.attention(self.attention_norm(x), angles, mask), self.dropout)
        return x + F.dropout(self.mlp(self.mlp_norm(x)), self.dropout)


class Decoder(nn.Module):
    def __init__(self, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self.window = kernels, shape.sliding_window
        self.width = shape.qk_rope_dim or shape.head_dim
        self.tokens = nn.Embedding(shape.vocab, shape.hidden)
        self.positions = None if shape.rotary else nn.Embedding(shape.seq_len, shape.hidden)
        self.layers = nn.ModuleList(
            Layer(shape, kernels, not shape.experts or at < shape.dense_layers)
            for at in range(shape.layers)
        )
        self.norm = norm(shape, kernels)
        self.head = nn.Linear(shape.hidden, shape.vocab, bias=False)
        if shape.tied:
            self.head.weight = self.tokens.weight

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        x, places, angles = self.tokens(ids), torch.arange(ids.shape[1], device=ids.device), []
        if self.positions:
            x = x + self.positions(places)
        else:
            turns = places[:, None] * torch.logspace(0, -4, self.width, device=ids.device)
            angles = [turns.cos().to(x.dtype), turns.sin().to(x.dtype)]
        masks = [None, None]
        if self.window:
            queries, keys = places[:, None], places[None, :]
            masks[0] = ((keys <= queries) & (keys > queries - self.window))[None, None]
        for at, layer in enumerate(self.layers):
            x = layer(x, angles, masks[at % 2])
        logits = self.head(self.norm(x)).flatten(0, 1)
        if self.kernels.fused_loss:
            with (
                torch.autocast("cpu", enabled=False) if self.kernels.half_logits else nullcontext()
            ):
                return F.cross_entropy(logits, labels.flatten())
        return F.nll_loss(logits.log_softmax(-1, dtype=torch.float32), labels.flatten())
