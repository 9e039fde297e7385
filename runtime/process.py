"""Joining this process to its process group, whoever launched it."""

import atexit
import contextlib
import os
import sys
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from autopar.ir.errors import AutoparError, CheckFailed
from autopar.runtime.host_memory import keep_freed_memory

DEFAULT_TIMEOUT_S = 600.0
_chosen_timeout_s: float | None = None


def under_launcher() -> bool:
    """Whether torchrun, `run_ranks` or the like started this process as one rank of a job."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def group_timeout() -> timedelta:
    """How long a collective may wait. Sub-groups do not inherit it, so pass it to them."""
    if _chosen_timeout_s is not None:
        return timedelta(seconds=_chosen_timeout_s)
    text = os.environ.get("AUTOPAR_TIMEOUT_S") or DEFAULT_TIMEOUT_S
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) > 0:
            return timedelta(seconds=float(text))
    raise AutoparError(f"AUTOPAR_TIMEOUT_S is {text!r}. Set it to a positive number of seconds.")


def start_process_group(
    timeout_s: float | None = None, *, store: dist.Store | None = None
) -> torch.device:
    """Start the default group unless one is running, and return this rank's device."""
    global _chosen_timeout_s
    if timeout_s is not None:
        _chosen_timeout_s = timeout_s
    if dist.is_initialized():
        return _device_of_running_group()
    launched = under_launcher()
    rank = int(os.environ["RANK"]) if launched else 0
    world_size = int(os.environ["WORLD_SIZE"]) if launched else 1
    if torch.cuda.is_available():
        device = _bind_gpu()
    else:
        device = torch.device("cpu")
        _schedule_as_batch()
        keep_freed_memory()
    if store is None:
        store = dist.HashStore() if world_size == 1 else _launcher_store(rank, world_size)
    with _loopback_if(world_size == 1):
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=rank,
            world_size=world_size,
            timeout=group_timeout(),
            device_id=device if device.type == "cuda" else None,
        )
    atexit.unregister(_stop_at_exit)
    atexit.register(_stop_at_exit, os.getpid())
    return device


def loopback_environment() -> dict[str, str]:
    """Variables that keep gloo's and NCCL's sockets on this machine."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


@contextlib.contextmanager
def _loopback_if(alone: bool) -> Iterator[None]:
    added = {k: v for k, v in loopback_environment().items() if alone and k not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _device_of_running_group() -> torch.device:
    backend = str(dist.get_backend())
    if backend in ("gloo", "cpu:gloo", "fake") or not torch.cuda.is_available():
        return torch.device("cpu")
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    if bound is not None:
        torch.cuda.set_device(bound)
    elif torch.cuda.current_device() == 0:  # Any other is the user's own choice.
        return _bind_gpu()
    return torch.device("cuda", torch.cuda.current_device())


def _bind_gpu() -> torch.device:
    gpus = torch.cuda.device_count()
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks_here > gpus:
        raise AutoparError(
            f"{ranks_here} ranks were started on a machine with {gpus} GPU(s). Start at most "
            f'{gpus}, or set CUDA_VISIBLE_DEVICES="" to run them on the CPU.'
        )
    # Schedulers such as Slurm may show each rank only its own GPU.
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("RANK")
    index = int(local_rank) % gpus if local_rank else torch.cuda.current_device()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _schedule_as_batch() -> None:
    # gloo's threads inherit this. It stops them pre-empting each other on every wake-up,
    # which makes a small collective several times faster.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _launcher_store(rank: int, world_size: int) -> dist.Store:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise AutoparError(
            f"RANK and WORLD_SIZE are set, but not {' and '.join(missing)}. "
            "Start the job with torchrun, or set all four."
        )
    store, _, _ = next(dist.rendezvous("env://", rank, world_size, timeout=group_timeout()))
    store.set_timeout(group_timeout())
    return dist.PrefixStore(_agree_on_attempt(store, rank, world_size), store)


def _agree_on_attempt(store: dist.Store, rank: int, world_size: int) -> str:
    """A key prefix that only this attempt's ranks share.

    torchrun's store outlives a restart and still holds the dead ranks' addresses, and its restart
    count can differ between nodes. So each rank posts a fresh token, and rank 0 answers that.
    """
    token = f"autopar/{uuid.uuid4().hex}"
    if rank > 0:
        store.set(f"autopar/hello/{rank}", token)
        attempt = store.get(token).decode()
        store.set(f"{attempt}/joined/{rank}", "")
        return attempt
    deadline = time.monotonic() + group_timeout().total_seconds()
    waiting = list(range(1, world_size))
    while waiting := [peer for peer in waiting if not store.check([f"{token}/joined/{peer}"])]:
        if time.monotonic() > deadline:
            raise CheckFailed(
                f"ranks {waiting} did not join within {group_timeout().total_seconds():g} s. "
                "Check their logs, or raise AUTOPAR_TIMEOUT_S."
            )
        for peer in waiting:
            if store.check([f"autopar/hello/{peer}"]):
                store.set(store.get(f"autopar/hello/{peer}").decode(), token)
        time.sleep(0.01)
    return token


def _stop_at_exit(owner_pid: int) -> None:
    if os.getpid() != owner_pid or not dist.is_initialized():
        return
    crashed = getattr(sys, "last_value", None) is not None
    if crashed and dist.get_backend() == "nccl":
        dist.distributed_c10d._abort_process_group()  # Destroying would wait for the peers.
        return
    # A gloo thread that drops its last tensor needs the GIL, and aborts the process if the
    # interpreter is already finalising.
    time.sleep(0.05)
    dist.destroy_process_group()
