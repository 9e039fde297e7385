"""The kinds of value that Strategy fields take. Each reads Python values and typed text alike."""

import enum
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autopar.errors import did_you_mean

DTYPE_ALIASES = {
    prefix + long: short
    for long, short in {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}.items()
    for prefix in ("", "torch.")
}
_FLAGS = {"true": True, "yes": True, "on": True, "1": True}
_FLAGS |= {"false": False, "no": False, "off": False, "0": False}


class SplitPoint(enum.StrEnum):
    """Whether a pipeline stage is cut before a module or after it."""

    BEGINNING = "BEGINNING"
    END = "END"


@dataclass(frozen=True)
class Kind:
    read: Callable[[Any], Any]  # Returns plain data, or raises ValueError or TypeError.
    wanted: str

    def advice(self, value: Any) -> str:
        return f" Give {self.wanted}."


class Choice(Kind):
    def __init__(self, options: Sequence[Any], aliases: Mapping[str, str] | None = None) -> None:
        super().__init__(self._read, "one of")
        self.options = options
        self.aliases = aliases or {}

    def _read(self, value: Any) -> Any:
        word = _word(value).replace("-", "_").removesuffix(".0")
        word = self.aliases.get(word, word)
        return self.options[[str(option).lower() for option in self.options].index(word)]

    def advice(self, value: Any) -> str:
        names = [str(option) for option in self.options]
        return f"{did_you_mean(str(value), names)} Give {self.wanted} {', '.join(names)}."


def _word(value: Any) -> str:
    return str(value).strip().lower()


def is_none(value: Any) -> bool:
    return _word(value) in ("none", "null", "all")


def _flag(value: Any) -> bool:
    if _word(value) not in _FLAGS:
        raise ValueError(value)
    return _FLAGS[_word(value)]


def _number(value: Any) -> float:
    number = float(_word(value))
    if not math.isfinite(number) or number < 0:
        raise ValueError(value)
    return int(number) if number.is_integer() else number


def _positive(value: Any) -> float:
    if (number := _number(value)) == 0:
        raise ValueError(value)
    return number


def _whole(value: Any, least: int = 0) -> int:
    number = _number(value)
    if not isinstance(number, int) or number < least:
        raise ValueError(value)
    return number


def _layers(value: Any) -> int | list[int]:
    if isinstance(value, str) and "," in value:
        value = value.strip("[]() ").split(",")
    if isinstance(value, list | tuple) and value:
        return [_whole(count) for count in value]
    return _whole(value)


def _split_spec(value: Any) -> str | dict[str, str]:
    if isinstance(value, str) and re.fullmatch(r"[^\s{}:,]+", value.strip()):
        return value.strip()
    return _split_points(value)


def _split_points(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping) or not value:
        raise ValueError(value)
    points: dict[str, str] = {}
    for name, point in value.items():
        if isinstance(point, Mapping):  # TOML nests a dotted name that is not in quotes.
            points |= {f"{name}.{rest}": at for rest, at in _split_points(point).items()}
        else:
            points[str(name)] = SplitPoint(_word(point).removeprefix("splitpoint.").upper()).value
    return points


FLAG = Kind(_flag, "true or false")
POSITIVE = Kind(_positive, "a positive number, with no unit or thousands separator")
COUNT = Kind(lambda value: _whole(value, least=1), "a whole number of 1 or more")
LAYERS = Kind(_layers, "a whole number, a list with one for each pipeline stage, or all")
SPLIT_SPEC = Kind(
    _split_spec, "a name such as model.layers, or a dict from layer names to BEGINNING or END"
)
