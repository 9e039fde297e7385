"""Imported by the ranks' fork server, so that no rank pays for a process's first capture."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from autopar.frontend.capture import capture
from autopar.frontend.job import default_loss

with torch.device("meta"):  # Real work would start threads, which a fork loses.
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1))
    ids = torch.zeros(4, 6, dtype=torch.long)
capture(model, default_loss, dict.fromkeys(("input_ids", "attention_mask", "labels"), ids))
del model, ids
