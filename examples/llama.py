"""A small Hugging Face Llama, unmodified. It needs the `hf` extra.

autopar-tune examples/llama.py --devices 2
autopar run examples/llama.py --context results/llama --steps 50
"""

from pydoc_data.topics import topics

import torch
from torch.utils.data import default_collate
from transformers import LlamaConfig, LlamaForCausalLM

BATCH, LENGTH = 8, 64


def build_model():
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


def example_batch():
    """With labels in the batch the model returns its own loss, so no compute_loss is needed."""
    return default_collate(build_dataset()[:BATCH])


def build_dataset():
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    return [{"input_ids": row, "labels": row} for row in text.unfold(0, LENGTH, LENGTH)]
