"""A model's assertions on values, as results of its graph: the counts of elements that fail."""

import builtins
import dis
import re
import traceback
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from autopar.ir.graph import Value
from autopar.ir.rules.base import aten
from autopar.ir.user_code import user_line

_FILLERS = ("TO_BOOL", "EXTENDED_ARG", "NOP", "NOT_TAKEN")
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
                raise self.kind(self.message)
        else:  # The host does not wait.
            torch._assert_async(failures == 0, self.message)


def demanded_truth(frame: FrameType) -> tuple[bool, type[Exception]] | None:
    """If the frame is testing a value only to raise, the truth that goes on, and the error."""
    code = [i for i in dis.get_instructions(frame.f_code) if i.opname not in _FILLERS]
    test, *rest = (i for i in code if i.offset >= frame.f_lasti)
    if not re.fullmatch(r"POP_JUMP_\w*IF_(TRUE|FALSE)", test.opname):
        return None
    jumps_if = test.opname.endswith("TRUE")
    for truth, path in (
        (not jumps_if, rest),
        (jumps_if, [i for i in code if i.offset >= test.argval]),
    ):
        ends = (i for i in path if re.search("JUMP|RETURN|RAISE|FOR_ITER|STORE|POP_TOP", i.opname))
        if next(ends, test).opname == "RAISE_VARARGS":
            kind = vars(builtins).get(str(path[0].argval), AssertionError)
            is_error = isinstance(kind, type) and issubclass(kind, Exception)
            return not truth, kind if is_error else AssertionError
    return None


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
