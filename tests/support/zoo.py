"""Unmodified architectures in tiny configurations, each with its batches."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import small_models
import torch
import zoo_models
from small_models import SHAPE, VOCABULARY, tokens

ROWS = 6
LAYERS = dict(num_hidden_layers=2, **SHAPE)
DECODER = LAYERS | dict(num_key_value_heads=2, initializer_range=0.1, pad_token_id=0)
VISION = dict(
    hidden_size=32, intermediate_size=48, num_attention_heads=4, num_hidden_layers=2,
    image_size=16, patch_size=4,
)  # fmt: skip
SEQ2SEQ = dict(
    vocab_size=VOCABULARY, d_model=32, encoder_layers=2, decoder_layers=2, encoder_ffn_dim=48,
    decoder_ffn_dim=48, encoder_attention_heads=4, decoder_attention_heads=4, pad_token_id=0,
    bos_token_id=1, eos_token_id=2, decoder_start_token_id=1,
)  # fmt: skip


@dataclass(frozen=True)
class Entry:
    build: Callable[[], torch.nn.Module]
    batch: Callable[[int], object]  # From a seed.
    is_transformer: bool = True


def _without_dropout(config):
    for name, value in vars(config).items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
        elif hasattr(value, "model_type"):
            _without_dropout(value)
    return config


def _from_transformers(name, settings):
    import transformers

    kind = getattr(transformers, name)
    return kind(_without_dropout(kind.config_class(**settings)))


def hf(name, /, **settings):
    return functools.partial(_from_transformers, name, settings)


def _drawn(seed):
    chance = torch.Generator().manual_seed(seed)
    return (
        lambda *shape: torch.randn(ROWS, *shape, generator=chance),
        lambda high, *shape: torch.randint(high, (ROWS, *shape), generator=chance),
    )


def images(seed, size=16):
    floats, ints = _drawn(seed)
    return {"pixel_values": floats(3, size, size), "labels": ints(5)}


def translations(seed):
    return tokens(seed) | {"labels": tokens(seed + 100, length=7)["labels"]}


def speech(seed):
    return {"input_features": _drawn(seed)[0](8, 24), "labels": tokens(seed)["labels"]}


def captions(seed):
    text = tokens(seed)
    del text["labels"]
    return text | {"pixel_values": images(seed)["pixel_values"], "return_loss": True}


def clicks(seed):
    floats, ints = _drawn(seed)
    return {
        "user": ints(20_011),
        "item": ints(10_007),
        "history": ints(10_007, 4) * ints(2, 4),
        "features": floats(5),
        "clicked": ints(2).float(),
    }


def noisy_images(seed):
    floats, ints = _drawn(seed)
    return {"image": floats(3, 8, 8), "noise": floats(3, 8, 8), "step": ints(20)}


def waveforms(seed):
    floats, ints = _drawn(seed)
    heard = torch.arange(64) < 40 + ints(25, 1)
    return {"input_values": floats(64), "attention_mask": heard.long(), "labels": ints(5)}


def in_fp64(build):
    return build().double()


def segments(seed):
    floats, ints = _drawn(seed)
    return {"pixel_values": floats(3, 16, 16).double(), "labels": ints(5, 16, 16)}


def illustrated(seed):
    """Each row starts with four places for its image, marked by the last id."""
    batch = tokens(seed, length=12)
    ids = batch["input_ids"] % (VOCABULARY - 1)
    ids[:, :4] = VOCABULARY - 1
    return batch | {"input_ids": ids, "pixel_values": images(seed, size=8)["pixel_values"]}


ZOO = {
    "Llama": Entry(small_models.llama, tokens),
    "GPT-2": Entry(small_models.gpt2, tokens),
    "Qwen2": Entry(hf("Qwen2ForCausalLM", **DECODER), tokens),
    "Gemma": Entry(hf("GemmaForCausalLM", **DECODER, head_dim=8), tokens),
    "Mixtral": Entry(small_models.mixtral, tokens),
    "BERT": Entry(hf("BertForMaskedLM", **LAYERS, max_position_embeddings=32), tokens),
    "T5": Entry(
        hf(
            "T5ForConditionalGeneration", vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=48,
            num_layers=2, num_heads=4, decoder_start_token_id=0,
        ),
        translations,
    ),
    "Whisper": Entry(
        hf(
            "WhisperForConditionalGeneration", **SEQ2SEQ, num_mel_bins=8, max_source_positions=12,
            max_target_positions=16, begin_suppress_tokens=None,
        ),
        speech,
    ),
    "ViT": Entry(hf("ViTForImageClassification", **VISION, num_labels=5), images),
    "CLIP": Entry(
        hf(
            "CLIPModel", vision_config=VISION, projection_dim=16,
            text_config=LAYERS | dict(bos_token_id=1, eos_token_id=3),
        ),
        captions,
    ),
    "ResNet": Entry(
        hf(
            "ResNetForImageClassification", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2],
            num_labels=5,
        ),
        functools.partial(images, size=32),
        is_transformer=False,
    ),
    "nn.TransformerEncoder": Entry(functools.partial(zoo_models.Encoder, VOCABULARY), tokens),
    "Recommender": Entry(zoo_models.Recommender, clicks, is_transformer=False),
    "U-Net": Entry(zoo_models.UNet, noisy_images, is_transformer=False),
    "LSTM": Entry(functools.partial(zoo_models.Tagger, VOCABULARY), tokens, is_transformer=False),
}  # fmt: skip

# Picked after the rules were written, as a test of them.
ZOO |= {
    "BART": Entry(
        hf("BartForConditionalGeneration", **SEQ2SEQ, max_position_embeddings=32), translations
    ),
    "BLOOM": Entry(
        hf("BloomForCausalLM", vocab_size=VOCABULARY, hidden_size=32, n_layer=2, n_head=4), tokens
    ),
    "DeBERTa-v2": Entry(
        hf(
            "DebertaV2ForTokenClassification", **LAYERS, num_labels=VOCABULARY, position_buckets=4,
            relative_attention=True, pos_att_type=["p2c", "c2p"], max_position_embeddings=32,
        ),
        tokens,
    ),
    "Mamba": Entry(
        hf(
            "MambaForCausalLM", vocab_size=VOCABULARY, hidden_size=16, state_size=4,
            num_hidden_layers=2,
        ),
        tokens,
        is_transformer=False,
    ),
    "GPT-OSS": Entry(
        hf(
            "GptOssForCausalLM", **DECODER, head_dim=8, num_local_experts=4, num_experts_per_tok=2,
            sliding_window=4,
        ),
        tokens,
    ),
    "DeepSeek-V3": Entry(
        hf(
            "DeepseekV3ForCausalLM", **DECODER | dict(num_key_value_heads=4), kv_lora_rank=8,
            q_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8, n_group=2,
            topk_group=1, n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=16,
            first_k_dense_replace=1,
        ),
        tokens,
    ),
    "Swin": Entry(
        hf(
            "SwinForImageClassification", image_size=16, patch_size=2, embed_dim=16, depths=[2, 1],
            num_heads=[2, 4], window_size=4, num_labels=5,
        ),
        images,
    ),
    # Its biases before a batch norm have no gradient but for rounding, which fp32 makes too large.
    "SegFormer": Entry(
        functools.partial(in_fp64, hf(
            "SegformerForSemanticSegmentation", num_encoder_blocks=2, depths=[1, 1], num_labels=5,
            sr_ratios=[2, 1], hidden_sizes=[16, 32], patch_sizes=[3, 3], strides=[2, 2],
            num_attention_heads=[2, 4], mlp_ratios=[2, 2], decoder_hidden_size=16,
        )),
        segments,
    ),
    "Wav2Vec2": Entry(
        hf(
            "Wav2Vec2ForSequenceClassification", **LAYERS, conv_dim=[8, 8], conv_stride=[2, 2],
            conv_kernel=[4, 3], num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2,
            mask_time_prob=0.0, classifier_proj_size=8, num_labels=5,
        ),
        waveforms,
    ),
    "LLaVA": Entry(
        hf(
            "LlavaForConditionalGeneration", image_token_index=VOCABULARY - 1, image_seq_length=4,
            vision_config=VISION | dict(model_type="clip_vision_model", image_size=8),
            text_config=DECODER | dict(model_type="llama"),
        ),
        illustrated,
    ),
}  # fmt: skip
