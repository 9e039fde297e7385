"""Tells when training has gone wrong, before its results can replace good ones."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from autopar.ir.errors import CheckFailed

if TYPE_CHECKING:
    from autopar.runtime.engine import Engine

WAY_OUT = "Check the data, or lower the learning rate."
_CHECKED = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class Diverged(CheckFailed):
    """The loss, the gradients or the weights are not finite."""


def is_finite(tensor: Tensor) -> bool:
    """With no copy of it."""
    if tensor.dtype not in _CHECKED or tensor.is_sparse or not tensor.numel():
        return True
    return bool(torch.stack(torch.aminmax(tensor.detach())).isfinite().all())


def check_finite(engine: "Engine", kept: str = "") -> None:
    """This rank's part. What was infinite from the start, such as a mask, may stay so."""
    began_finite = engine.weights.began_finite
    for name, what, finite in _findings(engine):
        if not finite and name in began_finite:
            raise Diverged(
                f"{what} is not finite after step {engine.steps}. {WAY_OUT} {kept}".rstrip()
            )


def _findings(engine: "Engine") -> Iterator[tuple[str, str, bool]]:
    for name, parameter in engine.weights.parameters.items():
        yield name, name, is_finite(parameter)
        for key, held in engine.optimizer.state.get(parameter, {}).items():
            if isinstance(held, Tensor):
                yield name, f"the optimizer's {key} of {name}", is_finite(held)
    for name, buffer in engine.model.named_buffers():
        yield name, name, is_finite(buffer)
