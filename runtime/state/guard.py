"""Shows an Engine's parameters, gradients and optimizer to the user's code between its calls.

Within a call the parameters are plain, so that neither the runtime nor an optimizer pays for this.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autopar.errors import AutoparError
from autopar.runtime.state.pieces import HOMES, EngineParameter, Home, PieceTensor, as_piece, mixed
from autopar.runtime.state.update import Updater
from autopar.runtime.state.weights import Weights
from autopar.torch_internals import DisableTorchFunctionSubclass


class Gradients:
    """`.grad` is a copy, made when it is first read: unscaled, and in its parameter's dtype."""

    def __init__(self, weights: Weights, updater: Updater) -> None:
        self.weights, self.updater = weights, updater
        self._shown: dict[str, Tensor] = {}
        self._dropped: set[str] = set()

    def get(self, home: Home) -> Tensor | None:
        name = home.name
        if name not in self.weights.with_gradient:
            return None
        if name not in self._shown:
            with DisableTorchFunctionSubclass():
                self._shown[name] = torch.empty_like(self.weights.parameters[name])
            self._read(name)
            as_piece(self._shown[name], home)
        return self._shown[name]

    def set(self, home: Home, value: Tensor | None) -> None:
        if value is None:
            if home.name in self.weights.with_gradient:
                self.weights.with_gradient.remove(home.name)
                self._dropped.add(home.name)
                self._shown.pop(home.name, None)
        elif (shown := self.get(home)) is None:
            raise _from_outside(home.name)
        elif (value.shape, value.dtype) != (shown.shape, shown.dtype):
            raise AutoparError(f"{home.name}'s gradient must have its shape and its dtype.")
        else:
            is_alike = home.split == (
                HOMES[value].split if isinstance(value, PieceTensor) else None
            )
            self._shown[home.name] = value if is_alike else shown.clone().copy_(value.detach())

    def _read(self, name: str) -> None:
        if (own := self.weights.gradient(name)) is not None:
            with DisableTorchFunctionSubclass(), torch.no_grad():
                self._shown[name].copy_(own)
                if self.updater.scale:
                    self._shown[name].div_(self.updater.scale.factor)

    def take_back(self) -> None:
        """What the user's code has done to gradients now counts."""
        weights, scale = self.weights, self.updater.scale
        if self._dropped and not weights.with_gradient:
            weights.drop_gradients()
        elif self._dropped:
            for name in self._dropped:
                if (own := weights.gradient(name, even_dropped=True)) is not None:
                    own.zero_()
        self._dropped.clear()
        with DisableTorchFunctionSubclass(), torch.no_grad():
            for name, shown in self._shown.items():
                if (own := weights.gradient(name)) is not None:
                    own.copy_(shown * scale.factor if scale else shown)

    def refresh(self) -> None:
        self._shown = {n: t for n, t in self._shown.items() if n in self.weights.with_gradient}
        for name in self._shown:
            self._read(name)


def _from_outside(name: str) -> AutoparError:
    return AutoparError(
        f"{name} was given a gradient outside the Engine, which would not apply it. "
        "Add that term to compute_loss."
    )


class Guard:
    def __init__(self) -> None:
        self.is_lifted = False
        self._gradients: Gradients | None = None
        self._classes: list[tuple[Tensor, type, type]] = []  # Within a call, and between calls.

    def watch(self, weights: Weights, updater: Updater) -> None:
        """From the end of the current call."""
        self._gradients = self._gradients or Gradients(weights, updater)
        self._classes.clear()
        for name, parameter in weights.parameters.items():
            home = HOMES[parameter] = _home(weights, name, weakref.ref(self._gradients))
            bases = (PieceTensor,) * bool(home.split) + (EngineParameter, type(parameter))
            self._classes.append((parameter, type(parameter), mixed(*bases)))

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        if self.is_lifted:
            yield
            return
        self.is_lifted = True
        try:
            self._lift()
            yield
        finally:
            self.is_lifted = False
            for parameter, _, kind in self._classes:
                parameter.__class__ = kind
            if self._gradients:
                self._gradients.refresh()

    def _lift(self) -> None:
        for parameter, kind, _ in self._classes:
            parameter.__class__ = kind
        if self._gradients:
            self._gradients.take_back()
        if strays := [parameter for parameter, _, _ in self._classes if parameter.grad is not None]:
            for parameter in strays:
                parameter.grad = None
            raise _from_outside(HOMES[strays[0]].name)

    def watch_optimizer(self, optimizer: Optimizer, step: Callable[..., None]) -> None:
        """Between calls, the optimizer's `step` is this one, which is held weakly."""
        inner, guard, weak_step = optimizer.step, weakref.ref(self), weakref.WeakMethod(step)

        @functools.wraps(inner)
        def routed(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            engine_step, ours = weak_step(), guard()
            if engine_step and ours and not ours.is_lifted:
                return engine_step(optimizer, *args, **kwargs)
            return inner(*args, **kwargs)

        optimizer.step = types.MethodType(routed, optimizer)  # type: ignore[method-assign]
        optimizer.register_state_dict_pre_hook(_refuse_pieces)
        optimizer.register_load_state_dict_pre_hook(_refuse_pieces)


def _refuse_pieces(optimizer: Optimizer, *_: Any) -> None:
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if isinstance(parameter, PieceTensor):
            raise AutoparError(
                f"this plan splits {HOMES[parameter].name}, so no rank has the optimizer's whole "
                "state. Use engine.save and engine.load."
            )


def _home(weights: Weights, name: str, gradients: Callable[[], Any]) -> Home:
    bucket, weight = weights.buckets[weights.bucket_of[name]], weights.context.weights[name]
    split: Any = None
    if bucket.shards > 1:
        split = id(weights), name
    elif weight.layout or len(bucket.holders) < weights.context.mesh.pp:
        split = weights.context.mesh, weight.shape, weight.layout, bucket.holders
    is_flat = bucket.shards > 1 or name not in weights.slots
    return Home(name, tuple(weight.shape), weights.pieces[name], is_flat, split, gradients)
