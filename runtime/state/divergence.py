"""Tells when training has gone wrong, before its results can replace good ones."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.errors import CheckFailed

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
