"""Unmodified architectures in tiny configurations, each with its batches."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

import small_models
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
