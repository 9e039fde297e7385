"""Whose code it is, which decides how much of what it reads is guarded."""

import dis
import functools
import logging
import os
import sys
import warnings
from enum import Enum
from types import CodeType, FrameType

import sympy
import torch

from autopar.frontend.user_code import origin


class Role(Enum):
    MODEL = "the user's or a library's: all that it reads is guarded"
    TORCH = "torch's or ours: what it reads from the model's objects is guarded, its globals not"
    STANDARD = "Python's own: as torch's, but it reads the clock or a file for its caller"
    ASIDE = "imports, logs and the tracing itself: nothing in it, or below it, is the model's"


def _folder(file: str | None, *below: str) -> str:
    return os.path.join(os.path.dirname(file or ""), *below, "")


_STANDARD = ("<frozen ", _folder(warnings.__file__))
_ASIDE = (
    *(
        "<frozen importlib",
        "<frozen zipimport",
        _folder(warnings.__file__, "importlib", "metadata"),
    ),
    *(warnings.__file__, _folder(logging.__file__), _folder(sympy.__file__)),
    *(_folder(torch.__file__, "fx", "experimental"), _folder(torch.__file__, "_subclasses")),
    *(
        _folder(os.path.dirname(__file__), "trace") + name
        for name in ("tracer.py", "elementwise_probe.py", "raising_branches.py")
    ),
    _folder(__file__) + "known_values.py",
)


@functools.cache
def role_of_file(file: str) -> Role:
    if file.startswith(_ASIDE):
        return Role.ASIDE
    if not file.startswith("<frozen ") and (file.startswith("<") or origin(file) != "framework"):
        return Role.MODEL
    return Role.STANDARD if file.startswith(_STANDARD) and "-packages" not in file else Role.TORCH


def is_models(code: CodeType) -> bool:
    return role_of_file(code.co_filename) is Role.MODEL


def is_models_module(scope: dict[str, object]) -> bool:
    if isinstance(file := scope.get("__file__"), str):
        return role_of_file(file) is Role.MODEL
    package = str(scope.get("__name__")).partition(".")[0]
    return package != "torch" and package not in sys.stdlib_module_names


@functools.lru_cache(maxsize=4096)
def global_paths(code: CodeType) -> list[list[str]]:
    """The globals that it names, each with the attributes that follow, as in `torch.nn.Linear`."""
    paths: list[list[str]] = []
    path: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            paths.append(path := [instruction.argval])
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            path = []
    return paths


def discards_result(frame: FrameType) -> bool:
    """Whether the call that the frame is making is a statement, as a call to a logger is."""
    later = (i for i in dis.get_instructions(frame.f_code) if i.offset > frame.f_lasti)
    return next((i.opname for i in later), "") == "POP_TOP"
