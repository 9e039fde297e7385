"""The kinds of Strategy field. Each reads Python values and typed text alike."""

import enum
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from autopar.aliases import canonical
from autopar.errors import PlanError, did_you_mean

# For a mesh and the fields chosen before this one: the values to search, the likeliest first.
Tried = Callable[[Any, Mapping[str, Any]], Sequence[Any]]


class SplitPoint(enum.StrEnum):
    """Whether a pipeline stage is cut before a module or after it."""

    BEGINNING = "BEGINNING"
    END = "END"


class Field(NamedTuple):
    default: Any
    read: Callable[[Any], Any]  # Returns plain data, or raises ValueError or TypeError.
    wanted: str
    options: Collection[Any] = ()
    tried: Tried | None = None

    def check(self, name: str, value: Any) -> Any:
        if self.default is None and canonical(value) in ("none", "null", "all"):
            return None
        try:
            return self.read(value)
        except (ValueError, TypeError, LookupError, OverflowError):
            names = [str(option) for option in self.options]
            advice = f"{did_you_mean(str(value), names)} Give {self.wanted}{', '.join(names)}."
            raise PlanError(f"{name} cannot be {value!r}.{advice}") from None


def choice(default: Any, options: Collection[Any], tried: Tried | None = None) -> Any:
    def read(value: Any) -> Any:
        word = canonical(value).removesuffix(".0").replace("false", "none")
        return {canonical(option): option for option in options}[word]

    return Field(default, read, "one of ", options, tried)


def flag(default: bool, tried: Tried | None = None) -> Any:
    words = {"true": True, "1": True, "false": False, "0": False}
    return Field(default, lambda value: words[canonical(value)], "true or false", (), tried)


def positive(default: float, tried: Tried | None = None) -> Any:
    wanted = "a positive number, with no unit or thousands separator"
    return Field(default, lambda value: _number(value, math.ulp(0)), wanted, (), tried)


def not_negative(default: float) -> Any:
    return Field(default, lambda value: _number(value, 0), "a number of 0 or more, with no unit")


def count(default: int | None) -> Any:
    return Field(default, lambda value: _whole(value, 1), "a whole number of 1 or more")


def layer_counts() -> Any:
    return Field(None, _layers, "a whole number, a list with one for each pipeline rank, or all")


def cut_points() -> Any:
    wanted = "a name such as model.layers, or a dict from layer names to BEGINNING or END"
    return Field(None, _split_spec, wanted)


def _number(value: Any, least: float) -> float:
    if not least <= (number := float(str(value))) < math.inf:
        raise ValueError(value)
    return int(number) if number.is_integer() else number


def _whole(value: Any, least: int = 0) -> int:
    if not isinstance(number := _number(value, least), int):
        raise ValueError(value)
    return number


def _layers(value: Any) -> int | list[int]:
    if isinstance(value, str) and "," in value:
        value = value.strip("[]() ").split(",")
    return list(map(_whole, value)) if isinstance(value, list | tuple) and value else _whole(value)


def _split_spec(value: Any) -> str | dict[str, str]:
    if isinstance(value, str) and re.fullmatch(r"[^\s{}:,]+", value.strip()):
        return value.strip()
    if not isinstance(value, Mapping) or not value:
        raise ValueError(value)
    points: dict[str, str] = {}
    for name, point in value.items():
        if isinstance(point, Mapping):  # TOML nests a dotted name that is not in quotes.
            points |= {f"{name}.{rest}": at for rest, at in dict(_split_spec(point)).items()}  # type: ignore[arg-type]
        else:
            points[str(name)] = SplitPoint[canonical(point).split(".")[-1].upper()].value
    return points
