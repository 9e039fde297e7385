"""Python values that a capture freezes: flags, numbers on modules, globals, random generators."""

import argparse
import functools
import operator
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from autopar.ir.attention_kernels import enabled_kernels
from autopar.ir.hf import is_config

_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))
_PLAIN = (bool, int, float, str, bytes, type(None), np.number, np.bool_)
_MODULE_FIELDS = frozenset(vars(nn.Module())) - {"training"}
_MAX_ITEMS = 256
FROZEN_RANDOM = (
    "it draws Python or NumPy random numbers, which a graph would freeze. "
    "Draw them with torch, or put them in the batch."
)


def _is_users(code: Any) -> bool:
    return isinstance(code, types.CodeType) and not code.co_filename.startswith(_LIBRARIES)


def _is_users_class(kind: type) -> bool:
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return bool(path and not path.startswith(_LIBRARIES))


def _holds_settings(value: Any) -> bool:
    known = isinstance(value, types.SimpleNamespace | argparse.Namespace) or is_config(value)
    return hasattr(value, "__dict__") and (known or _is_users_class(type(value)))


def _attached(module: nn.Module) -> list[Any]:
    """A buffer is read anew each step, so only its form counts."""
    found: list[Any] = [*module._modules.values()]
    found += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    found += [*module._backward_pre_hooks, *module._backward_hooks]
    for parameter in module._parameters.values():
        if parameter is not None:
            hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
            found += [parameter, bool(hooks)]
    found += [(name, _form(held)) for name, held in module._buffers.items() if held is not None]
    return found


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype


def _outer_autocast() -> list[Any]:
    return [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]


def _outer_kernels() -> list[str]:
    return sorted(enabled_kernels())


class PythonState:
    """Every plain value within reach of the model and the user's functions."""

    def __init__(self, model: nn.Module, function: Callable[..., Any], *objects: Any) -> None:
        self._seen = {id(module) for module in model.modules()}
        self._readers: list[tuple[str, Callable[[], Any]]] = []
        for path, module in model.named_modules():
            self._watch_fields(path or "model", vars(module), _MODULE_FIELDS)
            self._watch_class(type(module))
            self._readers.append(
                (f"the modules, tensors or hooks of {path}", functools.partial(_attached, module))
            )
        self._readers.append(("autocast", _outer_autocast))
        self._readers.append(("the choice of attention kernels", _outer_kernels))
        self._watch("compute_loss", lambda: function)
        for at in range(len(objects)):
            self._watch("an object in the batch", functools.partial(operator.getitem, objects, at))
        self.values = self.read()

    def read(self) -> list[Any]:
        try:
            return [read() for _, read in self._readers]
        except (LookupError, ValueError):  # Something was deleted.
            return []

    def changed(self) -> list[str]:
        now = self.read()
        if not now and self.values:
            return ["a deleted attribute"]
        return [name for (name, _), a, b in zip(self._readers, self.values, now) if not _same(a, b)]

    def unchanged(self) -> bool:
        return _same(self.values, self.read())

    def _watch_fields(self, owner: str, fields: Any, skipped: Any = ()) -> None:
        self._readers.append((f"the attributes of {owner}", functools.partial(len, fields)))
        for key in list(fields):
            if key not in skipped and not str(key).startswith("__"):
                self._watch(f"{owner}.{key}", functools.partial(operator.getitem, fields, key))

    def _watch_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if id(base) not in self._seen and _is_users_class(base):
                self._seen.add(id(base))
                self._watch_fields(base.__name__, vars(base))

    def _watch(self, name: str, read: Callable[[], Any]) -> None:
        value = read()
        self._readers.append((name, read))
        if type(value) is torch.Tensor and not value.is_nested:
            self._readers.append((name, functools.partial(_form, value)))
        elif not isinstance(value, (*_PLAIN, torch.Tensor)) and id(value) not in self._seen:
            self._seen.add(id(value))
            self._watch_inside(name, value, read)

    def _watch_inside(self, name: str, value: Any, read: Callable[[], Any]) -> None:
        if isinstance(value, random.Random):
            self._readers.append((name, value.getstate))
        elif isinstance(value, np.random.Generator | np.random.RandomState):
            self._readers.append((name, lambda: _state(value)))
        elif isinstance(value, list | tuple | dict) and len(value) <= _MAX_ITEMS:
            self._readers.append((name, lambda: len(value)))
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                self._watch(f"{name}[{key!r}]", functools.partial(operator.getitem, value, key))
        elif isinstance(value, list | dict | set | deque):
            self._readers.append((name, lambda: len(value)))
        elif isinstance(value, np.ndarray) and value.size <= _MAX_ITEMS:
            self._readers.append((name, lambda: np.asarray(read()).tobytes()))
        elif isinstance(value, Iterator) and not _is_users_class(type(value)):
            self._readers.append((name, lambda: _position(value)))
        elif isinstance(value, functools.partial):
            for field in ("func", "args", "keywords"):
                self._watch(name, functools.partial(getattr, value, field))
        elif isinstance(value, types.MethodType):
            self._watch(name, lambda: value.__func__)
            self._watch(name, lambda: value.__self__)
        elif isinstance(value, types.FunctionType):
            self._watch_function(value)
        elif isinstance(value, type):
            self._watch_class(value)
        elif _holds_settings(value):
            self._watch_fields(name, vars(value), _MODULE_FIELDS)
            self._watch_class(type(value))

    def _watch_function(self, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if _is_filled(cell) and (_is_users(function.__code__) or callable(cell.cell_contents)):
                self._watch(name, functools.partial(getattr, cell, "cell_contents"))
        if _is_users(function.__code__):
            code, defaults = function.__code__, function.__defaults__ or ()
            for at, name in enumerate(
                code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
            ):
                self._watch(name, functools.partial(operator.getitem, defaults, at))
            self._watch_fields(function.__name__, vars(function))
            self._watch_globals(function.__globals__, set(_names(code)), set())

    def _watch_globals(self, scope: dict[str, Any], names: set[str], entered: set[int]) -> None:
        """Those that a function names, also in the user's modules, as in `settings.BETA`."""
        entered.add(id(scope))
        for name in sorted(names & scope.keys()):
            self._watch(name, functools.partial(operator.getitem, scope, name))
            inner = vars(scope[name]) if isinstance(scope[name], types.ModuleType) else {}
            path = inner.get("__file__")
            if path and not path.startswith(_LIBRARIES) and id(inner) not in entered:
                self._watch_globals(inner, names, entered)


def _is_filled(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is cell.cell_contents
    except ValueError:
        return False


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, _PLAIN) and bool(a == b)


def _position(iterator: Any) -> str:
    frame = getattr(iterator, "gi_frame", None)
    numbers = [x for x in frame.f_locals.values() if isinstance(x, _PLAIN)] if frame else []
    return repr((iterator, operator.length_hint(iterator), frame and frame.f_lasti, numbers))


def _state(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    return repr([np.asarray(part).tolist() for part in generator.get_state()])


def global_random_state() -> Any:
    return random.getstate(), _state(np.random)
