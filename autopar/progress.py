"""A bar on standard error, if that is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(text: str, show: bool = True, live: bool = True) -> Iterator[Callable[..., None]]:
    """Yields `update(text, share done)`. Unless `live`, no thread draws between the updates."""
    if not (show and sys.stderr.isatty()):
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = ("{task.description}", BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), auto_refresh=live, transient=True) as bar:
        task = bar.add_task(text, total=None if live else 1)
        yield lambda text, done=0: bar.update(
            task, description=text, completed=done, refresh=not live
        )
