"""Capture leans on private parts of torch. One tiny capture shows that they still work."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from autopar.errors import AutoparError, CaptureError
from autopar.frontend.trace.functions import CustomFunction
from autopar.ir.batch import flatten_batch
from autopar.ir.graph import Graph
from autopar.torch_internals import DisableTorchFunction, check_tensor_all, disable_current_modes

_progress = SimpleNamespace(is_due=True)


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return -grad


def check_patches(capture: Callable[..., Graph]) -> None:
    """Once in a process."""
    if not _progress.is_due:
        return
    _progress.is_due = False
    try:
        with disable_current_modes(), DisableTorchFunction():
            model = nn.ParameterList([torch.ones(2, dtype=torch.float32, device="cpu")])
        broken = _first_broken(capture, model)
    except CaptureError as error:
        broken = f"a plain model ({error})"
    if broken:
        _progress.is_due = True
        raise AutoparError(
            f"under torch {torch.__version__}, capture no longer sees {broken}, so gradients could "
            "be wrong. Upgrade autopar, or install torch 2.11 to 2.13."
        )


def _first_broken(capture: Callable[..., Graph], model: nn.ParameterList) -> str | None:
    model.factor, activation, refused = 2.0, torch.relu, {}  # type: ignore[assignment]

    def loss(model: Any, batch: Any) -> Tensor:
        h = _Reverse.apply(activation(model[0] * model.factor))
        habits = (lambda: h.register_hook(abs), lambda: setattr(h, "data", h + 1))
        for at, habit in enumerate(habits):
            try:
                habit()
            except CaptureError:
                refused[at] = h.grad_fn is not None
        check_tensor_all(h > 0)
        return (h + model[0]).sum()

    graph = capture(model, loss, ())
    flat, bind = flatten_batch(()), graph.signature.bind
    binds = [bind(*flat)]
    activation = torch.tanh
    binds.append(bind(*flat))
    model.factor, activation = 3.0, torch.relu  # type: ignore[assignment]
    binds.append(bind(*flat))
    works = {
        "a custom backward": any(isinstance(node.op, CustomFunction) for node in graph.nodes()),
        "hooks, .data or grad_fn": refused == {0: True, 1: True},
        "assertions": bool(graph.assertions),
        "what Python reads": binds == [{}, None, None],
    }
    return next((what for what, does in works.items() if not does), None)
