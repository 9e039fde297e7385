"""Keeps an update exact around code that is not torch's: hooks, and users' own optimizers."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autopar.errors import AutoparError
from autopar.frontend.optim.hooks import Hook
from autopar.frontend.optim.parts import States, fields_of, nested, tensors_in
from autopar.frontend.optim.probe import Needs
from autopar.runtime.state.parameters.pieces import HOMES, PieceTensor, as_piece, mixed
from autopar.runtime.state.weights import Weights


@contextlib.contextmanager
def _as_between_steps(weights: Weights) -> Iterator[None]:
    """Split weights and gradients show as they do between steps, and not as bare pieces."""
    weights.host.finish()
    with contextlib.ExitStack() as stack:
        for name, parameter in weights.parameters.items():
            home = HOMES.get(parameter)
            if home is None or home.split is None or isinstance(parameter, PieceTensor):
                continue
            if name in weights.with_gradient and name not in weights.slots:
                stack.callback(setattr, parameter, "grad", None)
                parameter.grad = torch.empty_like(parameter)  # All ranks must see as many.
            stack.callback(_unguard, parameter, type(parameter))
            if parameter.grad is not None:
                as_piece(parameter.grad, home)
            parameter.__class__ = mixed(PieceTensor, type(parameter))
        yield


def guarded(weights: Weights, hook: Hook) -> Hook:
    return _as_between_steps(weights)(hook)


@contextlib.contextmanager
def around_own_step(weights: Weights, optimizer: Optimizer) -> Iterator[None]:
    """Where `step` was replaced on the instance, only the class's own gets bare pieces."""
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as shown:

        def show(*_: Any) -> None:
            shown.enter_context(_as_between_steps(weights))

        for one in (one for one in nested(optimizer).values() if len(nested(one)) == 1):
            hooks.enter_context(one.register_step_pre_hook(lambda *_: shown.close()))
            hooks.enter_context(one.register_step_post_hook(show))
        show()
        yield


def _unguard(parameter: Tensor, kind: type) -> None:
    parameter.__class__ = kind
    if parameter.grad is not None:
        parameter.grad.__class__ = Tensor


@contextlib.contextmanager
def watching_state(
    optimizer: Optimizer, states: States, needs: Needs, weights: Weights, names: Collection[str]
) -> Iterator[None]:
    """Around a call of `step` on these weights."""
    parameters = {name: weights.parameters[name] for name in names}
    marks = {name: set(vars(parameter)) for name, parameter in parameters.items()}
    gradients = [p.grad.untyped_storage() for p in parameters.values() if p.grad is not None]
    yield
    kept: list[Any] = []
    for name, parameter in parameters.items():
        state, offloads = states.of(parameter), weights.bucket(name).offloads
        kept += [state, [*filter(torch.is_tensor, vars(parameter).values())]]
        if (offloads or weights.has_owner(name)) and vars(parameter).keys() - marks[name]:
            raise _misdeclared(optimizer, f"as an attribute of {name}")
        is_cut = offloads or parameter.shape != tuple(weights.context.weights[name].shape)
        if is_cut and name not in needs.whole:
            inner = tensors_in([held for held in state.values() if not torch.is_tensor(held)])
            if any(t.ndim and t.shape == parameter.shape for t in inner):
                raise _misdeclared(optimizer, f"of {name} within a list, a dict or an object")
    reused = set(map(id, gradients))  # The next backward writes there.
    own = fields_of(optimizer) if needs.together else []
    for tensor in tensors_in(kept) + tensors_in(own, objects=False):
        if tensor.layout == torch.strided and id(tensor.untyped_storage()) in reused:
            tensor.data = tensor.clone()


def _misdeclared(optimizer: Optimizer, where: str) -> AutoparError:
    return AutoparError(
        f"{type(optimizer).__name__} keeps state {where}, which this plan cannot split or move. "
        "Keep each tensor directly in self.state[parameter], or drop the class's declaration."
    )
