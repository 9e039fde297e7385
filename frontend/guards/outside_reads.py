"""What a forward pass can learn from outside Python's objects: files, variables, the clock."""

import builtins
import io
import os
import stat
from collections.abc import Callable
from typing import Any

from torch import Tensor

_MAX_COMPARED_BYTES = 1 << 20
# Compiled modules that face the world, and those of their functions that tell nothing of it.
_WORLD = {
    "time": ("the clock", {"sleep", "mktime", "strptime"}),
    "posix": (
        "the operating system",
        {
            *("fspath", "_path_normpath", "getpid", "getuid", "uname", "cpu_count", "putenv"),
            *("unsetenv", "close", "write", "fsync", "fstat", "mkdir", "isatty", "getcwd"),
            *("sched_getaffinity", "get_terminal_size", "readlink"),
        },
    ),
    "io": ("a file", {"text_encoding"}),
    "_io": ("a file", {"text_encoding"}),
    "_posixsubprocess": ("another process", set()),
    "_socket": ("the network", {"gethostname"}),
    "_sqlite3": ("a database", set()),
    "resource": ("the operating system", set()),
}
_BY_NAME = {
    **dict.fromkeys(
        ("datetime.now", "datetime.utcnow", "datetime.today", "date.today"), "the clock"
    ),
    **dict.fromkeys(("socket.recv", "socket.recv_into", "socket.recvfrom"), "the network"),
    **dict.fromkeys(("start_new_thread", "start_joinable_thread"), "from another thread"),
}
SAYS_NOTHING = {
    *("write", "writelines", "flush", "fileno", "isatty", "close", "send", "sendall", "put"),
    *("acquire", "release", "__enter__", "__exit__"),
}


def unguardable(function: Any) -> str | None:
    """What a compiled function reads, if no guard could follow that."""
    what, harmless = _WORLD.get(getattr(function, "__module__", ""), (None, set()))
    if what:
        return None if getattr(function, "__name__", "") in harmless else what
    return _BY_NAME.get(getattr(function, "__qualname__", ""))


def is_torch_setting(function: Any) -> bool:
    """As `torch.get_num_threads`, or the getter behind a flag of `torch.backends`."""
    if function.__name__ == "initial_seed":
        return True
    is_getter = function.__name__.startswith(("get_", "_get_"))
    if not is_getter or function.__module__ not in ("torch", "torch._C"):
        return False
    try:
        return isinstance(function(), bool | int | float | str)
    except (TypeError, RuntimeError):
        return False


def variable(name: str | bytes) -> Any:
    return os.environb.get(os.fsencode(name))


def all_variables(environment: Any) -> Any:
    return tuple(environment.items())


def tensor_content(tensor: Tensor) -> Any:
    return tensor.tolist()


def file_status(path: str) -> Any:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns


def file_content(path: str) -> Any:
    """Two writes within one tick leave the same time, so a small file is compared whole."""
    status = file_status(path)
    if status is None or not stat.S_ISREG(status[0]) or status[2] > _MAX_COMPARED_BYTES:
        return status
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return status


def folder_content(path: str) -> Any:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return None


def is_stream(path: str) -> bool:
    status = file_status(path)
    return status is not None and not (stat.S_ISREG(status[0]) or stat.S_ISDIR(status[0]))


def opens_to_read(mode: str | int = "r", *args: Any, flags: int = 0, **kwargs: Any) -> bool:
    if isinstance(mode, str) and not flags:
        return "r" in mode or ("a" in mode and "+" in mode)
    return not (flags or int(mode)) & os.O_WRONLY


# The functions that take a path, and how to read again what they learn of it.
PATH_READERS: list[tuple[Any, str, Callable[[str], Any]]] = [
    *((owner, "open", file_content) for owner in (builtins, io, os)),
    *((os, name, file_status) for name in ("stat", "lstat", "access")),
    *((os, name, folder_content) for name in ("listdir", "scandir")),
]
