"""Lines and tables on the terminal. Nothing is read as markup, so users' names stay as written."""

import sys
from collections.abc import Iterable

from rich.console import Console
from rich.table import Column, Table

from autopar.rows import Rows

_PIPED_WIDTH = 160  # A log has no width, and rich's guess of 80 would fold module names.


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def say(text: str = "", style: str | None = None) -> None:
    """One line, never broken, so that it can be copied."""
    _console().print(text, style=style, soft_wrap=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def print_rows(rows: Rows, failed: Iterable[bool] = ()) -> None:
    """`failed` marks the rows to show in red. A cell that is too wide folds, and is never cut."""
    columns = [
        Column(name, justify="right", no_wrap=True)
        if at in rows.figures
        else Column(name, overflow="fold")
        for at, name in enumerate(rows.header)
    ]
    table = Table(*columns, box=None, header_style="dim", show_header=any(rows.header))
    marks = iter(failed)
    for row in rows.body:
        table.add_row(*row, style="red" if next(marks, False) else None)
    _console().print(table)


def show_rows(rows: Rows, title: str | None = None) -> None:
    """A table that follows other output, unless it is empty."""
    if not rows.body:
        return
    say()
    if title:
        say(title, "bold")
    print_rows(rows)


def show_commands(title: str, lines: Iterable[str]) -> None:
    say()
    say(title, "bold")
    for line in lines:
        say(f"  {line}")
