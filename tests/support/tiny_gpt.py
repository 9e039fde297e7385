"""A model file that captures quickly: fused QKV, tied weights, a buffer and a scalar parameter."""

import random

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, HEADS, LENGTH = 13, 12, 3, 6


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        # A key's bias has no gradient but for rounding, which Adam would blow up.
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in self.qkv(self.norm(x)).chunk(3, -1)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))


class TinyGPT(nn.Module):
    def __init__(self, dropout=0.0, layers=2):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.tokens.weight, std=0.3)
        self.register_buffer("positions", 0.1 * torch.randn(LENGTH, WIDTH))
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(layers))
        self.gain = nn.Parameter(torch.tensor(0.9))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids, labels=None):
        x = self.tokens(ids) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.gain


def build_model():
    return TinyGPT()


def with_dropout():
    return TinyGPT(dropout=0.3)


def compute_loss(model, batch):
    return F.cross_entropy(model(batch["ids"]).flatten(0, 1), batch["labels"].flatten())


def build_optimizer(model):
    matrices = [p for p in model.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if p.ndim != 2]
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=0.01)


def build_dataset(rows=22):
    """Each row counts upwards, and has its own number of labels."""
    ids = (torch.arange(rows)[:, None] + torch.arange(LENGTH)) % VOCABULARY
    labels = ((ids + 1) % VOCABULARY).masked_fill(
        torch.arange(LENGTH) > torch.arange(rows)[:, None] % 7, -100
    )
    return [{"ids": a, "labels": b} for a, b in zip(ids, labels)]


def example_batch(seed=0, rows=6):
    return torch.utils.data.default_collate(random.Random(seed).sample(build_dataset(), rows))
