"""Tiny unmodified Hugging Face models and ragged batches for them."""

import torch

VOCABULARY = 51  # Divides by neither 2 nor 4.
SHAPE = dict(vocab_size=VOCABULARY, hidden_size=32, intermediate_size=48, num_attention_heads=4)


def llama(layers=2, kv_heads=2, **changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    settings = SHAPE | dict(tie_word_embeddings=True, initializer_range=0.1) | changes
    return LlamaForCausalLM(
        LlamaConfig(num_hidden_layers=layers, num_key_value_heads=kv_heads, **settings)
    )


def gpt2(layers=2, dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = GPT2Config(
        vocab_size=VOCABULARY, n_embd=32, n_layer=layers, n_head=4, n_positions=64,
        bos_token_id=0, eos_token_id=0, initializer_range=0.1, **drops,
    )  # fmt: skip
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model


def mixtral(auxiliary_loss=True):
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        **SHAPE, num_hidden_layers=2, num_key_value_heads=2, num_local_experts=4,
        output_router_logits=auxiliary_loss, router_aux_loss_coef=0.1, initializer_range=0.1,
    )  # fmt: skip
    return MixtralForCausalLM(config)


def tokens(seed=0, rows=6, length=10, mask=True, left=False):
    """Each row is padded to its own length, and some labels are ignored besides."""
    chance = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCABULARY, (rows, length), generator=chance)
    kept = torch.arange(length) < torch.randint(3, length + 1, (rows, 1), generator=chance)
    kept = kept.flip(1) if left else kept
    counted = kept & (torch.rand(rows, length, generator=chance) < 0.8)
    counted[0] = kept[0]
    batch = {"input_ids": ids, "labels": ids.masked_fill(~counted, -100)}
    return batch | {"attention_mask": kept.long()} if mask else batch


def three_steps(**options):
    return [tokens(seed, **options) for seed in range(3)]
