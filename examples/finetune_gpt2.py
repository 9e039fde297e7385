"""Fine-tunes pretrained GPT-2 on the text of Python's documentation. It needs the `hf` extra.

docs/guide.md walks through it. $GPT2_MODEL names another model, such as distilbert/distilgpt2.
"""

import os
from pydoc_data.topics import topics

import torch
from torch.utils.data import default_collate
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = os.environ.get("GPT2_MODEL", "openai-community/gpt2")
BATCH, LENGTH = 4, 32  # Small enough for a laptop's CPU.


def build_model():
    return AutoModelForCausalLM.from_pretrained(NAME)


def build_dataset():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    text = " ".join(" ".join(topics.values()).split())
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    return [{"input_ids": row, "labels": row} for row in ids.unfold(0, LENGTH, LENGTH)]


def example_batch():
    return default_collate(build_dataset()[:BATCH])


def build_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def build_scheduler(optimizer):
    return torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.25, total_iters=3)
