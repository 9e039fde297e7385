"""A model's assertions on values, as results of its graph: the counts of elements that fail."""

import re
import traceback

import torch

from autopar.frontend.user_code import user_line
from autopar.ir.graph import Assertion, Value
from autopar.ir.ops.base import aten

_KEEP_TRUTH = (aten.reshape.default, aten.alias.default, aten.clone.default)
_NEGATIONS = (aten.logical_not.default, aten.bitwise_not.default)
_ALL = (aten.all.default, aten._is_all_true.default)
_ANY = (aten.any.default, aten._is_any_true.default)


def assertion_here(kind: type[Exception], message: str | None) -> Assertion:
    said = re.sub(r"FakeTensor\(\.\.\.[^()]*\([^()]*\)[^()]*\)", "…", message or "")
    line = user_line(traceback.extract_stack())
    return Assertion(kind, f"{said or 'an assertion of the model failed'}\n{line}".rstrip())


def elements_of(condition: Value, wanted: bool) -> tuple[Value, bool]:
    """A tensor, and the truth that each of its elements must have.

    Seeing through `all` and `any` leaves a sum over rows, which micro-batches can share.
    """
    while node := condition.node:
        if node.op in _NEGATIONS and condition.dtype == torch.bool:
            wanted = not wanted
        elif node.op not in (*_KEEP_TRUTH, *(_ALL if wanted else _ANY)):
            break
        condition = node.inputs[0]
    return condition, wanted
