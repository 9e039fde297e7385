"""A table as plain text, which the terminal and the report each draw in their own way."""

from typing import NamedTuple


class Rows(NamedTuple):
    """The columns in `figures` are set flush right."""

    header: list[str]
    body: list[list[str]]
    figures: range = range(0)
