"""Watches a GPU rank from a thread of its own.

There a collective that never ends raises nothing: the host hangs at some later point, until NCCL
aborts a process that was only waiting. The watchdog acts first, and names the cause.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from autopar.errors import AutoparError, CheckFailed
from autopar.runtime.ranks.process import group_timeout
from autopar.runtime.ranks.transfers import Readback

# Shares of the timeout after which a waiting rank says so, and after which it gives up.
_SPEAKS, _GIVES_UP = 0.5, 0.9
_POLL_S, _GRACE_S = 1.0, 5.0


class Progress:
    """What this rank's host has queued, and in which of the Engine's calls."""

    def __init__(self) -> None:
        self.count, self.call, self.depth = 0, "", 0
        self.watched: torch.device | None = None
        self._end: Readback | None = None

    @contextlib.contextmanager
    def within(self, call: str) -> Iterator[None]:
        self.call, self.depth = call, self.depth + 1
        try:
            yield
            if self.watched is not None:
                self._end = Readback(torch.empty(0, device=self.watched))
        finally:
            self.depth -= 1

    @property
    def is_unfinished(self) -> bool:
        return self.depth > 0 or (self._end is not None and not self._end.has_arrived)


PROGRESS = Progress()


class Watchdog(threading.Thread):
    """`unnoticed` gives an error that the main thread has yet to raise; `leave` ends the rank."""

    def __init__(
        self,
        device: torch.device,
        store: dist.Store,
        unnoticed: Callable[[], AutoparError | None],
        leave: Callable[[AutoparError], None],
    ) -> None:
        super().__init__(name="autopar watchdog", daemon=True)
        self._store, self._unnoticed, self._leave = store, unnoticed, leave
        self._world, self._rank, self._ranks = (
            dist.group.WORLD,
            dist.get_rank(),
            dist.get_world_size(),
        )
        self._stream, PROGRESS.watched = torch.cuda.current_stream(device), device

    def run(self) -> None:
        assert PROGRESS.watched is not None
        torch.cuda.set_device(PROGRESS.watched)
        with contextlib.suppress(RuntimeError):  # The store or the device is gone with the job.
            if error := self._watch():
                self._leave(error)

    def _watch(self) -> AutoparError | None:
        count, since_s, has_spoken = -1, 0.0, False
        while dist.group.WORLD is self._world:
            limit_s = group_timeout().total_seconds()
            if self._unnoticed():
                time.sleep(_GRACE_S)
                if error := self._unnoticed():
                    return error
            if PROGRESS.count != count or not PROGRESS.is_unfinished or self._stream.query():
                count, since_s = PROGRESS.count, time.monotonic()
            waited = (time.monotonic() - since_s) / limit_s
            if has_spoken != (waited > _SPEAKS):
                has_spoken, key = not has_spoken, f"waiting/{self._rank}"
                self._store.set(key, "") if has_spoken else self._store.delete_key(key)
            if waited > _GIVES_UP:
                return self._stall()
            time.sleep(min(_POLL_S, limit_s / 50))
        return None

    def _stall(self) -> AutoparError:
        if self._store.add("roll calls", 1) > 1:
            time.sleep(_GRACE_S)  # The first to give up speaks, and that ends the job.
        silent = [r for r in range(self._ranks) if not self._store.check([f"waiting/{r}"])]
        cause = (
            f"another rank stalled, or did not make this call. No word from rank "
            f"{', '.join(map(str, silent[:8]))}."
            if silent
            else "all ranks are waiting, so a GPU or a link has failed. Run autopar selftest."
        )
        return CheckFailed(
            f"rank {self._rank} timed out in {PROGRESS.call}: {cause} "
            "AUTOPAR_TIMEOUT_S sets the wait."
        )
