"""Finds the captured program that serves a batch, and captures a new one when none does."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from autopar.ir.capture import Function, Specs, capture
from autopar.ir.errors import AutoparError
from autopar.ir.graph import Graph
from autopar.ir.precision import Precision
from autopar.ir.signature import Dims, flatten_batch
from autopar.runtime.executor import Executor
from autopar.runtime.lowering import lower
from autopar.runtime.ownership import check_same_memory, check_same_parameters
from autopar.runtime.passes.reshard import RowsCoupled
from autopar.runtime.program import Program
from autopar.runtime.weights import Weights

_MAX_PROGRAMS = 32
_WARN_AFTER = 12


class ProgramCache:
    """For one function of the model and the batch. `mode` is train, evaluate or predict."""

    def __init__(
        self, weights: Weights, function: Function, specs: Specs, mode: str, device_type: str
    ) -> None:
        self.device_type = device_type
        self.weights, self.function, self.specs, self.mode = weights, function, specs, mode
        self.captures = 0
        self._executors: list[tuple[Executor, list[bool]]] = []  # The latest used comes first.
        self._varying: Dims = frozenset()

    @property
    def executors(self) -> list[Executor]:
        return [executor for executor, _ in self._executors]

    def find(self, batch: Any) -> tuple[Executor, list[Any], dict[str, int]]:
        """The executor, the batch's leaves, and the sizes that its symbols stand for."""
        check_same_memory(self.weights.parameters, self.weights.memory)
        with contextlib.nullcontext() if self.mode == "train" else _eval_mode(self.weights.model):
            return self._find(batch)

    def _find(self, batch: Any) -> tuple[Executor, list[Any], dict[str, int]]:
        leaves, spec = flatten_batch(batch)
        trained = [parameter.requires_grad for parameter in self.weights.parameters.values()]
        for at, (executor, was_trained) in enumerate(self._executors):
            env = executor.graph.signature.bind(leaves, spec) if trained == was_trained else None
            if env is not None:
                self._executors.insert(0, self._executors.pop(at))
                return executor, leaves, env
        for executor, _ in self._executors:
            self._varying |= executor.graph.signature.differing_dims(leaves, spec)
        executor = self.add(self._capture(batch))
        return executor, leaves, dict(executor.graph.example)

    def add(self, graph: Graph, may_compile: bool = True) -> Executor:
        """Serve the batches that fit `graph`, a capture of this model as it is now."""
        trained = [parameter.requires_grad for parameter in self.weights.parameters.values()]
        executor = Executor(self._lower(graph), self.weights, may_compile)
        self._executors = [(executor, trained), *self._executors[: _MAX_PROGRAMS - 1]]
        return executor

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
        precision = Precision.of(weights.context.strategy.amp)
        return capture(
            weights.model,
            self.function,
            batch,
            precision,
            device_type=self.device_type,
            mode=self.mode,
            specs=self.specs,
            varying=self._varying,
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


@contextlib.contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    flags = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in flags.items():
            module.training = training
