"""Everything that is special to Hugging Face transformers.

The library is imported only for an `hf:` spec. Otherwise it is used if the model has loaded it.
"""

import contextlib
import copy
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from torch import nn

from autopar.ir.errors import AutoparError, did_you_mean
from autopar.ir.files import read_text
from autopar.ir.lazy_replay import Recording
from autopar.ir.lazy_tensor import from_source

PREFIX = "hf:"
# No forward pass reads it, and it holds a hash that differs from process to process.
GENERATION_SETTINGS = "generation_config"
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
_REGISTRIES = (
    ("transformers.utils.output_capturing", "_CAN_RECORD_REGISTRY"),
    ("transformers.utils.generic", "_registered_model_output_types"),
)


def _base_class() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def class_registries() -> list[Any]:
    """They grow with each new class of model or output, which changes nothing for older ones."""
    return [getattr(sys.modules.get(module), name, None) for module, name in _REGISTRIES]


def keep_to_torch_ops(model: nn.Module) -> None:
    """On a GPU, `train()` and `eval()` would download kernels that no plan was made for."""
    for module in model.modules():
        if isinstance(module, _base_class() or ()) and getattr(module, "use_kernels", False):
            module.use_kernels = False


@contextlib.contextmanager
def prepare(model: nn.Module) -> Iterator[None]:
    """Put transformers models within `model` in the form that can be captured, for a while."""
    base = _base_class()
    with contextlib.ExitStack() as restore:

        def change(config: Any, name: str, value: Any) -> None:
            restore.callback(setattr, config, name, getattr(config, name, None))
            setattr(config, name, value)

        for module in model.modules():
            if base is None or not isinstance(module, base):
                continue
            has_experts = getattr(module, "_can_set_experts_implementation", bool)()
            for config in _configs(module.config):
                if getattr(config, "use_cache", False):
                    change(config, "use_cache", False)
                if has_experts:  # The other implementations loop over the data.
                    change(config, "_experts_implementation_internal", "grouped_mm")
        yield


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for name in getattr(config, "sub_configs", ()):
        if (inner := getattr(config, name, None)) is not None:
            yield from _configs(inner)


@contextlib.contextmanager
def lazy_pretrained(recording: Recording) -> Iterator[None]:
    """Hand `from_pretrained` lazy tensors in place of the checkpoint's.

    The library then renames, fuses, casts and ties them as always, and all of that is recorded.
    """
    originals: list[Any] = []

    def load(model: Any, state_dict: Any, files: Any, config: Any, *args: Any, **kw: Any) -> Any:
        if getattr(config, "hf_quantizer", None) is not None:
            raise AutoparError(
                f"{model.name_or_path} is quantized, so its weights cannot be split. "
                "Load an unquantized checkpoint, without quantization_config."
            )
        if state_dict is None and files:
            state_dict = {k: v for file in files for k, v in _lazy_file(file, recording).items()}
        return originals[0](model, state_dict, files, config, *args, **kw)

    def intercept(*_: Any) -> None:
        if not originals and (base := _base_class()) is not None:
            if not hasattr(base, "_finalize_model_loading"):
                return  # Other versions load real weights, which is slower but right.
            originals.append(vars(base)["_load_pretrained_model"])
            base._load_pretrained_model = staticmethod(load)

    # The library may be imported later, but it builds a model before it loads one.
    hook = nn.modules.module.register_module_module_registration_hook(intercept)
    intercept()
    try:
        yield
    finally:
        hook.remove()
        if originals:
            _base_class()._load_pretrained_model = originals[0]


def _lazy_file(file: str, recording: Recording) -> dict[str, torch.Tensor]:
    path = os.path.abspath(file)
    with _reading(path):
        stamp = _stamp(path)
        metas = sys.modules["transformers.modeling_utils"].load_state_dict(path, "meta")
    return {
        key: from_source(functools.partial(_read, path, key, stamp), x.shape, x.dtype, recording)
        for key, x in metas.items()
    }


def _read(path: str, key: str, stamp: tuple[int, int]) -> torch.Tensor:
    from safetensors import safe_open

    with _reading(path):
        if _stamp(path) != stamp:
            raise OSError("the file has changed since the model was built")
        # Both readers map the file. The copy lets go of the mapping.
        if not path.endswith(".safetensors"):
            return torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))[key].clone()
        with safe_open(path, "pt") as file:
            return file.get_tensor(key).clone()


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AutoparError(
            f"cannot read weights from {path}: {error}. Restore the file, or download it again."
        ) from error


def from_config(
    spec: str, batch: int | None, seq: int | None
) -> tuple[Callable[[], nn.Module], Callable[[], dict[str, torch.Tensor]]]:
    """`build_model` and `example_batch` for `hf:MODEL_ID_OR_CONFIG_PATH`. No weights are read."""
    for flag, size in (("--batch", batch), ("--seq", seq)):
        if size is not None and size < 1:
            raise AutoparError(f"{flag} must be 1 or more, not {size}.")
    config = _load_config(spec)
    kind, task = _architecture(spec, config)
    rows = batch or DEFAULT_BATCH
    if task == "image class":
        if seq is not None:
            raise AutoparError(f"{spec} reads images, whose size its config sets. Drop --seq.")
        example = functools.partial(_image_batch, config, rows)
    else:
        example = functools.partial(_text_batch, config, task, rows, _length(spec, config, seq))
    return lambda: kind._from_config(copy.deepcopy(config)), example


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
