"""Takes the randomness out of a training step, so that two runs of it can be compared."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from autopar.errors import AutoparError
from autopar.frontend.trace.model_state import Function
from autopar.ir.graph import Graph
from autopar.ir.ops.base import is_traced
from autopar.ir.ops.pointwise import dropout

# The position and name of each function's probability.
_PROBABILITY: dict[Any, tuple[int, str]] = {
    F.scaled_dot_product_attention: (4, "dropout_p"),
    F.multi_head_attention_forward: (10, "dropout_p"),
    **dict.fromkeys(
        (
            F.dropout,
            F.dropout1d,
            F.dropout2d,
            F.dropout3d,
            F.alpha_dropout,
            F.feature_alpha_dropout,
            torch.dropout,
            torch.dropout_,
        ),
        (1, "p"),
    ),
}


def _drops_into_a_copy(p: float, training: bool, inplace: bool) -> bool:
    return p > 0 and training and not inplace


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and is_traced(args[0]) and _drops_into_a_copy(**kwargs):
            return dropout(args[0], 0.0)  # Still an op, so that the graph is the planned one.
        if func in _PROBABILITY:
            at, name = _PROBABILITY[func]
            if len(args) > at:
                args = (*args[:at], 0.0, *args[at + 1 :])
            else:
                kwargs = kwargs | {name: 0.0}
        return func(*args, **kwargs)


def without_dropout(compute_loss: Function) -> Function:
    """The model stays in train mode, so batch norm and the like are still exercised."""

    def loss(model: nn.Module, batch: Any) -> Any:
        with _NoDropout():
            return compute_loss(model, batch)

    return loss


def _draws(graph: Graph) -> dict[str, str]:
    in_python = dict.fromkeys(graph.signature.values.drawing, "a branch")
    return in_python | {node.module: node.op_name for node in graph.nodes() if node.random}


def remove_randomness(model: nn.Module, graph_of: Callable[[], Graph] | None = None) -> list[str]:
    """Put the modules that still draw, as stochastic depth does, in eval mode. Returns them."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.dropout = 0.0
    if graph_of is None:
        return []
    drawing = list(_draws(graph_of()))
    for name in drawing:
        model.get_submodule(name).training = False
    for place, what in _draws(graph_of()).items():
        raise AutoparError(
            f"{what} in {place or 'the model or its loss'} draws random numbers even "
            "in eval mode, so no two runs agree. To verify, put those numbers in the batch."
        )
    return [name or "the model" for name in drawing]
