"""Reports each attribute that is read from chosen objects, by Python code or by compiled code."""

import contextlib
from collections.abc import Callable, Iterable
from sys import _getframe
from types import CodeType, ModuleType
from typing import Any

from torch import nn

# It reads `__dict__` only to find a module's tables, which are guarded in any case.
_TABLE_LOOKUP = nn.Module.__getattr__.__code__
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_mutable_class(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


class _Module(ModuleType):
    """Python's own class of modules cannot be changed, but a module's class can be swapped."""


class AttributeReads(contextlib.ExitStack):
    """Until it is closed, calls `report(owner, name, code that reads)` before each new read."""

    def __init__(self, report: Callable[[Any, str, CodeType], bool]) -> None:
        super().__init__()
        self._report = report  # Returns whether later reads of that name are no news.
        self._known: dict[int, set[str]] = {}
        self._classes: set[type] = set()

    def follow(self, owner: Any, known: Iterable[str]) -> bool:
        """False if the owner's class does not allow it. The caller keeps the owner alive."""
        if type(owner) is ModuleType:
            owner.__class__ = _Module
            self.callback(setattr, owner, "__class__", ModuleType)
        kind = type(owner)
        if kind not in self._classes:
            try:
                self._intercept(kind)
            except TypeError:
                return False
            self._classes.add(kind)
        self._known[id(owner)] = set(known)
        return True

    def _intercept(self, kind: Any) -> None:
        known, report, own = self._known, self._report, vars(kind).get("__getattribute__")

        def read(owner: Any, name: str) -> Any:
            key = id(owner)
            if key in known and name not in known[key]:
                reader = _getframe(1).f_code
                if reader is not _TABLE_LOOKUP and report(owner, name, reader):
                    known[key] |= {name}
            return own(owner, name) if own else super(kind, owner).__getattribute__(name)

        type.__setattr__(kind, "__getattribute__", read)
        if own:
            self.callback(type.__setattr__, kind, "__getattribute__", own)
        else:
            self.callback(type.__delattr__, kind, "__getattribute__")
