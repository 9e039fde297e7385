"""The part of the transformers adapter that captures its expert modules as the `experts` op."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from autopar.ir.ops.experts import ExpertForm, experts


@dataclass(frozen=True)
class _Activation:
    """Equal for the layers of one model, so that their blocks count as one kind."""

    settings: tuple[Any, ...]
    module: Any = field(compare=False, repr=False)

    def __call__(self, hidden: Tensor) -> Tensor:
        module = self.module
        return module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)


def _works_on_columns(activate: _Activation, columns: list[int]) -> bool:
    """Whether these columns of six give the first and the last of the three results."""
    hidden = torch.linspace(-2, 3, 12, device="cpu").view(2, 6)
    try:
        return torch.allclose(activate(hidden[:, columns]), activate(hidden)[:, ::2])
    except Exception:  # It relies on its own width.
        return False


def _activation(module: Any) -> _Activation:
    numbers = [(k, v) for k, v in vars(module).items() if isinstance(v, float | bool)]
    return _Activation((type(module), repr(getattr(module, "act_fn", None)), *numbers), module)


def _form(module: Any) -> ExpertForm:
    activate = _activation(module)
    if not module.has_gate or _works_on_columns(activate, [0, 2, 3, 5]):
        return ExpertForm(activate, module.is_transposed, splittable=True)
    interleaved = _works_on_columns(activate, [0, 1, 4, 5])
    return ExpertForm(activate, module.is_transposed, interleaved, interleaved)


def _forward(
    module: Any, form: ExpertForm, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Any:
    form = replace(form, activate=_activation(module))  # Read within the pass, so it is guarded.
    up = "gate_up_proj" if module.has_gate else "up_proj"
    biases = [getattr(module, f"{n}_bias") if module.has_bias else None for n in (up, "down_proj")]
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
                forward = functools.partial(_forward, module, _form(module))
                patches.enter_context(mock.patch.object(module, "forward", forward))
        yield
