"""A number for each dict that changes whenever the dict does, which spares reading its items."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

_WRITES = 64  # Python specialises a store that it has run a few times.
_STORES = """
def store(value):
    global name
    name = owner.field = table["key"] = value
"""


@functools.cache
def version_reader() -> Callable[[dict[Any, Any]], int]:
    """torch's own is private. If it misses a write, every dict counts as changed at each look."""
    read = getattr(torch._C._dynamo.guards, "dict_version", None)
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
