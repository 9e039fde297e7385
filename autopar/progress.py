"""A bar on standard error, if that is a terminal."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(text: str, show: bool = True, live: bool = True) -> Iterator[Callable[..., None]]:
    """Yields `update(text, share done)`. Unless `live`, no thread draws between the updates."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns, console = (
        ("{task.description}", BarColumn(), TimeElapsedColumn()),
        Console(stderr=True),
    )
    disable = not (show and console.is_terminal)
    bar = Progress(*columns, console=console, auto_refresh=live, transient=True, disable=disable)
    task = bar.add_task(text, total=None if live else 1)
    with contextlib.nullcontext() if disable else bar:
        yield lambda text, done=0: bar.update(
            task, description=text, completed=done, refresh=not live
        )
