"""A small decoder that has something for every kind of plan to split."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopar.frontend.job import Job
from autopar.ir.ops.experts import ExpertForm, experts

_VOCABULARY, _HEADS, _KV_HEADS, _CHOICES = 251, 4, 2, 2
_FORM = ExpertForm(F.gelu, transposed=False, splittable=True)


class _Experts(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.up = nn.Parameter(torch.randn(count, 2 * width, width) * width**-0.5)
        self.down = nn.Parameter(torch.randn(count, width, 2 * width) * width**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        scores = self.router(rows)
        weights, ids = scores.softmax(-1).topk(_CHOICES)
        rows = rows.to(scores.dtype)  # Autocast leaves `experts` alone.
        return experts(rows, ids, weights, _FORM, self.up, self.down, None, None).view(x.shape)


class _Layer(nn.Module):
    def __init__(self, width: int, expert_count: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(width), nn.LayerNorm(width)
        shared = width * _KV_HEADS // _HEADS
        self.qkv = nn.ModuleList(nn.Linear(width, n, bias=False) for n in (width, shared, shared))
        self.out = nn.Linear(width, width)
        self.mlp: nn.Module
        if expert_count:
            self.mlp = _Experts(width, expert_count)
        else:
            self.mlp = nn.Sequential(
                nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        normed, head = self.first_norm(x), x.shape[-1] // _HEADS
        q, k, v = (part(normed).unflatten(-1, (-1, head)).transpose(1, 2) for part in self.qkv)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second_norm(x))


class Decoder(nn.Module):
    def __init__(self, width: int, layers: int, expert_count: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, width)
        nn.init.normal_(self.tokens.weight, std=width**-0.5)
        self.layers = nn.ModuleList(_Layer(width, expert_count) for _ in range(layers))

    def forward(
        self,
        ids: Tensor,
        labels: Tensor,
        kept: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        at = torch.arange(ids.shape[1], device=ids.device)
        mask, x = at <= at[:, None], self.tokens(ids)
        mask = mask if kept is None else mask & kept[:, None, None, :]
        if position_ids is not None:
            documents = (position_ids == 0).cumsum(1)
            mask = mask & (documents[:, :, None] == documents[:, None, :])[:, None]
        for layer in self.layers:
            x = layer(x, mask)
        return F.cross_entropy(F.linear(x, self.tokens.weight).flatten(0, 1), labels.flatten())


def decoder_job(
    rows: int,
    layers: int = 2,
    width: int = 64,
    length: int = 128,  # A multiple of 128 lets cuDNN's attention run.
    expert_count: int = 0,
    padded: bool = False,
    packed: bool = False,
) -> Job:
    """The same on every rank, and at every call."""
    torch.manual_seed(0)
    ids, labels = torch.randint(_VOCABULARY, (2, rows, length))
    kept = torch.arange(length) < torch.randint(length // 2, length, (rows, 1))
    batch = {"ids": ids, "labels": labels.masked_fill(~kept, -100)}
    if packed:  # Each row has documents of its own length.
        batch["position_ids"] = torch.arange(length) % torch.randint(3, length // 2, (rows, 1))
    return Job(Decoder(width, layers, expert_count), batch | ({"kept": kept} if padded else {}))
