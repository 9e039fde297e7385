"""Copies between the host and a GPU that leave the host free to queue more work."""

import time

import torch
from torch import Tensor


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Always through pinned memory of our own: the caller may reuse its tensor at once."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    return _pinned_like(tensor).copy_(tensor).to(device, non_blocking=True)


class Readback:
    """A small tensor on its way to the host, as it is once the work queued so far is done."""

    def __init__(self, tensor: Tensor) -> None:
        self._content, self._event, self._made_s = tensor, None, time.perf_counter()
        if tensor.device.type == "cuda":
            self._content = _pinned_like(tensor)
            self._content.copy_(tensor, non_blocking=True)
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(tensor.device))

    @property
    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()

    def get(self) -> Tensor:
        """Waits for it, but not for work that was queued later."""
        if self._event is not None:
            self._event.synchronize()
        return self._content

    def seconds_since(self, earlier: "Readback") -> float:
        """By the device's own clock, once this one has arrived."""
        if self._event is None or earlier._event is None:
            return self._made_s - earlier._made_s
        return float(earlier._event.elapsed_time(self._event)) / 1e3
