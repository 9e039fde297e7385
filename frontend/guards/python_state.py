"""The Python values that a capture read, and so froze, and a quick check that they still hold."""

import functools
import itertools
import operator
import random
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import chain, compress, count, repeat
from pathlib import PurePath
from typing import Any, cast

import numpy as np
import torch

from autopar.frontend.guards.live_numbers import Live, Spot, is_number
from autopar.torch_internals import C, DisableTorchFunction

PLAIN = (
    *(bool, int, float, complex, str, bytes, type(None), range, PurePath),
    *(np.number, np.bool_, np.dtype, torch.dtype, torch.device),
)
MISSING = object()
_TABLES = (dict, OrderedDict)
# Loaders draw from these between steps. A pass that does so is refused, so they need no guard.
GLOBAL_GENERATORS = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"])
FROZEN_RANDOM = (
    "it draws Python or NumPy random numbers, which a graph would freeze. "
    "Draw them with torch, or put them in the batch."
)
_WRITES = 64  # Python specialises a store that it has run a few times.
_STORES = """
def store(value):
    global name
    name = owner.field = table["key"] = value
"""


class PythonState:
    """A large model has tens of thousands of guards, so they are checked by `map`, not by loops."""

    def __init__(self) -> None:
        self._calls: dict[Callable[..., Any], list[tuple[Any, ...]]] = defaultdict(list)
        self._fields: dict[int, tuple[dict[Any, Any], dict[Any, None]]] = {}
        self._containers: list[Collection[Any]] = []
        self._numbers: list[tuple[Spot, Any]] = []

    def note_number(self, value: Any, holder: Any, key: Any = None) -> None:
        if is_number(value):
            self._numbers.append((Spot(holder, key), value))

    def moved_numbers(self) -> list[Spot]:
        now = ((spot, was, spot.get()) for spot, was in self._numbers)
        return [spot for spot, was, value in now if is_number(value) and not same(was, value)]

    def guard(self, read: Callable[..., Any], *args: Any) -> None:
        """`read(*args)` must stay as it is. It takes at least one argument."""
        self._calls[read].append(args)

    def guard_field(self, fields: dict[Any, Any], key: Any) -> bool:
        """The key must keep its value, or stay absent. False if it is guarded already."""
        keys = self._fields.setdefault(id(fields), (fields, {}))[1]
        is_new, keys[key] = key not in keys, None
        return is_new

    def guards_field(self, fields: dict[Any, Any], key: Any) -> bool:
        return key in self._fields.get(id(fields), ((), ()))[1]

    def guard_items(self, container: Collection[Any]) -> None:
        """Of a plain or an ordered dict, the values too."""
        self._containers.append(container)

    def freeze(self) -> "PythonState":
        """What the guards give now is what they must give from now on."""
        filled = [container for container in self._containers if container]
        self._empty = [container for container in self._containers if not container]
        watched: list[tuple[dict[Any, Any], Any]] = [*self._fields.values()]
        watched += [(cast(Any, c), None) for c in filled if type(c) in _TABLES]
        self._tables = [table for table, _ in watched]
        self._expected = [(keys, _held(table, keys)) for table, keys in watched]
        self._versions = list(map(version_reader(), self._tables))
        self._columns = [(read, list(zip(*calls))) for read, calls in self._calls.items()]
        self._filled = [c for c in filled if type(c) not in _TABLES or _can_be_reordered(c)]
        self._lengths = list(map(len, self._filled))
        self._values = self._read()
        del self._calls, self._fields, self._containers
        return self

    def unchanged(self) -> bool:
        if any(self._empty) or list(map(len, self._filled)) != self._lengths:
            return False
        versions = list(map(version_reader(), self._tables))
        for at in compress(count(), map(operator.ne, versions, self._versions)):
            keys, was = self._expected[at]
            if not all_same(was, _held(self._tables[at], keys)):
                return False
        self._versions = versions
        try:
            return all_same(self._values, self._read())
        except (AttributeError, KeyError, ValueError):  # Something was deleted or closed.
            return False

    def _read(self) -> list[Any]:
        results = (map(read, *columns) for read, columns in self._columns)
        with DisableTorchFunction():
            return list(chain.from_iterable(chain(results, self._filled)))


def _can_be_reordered(table: Collection[Any]) -> bool:
    """`move_to_end` leaves the version as it is."""
    return type(table) is OrderedDict and len(table) > 1


def _held(table: dict[Any, Any], keys: Collection[Any] | None) -> list[Any]:
    if keys is None:
        return [*table, *table.values()]
    return list(map(table.get, keys, repeat(MISSING)))


def all_same(was: Sequence[Any], now: Sequence[Any]) -> bool:
    replaced = compress(count(), map(operator.is_not, was, now))
    return len(was) == len(now) and all(same(was[at], now[at]) for at in replaced)


def same(a: Any, b: Any) -> bool:
    """Whether Python code would compute the same from either."""
    if a is b or type(a) is not type(b):
        return a is b or (type(a) is Live and type(b) is type(a.value))
    if isinstance(a, PLAIN):
        return bool(a == b or (a != a and b != b))
    if getattr(a, "__dict__", None) and not isinstance(a, types.MethodType):
        return False
    if isinstance(a, tuple | list):
        return all_same(a, b)
    if type(a) is dict:
        return all_same([*a, *a.values()], [*b, *b.values()])
    return isinstance(a, types.MethodType) and a == b


def global_random_state() -> Any:
    return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]


@functools.cache
def version_reader() -> Callable[[dict[Any, Any]], int]:
    """torch's own is private. If it misses a write, every dict counts as changed at each look."""
    read = getattr(C._dynamo.guards, "dict_version", None)
    looks = itertools.count()
    return read if read and _sees_every_write(read) else lambda table: next(looks)


def _sees_every_write(read: Callable[[dict[Any, Any]], int]) -> bool:
    scope: dict[str, Any] = {"owner": type("Owner", (), {})(), "table": {}}
    exec(_STORES, scope)
    tables, seen = (scope, scope["table"], vars(scope["owner"])), set()
    for value in range(_WRITES):
        scope["store"](value)
        seen |= {(at, read(table)) for at, table in enumerate(tables)}
    return len(seen) == _WRITES * len(tables)
