"""Shows a model a GPU while it is captured, so that every machine captures the same graph for one.

Traced tensors are fake CPU tensors, since a CPU build of torch can fake no others. They tell Python
that they are on a GPU, and torch's own kernels for CUDA's autocast decide their casts.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from autopar.ir.ops.base import is_capturing
from autopar.torch_internals import C, DispatchKey, FakeTensor, has_kernel

_AUTOCAST = DispatchKey.AutocastCUDA


@functools.cache
def _is_cast(op: Any) -> bool:
    known = has_kernel(op.name())
    return known and bool(op.has_kernel_for_dispatch_key(_AUTOCAST))


class CudaView:
    def __init__(self) -> None:
        index = torch.cuda.current_device() if torch.cuda.is_available() else 0
        self.device = torch.device("cuda", index)
        # Kept from torch, which would apply the CPU's casts, or cast only a GPU's real constants.
        self._autocast = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")}
        self.casting = False  # An autocast kernel is asking where its operands are.

    @property
    def autocasts(self) -> bool:
        return self._autocast["cuda"]

    def casts(self, op: Any) -> bool:
        return self.autocasts and _is_cast(op)

    def cast_and_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self.below_autocast(casting=True):
            return op._op_dk(_AUTOCAST, *args, **kwargs)

    @contextlib.contextmanager
    def below_autocast(self, casting: bool = False, enabled: bool = False) -> Iterator[None]:
        outer = self.casting, self._autocast["cuda"]
        self.casting, self._autocast["cuda"] = casting, enabled and outer[1]
        try:
            yield
        finally:
            self.casting, self._autocast["cuda"] = outer

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        def is_enabled(device_type: str = "cuda") -> bool:
            return self._autocast.get(device_type, False)

        def set_enabled(*args: Any) -> None:
            self._autocast[args[0] if len(args) == 2 else "cuda"] = args[-1]

        replaced: list[tuple[Any, str, Any]] = [
            (torch, "is_autocast_enabled", is_enabled),
            (torch, "set_autocast_enabled", set_enabled),
            (C, "_is_any_autocast_enabled", lambda: any(self._autocast.values())),
            (torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
            (torch.cuda, "is_bf16_supported", lambda *args, **kwargs: True),
        ]
        answers = {"device": self.device, "is_cuda": True, "is_cpu": False}
        for name, answer in (answers | {"get_device": lambda: self.device.index}).items():
            replaced.append((FakeTensor, name, _to_the_model(name, answer)))
        with contextlib.ExitStack() as scope:
            for kind in self._autocast:
                scope.enter_context(torch.autocast(kind, enabled=False))
            for owner, name, stand_in in replaced:
                scope.enter_context(mock.patch.object(owner, name, stand_in))
            # So that torch.tensor(…, device=x.device) is made on the host, and then moved.
            lift = C._set_only_lift_cpu_tensors
            scope.callback(lift, C._only_lift_cpu_tensors())
            lift(True)
            yield


def _to_the_model(name: str, answer: Any) -> property:
    """torch's own shape inference, which runs below the tracer, still gets the truth."""
    truth: Callable[[Any], Any] = getattr(FakeTensor, name).__get__

    def read(tensor: FakeTensor) -> Any:
        below = tensor.fake_mode.in_kernel_invocation or not is_capturing()
        return truth(tensor) if below else answer

    return property(read)
