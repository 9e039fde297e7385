"""fp16's loss scale. It lives on the device, so that no step waits to hear of an overflow."""

import warnings
from collections import deque

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from autopar.runtime.transfers import Readback, upload

GROWTH_INTERVAL = 2000  # Steps without an overflow before the scale doubles, as in torch.


class LossScale:
    def __init__(self, initial: float, device: torch.device, warns: bool) -> None:
        self._device, self._warns = device, warns
        self._unread: deque[Readback] = deque()
        self.restore(initial, 0)

    def restore(self, scale: float, good_steps: int) -> None:
        self._read(wait=True)
        state = torch.tensor([scale, good_steps], dtype=torch.float64)
        self.factor, self._good_steps = upload(state, self._device)
        self._latest = float(scale), good_steps, False

    def update(self, overflowed: Tensor) -> None:
        good_steps = torch.where(overflowed, 0, self._good_steps + 1)
        grows = good_steps == GROWTH_INTERVAL
        self.factor = torch.where(overflowed, self.factor / 2, self.factor * (1 + grows))
        self._good_steps = good_steps * ~grows
        if not is_fake(overflowed):
            state = torch.stack([self.factor, self._good_steps, overflowed.double()])
            self._unread.append(Readback(state))
        self._read(wait=False)

    def latest(self) -> tuple[float, int, bool]:
        """The scale, the steps since it changed, and whether the last was skipped. It waits."""
        self._read(wait=True)
        return self._latest

    def _read(self, wait: bool) -> None:
        while self._unread and (wait or self._unread[0].has_arrived):
            scale, good_steps, skipped = self._unread.popleft().get().tolist()
            self._latest = scale, int(good_steps), bool(skipped)
            if skipped and self._warns:
                warnings.warn(
                    f"fp16 gradients overflowed: a step was skipped, "
                    f"and the loss scale is now {scale:g}.",
                    stacklevel=6,
                )
