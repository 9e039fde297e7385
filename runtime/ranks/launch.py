"""Starting ranks on this machine, and stopping all of them when one fails."""

import contextlib
import multiprocessing
import operator
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing import forkserver, reduction, resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from autopar.errors import AutoparError, CheckFailed
from autopar.runtime.ranks import rank_main
from autopar.runtime.ranks.process import (
    DEVICE_VARIABLE,
    available_cores,
    group_timeout,
    usable_gpus,
)
from autopar.runtime.ranks.rank_main import Failure, Setup, pack, stack_file, unpack
from autopar.runtime.ranks.termination import Stopped, handling, held_back

T = TypeVar("T")
_GRACE_S = 0.2
_preloaded = ["torch", "torch._dynamo", rank_main.__name__]


class RankFailed(CheckFailed):
    """A rank raised, died or stalled."""

    def __init__(self, message: str, rank: int = 0, traceback: str = "") -> None:
        super().__init__(message)
        self.rank = rank
        self.traceback = traceback


@dataclass
class _Rank:
    index: int
    process: BaseProcess
    pipe: Connection
    stack_path: Path
    report: bytes | Failure | None = None
    died: bool = False

    @property
    def running(self) -> bool:
        return self.report is None and not self.died

    def stack(self) -> str:
        return self.stack_path.read_text() if self.stack_path.exists() else ""


class _Stream:
    """One of the parent's descriptors, duplicated into a rank as it starts."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([reduction.DupFd(self.descriptor)], 0)


def preload_in_ranks(modules: Iterable[str]) -> None:
    """Import `modules` once for all ranks. It has effect only before the first `run_ranks`."""
    _preloaded.extend(name for name in modules if name not in _preloaded)


def run_ranks(
    fn: Callable[..., T],
    world_size: int,
    *args: Any,
    timeout_s: float | None = None,
    preload: Iterable[str] = (),
    share_gpus: bool = False,
) -> list[T]:
    """Call `fn(*args)` on each of `world_size` new ranks, and return the results by rank.

    `timeout_s` bounds the whole call, from when the ranks exist. Without it only each collective
    is bounded, by $AUTOPAR_TIMEOUT_S. `share_gpus` allows more ranks than GPUs.
    """
    if world_size < 1:
        raise AutoparError(f"cannot start {world_size} ranks. Ask for 1 or more.")
    group_timeout()  # Reject a bad setting before any process starts.
    environment = {**os.environ, DEVICE_VARIABLE: "cuda" if usable_gpus() else "cpu"}
    try:
        call, main = pack((fn, args)), sys.modules["__main__"]
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise AutoparError(
            f"cannot send the work to other processes: {error}. "
            "Open files and locks where they are used, or define the job in a model file."
        ) from error
    preload_in_ranks(preload)
    _start_fork_server()
    context = multiprocessing.get_context("forkserver")
    threads = max(1, available_cores() // world_size)
    ranks: list[_Rank] = []
    with tempfile.TemporaryDirectory(prefix="autopar-", ignore_cleanup_errors=True) as scratch:
        setup = Setup(world_size, threads, Path(scratch), environment, share_gpus)
        try:
            for index in range(world_size):
                ours, theirs = context.Pipe()
                process = context.Process(
                    target=rank_main.main,
                    args=(index, setup, [_Stream(1), _Stream(2)], call, theirs),
                )
                ranks.append(_Rank(index, process, ours, stack_file(setup.scratch, index)))
                # Else multiprocessing would run the user's script again in each rank.
                with theirs, mock.patch.multiple(main, create=True, __spec__=None, __file__=None):
                    process.start()
            with handling(lambda: _signal_all(ranks, signal.SIGTERM)):  # They may save first.
                _collect(ranks, timeout_s)
            if error_to_raise := _first_cause(ranks, timeout_s):
                raise error_to_raise
        finally:
            _stop(ranks)
    return [unpack(rank.report) for rank in ranks if isinstance(rank.report, bytes)]


def _signal_all(ranks: list[_Rank], number: int) -> None:
    for rank in ranks:
        if rank.process.pid and rank.running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.process.pid, number)


def _start_fork_server() -> None:
    forkserver.set_forkserver_preload(_preloaded)
    resource_tracker.ensure_running()
    # An import that asks whether CUDA is there must not initialise it: forks could not use it.
    # And if a SIGTERM to the whole job ended the server, its ranks would seem dead.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"), held_back():
        forkserver.ensure_running()


def _collect(ranks: list[_Rank], timeout_s: float | None) -> None:
    """Wait until all have reported, the time is up, or just after the first failure."""
    deadline = None if timeout_s is None else time.monotonic() + timeout_s
    failed = False
    while running := [rank for rank in ranks if rank.running]:
        left_s = None if deadline is None else max(0.0, deadline - time.monotonic())
        # A dead rank's children may hold its pipe open, so watch the process too.
        ready = wait([x for rank in running for x in (rank.pipe, rank.process.sentinel)], left_s)
        if not ready:
            return
        for rank in running:
            if rank.pipe in ready:
                try:
                    rank.report = rank.pipe.recv()
                except (EOFError, OSError):
                    rank.died = True
            elif rank.process.sentinel in ready:
                rank.died = True
            if not failed and (rank.died or isinstance(rank.report, Failure)):
                # The news of a death can arrive after the errors that it caused.
                failed, deadline = True, time.monotonic() + _GRACE_S


def _first_cause(ranks: list[_Rank], timeout_s: float | None) -> AutoparError | None:
    for rank in ranks:
        if rank.died:
            return _death(rank)
    running = [rank for rank in ranks if rank.running]
    failures = [(rank.report, rank.index) for rank in ranks if isinstance(rank.report, Failure)]
    if not failures:
        return _stall(running, f"the limit of {timeout_s:g} s passed") if running else None
    failure, index = min(failures, key=lambda pair: pair[0].at_s)
    if failure.error_class is not None:
        kind = unpack(failure.error_class)
        error: AutoparError = kind.__new__(kind)  # A subclass may take other arguments.
        error.args = (failure.summary,)
        error.add_note(f"On rank {index}:\n{failure.traceback}")
        return error
    if running and "timed out" in failure.summary.lower():
        return _stall(running, f"rank {index} gave up waiting (AUTOPAR_TIMEOUT_S sets how long)")
    message = f"rank {index} failed: {failure.summary}\n{failure.traceback.rstrip()}"
    return RankFailed(message, index, failure.traceback)


def _death(rank: _Rank) -> AutoparError:
    rank.process.join(5)
    status = rank.process.exitcode or 0
    if status == -signal.SIGTERM:
        return Stopped(f"rank {rank.index} was stopped by SIGTERM.")
    how = f"exited with status {status}"
    if status < 0:
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    hint = " Did the machine run out of memory?" if status == -signal.SIGKILL else ""
    message = f"rank {rank.index} {how} before it finished.{hint}\n{rank.stack()}"
    return RankFailed(message.rstrip(), rank.index, rank.stack())


def _stall(running: list[_Rank], reason: str) -> RankFailed:
    for rank in running:
        if rank.process.pid and rank.stack_path.exists():
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.process.pid, signal.SIGUSR1)
    time.sleep(_GRACE_S)

    def waits_for_others(rank: _Rank) -> bool:
        return "torch/distributed" in "".join(rank.stack().splitlines()[:2])

    culprit = min(running, key=waits_for_others)
    message = (
        f"rank {culprit.index} stalled: {reason}. "
        f"Unfinished ranks: {', '.join(str(rank.index) for rank in running)}.\n{culprit.stack()}"
    )
    return RankFailed(message.rstrip(), culprit.index, culprit.stack())


def _stop(ranks: list[_Rank]) -> None:
    started = [rank.process for rank in ranks if rank.process.pid is not None]
    try:
        if all(isinstance(rank.report, bytes) for rank in ranks):
            for rank in ranks:
                rank.pipe.close()
            deadline = time.monotonic() + 5
            for process in started:
                process.join(max(0.0, deadline - time.monotonic()))
    finally:
        for process in started:
            if process.is_alive():
                process.kill()
        for process in started:
            process.join()
        for rank in ranks:
            rank.pipe.close()
