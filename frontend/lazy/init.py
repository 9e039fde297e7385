"""Building a model without its weights, and giving it them later, one tensor at a time."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from autopar.errors import AutoparError
from autopar.frontend.lazy.pretrained import lazy_pretrained
from autopar.frontend.lazy.replay import Recording, draws_of, replay
from autopar.frontend.lazy.tensor import LazyTensor, observe, record, record_fill
from autopar.torch_internals import (
    BASE_DATA,
    TorchDispatchMode,
    current_modes,
    pytree,
    swap_tensor_impl,
)


@contextlib.contextmanager
def lazy_init() -> Iterator[None]:
    """Tensors made here take no memory, and remember how they were initialised or loaded.

    Those that are given their values outright, as by `torch.tensor`, stay real.
    """
    if any(isinstance(mode, _LazyMode) for mode in current_modes()):
        yield
        return
    recording = Recording()
    try:
        with (
            recording.seeds.watching(),
            _patched_torch(),
            lazy_pretrained(recording),
            _LazyMode(recording),
        ):
            yield
        recording.settle()
    finally:
        recording.open = False


def is_lazy(tensor: object) -> bool:
    return isinstance(tensor, LazyTensor)


def materialize(tensor: torch.Tensor, name: str, seed: int = 0) -> torch.Tensor:
    """The whole initial value on the CPU, the same on every rank and in any order of calls.

    `name` and `seed` choose its random numbers, except those that other tensors depend on too:
    a copy stays equal to its original. A real tensor is returned as it is, detached.
    """
    if isinstance(tensor, LazyTensor):
        tensor._recording.settle()
        return replay(tensor._view, name, seed)
    if tensor.is_meta:
        raise AutoparError(
            f"{name} is on the meta device, which keeps no initial values. "
            "Build the model under autopar.lazy_init() instead."
        )
    return tensor.detach().cpu()


def constructor_seeds(tensors: Iterable[torch.Tensor]) -> list[int]:
    """A number for each seed that a constructor has set for these tensors' draws."""
    draws = (draw for x in tensors if isinstance(x, LazyTensor) for draw in draws_of(x._view))
    return sorted({draw.seeded.origin for draw in draws if draw.seeded})


def adopt(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Make the object `tensor` hold `value`, of any shape, dtype and device, without a copy.

    Modules and optimizers that refer to it see the change. It stays a Parameter if it was one, and
    keeps `requires_grad` and the user's attributes; its gradient and hooks are dropped.
    """
    if isinstance(tensor, LazyTensor):
        tensor._recording.settle()
    new = value.detach()
    if isinstance(tensor, nn.Parameter):
        new = nn.Parameter(new, tensor.requires_grad)
    plain = type(tensor) in (torch.Tensor, nn.Parameter, LazyTensor)
    kept = {k: v for k, v in vars(tensor).items() if plain and k not in ("_view", "_recording")}
    # torch.utils.swap_tensors does this too, but refuses a tensor that has a view or a weak
    # reference, and tracing leaves those behind.
    swap_tensor_impl(tensor, new)
    tensor.__class__, new.__class__ = new.__class__, tensor.__class__
    tensor.__dict__, new.__dict__ = kept | new.__dict__, tensor.__dict__


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers and plain tensor attributes, each once, under its first name."""
    found: list[tuple[str, Any]] = [*model.named_parameters(), *model.named_buffers()]
    for prefix, module in model.named_modules():
        for attribute, value in vars(module).items():
            if attribute not in ("_parameters", "_buffers", "_modules"):
                name = f"{prefix}.{attribute}".lstrip(".")
                found += [
                    (name + pytree.keystr(path), x)
                    for path, x in pytree.tree_leaves_with_path(value)
                ]
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, value in found:
        if isinstance(value, torch.Tensor):
            first.setdefault(id(value), (name, value))
    return dict(first.values())


def materialize_model(model: nn.Module, seed: int = 0) -> nn.Module:
    """Give every lazy tensor of `model` its whole initial value, in place."""
    for name, tensor in named_tensors(model).items():
        if is_lazy(tensor):
            adopt(tensor, materialize(tensor, name, seed))
    return model


class _LazyMode(TorchDispatchMode):
    """Makes new tensors lazy. What is done to them afterwards they record themselves."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording
        self.outer_imports = _imports_under_way()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [
            leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)
        ]
        if any(map(is_lazy, tensors)) or self._creates_weights(args, kwargs, tensors):
            return record(func, (args, kwargs), self.recording)
        return func(*args, **kwargs)

    def _creates_weights(self, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> bool:
        device = kwargs.get("device")
        if device is None or device.type == "meta" or not all(t.is_meta for t in tensors):
            return False
        # torch.load and uninitialised parameters start from an empty tensor, and swap its storage.
        if args and isinstance(args[0], list | tuple) and list(args[0]) == [0]:
            return False
        return _imports_under_way() <= self.outer_imports  # A library's constants must stay real.


def _imports_under_way() -> int:
    count = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        count += frame.f_code.co_name == "_find_and_load"
        frame = frame.f_back
    return count


@contextlib.contextmanager
def _patched_torch() -> Iterator[None]:
    truncated_normal = nn.init._no_grad_trunc_normal_

    def in_one_step(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        # It samples until the values pass, and looking at them would make every weight real.
        if not isinstance(tensor, LazyTensor):
            return truncated_normal(tensor, *args, **kwargs)
        record_fill(truncated_normal, tensor, *args, **kwargs)
        return tensor

    def set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
        # Unpatched, a real tensor would take over a lazy one's null pointer.
        BASE_DATA.__set__(tensor, observe(value) if isinstance(value, LazyTensor) else value)

    nn.init._no_grad_trunc_normal_ = in_one_step
    torch.Tensor.data = property(BASE_DATA.__get__, set_data)  # type: ignore[assignment]
    try:
        yield
    finally:
        del torch.Tensor.data
        nn.init._no_grad_trunc_normal_ = truncated_normal
