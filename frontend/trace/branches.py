"""`torch.cond` in a graph: both branches run, and the predicate picks results and gradients."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.errors import CaptureError
from autopar.frontend.trace.tracer import Tracer
from autopar.ir.graph import Value
from autopar.ir.ops.base import aten
from autopar.torch_internals import pytree


def cond_for(tracer: Tracer) -> Callable[..., Any]:
    enclosing: list[Tensor] = []

    @contextlib.contextmanager
    def branch(taken: Tensor) -> Iterator[None]:
        enclosing.append(taken & enclosing[-1] if enclosing else taken)
        outer, tracer.gate = tracer.gate, _Gate(tracer, tracer.value_of(enclosing[-1]))
        try:
            yield
        finally:
            tracer.gate = outer
            enclosing.pop()

    def cond(pred: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any] = ()) -> Any:
        if not isinstance(pred, Tensor):
            return (true_fn if pred else false_fn)(*operands)
        pred, before = pred.reshape(()).bool(), (tracer.updates(), len(tracer.assertions))
        with branch(pred):
            if_true = true_fn(*operands)
        with branch(~pred):
            if_false = false_fn(*operands)
        if before != (tracer.updates(), len(tracer.assertions)):
            raise CaptureError(
                "a branch of torch.cond changes a buffer or asserts something, and a graph runs "
                "both branches. Do that outside them."
            )

        def chosen(a: Any, b: Any) -> Tensor:
            if not isinstance(a, Tensor) or not isinstance(b, Tensor) or a.shape != b.shape:
                raise CaptureError("both branches of torch.cond must give tensors of one shape.")
            return torch.where(pred, a, b)

        return pytree.tree_map(chosen, if_true, if_false)

    return cond


class _Gate:
    """Lets gradients out of a branch only if it is taken. Otherwise they may be NaN."""

    def __init__(self, tracer: Tracer, taken: Value) -> None:
        self.tracer, self.taken = tracer, taken
        self._seen = len(tracer.nodes)
        self._passed: dict[Value, Value] = {}

    def __call__(self, value: Value) -> Value:
        nodes, emit = self.tracer.nodes, self.tracer.emit
        self._passed |= {made: made for node in nodes[self._seen :] for made in node.outputs}
        self._seen = len(nodes)
        if value not in self._passed:
            (cut,) = emit(aten.detach.default, (value,), {}, (value,))
            (self._passed[value],) = emit(aten.where.self, (self.taken, value, cut), {}, (value,))
        return self._passed[value]
