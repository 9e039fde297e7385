"""What a GPU forbids or makes the host wait for, and the record of both."""

import contextlib
import sys
from collections import Counter

WAITS = Counter()  # By kind and line: times that the host waited for all queued work.
IN_FLIGHT = []  # Collectives that nobody has waited for.
UNREAD = []  # Copies to the host that nobody has waited for: (target, content).
CALLS = Counter()  # Kernels and splits so far.


class GpuFault(RuntimeError):
    """On a real GPU this would be an error or a wrong result."""


def where():
    frame = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(("torch", "pretend_gpu")):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}" if frame else "?"


def deliver(copies):
    for target, content in copies:
        if any(target is waiting for waiting, _ in UNREAD):
            UNREAD[:] = [copy for copy in UNREAD if copy[0] is not target]
            target.copy_(content)


def host_waits(kind):
    WAITS[f"{kind} at {where()}"] += 1
    deliver(list(UNREAD))


@contextlib.contextmanager
def wait_budget(allowed=0):
    """Fails if the host waits for the device more often than that within the block."""
    before = WAITS.copy()
    yield
    if (waits := WAITS - before).total() > allowed:
        raise GpuFault(f"the host waited {waits.total()} times, not {allowed}: {dict(waits)}")


def span(tensor):
    """Its storage, and its first and last byte there."""
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride())) + 1
    first = tensor.storage_offset() * tensor.element_size()
    size = reach * tensor.element_size() if tensor.numel() else 0
    return tensor.untyped_storage()._cdata, first, first + size


def overlap(a, b):
    (home_a, first_a, end_a), (home_b, first_b, end_b) = span(a), span(b)
    return home_a == home_b and max(first_a, first_b) < min(end_a, end_b)


def check_access(tensor, writes, what):
    if tensor.numel() and span(tensor)[2] > tensor.untyped_storage().nbytes():
        raise GpuFault(f"{what} touches freed memory, at {where()}")
    for work in IN_FLIGHT:
        if any(overlap(tensor, held) for held in work.writes + (work.reads if writes else [])):
            raise GpuFault(f"{what} at {where()} comes before the wait for {work}")
