"""What glibc does with the memory that tensors on the host have freed."""

import contextlib
import ctypes
import os
import sys

_RELEASE_BYTES = 1 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
LARGEST_ON_HEAP = 32 << 20  # As far as glibc would raise it by itself.


def keep_freed_memory() -> None:
    """Reuse a step's memory in the next, as a GPU's allocator does, rather than fault it in anew.

    Settings that the user made through the environment stay.
    """
    if not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        _call("mallopt", _M_MMAP_THRESHOLD, LARGEST_ON_HEAP)
        _call("mallopt", _M_TRIM_THRESHOLD, 2**31 - 1)


def release_host_memory(freed_bytes: int) -> None:
    """Call after dropping a large tensor on the host.

    glibc keeps what is freed, and cannot fit the next aligned tensor of the same size into the
    hole. So handling weights one at a time would still grow a rank to the whole model's size.
    """
    if freed_bytes >= _RELEASE_BYTES:
        _call("malloc_trim", 0)


def _call(name: str, *args: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # Only glibc has them.
            getattr(ctypes.CDLL(None), name)(*args)
