"""Follows a forward pass through Python's profiling hook, to learn which code runs in it."""

import builtins
import contextlib
import ctypes
import functools
import gc
import logging
import operator
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from sys import gettrace
from threading import get_ident
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar, cast
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules import module

from autopar.frontend.guards import outside_reads
from autopar.frontend.guards.attribute_reads import AttributeReads
from autopar.frontend.guards.code_roles import Role, discards_result, is_models, role_of_file
from autopar.frontend.guards.python_state import PythonState
from autopar.frontend.guards.reach import Reach
from autopar.frontend.user_code import origin, user_line
from autopar.ir.ops.attention_kernels import enabled_kernels
from autopar.ir.ops.base import is_traced
from autopar.torch_internals import DisableTorchDispatch, DisableTorchFunction

F = TypeVar("F", bound=Callable[..., Any])
_ENVIRONMENT = vars(type(os.environ))
_ONE_VARIABLE, _ALL_VARIABLES = (_ENVIRONMENT[n].__code__ for n in ("__getitem__", "__iter__"))
_LOG_LEVELS = (logging.Logger.isEnabledFor.__code__, logging.Logger.getEffectiveLevel.__code__)
_BUSY = object()
_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend_hooks, _resume_hooks = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{verb}Tracing", ctypes.pythonapi))
    for verb in ("Enter", "Leave")
)
_TABLES = ("_global_forward_pre_hooks", "_global_forward_hooks")


def at_full_speed(function: F) -> F:
    """Runs without the profiling hook. Taking that off and on would recompile code from 3.12 on."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if gettrace():  # A debugger would be suspended too.
            return function(*args, **kwargs)
        thread = _thread_state()
        _suspend_hooks(thread)
        try:
            return function(*args, **kwargs)
        finally:
            _resume_hooks(thread)

    return cast(F, call)


class Watcher:
    """Within `with`, `run` makes one pass. Afterwards it tells what that read and changed."""

    def __init__(self) -> None:
        self.unguarded: list[str] = []  # What it read that can't be guarded, each with its line.
        self._attributes = AttributeReads(self._on_attribute)
        self._reach = Reach(self._attributes.follow, self._refuse)
        self._thread = get_ident()
        self._aside: object = _BUSY  # While set, nothing counts: a frame, until it returns.
        self._codes: dict[int, tuple[CodeType, dict[str, Any], bool]] = {}
        self._outside: set[Any] = set()
        self._changed_at_end: set[str] = set()
        streams = (type(stream) for stream in (sys.stdout, sys.stderr))
        methods = (getattr(kind, name, None) for kind in streams for name in ("write", "flush"))
        self._printing = [getattr(method, "__code__", None) for method in methods]

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(self, *error: object) -> None:
        self._attributes.close()
        self._grown_caches = self._reach.settle_caches()

    def watch(self, model: nn.Module, function: Callable[..., Any], objects: list[Any]) -> None:
        """Before the model's tensors are replaced."""
        with _on_real_tensors():
            self._add_roots(model, function, objects)

    def _add_roots(self, model: nn.Module, function: Any, objects: list[Any]) -> None:
        self._reach.add_model(model)
        self._reach.add("compute_loss", function)
        for held in objects:
            self._reach.add("an object in the batch", held)
        for hook in users_hooks():
            self._reach.add("a hook for all modules", hook)
        for setting in SETTINGS:
            self._reach.state.guard(operator.call, setting)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        with self._seeing_paths_and_imports(), _without_gc(), _profiling(self._on_event):
            self._aside = None
            try:
                result = function(*args)
            finally:
                self._aside = _BUSY
        with _on_real_tensors():
            self._changed_at_end = set(self._reach.changes())
        return result

    def replace_fields(self, real: Callable[[Any, Any], Any]) -> None:
        self._reach.replace_fields(real)

    def changes(self) -> list[str]:
        """What the pass changed. Capture's own patches differ only during it, or only after."""
        lasting = self._reach.changes() if self._changed_at_end else []
        return [name for name in lasting if name in self._changed_at_end] + self._grown_caches

    def changes_from_now(self, outside: Iterable[str]) -> Callable[[], list[str]]:
        return self._reach.changes_from_now(outside)

    def referrers(self, module: nn.Module) -> set[str]:
        """The names of what holds it or its id, apart from its parents."""
        names = self._reach.referrers.get(id(module), ())
        return {name for name in names if not name.endswith("._modules")}

    def has_read(self, fields: dict[str, Any], key: str) -> bool:
        return self._reach.state.guards_field(fields, key)

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        outer, self._aside = self._aside, _BUSY
        try:
            with _on_real_tensors():
                yield
        finally:
            self._aside = outer

    def guards(self) -> PythonState:
        return self._reach.state.freeze()

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        aside = self._aside
        if aside is not None:
            if aside is frame and (event == "return" or (arg is print and event != "c_call")):
                self._aside = None
                if isinstance(arg, ModuleType):
                    self._apart(self._reach.add, arg.__name__, arg)
        elif event == "call":
            known = self._codes.get(id(frame.f_code))
            if known is None or known[1] is not frame.f_globals:
                known = self._apart(self._on_new_code, frame)
            if known[2]:
                self._aside = frame
        elif event == "c_call" and frame.f_globals is not _OUR_GLOBALS:
            self._on_compiled_call(frame, arg)

    def _apart(self, work: Callable[..., Any], *args: Any) -> Any:
        self._aside = _BUSY
        try:
            with _on_real_tensors():
                return work(*args)
        finally:
            self._aside = None

    def _on_new_code(self, frame: FrameType) -> tuple[CodeType, dict[str, Any], bool]:
        code = frame.f_code
        is_aside = role_of_file(code.co_filename) is Role.ASIDE or code in self._printing
        known = code, frame.f_globals, is_aside or code is _FULL_SPEED
        if code is _ONE_VARIABLE:
            self._on_outside(frame, outside_reads.variable, frame.f_locals["key"])
        elif code is _ALL_VARIABLES:
            if _asker(frame):
                self._reach.add_state("os.environ", outside_reads.all_variables, os.environ)
        elif code in _LOG_LEVELS:
            self._on_outside(frame.f_back, _log_level, frame.f_locals["self"])
        else:
            self._codes[id(code)] = known
            if not is_aside:
                self._reach.running(code, frame.f_globals)
        return known

    def _on_compiled_call(self, frame: FrameType, function: Any) -> None:
        name, owner = function.__name__, function.__self__
        if function is print:
            self._aside = frame
        elif function is globals:
            self._apart(self._on_all_globals, frame)
        elif id(owner) in self._reach.sealed and name not in outside_reads.SAYS_NOTHING:
            self._apart(self._on_unguardable, frame, self._reach.sealed[id(owner)])
        elif name in ("tolist", "numpy") and isinstance(owner, Tensor) and not is_traced(owner):
            self._reach.state.guard(outside_reads.tensor_content, owner)
        elif what := outside_reads.unguardable(function):
            self._apart(self._on_unguardable, frame, what)
        elif "get_" in name or name == "initial_seed":
            self._apart(self._on_getter, function)

    def _on_getter(self, function: Any) -> None:
        if function.__name__ not in self._outside:
            self._outside.add(function.__name__)
            if outside_reads.is_torch_setting(function):
                self._reach.state.guard(operator.call, function)

    def _on_all_globals(self, frame: FrameType) -> None:
        if _asker(frame):
            self._reach.add_all_fields("", frame.f_globals)

    def _on_attribute(self, owner: Any, name: str, reader: CodeType) -> bool:
        if self._aside is not None or get_ident() != self._thread:
            return False
        return bool(self._attribute_read(owner, name, reader))

    @at_full_speed
    def _attribute_read(self, owner: Any, name: str, reader: CodeType) -> bool:
        outer = self._aside
        try:
            return bool(self._apart(self._reach.attribute_read, owner, name, reader))
        finally:
            self._aside = outer

    def _on_outside(self, frame: FrameType | None, read: Callable[[Any], Any], key: Any) -> None:
        if (read, key) not in self._outside and _asker(frame):
            self._outside.add((read, key))
            self._reach.add_state(str(key), read, key)

    def _on_path(self, frame: FrameType, read: Callable[[str], Any], path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            path = os.fsdecode(path)
            if read is outside_reads.file_content and outside_reads.is_stream(path):
                self._on_unguardable(frame, path)
            else:
                self._on_outside(frame, read, path)

    def _on_unguardable(self, frame: FrameType, what: str) -> None:
        if (asker := _asker(frame)) and not _is_for_a_log(asker):
            self._refuse(f"{what}, which no guard can follow")

    def _refuse(self, what: str) -> None:
        if not self.unguarded:
            self.unguarded.append(
                f"it reads {what}. Read it outside the model and its loss, and pass what they need "
                f"in the batch, as a tensor.\n{user_line(traceback.extract_stack())}"
            )

    @contextlib.contextmanager
    def _seeing_paths_and_imports(self) -> Iterator[None]:
        """The profiling hook is told of a compiled function's call, but not of its arguments."""

        def counts() -> bool:
            return self._aside is None and get_ident() == self._thread

        def seeing_path(original: Any, read: Callable[[str], Any]) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                path = args[0] if args else kwargs.get("file", kwargs.get("path", "."))
                opens = read is outside_reads.file_content
                if counts() and (not opens or outside_reads.opens_to_read(*args[1:], **kwargs)):
                    self._apart(self._on_path, sys._getframe(1), read, path)
                return original(*args, **kwargs)

            return call

        def seeing_import(*args: Any, original: Any = builtins.__import__, **kwargs: Any) -> Any:
            module = original(*args, **kwargs)
            if counts() and is_models(sys._getframe(1).f_code):
                self._apart(self._reach.add, args[0], module)
            return module

        with contextlib.ExitStack() as patches:
            for owner, name, read in outside_reads.PATH_READERS:
                seeing = seeing_path(getattr(owner, name), read)
                patches.enter_context(mock.patch.object(owner, name, seeing))
            patches.enter_context(mock.patch.object(builtins, "__import__", seeing_import))
            yield


_OUR_GLOBALS = globals()

_FULL_SPEED = at_full_speed(len).__code__


@contextlib.contextmanager
def _on_real_tensors() -> Iterator[None]:
    with DisableTorchFunction(), DisableTorchDispatch():
        yield


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """A collection runs callbacks and finalizers, which would pass for the model's code."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _profiling(hook: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    outer: Any = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(outer if callable(outer) else None)
        if hasattr(outer, "enable"):  # cProfile
            outer.enable()


def _asker(frame: FrameType | None) -> FrameType | None:
    """The frame for which Python's own library is reading, if it is the model's."""
    while frame and role_of_file(frame.f_code.co_filename) is Role.STANDARD:
        frame = frame.f_back
    return frame if frame and role_of_file(frame.f_code.co_filename) is Role.MODEL else None


def _is_for_a_log(frame: FrameType) -> bool:
    """Whether a library reads within a call of which the user's code takes no result."""
    while origin(frame.f_code.co_filename) == "library" and frame.f_back:
        frame = frame.f_back
        if discards_result(frame):
            return True
    return False


def _log_level(logger: logging.Logger) -> Any:
    return logger.getEffectiveLevel(), logger.disabled, logger.manager.disable


def _autocast() -> list[Any]:
    return [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]


def _kernels() -> list[str]:
    return sorted(enabled_kernels())


def _is_users(hook: Any) -> bool:
    return not hasattr(hook, "__code__") or is_models(hook.__code__)


def users_hooks() -> list[Any]:
    return [hook for name in _TABLES for hook in getattr(module, name).values() if _is_users(hook)]


SETTINGS = (users_hooks, _autocast, _kernels, torch.get_default_dtype)  # Which decide the ops.


@contextlib.contextmanager
def without_torchs_hooks() -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for table in (getattr(module, name) for name in _TABLES):
            kept = {key: hook for key, hook in table.items() if _is_users(hook)}
            patches.enter_context(mock.patch.dict(table, kept, clear=True))
        yield
