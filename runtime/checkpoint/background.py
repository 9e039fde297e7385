"""The one save that may be under way while training goes on."""

import atexit
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from autopar.runtime.ranks.faults import watching_peers

_THREAD = ThreadPoolExecutor(1, "autopar-save")  # Python joins it before it runs `atexit`'s work.
_LATEST: list["Future[None]"] = []


def start(job: Callable[[], None]) -> "Future[None]":
    def watched() -> None:
        with watching_peers("a save in the background"):
            job()

    atexit.unregister(_report_at_exit)
    atexit.register(_report_at_exit, os.getpid())
    _LATEST.append(_THREAD.submit(watched))
    return _LATEST[-1]


def wait() -> None:
    """Raises the latest save's error, once."""
    while _LATEST:
        _LATEST.pop().result()


def _report_at_exit(owner_pid: int) -> None:
    if os.getpid() == owner_pid and _LATEST and (error := _LATEST[-1].exception()):
        print(f"error: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)
