"""Faults under torchrun and the like, where no parent of ours sorts out what happened first."""

import contextlib
import functools
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, TypeVar, cast

import torch.distributed as dist

from autopar.errors import AutoparError, CheckFailed
from autopar.runtime.ranks.watchdog import PROGRESS
from autopar.torch_internals import default_store

F = TypeVar("F", bound=Callable[..., Any])
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_HUNG_UP = re.compile(r"connection (closed|reset)|broken pipe|remote process exited", re.IGNORECASE)
_ROLL_CALL_S = 1.0
_EXIT_S = 10.0


class PeerLost(CheckFailed):
    """Another rank died or stalled. This error is a consequence, not the cause."""


@contextlib.contextmanager
def watching_peers(call: str) -> Iterator[None]:
    """Turn a failed collective into an error that says what it means."""
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        if not dist.is_initialized() or not (isinstance(error, dist.DistError) or "gloo" in text):
            raise
        where = f"rank {dist.get_rank()}"
        if _HUNG_UP.search(text):
            raise PeerLost(
                f"{where} lost another rank during {call}: it died, or left without making this "
                "call. See that rank's log. Every rank must make the same Engine calls."
            ) from error
        if _TIMED_OUT.search(text):
            raise PeerLost(
                f"{where} timed out in {call}: another rank stalled, or did not make this call. "
                "Every rank must make the same Engine calls. AUTOPAR_TIMEOUT_S sets the wait."
            ) from error
        raise


def collective_call(method: F) -> F:
    """For the Engine's calls that all ranks must make."""

    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        call = method.__name__.strip("_")
        with watching_peers(call), PROGRESS.within(call), args[0].guard.lifted():
            return method(*args, **kwargs)

    return cast(F, watched)


def speaks_for_job(error: BaseException) -> bool:
    """Whether this rank is the first to fail. Call it once, just before leaving."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return True
    # Closing the process group can wait for collectives that the peers will never join.
    timer = threading.Timer(_EXIT_S, os._exit, (1,))
    timer.daemon = True
    timer.start()
    try:
        store = default_store()
        store.set(f"autopar/failed/{dist.get_rank()}", "")
        if store.add("autopar/failures", 1) > 1:
            time.sleep(2 * _ROLL_CALL_S)  # The launcher stops all as soon as one leaves.
            return False
        if isinstance(error, PeerLost):
            time.sleep(_ROLL_CALL_S)
            ranks = range(dist.get_world_size())
            silent = [str(rank) for rank in ranks if not store.check([f"autopar/failed/{rank}"])]
            if silent:
                error.args = (f"{error} No word from rank {', '.join(silent[:8])}.",)
    except RuntimeError:  # The store died with the rank that held it.
        pass
    return True


def _print_and_exit(error: AutoparError) -> None:
    if speaks_for_job(error):
        print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(error.exit_status)


# Ends this rank from a thread other than its main one, which is stuck.
leave: Callable[[AutoparError], None] = _print_and_exit


class _ShowOnce:
    def __init__(self) -> None:
        self.previous = sys.excepthook

    def __call__(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if not speaks_for_job(error):
            return
        if isinstance(error, PeerLost):
            print(f"error: {error}", file=sys.stderr, flush=True)
        else:
            self.previous(kind, error, trace)


def show_first_cause_only() -> None:
    """From now on, of the exceptions that end this job's ranks only the first is printed."""
    has_peers = dist.get_world_size() > 1 and dist.get_backend() != "fake"
    if has_peers and not isinstance(sys.excepthook, _ShowOnce):
        sys.excepthook = _ShowOnce()


@contextlib.contextmanager
def reporting_once() -> Iterator[None]:
    """For a command, which prints its own errors: later ranks leave without a word."""
    show_first_cause_only()
    try:
        yield
    except AutoparError as error:
        if speaks_for_job(error):
            raise
        raise SystemExit(error.exit_status) from None
