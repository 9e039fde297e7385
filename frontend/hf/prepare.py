"""Puts a transformers model in the form that can be captured. It never imports the library."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

# No forward pass reads it, and it holds a hash that differs from process to process.
GENERATION_SETTINGS = "generation_config"
_REGISTRIES = (
    ("transformers.utils.output_capturing", "_CAN_RECORD_REGISTRY"),
    ("transformers.utils.generic", "_registered_model_output_types"),
)


def pretrained_class() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def class_registries() -> list[Any]:
    """They grow with each new class of model or output, which changes nothing for older ones."""
    return [getattr(sys.modules.get(module), name, None) for module, name in _REGISTRIES]


def keep_to_torch_ops(model: nn.Module) -> None:
    """On a GPU, `train()` and `eval()` would download kernels that no plan was made for."""
    for module in model.modules():
        if isinstance(module, pretrained_class() or ()) and getattr(module, "use_kernels", False):
            module.use_kernels = False


@contextlib.contextmanager
def prepare(model: nn.Module) -> Iterator[None]:
    """Put transformers models within `model` in the form that can be captured, for a while."""
    base = pretrained_class()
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


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    logging = sys.modules["transformers.utils.logging"]
    with contextlib.ExitStack() as restore:
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for name in getattr(config, "sub_configs", ()):
        if (inner := getattr(config, name, None)) is not None:
            yield from _configs(inner)
