"""What runs inside a rank that `run_ranks` started."""

import faulthandler
import importlib
import io
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from autopar.errors import AutoparError
from autopar.runtime.ranks import faults
from autopar.runtime.ranks.process import loopback_environment, start_process_group


@dataclass(frozen=True)
class Setup:
    """The parent's state at the time of the call; the fork server's own is older."""

    world_size: int
    threads: int
    scratch: Path
    environment: dict[str, str]
    share_gpus: bool


@dataclass(frozen=True)
class Failure:
    at_s: float
    summary: str
    traceback: str
    error_class: bytes | None  # Set for an AutoparError, which keeps its class in the parent.


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """cloudpickle fails on modules of a class of their own, such as `torch.ops`."""
        is_special = issubclass(type(thing), ModuleType) and type(thing) is not ModuleType
        name = thing.__name__ if is_special else ""
        if name in sys.modules and sys.modules[name] is thing:
            return importlib.import_module, (name,)
        if name.startswith("torch.ops."):
            return getattr, (torch.ops, name.removeprefix("torch.ops."))
        return super().reducer_override(thing)


_PICKLE = SimpleNamespace(__name__=__name__, Pickler=_Pickler)


def pack(value: Any) -> bytes:
    """Tensors travel by value: shared memory would die with the rank that made it."""
    buffer = io.BytesIO()
    torch.save(value, buffer, _PICKLE, pickle_protocol=4)
    return buffer.getvalue()


def unpack(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def stack_file(scratch: Path, rank: int) -> Path:
    return scratch / f"stack{rank}"


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _enter(rank: int, setup: Setup, streams: list[Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C for everyone.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    for target, stream in enumerate(streams, start=1):
        source = stream.detach()
        os.dup2(source, target)
        os.close(source)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    stack = os.open(stack_file(setup.scratch, rank), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
    os.environ.clear()
    os.environ.update(setup.environment | loopback_environment())
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(setup.world_size)
    torch.set_num_threads(setup.threads)
    # A loader's workers start as a script's would. A fork server could not be sent a lambda.
    multiprocessing.set_start_method(None, force=True)


def _failure(error: BaseException) -> Failure:
    ours = isinstance(error, AutoparError) and not isinstance(error, faults.PeerLost)
    summary = "".join(traceback.format_exception_only(error)).strip()
    return Failure(
        time.monotonic(),
        str(error) if isinstance(error, AutoparError) else summary,
        "".join(traceback.format_exception(error)),
        pack(type(error)) if ours else None,
    )


def main(rank: int, setup: Setup, streams: list[Any], call: bytes, parent: Connection) -> None:
    def tell_parent(report: bytes | Failure) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        parent.send(report)
        # Leaving before the others would break their connections, and bury the first cause.
        parent.poll(None)

    _enter(rank, setup, streams)
    faults.leave = lambda error: tell_parent(_failure(error))
    report: bytes | Failure
    try:
        store = dist.FileStore(str(setup.scratch / "store"), setup.world_size)
        start_process_group(store=store, share_gpus=setup.share_gpus)
        function, args = unpack(call)
        report = pack(function(*args))
    except BaseException as error:
        report = _failure(error)
    tell_parent(report)
