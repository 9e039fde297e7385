"""Guards all that a running forward pass can have read, from the moment that it comes into reach.

Code gets at an older object only through its arguments, globals, closures and defaults, through an
attribute of an object in reach, or as a part of one. Attributes come into reach when they are read,
globals and closures when their function runs, and the parts of a container all at once.
"""

import abc
import functools
import gc
import itertools
import logging
import operator
import os
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autopar.frontend.guards import compiled_state
from autopar.frontend.guards.attribute_reads import is_mutable_class
from autopar.frontend.guards.code_roles import global_paths, is_models, is_models_module
from autopar.frontend.guards.live_numbers import Live
from autopar.frontend.guards.outside_reads import unguardable
from autopar.frontend.guards.python_state import (
    GLOBAL_GENERATORS,
    MISSING,
    PLAIN,
    PythonState,
    same,
)
from autopar.frontend.hf.prepare import class_registries
from autopar.frontend.user_code import user_modules
from autopar.ir.ops.base import is_traced
from autopar.torch_internals import pytree

MAX_ITEMS = 2_000_000
MAX_BYTES = 64 << 20
_MAX_LIVE_ITEMS = 1024  # A number in a longer container cannot become an input.
_INERT = (
    *(types.CodeType, types.FrameType, types.EllipsisType, types.GenericAlias, types.UnionType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, type(vars(abc.ABC)["_abc_impl"])),
    *(type(threading.Lock()), type(threading.RLock()), type(os.environ), Live),
)
_INERT_PACKAGES = ("typing", "torch._ops", "torch._library", "torch.fx.experimental")
_FIXED_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
}
_CONTAINERS = (list, set, deque, tuple, frozenset)
_READ_ALL = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__")
_TABLES = ("_parameters", "_buffers", "_modules")
_READ_BY_A_CALL = (
    *("forward", "_call_impl", "_compiled_call_impl"),
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
)
_TABLE_WRITES = (nn.Module.__setattr__.__code__, nn.Module.__delattr__.__code__)
_MADE_ON_DEMAND = ("__slotnames__", "__annotations__", "__getattribute__")
_form = operator.attrgetter("shape", "dtype", "requires_grad")


class Reach:
    def __init__(
        self, follow: Callable[[Any, Iterable[str]], bool], refuse: Callable[[str], None]
    ) -> None:
        self.state = PythonState()
        self.sealed: dict[int, str] = {}  # Objects that show no state, as an open file, by id.
        # The ids of modules, and numbers that may be such, with the names that they were met by.
        self.referrers: dict[int, set[str]] = defaultdict(set)
        self._follow, self._refuse = follow, refuse
        # All that was met. This keeps each alive, and so its id.
        self._names = {id(x): ("", x) for x in [*class_registries(), *GLOBAL_GENERATORS]}
        self._queue: deque[tuple[str, Any]] = deque()
        # As things were when they came into reach, to tell what the pass changes.
        self._fields: dict[int, tuple[str, Mapping[Any, Any], dict[Any, Any]]] = {}
        self._states: list[tuple[str, Callable[[Any], Any], Any, Any]] = []
        self._caches: list[tuple[str, Any, list[Any]]] = []
        self._classes: dict[int, type] = {}  # By the id of their fields.
        self._ran: set[int] = set()
        self._waiting: dict[int, list[types.FunctionType]] = defaultdict(list)
        self._items = 0

    def add(self, name: str, value: Any) -> None:
        self._meet(name, value)
        self._drain()

    def add_model(self, model: nn.Module) -> None:
        """A step reads buffers anew, so only their form counts."""
        for path, module in model.named_modules():
            self._meet(path or "model", module)
            buffers = module._buffers
            self._names[id(buffers)] = path, buffers
            if buffers:
                self.state.guard(_buffer_forms, buffers)
            else:
                self.state.guard_items(buffers)
            self._note_fields(path or "model", buffers)
        for parameter in model.parameters():
            self._names[id(parameter)] = "", parameter
            self.state.guard(_has_hooks, parameter)
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            self._open_tensor_fields(name, tensor)
        self._drain()

    def add_all_fields(self, owner: str, fields: dict[str, Any]) -> None:
        self._open_fields(owner, fields)
        self._drain()

    def add_state(self, name: str, read: Callable[[Any], Any], source: Any) -> Any:
        now = read(source)
        self.state.guard(read, source)
        self._states.append((name, read, source, now))
        return now

    def running(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        self._ran.add(id(code))
        for function in self._waiting.pop(id(code), ()):
            self._open_closure(function)
        if is_models(code):
            self._note_fields("", scope)
            for path in global_paths(code):
                self._open_path(scope, *path)
        self._drain()

    def attribute_read(self, owner: Any, name: str, reader: types.CodeType) -> bool:
        """False if this read does not count, though another of the same name might."""
        if name == "__dict__" and reader in _TABLE_WRITES:
            return False
        fields = _fields_of(owner)
        is_ours = issubclass(type(owner), types.ModuleType) and id(fields) not in self._fields
        if is_ours and not is_models(reader):
            return False
        if fields is not None:
            owner_name = self._names[id(owner)][0]
            if name in _READ_ALL:
                self._open_fields(owner_name, fields)
            else:
                self._open_field(f"{owner_name}.{name}", fields, name)
        self._drain()
        return True

    def changes(self) -> list[str]:
        """The names of what is no longer as it was when it came into reach."""
        return _changes(self._states, self._fields.values())

    def changes_from_now(self, outside: Iterable[str]) -> Callable[[], list[str]]:
        """As `changes`, from this moment, and without what was reached through these modules."""
        paths = {*outside}
        depths = {path.count(".") + 1 for path in paths}

        def counts(entry: tuple[Any, ...]) -> bool:
            return not any(".".join(entry[0].split(".", n)[:n]) in paths for n in depths)

        states = [(n, read, held, read(held)) for n, read, held, _ in filter(counts, self._states)]
        tables = [
            (n, fields, dict(fields)) for n, fields, _ in filter(counts, self._fields.values())
        ]
        states += self._made_by_the_pass([now for *_, now in states], counts)
        known = len(self._states), len(self._fields)
        return lambda: _changes(
            states + self._states[known[0] :],
            [*tables, *itertools.islice(self._fields.values(), known[1], None)],
        )

    def _made_by_the_pass(self, held: list[Any], counts: Callable[[Any], bool]) -> list[Any]:
        """The states of containers and iterators that it has put within reach."""
        for entry in self._fields.values():
            _, fields, was = entry
            is_same = len(fields) == len(was) and all(
                map(operator.is_, fields.values(), was.values())
            )
            if not is_same and counts(entry):
                held += [now for key, now in fields.items() if now is not was.get(key)]
        found: dict[int, Any] = {}
        for value in held:
            kind = type(value)
            if id(value) in self._names or id(value) in found:
                continue
            if issubclass(kind, Iterator):
                found[id(value)] = "an iterator", id, value, None  # Never as it was.
            elif issubclass(kind, (dict, *_CONTAINERS)):
                read: Any = _entries if issubclass(kind, dict) else _items
                found[id(value)] = "a new container", read, value, read(value)
                held += read(value)
            elif kind is types.SimpleNamespace:
                held.append(vars(value))
        return [*found.values()]

    def replace_fields(self, real: Callable[[Any, Any], Any]) -> None:
        """Each field that the pass has set becomes `real(what it was, what it is)`."""
        for _, fields, was in self._fields.values():
            for key, now in list(fields.items()):
                if now is not was.get(key) and (new := real(was.get(key), now)) is not now:
                    fields[key] = new  # type: ignore[index]

    def settle_caches(self) -> list[str]:
        """Guard what `lru_cache`s hold. Returns those with new results that could change unseen."""
        grown = []
        for name, cached, earlier in self._caches:
            table, results = compiled_state.cache_content(cached)
            known = set(map(id, earlier))
            new = pytree.tree_leaves([result for result in results if id(result) not in known])
            if any(isinstance(x, Tensor) and is_traced(x) for x in new):
                cached.cache_clear()  # No later call could use a tensor of this trace.
            elif any(id(r) not in known and not _is_fixed(r) for r in results):
                grown.append(name)
            for key in table:
                self.state.guard_field(table, key)
        return grown

    def _meet(self, name: str, value: Any) -> None:
        if type(value) is int or issubclass(type(value), nn.Module):
            self.referrers[value if type(value) is int else id(value)].add(name)
        if type(value) not in PLAIN and id(value) not in self._names:
            self._names[id(value)] = name, value
            self._queue.append((name, value))

    def _drain(self) -> None:
        while self._queue:
            self._open(*self._queue.popleft())

    def _open(self, name: str, value: Any) -> None:
        kind: Any = type(value)  # `isinstance` would ask a proxy, and run its code.
        if kind is types.FunctionType:
            self._open_function(value)
        elif kind in _FIXED_PARTS:
            for part in (getattr(value, field) for field in _FIXED_PARTS[kind]):
                if not issubclass(type(part), types.ModuleType):
                    self._meet(name, part)
        elif kind in weakref.ProxyTypes:
            self._meet(name, getattr(getattr(value, "__init__", None), "__self__", None))
        elif issubclass(kind, type):
            self._open_class(value)
        elif issubclass(kind, Tensor):
            if not is_traced(value) and not value.is_nested:
                self.state.guard(_form, value)
                self._open_tensor_fields(name, value)
        elif issubclass(kind, types.ModuleType):
            if is_models_module(_fields_of(value)):
                self._note_fields(name, _fields_of(value))
            if value is not torch:
                self._follow(value, ())
        elif value is sys.modules:  # It grows with each import.
            for module_name, module in [*user_modules().items(), ("", sys.modules["__main__"])]:
                self._meet(module_name or "__main__", module)
        elif kind is compiled_state.LRU_CACHE:
            results = compiled_state.cache_content(value)[1]
            self._caches.append((name, value, results))
            self._meet_all(name, [vars(value).get("__wrapped__"), *results])
        elif issubclass(kind, logging.Logger):  # Tracing logs too often to report each read.
            for key in vars(value).keys() - {"_cache"}:
                self._open_field(f"{name}.{key}", vars(value), key)
        elif kind is dict or kind is OrderedDict:
            self._open_content(name, value)
        elif not _is_inert(kind):
            self._open_content(name, value)
            self._open_instance(name, value)

    def _open_instance(self, name: str, value: Any) -> None:
        kind: Any = type(value)
        fields = _fields_of(value)
        if is_mutable_class(kind):
            self._meet(kind.__name__, kind)
            self.state.guard(type, value)
            for slot in _slots(kind):
                label = f"{name}.{slot.__name__}"
                self._meet(label, held := self.add_state(label, _slot_reader(slot), value))
                self.state.note_number(held, value, slot)
        if fields is None:
            return
        self._note_fields(name, fields)
        self.state.guard(object.__getattribute__ if _is_plain(kind) else getattr, value, "__dict__")
        usual = []
        if issubclass(kind, nn.Module):  # Opened at once, as a report of each would be slow.
            usual = [
                *_READ_BY_A_CALL,
                *_TABLES,
                *(key for t in _TABLES for key in fields.get(t, ())),
            ]
        for key in usual:
            self._open_field(f"{name}.{key}", fields, key)
        if _reads_around(kind) or not self._follow(value, usual):
            self._open_fields(name, fields)

    def _open_content(self, name: str, value: Any) -> None:
        kind: Any = type(value)
        if issubclass(kind, dict):
            base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
            if self._fits(name, dict.__len__(value)):
                self._states.append((name, _entries, value, _entries(value)))
                self.state.guard_items(value if kind is base else base.keys(value))
                if dict.__len__(value):
                    if kind is not base:
                        self.state.guard_items(base.values(value))
                    self._meet_all(name, [*dict.keys(value), *dict.values(value)])
                    if kind is base:
                        self._note_numbers(value, value.items())
            self._meet(name, value.default_factory if issubclass(kind, defaultdict) else None)
        elif issubclass(kind, _CONTAINERS):
            items = _items(value)
            if self._fits(name, len(items)):
                self._meet_all(name, items)
                if kind in (list, set, deque):
                    self._states.append((name, _items, value, items))
                    self.state.guard_items(value)
                    if kind is list:
                        self._note_numbers(value, enumerate(value))
                elif not issubclass(kind, tuple | frozenset):
                    self.add_state(name, _items, value)
        elif compiled_state.compiled_base(kind) not in (
            None,
            types.SimpleNamespace,
            threading.local,
        ):
            self._open_compiled(name, value)

    def _note_numbers(self, container: Any, items: Iterable[tuple[Any, Any]]) -> None:
        for key, item in items if len(container) <= _MAX_LIVE_ITEMS else ():
            self.state.note_number(item, container, key)

    def _open_compiled(self, name: str, value: Any) -> None:
        if compiled_state.size_bytes(value) > MAX_BYTES:
            self._refuse(f"{name}, which is too large to compare at each step")
        elif isinstance(value, functools.partial):
            if what := unguardable(value.func):  # No hook sees a call from compiled code.
                self._refuse(f"{what}, which no guard can follow")
            self._meet_all(name, (value.func, value.args, value.keywords))
        elif read := compiled_state.state_reader(value):
            self._meet_all(name, self.add_state(name, read, value))
        elif isinstance(value, types.MappingProxyType | Iterable) and not hasattr(value, "close"):
            self._meet_all(name, gc.get_referents(value))  # A view of another container.
        elif compiled_state.is_standard(value):
            self.sealed[id(value)] = name

    def _fits(self, name: str, count: int) -> bool:
        self._items += count
        if self._items > MAX_ITEMS:
            self._refuse(f"{name}, which is too large to compare at each step")
        return self._items <= MAX_ITEMS

    def _meet_all(self, name: str, values: Iterable[Any]) -> None:
        for value in values:
            self._meet(name, value)

    def _note_fields(self, owner: str, fields: Mapping[Any, Any]) -> None:
        if id(fields) not in self._fields:
            self._fields[id(fields)] = owner, fields, dict(fields)

    def _open_path(self, scope: dict[str, Any], name: str, *attributes: str) -> None:
        """Tracing reads Python's and torch's modules too often to report it, so the code tells."""
        if attributes and _is_frameworks(module := scope.get(name)):
            self.state.guard_field(scope, name)
            self._open_path(vars(module), *attributes)
        else:
            self._open_field(name, scope, name)
            if _is_frameworks(scope.get(name)):
                self._meet(name, scope[name])

    def _open_field(self, name: str, fields: dict[Any, Any], key: Any) -> None:
        """What the pass itself has put there came from things in reach, so the older one counts."""
        if self.state.guard_field(fields, key):
            now = fields.get(key)
            self.state.note_number(now, self._classes.get(id(fields), fields), key)
            noted = id(fields) in self._fields and not issubclass(type(now), types.ModuleType)
            self._meet(name, self._fields[id(fields)][2].get(key) if noted else now)

    def _open_fields(self, owner: str, fields: dict[Any, Any]) -> None:
        self._note_fields(owner, fields)
        self.state.guard(len, fields)
        for key, value in list(fields.items()):
            if not _is_special(key) or callable(value):
                self._open_field(f"{owner}.{key}", fields, key)

    def _open_tensor_fields(self, name: str, tensor: Tensor) -> None:
        self.state.guard(len, vars(tensor))
        for key in public_fields(tensor):
            self._open_field(f"{name}.{key}", vars(tensor), key)

    def _open_class(self, kind: Any) -> None:
        """Whole, as nothing reports what is read from a class."""
        if not is_mutable_class(kind) or issubclass(kind, Tensor) or _is_inert(kind):
            return
        fields = gc.get_referents(vars(kind))[0]
        self._classes[id(fields)] = kind
        self._note_fields(kind.__name__, fields)
        self.state.guard(_count_declared, fields)
        for key, value in list(fields.items()):
            if key not in _MADE_ON_DEMAND and (not _is_special(key) or callable(value)):
                self._open_field(f"{kind.__name__}.{key}", fields, key)
        for other in (*kind.__bases__, type(kind)):
            self._meet(other.__name__, other)

    def _open_function(self, function: types.FunctionType) -> None:
        if is_models(function.__code__):
            self._open_fields(function.__name__, vars(function))
        if id(function.__code__) in self._ran:
            self._open_closure(function)
        else:
            self._waiting[id(function.__code__)].append(function)

    def _open_closure(self, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            # Of torch's decorators, only what they wrap is the model's.
            if is_models(code) or callable(_cell_content(cell)):
                self._meet(name, held := self.add_state(name, _cell_content, cell))
                self.state.note_number(held, cell)
        if is_models(code):
            for field in ("__code__", "__defaults__", "__kwdefaults__"):
                self.state.guard(getattr, function, field)
            arguments = reversed(code.co_varnames[: code.co_argcount])
            for name, default in zip(arguments, reversed(function.__defaults__ or ())):
                self._meet(name, default)
            self._meet(f"a default of {function.__name__}", function.__kwdefaults__)


def _changes(states: Iterable[tuple[Any, ...]], tables: Iterable[tuple[Any, ...]]) -> list[str]:
    found = [name for name, read, held, was in states if not same(was, read(held))]
    for owner, fields, was in tables:
        if len(fields) == len(was) and all(map(operator.is_, fields.values(), was.values())):
            continue
        for key in [*was, *(key for key in fields if key not in was)]:
            now = fields.get(key, MISSING)
            imported = key not in was and issubclass(type(now), types.ModuleType)
            if not (_is_special(key) or imported or same(was.get(key, MISSING), now)):
                found.append(f"{owner}.{key}" if owner else str(key))
    return found


def slot_values(owner: Any) -> list[Any]:
    kind: Any = type(owner)
    return [_slot_reader(slot)(owner) for slot in _slots(kind)]


def public_fields(tensor: Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(tensor).items() if not key.startswith("_")}


def _is_frameworks(value: Any) -> bool:
    return type(value) is types.ModuleType and not is_models_module(vars(value))


def _is_special(key: Any) -> bool:
    return isinstance(key, str) and key.startswith("__") and key.endswith("__")


@functools.lru_cache(maxsize=1024)
def _is_inert(kind: type) -> bool:
    if issubclass(kind, _INERT) or (issubclass(kind, PLAIN) and not _may_hold_fields(kind)):
        return True
    return str(kind.__module__).startswith(_INERT_PACKAGES)


def _may_hold_fields(kind: type) -> bool:
    return is_mutable_class(kind) and not issubclass(kind, os.PathLike)


def _is_fixed(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_fixed, value))
    return isinstance(value, (*PLAIN, *_INERT))


def _is_plain(kind: type) -> bool:
    return not issubclass(kind, threading.local)


def _fields_of(value: Any) -> Any:
    try:
        plain = _is_plain(type(value))
        fields = (object if plain else threading.local).__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return fields if isinstance(fields, dict) else None


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[Any]:
    declaring = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (member for base in declaring for member in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


@functools.lru_cache(maxsize=1024)
def _slot_reader(slot: Any) -> Callable[[Any], Any]:
    def read(owner: Any) -> Any:
        try:
            return slot.__get__(owner)
        except AttributeError:
            return MISSING

    return read


@functools.lru_cache(maxsize=1024)
def _reads_around(kind: type) -> bool:
    """Whether its methods read fields in a way that nothing reports, as a proxy's do."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    codes = (member.__code__ for member in members if type(member) is types.FunctionType)
    return any({"object", "__getattribute__"} <= set(code.co_names) for code in codes)


def _cell_content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _items(container: Any) -> tuple[Any, ...]:
    base: Any = next(base for base in _CONTAINERS if issubclass(type(container), base))
    return tuple(base.__iter__(container))


def _entries(table: dict[Any, Any]) -> tuple[Any, ...]:
    return *dict.keys(table), *dict.values(table)


def _count_declared(fields: dict[str, Any]) -> int:
    return len(fields) - sum(map(fields.__contains__, _MADE_ON_DEMAND))


def _buffer_forms(buffers: dict[str, Tensor | None]) -> str:
    return repr([(key, held is None or (held.shape, held.dtype)) for key, held in buffers.items()])


def _has_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)
