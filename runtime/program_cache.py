"""Finds the captured program that serves a batch, and captures a new one when none does."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import TreeSpec

from autopar.ir.capture import Function, Specs, capture
from autopar.ir.errors import AutoparError, CaptureError
from autopar.ir.graph import Graph
from autopar.ir.graph_difference import first_difference
from autopar.ir.precision import Precision
from autopar.ir.signature import Dims, flatten_batch, snapshot
from autopar.runtime.executor import Executor
from autopar.runtime.lowering import lower
from autopar.runtime.ownership import check_same_memory, check_same_parameters
from autopar.runtime.passes.reshard import RowsCoupled
from autopar.runtime.program import Program
from autopar.runtime.weights import Weights

_MAX_PROGRAMS = 32
_WARN_AFTER = 12


@dataclass
class _Entry:
    executor: Executor
    trained: list[bool]
    # How it was captured: the batch, with tensors that hold no data, and the dims that vary.
    example: tuple[Any, Dims] | None = None

    def bind(self, leaves: list[Any], spec: TreeSpec, trained: list[bool]) -> dict[str, int] | None:
        return self.executor.graph.signature.bind(leaves, spec) if trained == self.trained else None


class ProgramCache:
    """For one function of the model and the batch. `mode` is train, evaluate or predict."""

    def __init__(
        self, weights: Weights, function: Function, specs: Specs, mode: str, device_type: str
    ) -> None:
        self.device_type = device_type
        self.weights, self.function, self.specs, self.mode = weights, function, specs, mode
        self.captures = 0
        self.rechecks = 0  # Captures that were made only to be compared.
        self._entries: list[_Entry] = []  # The latest used comes first.
        self._varying: Dims = frozenset()
        self._batches = 0
        self._is_checked = True

    @property
    def executors(self) -> list[Executor]:
        return [entry.executor for entry in self._entries]

    def find(self, batch: Any) -> tuple[Executor, list[Any], dict[str, int]]:
        """The executor, the batch's leaves, and the sizes that its symbols stand for."""
        check_same_memory(self.weights.parameters, self.weights.memory)
        with self._in_mode():
            captures, found = self.captures, self._find(batch)
            is_due = self.mode == "train" and (self._batches + 1).bit_count() == 1
            if is_due and self.captures == captures:
                self._compare_with_new_capture(self._entries[0])
        self._batches += 1  # Not after an error, so that going on meets it again.
        self._is_checked = False
        return found

    def recheck(self, batch: Any = None) -> None:
        """Capture again, and raise if the graph differs with no guard to explain it.

        It checks the graph that serves `batch`, or else the latest one that was used.
        """
        if self._is_checked:
            return
        with self._in_mode():
            for entry in self._entries[:1] if batch is None else self._entries:
                served = entry.example[0] if batch is None and entry.example else batch
                if entry.bind(*flatten_batch(served), self._trained()) is not None:
                    self._compare_with_new_capture(entry)
                    break
        self._is_checked = True

    def _in_mode(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.mode == "train" else _eval_mode(self.weights.model)

    def _trained(self) -> list[bool]:
        with torch._C.DisableTorchFunction():
            return [parameter.requires_grad for parameter in self.weights.parameters.values()]

    def _find(self, batch: Any) -> tuple[Executor, list[Any], dict[str, int]]:
        leaves, spec = flatten_batch(batch)
        trained = self._trained()
        for at, entry in enumerate(self._entries):
            if (env := entry.bind(leaves, spec, trained)) is not None:
                self._entries.insert(0, self._entries.pop(at))
                return entry.executor, leaves, env
        for executor in self.executors:
            self._varying |= executor.graph.signature.differing_dims(leaves, spec)
        example = spec.unflatten(map(_without_data, leaves)), self._varying
        executor = self._enter(self._capture(batch), example, may_compile=True)
        return executor, leaves, dict(executor.graph.example)

    def add(self, graph: Graph, may_compile: bool = True) -> Executor:
        """Serve the batches that fit `graph`, for whose Python state the caller vouches."""
        graph.signature.python_state = None
        return self._enter(graph, None, may_compile)

    def _enter(self, graph: Graph, example: tuple[Any, Dims] | None, may_compile: bool) -> Executor:
        executor = Executor(self._lower(graph), self.weights, may_compile)
        self._entries = [
            _Entry(executor, self._trained(), example),
            *self._entries[: _MAX_PROGRAMS - 1],
        ]
        return executor

    def _compare_with_new_capture(self, entry: _Entry) -> None:
        if entry.example is None:
            return
        self.rechecks += 1
        # No meter of memory or work may count it, and the model has given its warnings before.
        with _disable_current_modes(), warnings.catch_warnings(action="ignore"):
            difference = first_difference(entry.executor.graph, self._graph_for(*entry.example))
        if difference:
            raise CaptureError(
                f"the model now computes something else than when it was captured: {difference}. "
                "It reads a value that no guard can see, as from another thread or from compiled "
                "code, and the latest steps may have used the old one. Pass that value in the "
                "batch, as a tensor."
            )

    def _capture(self, batch: Any) -> Graph:
        weights = self.weights
        check_same_parameters(weights.model, weights.parameters)
        if thawed := [name for name in weights.frozen if weights.parameters[name].requires_grad]:
            raise AutoparError(
                f"{thawed[0]} was frozen when the Engine was made, and has no room for a gradient. "
                "Make the Engine with it trainable, and freeze it afterwards until it is needed."
            )
        self.captures += 1
        if self.captures == _WARN_AFTER:
            warnings.warn(
                f"the model was captured {_WARN_AFTER} times, which is slow. Keep numbers that "
                "change in tensors, and keep the structure of batches the same.",
                stacklevel=6,
            )
        return self._graph_for(batch, self._varying)

    def _graph_for(self, batch: Any, varying: Dims) -> Graph:
        weights = self.weights
        precision = Precision.of(weights.context.strategy.amp)
        return capture(
            weights.model,
            self.function,
            batch,
            precision,
            device_type=self.device_type,
            mode=self.mode,
            specs=self.specs,
            varying=varying,
        )

    def _lower(self, graph: Graph) -> Program:
        context, frozen = self.weights.context, self.weights.frozen
        whole_batch = context.strategy.updated({"gradient_merge.micro_batches": 1})
        try:
            return lower(graph, context, frozen)
        except RowsCoupled as reason:
            if self.mode == "train":
                warnings.warn(f"{reason} This batch runs in one piece.", stacklevel=6)
            return lower(graph, context, frozen, whole_batch)


def _without_data(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return snapshot(leaf)
    with _disable_current_modes(), torch.enable_grad():
        empty = torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")
        empty.requires_grad = leaf.requires_grad
        return empty if leaf.is_leaf else empty.clone()


@contextlib.contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    flags = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in flags.items():
            module.training = training
