"""Refuses what would go silently wrong once a model's parameters are pieces of buckets."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

from torch import Tensor, UntypedStorage, nn

from autopar.errors import AutoparError
from autopar.frontend.lazy.init import is_lazy
from autopar.ir.ops.base import is_capturing
from autopar.torch_internals import DisableTorchFunctionSubclass


def check_unclaimed(model: nn.Module) -> None:
    if _refuse_direct_call in model._forward_pre_hooks.values():
        raise AutoparError("this model already belongs to an Engine. Build a new one.")


def claim(model: nn.Module) -> None:
    for module in model.modules():
        if module is model or module._parameters:
            module.register_forward_pre_hook(_refuse_direct_call)


def _refuse_direct_call(module: nn.Module, args: Any) -> None:
    if not is_capturing():
        raise AutoparError(
            "the Engine has taken over this model, and its parameters are now one rank's pieces. "
            "Use engine.step, evaluate or predict, or load engine.full_state_dict() into a new one."
        )


def check_same_parameters(model: nn.Module, taken: Mapping[str, Tensor]) -> None:
    now = dict(model.named_parameters())
    for name in [*taken, *now]:
        if now.get(name) is not taken.get(name):
            raise AutoparError(
                f"{name} was added, removed or replaced after the Engine took over the model. "
                "Change the model's structure first, or write values in place with copy_."
            )


def check_same_memory(taken: Mapping[str, Tensor], memory: Mapping[str, UntypedStorage]) -> None:
    """The blocks read the buckets, so they would see no update of a parameter that has moved."""
    with DisableTorchFunctionSubclass():
        held = map(operator.methodcaller("untyped_storage"), taken.values())
        moved = itertools.compress(taken, map(operator.is_not, held, map(memory.get, taken)))
        if name := next(moved, None):
            raise AutoparError(
                f"{name} has left the Engine's memory, as after p.data = … or model.to(…). "
                "Write in place instead: p.data.copy_(…)."
            )


def refuse_shared_memory(parameters: Mapping[str, Tensor]) -> None:
    """Two parameters over one memory would each get a piece of their own, and drift apart."""
    spans = sorted(
        (str(p.device), p.data_ptr(), p.data_ptr() + p.numel() * p.element_size(), name)
        for name, p in parameters.items()
        if not is_lazy(p) and not p.is_meta and p.numel()
    )
    for (device, _, end, first), (other, start, _, second) in itertools.pairwise(spans):
        if device == other and start < end:
            raise AutoparError(
                f"{first} and {second} are two parameters over the same memory. Tie them as one "
                "parameter (head.weight = embedding.weight), or clone one."
            )
