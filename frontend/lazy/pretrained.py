"""transformers' `from_pretrained`, with no weight read until it is needed."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any
from zipfile import is_zipfile

import torch
from torch import nn

from autopar.errors import AutoparError
from autopar.frontend.hf.prepare import (
    pretrained_class,
)
from autopar.frontend.lazy.replay import Recording
from autopar.frontend.lazy.tensor import from_source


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
        if not originals and (base := pretrained_class()) is not None:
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
            pretrained_class()._load_pretrained_model = originals[0]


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
