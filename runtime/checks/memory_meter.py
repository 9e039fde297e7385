"""Measures the bytes that tensors hold, storage by storage, whether they are real or fake."""

import threading
import weakref
from typing import Any, Self
from unittest import mock

import torch
from torch import Tensor

from autopar.frontend.optim.parts import States
from autopar.ir.graph import tensors_in
from autopar.runtime.engine import PlannedEngine
from autopar.runtime.execute.offload import host_pool
from autopar.runtime.ranks.transfers import is_host_buffer
from autopar.torch_internals import TorchDispatchMode


class TensorMemory(TorchDispatchMode):
    """Counts the tensors made inside the `with` block, and those in `existing`.

    Each op runs as it was called. A kernel's own scratch space and an allocator's rounding are not
    seen. With a `device_type`, tensors elsewhere are left out. What is offloaded counts as
    `host_bytes`, and with `offloads_apart` only there.
    """

    def __init__(self, *existing: Any, device_type: str | None = None) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self.host_bytes = self.host_peak_bytes = 0
        self._device_type, self.offloads_apart = device_type, False
        self._storages: dict[int, tuple[weakref.ref[Any], int, bool]] = {}
        self._lock = threading.RLock()  # A collective's thread may drop the last reference.
        self.track(existing)

    def track(self, tensors: Any) -> None:
        """Count tensors that already exist, nested in any lists, tuples and dicts."""
        for tensor in tensors_within(tensors):
            if self._device_type in (None, tensor.device.type):
                self._note(tensor.untyped_storage())

    def reset_peak(self) -> None:
        self.peak_bytes, self.host_peak_bytes = self.live_bytes, self.host_bytes

    def _note(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        with self._lock:
            watch, before, was_on_host = self._storages.get(key) or (None, 0, False)
            watch = watch or weakref.ref(storage, lambda _: self._drop(key))
            self._storages[key] = watch, size, (is_on_host := is_host_buffer(storage))
            self._count(-before, was_on_host)
            self._count(size, is_on_host)

    def _count(self, size: int, is_on_host: bool) -> None:
        self.host_bytes += size * is_on_host
        self.live_bytes += 0 if is_on_host and self.offloads_apart else size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        self.host_peak_bytes = max(self.host_peak_bytes, self.host_bytes)

    def _drop(self, key: int) -> None:
        with self._lock:
            _, size, is_on_host = self._storages.pop(key)
            self._count(-size, is_on_host)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.note_results(func, (args, kwargs), result)
        return result

    def note_results(self, func: Any, arguments: Any, result: Any) -> None:
        for tensor in tensors_within(result):
            storage = tensor.untyped_storage()
            if id(storage) in self._storages:
                self._note(storage)
            elif func is torch.ops.aten.lift_fresh.default or not any(
                given.untyped_storage() is storage for given in tensors_within(arguments)
            ):
                self.track(tensor)

    def __enter__(self) -> Self:
        resize = torch.UntypedStorage.resize_

        def noting(storage: torch.UntypedStorage, size: int) -> Any:
            result = resize(storage, size)
            if id(storage) in self._storages:
                self._note(storage)
            return result

        # Resizing a storage is not an op, so no dispatch mode sees it.
        self._patch = mock.patch.object(torch.UntypedStorage, "resize_", noting)
        self._patch.start()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._patch.stop()


def tensors_within(tree: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(tree) if tensor.layout == torch.strided]


class _RealMemory(TensorMemory):
    """A step may capture the model anew, and those fake tensors hold nothing."""

    def _note(self, storage: torch.UntypedStorage) -> None:
        if storage.device.type != "meta":
            super()._note(storage)


def engine_tensors(engine: PlannedEngine) -> list[Any]:
    """What an Engine holds between steps."""
    states = States(engine.optimizer)
    return [
        [
            (s.weights, s.master, s.cast, s.gradients, s.summed)
            for s in engine.weights.states.values()
        ],
        list(map(states.of, engine.weights.parameters.values())),
        list(engine.model.buffers()),
        host_pool(engine.weights).buffers,
        [e.hoisted.lasting for cache in engine.programs.values() for e in cache.executors],
    ]


def measure_peak_bytes(engine: PlannedEngine, batch: Any) -> int:
    """This rank's peak in a steady step. All must call. It trains on `batch` once or twice."""
    if not engine.steps:  # The first step has no optimizer state.
        engine.step(batch)
    with _RealMemory(engine_tensors(engine), device_type=engine.device.type) as meter:
        engine.step(batch)
    return meter.peak_bytes
