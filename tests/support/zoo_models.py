"""Plain PyTorch models for the zoo: what users write when no library has their architecture."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Encoder(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, 32)
        layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(32, vocabulary)

    def forward(self, input_ids, labels, attention_mask):
        x = self.encoder(self.embed(input_ids), src_key_padding_mask=attention_mask == 0)
        return F.cross_entropy(self.head(x).transpose(1, 2), labels)


class Recommender(nn.Module):
    """Tables that hold nearly all the weights, and dot products between their rows."""

    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(20_011, 8)
        self.items = nn.Embedding(10_007, 8)
        self.history = nn.EmbeddingBag(10_007, 8, mode="mean", padding_idx=0)
        self.dense = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 8))
        self.top = nn.Sequential(nn.Linear(14, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, user, item, history, features, clicked):
        dense = self.dense(features)
        rows = torch.stack([dense, self.users(user), self.items(item), self.history(history)], 1)
        first, second = torch.triu_indices(4, 4, 1)
        pairs = torch.einsum("bid,bjd->bij", rows, rows)[:, first, second]
        scores = self.top(torch.cat([dense, pairs], 1)).squeeze(1)
        return F.binary_cross_entropy_with_logits(scores, clicked)


class _Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(4, before), nn.Conv2d(before, after, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(4, after), nn.Conv2d(after, after, 3, padding=1)
        self.time, self.skip = nn.Linear(16, after), nn.Conv2d(before, after, 1)

    def forward(self, x, time):
        hidden = self.conv1(F.silu(self.norm1(x))) + self.time(time)[:, :, None, None]
        return self.skip(x) + self.conv2(F.silu(self.norm2(hidden)))


class UNet(nn.Module):
    """Predicts the noise in an image, as diffusion models do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("signal", torch.linspace(0.999, 0.9, 20).cumprod(0))
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.down = nn.ModuleList([_Residual(8, 8), _Residual(8, 16)])
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.widen = nn.ConvTranspose2d(16, 16, 2, stride=2)
        self.up = nn.ModuleList([_Residual(32, 8), _Residual(16, 8)])
        self.out = nn.Conv2d(8, 3, 3, padding=1)

    def forward(self, image, noise, step):
        signal = self.signal[step].view(-1, 1, 1, 1)
        angles = step[:, None] * torch.exp(-math.log(100) * torch.arange(8) / 8)
        time = torch.cat([angles.sin(), angles.cos()], 1)
        fine = self.down[0](self.stem(signal.sqrt() * image + (1 - signal).sqrt() * noise), time)
        coarse = self.down[1](F.avg_pool2d(fine, 2), time)
        low = F.max_pool2d(coarse, 2)
        pixels = low.flatten(2).transpose(1, 2)
        low = low + self.attention(pixels, pixels, pixels)[0].transpose(1, 2).reshape(low.shape)
        x = self.up[0](torch.cat([self.widen(low), coarse], 1), time)
        x = self.up[1](torch.cat([F.interpolate(x, scale_factor=2), fine], 1), time)
        return F.mse_loss(self.out(x), noise)


class Tagger(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, 16)
        self.lstm = nn.LSTM(16, 12, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(24, vocabulary)

    def forward(self, input_ids, labels, attention_mask):
        logits = self.head(self.lstm(self.embed(input_ids))[0])
        counted = labels != -100
        return F.cross_entropy(logits[counted], labels[counted])
