"""The dtypes that a Strategy's `amp` fields give to weights, gradients and optimizer state."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from autopar.ir.ops.cost import DTYPES
from autopar.ir.plan.strategy import Amp


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype | None = None  # None keeps the model's own.
    low_precision_weights: bool = False
    fp8: bool = False  # In the layers' products with their weights. All else is in bf16.

    @classmethod
    def of(cls, amp: Amp) -> "Precision":
        fp8 = amp.dtype == "fp8"
        dtype = DTYPES["bf16" if fp8 else amp.dtype] if amp.dtype else None
        return cls(dtype, amp.level == "O2" and dtype not in (None, torch.float32), fp8)

    @property
    def mixed(self) -> bool:
        return self.dtype not in (None, torch.float32)

    @property
    def scales_loss(self) -> bool:
        """fp16 gradients underflow unless the loss is scaled up first."""
        return self.dtype == torch.float16

    def master_dtype(self, own: torch.dtype) -> torch.dtype:
        """Of the weights that the optimizer updates."""
        return torch.float32 if self.dtype and own.is_floating_point else own

    def weight_dtype(self, own: torch.dtype) -> torch.dtype:
        """Of the weights that the forward pass reads."""
        low = self.low_precision_weights and own.is_floating_point
        return self.dtype if low and self.dtype else self.master_dtype(own)

    def autocast(self, device_type: str) -> contextlib.AbstractContextManager[Any]:
        if not self.mixed:
            return contextlib.nullcontext()
        return torch.autocast(device_type, self.dtype, cache_enabled=False)
