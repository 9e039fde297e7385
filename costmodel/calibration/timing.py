"""Timing a call on a device: warm-up, repeats within a budget, and the spread of the samples."""

import contextlib
import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import Any

import torch

Timed = Callable[[], object]
_SAMPLE_S = 3e-4
_BUSY_S = 2e-3
_MAX_SAMPLES = 15
_MAX_HEAD_START_S = 0.05
_MAX_CALLS = 20  # To a sample. More would outlast the GPU's head start, below.


def summarise(samples: Sequence[float]) -> tuple[float, float]:
    """The median, and the interquartile range over it."""
    median = max(statistics.median(samples), 1e-9)
    if len(samples) < 2:
        return median, 0.0
    low, _, high = statistics.quantiles(samples, n=4, method="inclusive")
    return median, (high - low) / median


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(sign in str(error) for sign in ("can't allocate memory", "ALLOC_FAILED"))


@cache
def _thread_clock_is_fine() -> bool:
    readings = [time.thread_time() for _ in range(50)]
    return sum(b > a for a, b in itertools.pairwise(readings)) > 40


def host_clock() -> Callable[[], float]:
    """For one thread, its own CPU time: that leaves out what other processes take."""
    alone = torch.get_num_threads() == 1
    return time.thread_time if alone and _thread_clock_is_fine() else time.perf_counter


def busy_matrix(largest: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A square whose product keeps a GPU busy: the largest, unless that would take it long."""

    def product_s() -> float:
        synchronize(device)
        began = time.perf_counter()
        torch.mm(matrix, matrix)
        synchronize(device)
        return time.perf_counter() - began

    matrix = torch.randn(128, 128, dtype=dtype, device=device)
    while len(matrix) < largest and min(product_s() for _ in range(3)) < _BUSY_S:
        matrix = matrix.repeat(2, 2)
    return matrix


class Stopwatch:
    """Splits a device's time among labels, without ever making the host wait for a GPU."""

    def __init__(self, device: torch.device, clock: Callable[[], float] | None = None) -> None:
        self.device = device
        self.label: Any = None
        self._now: Callable[[], Any] = clock or host_clock()
        self._marks: list[tuple[Any, Any]] = []
        if device.type == "cuda":
            self._now, self._ballast = _recorded_event, busy_matrix(2048, torch.float32, device)
            self.switch("ballast")
            torch.mm(self._ballast, self._ballast)
            self._ballast_s = max(self.totals()["ballast"], 1e-5)

    def switch(self, label: Any) -> None:
        """The time from now on is this label's. None's is dropped."""
        self.label = label
        self._marks.append((label, self._now()))

    @contextlib.contextmanager
    def within(self, label: Any) -> Iterator[None]:
        outer = self.label
        self.switch(label)
        yield
        self.switch(outer)

    def head_start(self, seconds: float) -> None:
        """Keeps a GPU busy while the host queues work, so that launches are not timed."""
        if self.device.type == "cuda":
            for _ in range(math.ceil(min(seconds, _MAX_HEAD_START_S) / self._ballast_s)):
                torch.mm(self._ballast, self._ballast)

    def totals(self) -> dict[Hashable, float]:
        """Since the last call."""
        self.switch(None)
        synchronize(self.device)
        marks, self._marks, found = self._marks, [], defaultdict[Hashable, float](float)
        on_gpu = self.device.type == "cuda"
        for (label, start), (_, end) in itertools.pairwise(marks):
            if label is not None:
                found[label] += start.elapsed_time(end) * 1e-3 if on_gpu else end - start
        return found


def _recorded_event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class Timer:
    """The device time of a call that involves no other rank."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            self._ballast = busy_matrix(2048, torch.float32, device)
        else:
            self._ballast = torch.ones(192, 192)
        # For each call timed on a CPU, how long one fixed matmul took just then.
        self._paces_s: list[float] = []

    def __call__(self, call: Timed, budget_s: float) -> tuple[float, float]:
        if self.device.type == "cuda":
            return self._repeated(call, budget_s)
        before_s, result = self._pace_s(), self._repeated(call, budget_s)
        self._paces_s.append((before_s + self._pace_s()) / 2)
        return result

    def drift(self) -> Iterator[float]:
        """How much slower than on average the CPU was during each call so far.

        A shared host's speed wanders by half within seconds, which would pass for a shape's own.
        """
        if not self._paces_s:
            return itertools.repeat(1.0)
        mean_s = statistics.mean(self._paces_s)
        return (pace_s / mean_s for pace_s in self._paces_s)

    def _pace_s(self) -> float:
        return summarise([self._sample(self._multiply, 1) for _ in range(5)])[0]

    def _multiply(self) -> None:
        torch.mm(self._ballast, self._ballast)

    def _repeated(self, call: Timed, budget_s: float) -> tuple[float, float]:
        first_s = self._sample(call, 1)  # Picks the kernel and fills the allocator.
        samples = [self._sample(call, 1)]
        calls = min(_MAX_CALLS, int(_SAMPLE_S / max(min(first_s, samples[0]), 1e-7)) + 1)
        count = min(_MAX_SAMPLES, int(budget_s / max(calls * samples[0], 1e-7)))
        samples += [self._sample(call, calls) for _ in range(max(count - 2, 1))]
        return summarise(samples if len(samples) > 2 else [min(samples)] * 2)

    def _sample(self, call: Timed, calls: int) -> float:
        if self.device.type != "cuda":
            clock = host_clock()
            began = clock()
            for _ in range(calls):
                call()
            return (clock() - began) / calls
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # While the GPU works on this the host queues the calls, so launches are not timed.
        self._multiply()
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e-3 / calls
