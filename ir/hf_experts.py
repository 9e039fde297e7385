"""The part of the transformers adapter that captures its expert modules as the `experts` op."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from autopar.ir.rules.experts import ExpertForm, experts


@dataclass(frozen=True)
class _Activation:
    """Equal for the layers of one model, so that their blocks count as one kind."""

    settings: tuple[Any, ...]
    module: Any = field(compare=False, repr=False)

    def __call__(self, hidden: Tensor) -> Tensor:
        module = self.module
        return module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)  # type: ignore[no-any-return]


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    up = "gate_up_proj" if module.has_gate else "up_proj"
    biases = [getattr(module, f"{n}_bias") if module.has_bias else None for n in (up, "down_proj")]
    numbers = [(k, v) for k, v in vars(module).items() if isinstance(v, float | bool)]
    settings = (type(module), repr(getattr(module, "act_fn", None)), *numbers)
    default_gate = sys.modules["transformers.integrations.moe"]._default_apply_gate
    splittable = not module.has_gate or type(module)._apply_gate is default_gate
    form = ExpertForm(_Activation(settings, module), module.is_transposed, splittable)
    x, device = hidden_states, hidden_states.device.type
    if torch.is_autocast_enabled(device):
        x = x.to(torch.get_autocast_dtype(device))
    routed = experts(
        x, top_k_index, top_k_weights, form, getattr(module, up), module.down_proj, *biases
    )
    return routed.to(hidden_states.dtype)


def _is_experts(module: nn.Module) -> bool:
    described = all(hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj"))
    # Weights below the module, as in a norm after each expert, are beyond the op.
    plain = len(list(module.parameters())) == len(list(module.parameters(recurse=False)))
    return described and plain and not getattr(module, "has_post_expert_norm", False)


@contextlib.contextmanager
def experts_as_one_op(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for module in model.modules() if "transformers.integrations.moe" in sys.modules else ():
            if hasattr(module, "has_gate") and _is_experts(module):
                forward = functools.partial(_forward, module)
                patches.enter_context(mock.patch.object(module, "forward", forward))
        yield
