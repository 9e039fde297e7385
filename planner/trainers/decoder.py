"""A job as other trainers see it: a standard decoder, which its config describes in full."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from autopar.errors import PlanError
from autopar.frontend.job import Job, default_loss
from autopar.frontend.lazy.init import lazy_init

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
# Values that the trainers take for granted, where a config has the field.
_ASSUMED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "router_jitter_noise": 0,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}


class Inexpressible(PlanError):
    """Its text completes "cannot train this job:"."""


class Shape(NamedTuple):
    layers: int
    hidden: int
    ffn_hidden: int  # An expert's, if there are any.
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    experts: int = 0
    top_k: int = 0


class Decoder(NamedTuple):
    shape: Shape
    config: Any
    rows: int
    length: int

    @property
    def balance_loss(self) -> float:
        is_on = self.shape.experts and self.config.output_router_logits
        return float(self.config.router_aux_loss_coef) if is_on else 0.0

    @property
    def normalises_top_k(self) -> bool:
        return bool(getattr(self.config, "norm_topk_prob", True))


def read_decoder(job: Job) -> tuple[Decoder, Job]:
    """Also the job to price. It has no balance loss, for which no trainer makes a first pass."""
    config = _config(job.model)
    _check_training(job)
    ids = _token_ids(job.batch)
    _check_config(config, ids.shape[1])
    priced, plain = copy.copy(job), copy.deepcopy(config)
    plain.output_router_logits = False
    with lazy_init():
        model = type(job.model)._from_config(plain, attn_implementation="sdpa")  # type: ignore[attr-defined]
    priced.model = Job(model, job.batch).model
    priced.batch, priced.optimizer = {"input_ids": ids, "labels": ids}, None
    _check_unchanged(job.model, model)
    return Decoder(_shape(config, model), config, *ids.shape), priced


def _config(model: nn.Module) -> Any:
    kind, config = type(model), getattr(model, "config", None)
    is_standard = FAMILIES.get(getattr(config, "model_type", "")) == kind.__name__
    if not (is_standard and kind.__module__.startswith("transformers.")):
        raise Inexpressible(
            f"autopar cannot express the model, a {kind.__name__}, in its settings. It can "
            f"express transformers' {', '.join(FAMILIES.values())}"
        )
    return config


def _check_training(job: Job) -> None:
    if job.compute_loss is not default_loss:
        raise Inexpressible("it has its own next-token loss, and cannot call compute_loss")
    if job.optimizer and type(job.optimizer) not in (torch.optim.AdamW, torch.optim.Adam):
        raise Inexpressible(f"its settings are for AdamW, not {type(job.optimizer).__name__}")
    for name, parameter in job.model.named_parameters():
        if not parameter.requires_grad:
            raise Inexpressible(f"it trains every weight, and {name} is frozen")


def _token_ids(batch: Any) -> torch.Tensor:
    fields = dict(batch) if isinstance(batch, Mapping) else {}
    ids, mask = fields.pop("input_ids", None), fields.pop("attention_mask", None)
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or fields.keys() != {"labels"}:
        raise Inexpressible("it reads rows of tokens, so a batch holds only input_ids and labels")
    if mask is not None and not mask.all():
        raise Inexpressible("it reads full rows of tokens, and the attention_mask pads some")
    return ids


def _check_config(config: Any, length: int) -> None:
    for name, assumed in _ASSUMED.items():
        if (value := getattr(config, name, assumed)) != assumed:
            raise Inexpressible(f"its settings do not express the config's {name}={value!r}")
    if (window := getattr(config, "sliding_window", None)) and window < length:
        raise Inexpressible(f"its settings do not express the config's sliding_window={window}")


def _structure(model: nn.Module) -> dict[str, Any]:
    weights = {name: p.shape for name, p in model.named_parameters()}
    return {name: type(module) for name, module in model.named_modules()} | weights


def _check_unchanged(model: nn.Module, fresh: nn.Module) -> None:
    found, expected = _structure(model), _structure(fresh)
    for name in found | expected:
        if found.get(name) != expected.get(name):
            raise Inexpressible(f"it builds the model from a config, from which {name} differs")


def _shape(config: Any, model: Any) -> Shape:
    attention, experts = model.model.layers[0].self_attn, getattr(config, "num_local_experts", 0)
    experts = experts or getattr(config, "num_experts", 0)
    return Shape(
        config.num_hidden_layers,
        config.hidden_size,
        (experts and getattr(config, "moe_intermediate_size", 0)) or config.intermediate_size,
        config.num_attention_heads,
        config.num_key_value_heads,
        attention.head_dim,
        config.vocab_size,
        tied=model.lm_head.weight is model.model.embed_tokens.weight,
        qk_norm=hasattr(attention, "q_norm"),
        qkv_bias=attention.q_proj.bias is not None,
        experts=experts,
        top_k=config.num_experts_per_tok if experts else 0,
    )
