"""Recurrent layers, which split by rows only."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ir.graph import Value
from autopar.ir.ops.base import aten, is_traced, primitive, rewrite, rule
from autopar.ir.ops.empty import zeros_from
from autopar.ir.rules import Rule


@primitive
def recurrent(
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    kind: str,
    has_biases: bool,
    layers: int,
    dropout: float,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """`x` is [length, rows, width]. Returns the outputs, then the last states."""
    shapes = [(*x.shape[:2], states[0].shape[2] * (1 + bidirectional)), *(s.shape for s in states)]
    if is_traced(x):
        return tuple(x.new_empty(shape) for shape in shapes)
    if x.numel() == 0:
        return tuple(zeros_from(shape, x, *states, *weights) for shape in shapes)
    first = [state.contiguous() for state in states]
    settings = (has_biases, layers, dropout, torch.is_grad_enabled() or dropout > 0, bidirectional)
    run = getattr(aten, kind).input
    return tuple(run(x, first if kind == "lstm" else first[0], weights, *settings, False))


recurrent.random = lambda *args: args[6] > 0  # type: ignore[attr-defined]


@rule(recurrent)
def recurrent_rule(x: Value, states: Sequence[Value], weights: Sequence[Value], *_: Any) -> Rule:
    by_rows = [["_", "b", "_"]] * (1 + len(states))
    return Rule(([*by_rows, *(["_"] * weight.ndim for weight in weights)], by_rows))


def _capture_as_recurrent(kind: str) -> None:
    @rewrite(getattr(aten, kind).input)
    def express(x: Tensor, states: Any, weights: Sequence[Tensor], *settings: Any) -> Any:
        has_biases, layers, dropout, train, bidirectional, batch_first = settings
        states = [state.to(x.dtype) for state in (states if kind == "lstm" else [states])]
        weights = [weight.to(x.dtype) for weight in weights]
        x = x.transpose(0, 1) if batch_first else x
        outputs, *last = recurrent(
            x, states, weights, kind, has_biases, layers, dropout * train, bidirectional
        )
        return outputs.transpose(0, 1) if batch_first else outputs, *last


for _kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _capture_as_recurrent(_kind)
