"""DeepSeek-V3 with its loss for balance within each sequence, which transformers leaves out."""

import json
from pathlib import Path

import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM


def build_model():
    settings = json.loads((Path(__file__).parent / "configs" / "deepseek-v3.json").read_text())
    return DeepseekV3ForCausalLM(DeepseekV3Config.from_dict(settings))


def example_batch():
    return torch.zeros(8192, 4096, dtype=torch.long)


def compute_loss(model, ids):
    output = model(ids, labels=ids, output_router_logits=True)
    experts, top = model.config.n_routed_experts, model.config.num_experts_per_tok
    loss = output.loss
    for logits in output.router_logits:
        scores = logits.view(*ids.shape, experts).sigmoid()
        chosen = torch.zeros_like(scores).scatter(2, scores.topk(top).indices, 1)
        shares = scores / scores.sum(2, keepdim=True)
        loss = loss + 1e-4 * experts / top * (chosen.mean(1) * shares.mean(1)).sum(1).mean()
    return loss
