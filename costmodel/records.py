"""Dataclasses to and from plain JSON data, with errors that name the field."""

import dataclasses
import sys
import typing
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, TypeVar

from autopar.errors import AutoparError, did_you_mean

T = TypeVar("T")
# Every number in a profile is positive, except in these fields, where it may be 0.
_MAY_BE_ZERO = frozenset(
    ("reserve_bytes", "launch_s", "processors", "kernel_overhead_s", "overhead_s", "ramp")
) | {"wave_loss", "local_hop_s", "spread", "shape", "overlap", "rank", "communicator_bytes"}
_SMALLEST, _LARGEST = 1e-15, 1e21  # Within these, no formula overflows.
_hints = cache(typing.get_type_hints)


def to_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: to_plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    return [to_plain(item) for item in value] if isinstance(value, tuple) else value


def check_keys(value: Any, known: Collection[str], where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise AutoparError(f"{where} must be an object with fields among {', '.join(known)}.")
    for key in value:
        if key not in known:
            raise AutoparError(
                f"{where} has no field {key!r}.{did_you_mean(str(key), known)} "
                f"Its fields are {', '.join(known)}."
            )
    return value


def from_plain(kind: type[T], value: Any, where: str, name: str = "") -> T:
    result: T = _convert(kind, value, where, name)
    return result


def _convert(kind: Any, value: Any, where: str, name: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _record(kind, value, where)
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise AutoparError(f"{where} must be a list, not {value!r:.40}.")
        return tuple(_convert(arguments[0], v, f"{where}[{i}]", name) for i, v in enumerate(value))
    if origin is dict:
        if not isinstance(value, Mapping):
            raise AutoparError(f"{where} must be an object, not {value!r:.40}.")
        return {k: _convert(arguments[1], v, f"{where}.{k}", name) for k, v in value.items()}
    if kind in (int, float):
        return _number(kind, value, where, name in _MAY_BE_ZERO)
    if not isinstance(value, kind):
        wanted = "true or false" if kind is bool else "text"
        raise AutoparError(f"{where} must be {wanted}, not {value!r:.40}.")
    return value


def _record(kind: Any, value: Any, where: str) -> Any:
    hints = _hints(kind)
    check_keys(value, hints, where)
    for field in dataclasses.fields(kind):
        if field.name not in value and field.default is dataclasses.MISSING:
            raise AutoparError(f"{where} lacks {field.name!r}. Add it.")
    return kind(**{k: _convert(hints[k], v, f"{where}.{k}", k) for k, v in value.items()})


def _number(kind: Any, value: Any, where: str, may_be_zero: bool) -> Any:
    hint = ""
    try:
        number = value if type(value) is int else float(value)
    except (TypeError, ValueError):
        number = -sys.maxsize
        if isinstance(value, str) and value.strip()[:1].isdecimal():
            hint = " Write it in bytes or seconds, with no unit or separator, as in 24e9."
    lowest = 0 if may_be_zero else _SMALLEST
    if isinstance(value, bool) or not lowest <= number <= _LARGEST or kind(number) != number:
        wanted = "a whole number" if kind is int else "a number"
        limit = "of 0 or more" if may_be_zero else "above 0"
        raise AutoparError(f"{where} must be {wanted} {limit}, not {value!r:.40}.{hint}")
    return kind(number)
