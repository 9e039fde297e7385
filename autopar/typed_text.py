"""Text that people typed or pasted, made fit for a parser. Lines keep their numbers."""

import re
from collections.abc import Iterable
from typing import Any

# What word processors and web pages put in place of plain characters.
_PLAIN = str.maketrans(
    {"“": '"', "”": '"', "‘": "'", "’": "'", "\u00a0": " ", "\u200b": None, "\ufeff": None}
    | {"\x1a": None}
)
_JSON_STRING = r'("(?:\\.|[^"\\\n])*")'


class RepeatedKey(ValueError):
    """Parsers keep the last value without a word, though the writer may mean the first."""


def plain(text: str) -> str:
    """With straight quotes and ordinary spaces, and without Markdown's fences."""
    return re.sub(r"(?m)^```\w* *$", "", text.translate(_PLAIN))


def strict_json(text: str) -> str:
    """Without comments and trailing commas."""
    # A comment that is never closed runs to the end, so that the scan stays linear.
    for noise in (r"//[^\n]*|/\*.*?(?:\*/|\Z)", r",(?=\s*[}\]])"):
        text = re.sub(
            f"{_JSON_STRING}|{noise}",
            lambda found: found[1] or "\n" * found[0].count("\n"),
            text,
            flags=re.DOTALL,
        )
    return text


def unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value:
            raise RepeatedKey(f"{key!r} is given twice, with different values. Keep one.")
        mapping[key] = value
    return mapping
