"""A model's assertions on values, as results of its graph: the counts of elements that fail."""

import re
import traceback
from typing import NamedTuple

import torch
from torch import Tensor

from autopar.ir.graph import Value
from autopar.ir.rules.base import aten
from autopar.ir.user_code import user_line

_KEEP_TRUTH = (aten.reshape.default, aten.alias.default, aten.clone.default)
_NEGATIONS = (aten.logical_not.default, aten.bitwise_not.default)
_ALL = (aten.all.default, aten._is_all_true.default)
_ANY = (aten.any.default, aten._is_any_true.default)


class Assertion(NamedTuple):
    kind: type[Exception]
    message: str

    @classmethod
    def here(cls, kind: type[Exception], message: str | None) -> "Assertion":
        said = re.sub(r"FakeTensor\(\.\.\.[^()]*\([^()]*\)[^()]*\)", "…", message or "")
        place = user_line(traceback.extract_stack())
        return cls(kind, f"{said or 'an assertion of the model failed'}\n{place}".rstrip())

    def check(self, failures: Tensor) -> None:
        if type(failures) is Tensor and failures.is_cpu:
            if failures.item():
                raise self.kind.__new__(self.kind, self.message)  # Its constructor may want more.
        else:  # The host does not wait.
            torch._assert_async(failures == 0, self.message)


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
