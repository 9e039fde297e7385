"""Two numbers that tell whether ranks hold the same batch. They are worked out where it lies."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from autopar.runtime.transfers import upload

MAX_SAMPLES = 1 << 18  # Of each tensor.
_SPREAD = 0x9E3779B97F4A7C15 - (1 << 64)  # Multiples of the golden ratio fall into no pattern.


def checksum(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """One number of the integers, and one of the floats.

    Machines may differ in a float's last bits, and that moves the second by 1 at most.
    """
    exact: dict[torch.device, Tensor] = {}
    rough: dict[torch.device, Tensor] = {}
    for tensor in tensors:
        if not tensor.numel() or tensor.layout != torch.strided:
            continue
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().reshape(-1)
        integers, floats = _weights(home := flat.device)
        if len(flat) > MAX_SAMPLES:
            flat = flat.index_select(0, (integers >> 16) % len(flat))
        if flat.is_floating_point():
            rough[home] = _projected(flat, floats[: len(flat)]) - rough.get(home, 0)
        else:
            exact[home] = (flat.long() * integers[: len(flat)]).sum() + 31 * exact.get(home, 0)
    total = torch.zeros(2, dtype=torch.int64, device=device)
    for at, parts in enumerate((exact, rough)):
        for part in parts.values():
            total[at] += upload(part.long(), device)
    return total


def _projected(flat: Tensor, weights: Tensor) -> Tensor:
    unit = max(1e-3, 16 * torch.finfo(flat.dtype).eps)
    values = flat.double().nan_to_num(1.0, 2.0, 3.0).clamp(-1e30, 1e30)
    typical = values.square().mean().sqrt() + 1e-30
    return (values @ weights / typical + 64 * typical.log()) / unit


@functools.cache
def _weights(device: torch.device) -> tuple[Tensor, Tensor]:
    """For each place an odd integer, and a float whose size is between a half and one."""
    mixed = torch.arange(1, MAX_SAMPLES + 1, device=device) * _SPREAD
    mixed = (mixed ^ mixed >> 29) * _SPREAD
    floats = (mixed >> 11).double() / 2**53
    return mixed ^ mixed >> 32 | 1, floats + floats.sign() / 2
