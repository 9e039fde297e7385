"""A model and an example batch from `hf:MODEL_ID_OR_CONFIG_PATH`."""

import copy
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autopar.errors import AutoparError, did_you_mean
from autopar.files import read_text

PREFIX = "hf:"
DEFAULT_BATCH = 8
DEFAULT_SEQ = 1024
# The library's own tables of which classes do which task.
_TASKS = {
    "SEQ_TO_SEQ_CAUSAL_LM": "language",
    "MASKED_LM": "language",
    "CAUSAL_LM": "language",
    "IMAGE_TEXT_TO_TEXT": "language",
    "IMAGE_CLASSIFICATION": "image class",
    "SEQUENCE_CLASSIFICATION": "text class",
    "TOKEN_CLASSIFICATION": "token class",
}


def from_config(
    spec: str, batch: int | None, seq: int | None
) -> tuple[Callable[[], nn.Module], Callable[[], dict[str, torch.Tensor]], dict[str, int]]:
    """`build_model`, `example_batch`, and the sizes that were not given. No weights are read."""
    for flag, size in (("--batch", batch), ("--seq", seq)):
        if size is not None and size < 1:
            raise AutoparError(f"{flag} must be 1 or more, not {size}.")
    config = _load_config(spec)
    kind, task = _architecture(spec, config)
    rows = batch or DEFAULT_BATCH
    assumed = {} if batch else {"--batch": rows}
    if task == "image class":
        if seq is not None:
            raise AutoparError(f"{spec} reads images, whose size its config sets. Drop --seq.")
        example = functools.partial(_image_batch, config, rows)
    else:
        length = _length(spec, config, seq)
        assumed |= {} if seq else {"--seq": length}
        example = functools.partial(_text_batch, config, task, rows, length)
    return lambda: kind._from_config(copy.deepcopy(config)), example, assumed


def _load_config(spec: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise AutoparError(f"{spec} needs transformers: pip install transformers.") from None
    name = spec.removeprefix(PREFIX)
    path = Path(name).expanduser()
    local = path.exists() or name.endswith(".json") or name.startswith((".", "/", "~"))
    try:
        if not local:
            return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        settings = json.loads(read_text(path / "config.json" if path.is_dir() else path))
        model_type = str(settings.get("model_type", "")) if isinstance(settings, dict) else ""
        if model_type not in transformers.CONFIG_MAPPING:
            hint = did_you_mean(model_type, transformers.CONFIG_MAPPING.keys())
            raise ValueError(f"transformers knows no model_type {model_type!r}.{hint}")
        return transformers.CONFIG_MAPPING[model_type].from_dict(settings)
    except AutoparError:
        raise
    except Exception as error:
        raise AutoparError(
            f"cannot load the config of {spec}: {' '.join(str(error).split())}\n"
            "Give a model id or the path of a config.json, or write a model.py."
        ) from error


def _architecture(spec: str, config: Any) -> tuple[Any, str]:
    import transformers
    from transformers.models.auto import modeling_auto

    named = config.architectures or []
    for table, task in _TASKS.items():
        entry = getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").get(config.model_type)
        for name in (entry,) if isinstance(entry, str) else entry or ():
            if name in named or not named:
                return getattr(transformers, name), task
    raise AutoparError(
        f"{spec} is a {named[0] if named else config.model_type}, for which no example batch and "
        "loss are known. Write a model.py with build_model, example_batch and compute_loss."
    )


def _length(spec: str, config: Any, seq: int | None) -> int:
    text = config.get_text_config()
    longest = getattr(text, "max_position_embeddings", None) or 0
    if seq is None:  # Some tables of positions reserve their first two rows.
        return DEFAULT_SEQ if longest <= 0 else min(DEFAULT_SEQ, 1 << longest.bit_length() - 1)
    if 0 < longest < seq and not getattr(text, "rope_parameters", None):
        raise AutoparError(f"{spec} has only {longest} positions. Lower --seq from {seq}.")
    return seq


def _text_batch(config: Any, task: str, rows: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(config.get_text_config().vocab_size, (rows, length))
    if task == "text class":
        if config.is_encoder_decoder:  # These classify at the one end-of-sequence token.
            ids[ids == config.eos_token_id] += 1
            ids[:, -1] = config.eos_token_id
        return {"input_ids": ids, "labels": _class_labels(config, rows)}
    if task == "token class":
        return {"input_ids": ids, "labels": torch.randint(config.num_labels, ids.shape)}
    return {"input_ids": ids, "labels": ids.clone()}


def _image_batch(config: Any, rows: int) -> dict[str, torch.Tensor]:
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", 224)
    height, width = (size, size) if isinstance(size, int) else size
    pixels = torch.randn(rows, getattr(vision, "num_channels", 3), height, width)
    return {
        "pixel_values": pixels.to(config.dtype or pixels.dtype),
        "labels": _class_labels(config, rows),
    }


def _class_labels(config: Any, rows: int) -> torch.Tensor:
    if (
        config.problem_type in ("regression", "multi_label_classification")
        or config.num_labels == 1
    ):
        return torch.rand(rows, config.num_labels)
    return torch.randint(config.num_labels, (rows,))
