"""Tells from bytecode whether a test's only use is to raise, as in `assert` or `if …: raise`."""

import dis
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from autopar.frontend.user_code import origin

_ENTRY = "autopar.frontend.capture"
_FILLERS = ("TO_BOOL", "EXTENDED_ARG", "NOP", "NOT_TAKEN")


class Demand(NamedTuple):
    truth: bool  # With which the code goes on.
    kind: type[Exception]
    message: str | None


def demand_of(frame: FrameType) -> Demand | None:
    """Of the test that `frame` is making. None if both ways go on, or a handler is waiting."""
    test, *rest = _from(frame, frame.f_lasti)
    if not re.fullmatch(r"POP_JUMP_\w*IF_(TRUE|FALSE)", test.opname):
        return None
    if any(map(_is_within_try, _model_frames(frame))):
        return None
    jumps_if = test.opname.endswith("TRUE")
    for truth, start in ((jumps_if, rest[0].offset), (not jumps_if, test.argval)):
        if (path := _path_to_raise(frame, start)) and (kind := _raised(frame, path)):
            texts = [i.argval for i in path if i.opname == "LOAD_CONST" and type(i.argval) is str]
            return Demand(truth, kind, "…".join(texts) or None)
    return None


def _from(frame: FrameType, offset: int) -> list[dis.Instruction]:
    code = dis.get_instructions(frame.f_code)
    return [i for i in code if i.offset >= offset and i.opname not in _FILLERS]


def _path_to_raise(frame: FrameType, offset: int) -> list[dis.Instruction] | None:
    path: list[dis.Instruction] = []
    for instruction in _from(frame, offset):
        if instruction.opname == "RAISE_VARARGS":
            return path
        if instruction.opname == "JUMP_FORWARD":
            rest = _path_to_raise(frame, instruction.argval)
            return rest and path + rest
        if re.search("JUMP|RETURN|FOR_ITER|YIELD|RERAISE", instruction.opname):
            break
        path.append(instruction)
    return None


def _raised(frame: FrameType, path: list[dis.Instruction]) -> type[Exception] | None:
    names, kind = frame.f_builtins | frame.f_globals | dict(frame.f_locals), None
    loaded: Any = None
    for instruction in path:
        if instruction.opname in ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT"):
            return AssertionError
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            loaded = getattr(loaded, "__dict__", {}).get(instruction.argval)
        else:
            is_name = instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
            loaded = names.get(instruction.argval) if is_name else None
        if issubclass(type(loaded), type) and issubclass(loaded, Exception):
            kind = loaded
    return kind


def _model_frames(frame: FrameType) -> Iterator[FrameType]:
    """It, and the user's frames that called it within the pass."""
    yield frame
    while frame.f_back and (frame := frame.f_back).f_globals["__name__"] != _ENTRY:
        if origin(frame.f_code.co_filename) == "user":
            yield frame


def _is_within_try(frame: FrameType) -> bool:
    """Of one that has an `except`. `with` and `finally` have handlers too."""
    entries, offset = dis.Bytecode(frame.f_code).exception_entries, frame.f_lasti  # type: ignore[attr-defined]
    for _ in entries:
        offset = next((e.target for e in entries if e.start <= offset < e.end), -1)
        if offset < 0:
            break
        names = " ".join(i.opname for i in _from(frame, offset))
        if re.match(r"PUSH_EXC_INFO (POP_TOP|((LOAD|BUILD)_\w+ )+CHECK_E\w+_MATCH)", names):
            return True
    return False
