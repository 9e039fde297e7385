"""Plain PyTorch decoders with the shapes and the kernels of published runs.

They are captured and never trained, so they only have to move the same bytes and do the same FLOPs.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Shape(NamedTuple):
    layers: int
    hidden: int
    ffn_hidden: int
    heads: int
    kv_heads: int
    vocab: int
    seq_len: int
    tied: bool
    # Llama's block (gated MLP, RMS norm, rotary positions); else GPT-2's.
    gated: bool


class Kernels(NamedTuple):
    flash_attention: bool = True
    fused_norm: bool = True
    fused_rotary: bool = True
    fused_loss: bool = True  # Else the logits are gathered, and go through torch's own ops.
    fused_accumulation: bool = True  # A matmul adds its dW to the gradient as it makes it.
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


class Attention(nn.Module):
    def __init__(self, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self.width = kernels, shape.hidden // shape.heads
        kv = shape.kv_heads * self.width
        sizes = [3 * shape.hidden] if kv == shape.hidden else [shape.hidden, kv, kv]
        self.qkv = nn.ModuleList(linear(shape.hidden, n, kernels) for n in sizes)
        self.out = linear(shape.hidden, shape.hidden, kernels)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
        # Capture fuses only the first order of the terms.
        return x * cos + turned * sin if self.kernels.fused_rotary else turned * sin + x * cos

    def forward(self, x: Tensor, angles: list[Tensor]) -> Tensor:
        parts = [projection(x) for projection in self.qkv]
        q, k, v = (
            part.unflatten(-1, (-1, self.width)).transpose(1, 2)
            for part in (parts[0].chunk(3, -1) if len(parts) == 1 else parts)
        )
        if angles:
            q, k = self.rotate(q, *angles), self.rotate(k, *angles)
        dropout, groups = self.kernels.dropout, q.shape[1] // k.shape[1]
        if self.kernels.flash_attention:
            mixed = F.scaled_dot_product_attention(
                q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=groups > 1
            )
        else:
            if groups > 1:
                k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
            # Megatron scales and masks inside its softmax kernel, so they cost no pass.
            mixed = F.dropout((q @ k.transpose(2, 3)).softmax(-1), dropout) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.dropout = kernels.dropout
        self.attention_norm, self.mlp_norm = norm(shape, kernels), norm(shape, kernels)
        self.attention = Attention(shape, kernels)
        self.gate = linear(shape.hidden, shape.ffn_hidden, kernels) if shape.gated else None
        self.up = linear(shape.hidden, shape.ffn_hidden, kernels)
        self.down = linear(shape.ffn_hidden, shape.hidden, kernels)

    def forward(self, x: Tensor, angles: list[Tensor]) -> Tensor:
        x = x + F.dropout(self.attention(self.attention_norm(x), angles), self.dropout)
        normed = self.mlp_norm(x)
        inner = (
            F.silu(self.gate(normed)) * self.up(normed) if self.gate else F.gelu(self.up(normed))
        )
        return x + F.dropout(self.down(inner), self.dropout)


class Decoder(nn.Module):
    def __init__(self, shape: Shape, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self.width = kernels, shape.hidden // shape.heads
        self.tokens = nn.Embedding(shape.vocab, shape.hidden)
        self.positions = None if shape.gated else nn.Embedding(shape.seq_len, shape.hidden)
        self.layers = nn.ModuleList(Layer(shape, kernels) for _ in range(shape.layers))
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
        for layer in self.layers:
            x = layer(x, angles)
        logits = self.head(self.norm(x)).flatten(0, 1)
        if self.kernels.fused_loss:
            return F.cross_entropy(logits, labels.flatten())
        return F.nll_loss(logits.log_softmax(-1, dtype=torch.float32), labels.flatten())
