"""SIGTERM, with which a scheduler says that a job's time is up."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator

from autopar.errors import AutoparError

STATUS = 128 + signal.SIGTERM
RECEIVED = threading.Event()  # By this rank, within `deferring`.


class Terminated(SystemExit):
    """Ends a script without a traceback, once its training is saved."""


class Stopped(AutoparError):
    """The same, for a command."""

    exit_status = STATUS


@contextlib.contextmanager
def handling(handler: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # No other thread gets signals.
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """Only note the signal, and tell the script's own handler, if it has one."""
    theirs = signal.getsignal(signal.SIGTERM)

    def note() -> None:
        RECEIVED.set()
        if callable(theirs):
            theirs(signal.SIGTERM, None)

    try:
        with handling(note):
            yield
    finally:
        RECEIVED.clear()


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """A worker that starts within this is safe from the signal until `obey_only_parent`."""
    if not hasattr(signal, "sigwaitinfo"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_only_parent(_worker: int) -> None:
    """For a loader's worker, whose death by the job's SIGTERM would fail the rank as it saves."""

    parent = multiprocessing.parent_process()  # Under a fork server, getppid() is not the rank.
    if parent is None or not hasattr(signal, "sigwaitinfo"):
        return

    def wait_for_its_signal() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
            pass
        os._exit(0)

    def wait_for_its_end() -> None:
        parent.join()
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    for wait in (wait_for_its_signal, wait_for_its_end):
        threading.Thread(target=wait, daemon=True).start()
