"""Jobs that are only planned, so they can be wide: no weight is allocated."""

import functools
import random

import small_models
import torch
from cpu_profile import cpu_cluster
from torch import nn

import autopar
from autopar.costmodel.presets import preset
from autopar.planner.search.score import make_scorer


def wide_llama(rows, length, layers=4, hidden=4096, **sizes):
    with autopar.lazy_init():
        model = small_models.llama(
            layers,
            32,
            hidden_size=hidden,
            intermediate_size=4 * hidden,
            num_attention_heads=32,
            **sizes,
        )
    return autopar.Job(model, small_models.tokens(rows=rows, length=length, mask=False))


def mean_output(model, batch):
    return model(batch).mean()


class Residual(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def mlp(rows, width, inners, classes=1024, frozen=0):
    with autopar.lazy_init():
        layers = [Residual(width, inner) for inner in inners]
        model = nn.Sequential(
            nn.Linear(64, width), nn.Sequential(*layers), nn.Linear(width, classes)
        )
    for layer in layers[:frozen]:
        layer.requires_grad_(False)
    return autopar.Job(model, torch.ones(rows, 512, 64), mean_output)


def experts(rows, length, layers, **settings):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = dict(hidden_size=1024, intermediate_size=4096, num_attention_heads=8, vocab_size=8000)
    with autopar.lazy_init():
        model = MixtralForCausalLM(MixtralConfig(num_hidden_layers=layers, **sizes, **settings))
    return autopar.Job(model, small_models.tokens(rows=rows, length=length, mask=False))


JOBS = {
    "llama": lambda: wide_llama(32, 2048, 22, 2048, vocab_size=32000),
    "experts": lambda: experts(24, 1024, 13),
    "balanced experts": lambda: experts(16, 1024, 14, output_router_logits=True),
    "uneven": lambda: mlp(64, 1024, [4096] * 9 + [512] * 14, 16000, frozen=3),
    "small layers": lambda: mlp(16, 256, [1024] * 41),
}


@functools.cache
def scorer_for(name):
    """Of one of JOBS, on a cluster and in a precision that its name decides."""
    chance = random.Random(name)
    if name == "small layers":
        return make_scorer(JOBS[name](), cpu_cluster(4), None, None)
    cluster = preset(
        chance.choice(["h100", "a100-40g"]), 16, devices_per_node=chance.choice([4, 8])
    )
    return make_scorer(JOBS[name](), cluster, None, {"amp.dtype": "bf16", "amp.level": "O2"})
