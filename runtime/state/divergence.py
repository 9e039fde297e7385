"""Tells when training has gone wrong, before its results can replace good ones."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from autopar.errors import CheckFailed

if TYPE_CHECKING:
    from autopar.runtime.engine import Engine

WAY_OUT = "Check the data, or lower the learning rate."
_CHECKED = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class Diverged(CheckFailed):
    """The loss, the gradients or the weights are not finite."""


def are_finite(tensors: Sequence[Tensor]) -> list[bool]:
    """With no copy of any, and one wait for each device."""
    by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for at, tensor in enumerate(tensors):
        if tensor.dtype in _CHECKED and not tensor.is_sparse and tensor.numel():
            extremes = torch.stack(torch.aminmax(tensor.detach()))
            by_device[tensor.device][at] = extremes.isfinite().all()
    found: dict[int, bool] = {}
    for flags in by_device.values():
        found.update(zip(flags, torch.stack([*flags.values()]).tolist()))
    return [found.get(at, True) for at in range(len(tensors))]


def check_finite(engine: "Engine", kept: str = "") -> None:
    """This rank's part. What was infinite from the start, such as a mask, may stay so."""
    checked = [(what, t) for name, what, t in _held(engine) if name in engine.weights.began_finite]
    for (what, _), finite in zip(checked, are_finite([tensor for _, tensor in checked])):
        if not finite:
            raise Diverged(
                f"{what} is not finite after step {engine.steps}. {WAY_OUT} {kept}".rstrip()
            )


def _held(engine: "Engine") -> Iterator[tuple[str, str, Tensor]]:
    for name, parameter in engine.weights.parameters.items():
        yield name, name, parameter
        for key, held in engine.optimizer.state.get(parameter, {}).items():
            if isinstance(held, Tensor):
                yield name, f"the optimizer's {key} of {name}", held
    for name, buffer in engine.model.named_buffers():
        yield name, name, buffer
