"""Chooses the library for a layer's fp32 matmul on a CPU."""

import functools
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.torch_internals import onednn_linear

_LEAST_PRODUCTS = 1 << 24  # Below this, oneDNN's dearer call eats the gain.


@functools.cache
def prefers_onednn() -> bool:
    """torch's default, MKL, is a tenth slower on AMD's cores with AVX-512."""
    cpu: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    is_amd = str(cpu.get("cpu_name")).startswith("AMD")
    return bool(is_amd and cpu.get("avx512_f") and torch.backends.mkldnn.is_available())


def _is_round(rows: int) -> bool:
    """oneDNN keeps 0.6 MiB for each shape, so it gets only four row counts in each doubling."""
    return rows < 8 * (rows & -rows)


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Its op records no history, ignores autocast, and is quick only on dense memory."""
    operands = (x, weight) if bias is None else (x, weight, bias)
    return (
        all(type(t) is Tensor and t.is_cpu and t.dtype == torch.float32 for t in operands)
        and x.numel() * len(weight) >= _LEAST_PRODUCTS
        and not (torch.is_grad_enabled() and any(t.requires_grad for t in operands))
        and not torch.is_autocast_enabled("cpu")
        and x.ndim > 1
        and _is_round(x.shape[:-1].numel())
        and (weight.is_contiguous() or weight.t().is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    )


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`."""
    if prefers_onednn() and _suits_onednn(x, weight, bias) and torch.backends.mkldnn.enabled:
        return onednn_linear(x, weight, bias)
    return F.linear(x, weight, bias)
