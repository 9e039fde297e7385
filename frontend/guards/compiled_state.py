"""What objects of compiled classes hold: arrays, iterators, generators, caches, weak references."""

import contextlib
import contextvars
import functools
import gc
import random
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from autopar.frontend.guards.attribute_reads import is_mutable_class
from autopar.frontend.guards.python_state import MISSING, PLAIN

LRU_CACHE: Any = type(functools.cache(len))
_MAX_PICKLED_BYTES = 1 << 16  # A tokenizer's state would take longer to read than a step.
ContentReader = Callable[[Any], Any]


@functools.lru_cache(maxsize=1024)
def compiled_base(kind: type) -> Any:
    for base in kind.__mro__[:-1]:
        made_in_c = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if (made_in_c or not is_mutable_class(base)) and base.__module__ != "typing":
            return base
    return None


def size_bytes(value: Any) -> int:
    """Of the memory that reading its state would copy."""
    if isinstance(value, np.ndarray):
        return 0 if _is_read_only_file(value) else value.nbytes
    with contextlib.suppress(TypeError, ValueError), memoryview(value) as view:
        return view.nbytes
    return 0


def state_reader(value: Any) -> ContentReader | None:
    """A function that gives the value's state, as a tuple. None if it does not show it."""
    if isinstance(value, np.ndarray):
        return _array
    if isinstance(value, random.Random):
        return _random
    if isinstance(value, weakref.ref):
        return _target
    if isinstance(value, contextvars.ContextVar):
        return _context_value
    if isinstance(value, types.GeneratorType):
        return _generator
    with contextlib.suppress(TypeError, ValueError), memoryview(value):
        return _memory
    with contextlib.suppress(Exception):
        texts = (part for part in _pickled(value) if isinstance(part, str | bytes))
        if is_standard(value) or sum(map(len, texts)) <= _MAX_PICKLED_BYTES:
            return _pickled
    return None


def is_standard(value: Any) -> bool:
    kind: Any = type(value)
    module = getattr(compiled_base(kind), "__module__", "")
    return module.partition(".")[0] in sys.stdlib_module_names


def _is_read_only_file(array: Any) -> bool:
    return isinstance(array, np.memmap) and array.mode == "r"


def _array(array: np.ndarray) -> tuple[Any, ...]:
    if array.dtype == object:
        return array.shape, *array.flat
    return array.shape, array.dtype, None if _is_read_only_file(array) else array.tobytes()


def _random(generator: random.Random) -> tuple[Any, ...]:
    return (hash(random.Random.getstate(generator)),)


def _target(reference: Any) -> tuple[Any, ...]:
    return (weakref.ref.__call__(reference),)


def _context_value(variable: contextvars.ContextVar[Any]) -> tuple[Any, ...]:
    try:
        return (variable.get(),)
    except LookupError:
        return (MISSING,)


def _generator(generator: Any) -> tuple[Any, ...]:
    frame = generator.gi_frame
    held = (part for part in gc.get_referents(generator) if type(part) is not types.FrameType)
    return frame and frame.f_lasti, *held


def _memory(value: Any) -> tuple[Any, ...]:
    with memoryview(value) as view:
        return (view.tobytes(),)


def _pickled(value: Any) -> tuple[Any, ...]:
    """The objects that it holds, and the numbers that pickling it would store."""
    with warnings.catch_warnings(action="ignore") if _warns(value) else contextlib.nullcontext():
        reduced = value.__reduce_ex__(4)
    return *gc.get_referents(value), *_plain_parts(reduced)


def _warns(value: Any) -> bool:
    return type(value).__module__ == "itertools"


def _plain_parts(tree: Any) -> Iterator[Any]:
    if isinstance(tree, PLAIN):
        yield tree
    elif isinstance(tree, np.ndarray):
        yield tree.tobytes()
    elif isinstance(tree, np.random.BitGenerator):
        yield from _plain_parts(tree.state)
    elif isinstance(tree, tuple | list | dict):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from _plain_parts(part)


def cache_content(cached: Any) -> tuple[dict[Any, Any], list[Any]]:
    """An `lru_cache`'s table, and its results. A bounded one keeps those in a list of its own."""
    held = gc.get_referents(cached)
    at = max(at for at, part in enumerate(held) if type(part) is dict and part is not vars(cached))
    table, links = held[at], held[1:at]
    return table, links[1 :: len(links) // len(table)] if links and table else list(table.values())
