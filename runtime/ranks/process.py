"""Joining this process to its process group, whoever launched it."""

import atexit
import contextlib
import os
import sys
import time
import uuid
import warnings
import weakref
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from autopar.errors import AutoparError, CheckFailed
from autopar.runtime.ranks.host_memory import keep_freed_memory
from autopar.torch_internals import C, abort_process_group

DEFAULT_TIMEOUT_S = 600.0
DEVICE_VARIABLE = "AUTOPAR_DEVICE"
_started = weakref.WeakSet[Any]()


def under_launcher() -> bool:
    """Whether torchrun, `run_ranks` or the like started this process as one rank of a job."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def group_timeout() -> timedelta:
    """How long a collective may wait. Sub-groups do not inherit it, so pass it to them."""
    text = os.environ.get("AUTOPAR_TIMEOUT_S") or DEFAULT_TIMEOUT_S
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) > 0:
            return timedelta(seconds=float(text))
    raise AutoparError(f"AUTOPAR_TIMEOUT_S is {text!r}. Set it to a positive number of seconds.")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def asked_device() -> str | None:
    asked = os.environ.get(DEVICE_VARIABLE, "").strip().lower() or None
    if asked not in (None, "cpu", "cuda"):
        raise AutoparError(f"{DEVICE_VARIABLE} is {asked!r}. Set it to cpu or cuda, or unset it.")
    return asked


def usable_gpus() -> int:
    """How many of this machine's GPUs ranks may use."""
    asked = asked_device()
    gpus = torch.cuda.device_count() if asked != "cpu" and torch.cuda.is_available() else 0
    if asked == "cuda" and not gpus:
        raise AutoparError(f"{DEVICE_VARIABLE} is cuda, but {_why_no_gpu()}")
    return gpus


def _why_no_gpu() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build."
    if torch.cuda.is_available():
        return "the script started a gloo process group. Start NCCL, or leave it to autopar."
    return "torch finds no GPU. Check nvidia-smi, the driver's version and CUDA_VISIBLE_DEVICES."


def check_planned_device(planned: str | None, device: torch.device) -> None:
    """A job for GPUs that ran on CPUs would hold its nodes for weeks."""
    if planned != "cuda" or device.type == "cuda" or asked_device() == "cpu":
        return
    if under_launcher():
        raise AutoparError(
            f"this plan is for GPUs, but {_why_no_gpu()} "
            f"To run it on CPU ranks, set {DEVICE_VARIABLE}=cpu."
        )
    warnings.warn("this plan is for a GPU, but runs on the CPU.", stacklevel=4)


def uses_gloo() -> bool:
    return str(dist.get_backend()) in ("gloo", "cpu:gloo")


def start_process_group(
    *, store: dist.Store | None = None, share_gpus: bool = False
) -> torch.device:
    """Start the default group unless one is running, and return this rank's device.

    With `share_gpus`, more ranks than GPUs take turns on them, and talk over gloo.
    """
    if dist.is_initialized():
        return _device_of_running_group()
    launched = under_launcher()
    rank = int(os.environ["RANK"]) if launched else 0
    world_size = int(os.environ["WORLD_SIZE"]) if launched else 1
    ranks_here, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), usable_gpus()
    if gpus:
        device = _bind_gpu(share_gpus)
        _prepare_gpu(ranks_here)
    else:
        device = torch.device("cpu")
        if launched:  # Else the process may have other work than this Engine.
            _schedule_as_batch()
            keep_freed_memory()
    if store is None:
        store = dist.HashStore() if world_size == 1 else _launcher_store(rank, world_size, device)
    nccl = gpus >= ranks_here
    with mock.patch.dict(
        os.environ, loopback_environment() | os.environ if world_size == 1 else {}
    ):
        dist.init_process_group(
            "nccl" if nccl else "gloo",
            store=store,
            rank=rank,
            world_size=world_size,
            timeout=group_timeout(),
            device_id=device if nccl else None,
        )
    _started.add(dist.group.WORLD)
    atexit.unregister(_stop_at_exit)
    atexit.register(_stop_at_exit, os.getpid())
    return device


def is_our_group() -> bool:
    return dist.group.WORLD in _started


def loopback_environment() -> dict[str, str]:
    """Variables that keep gloo's and NCCL's sockets on this machine."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


def _device_of_running_group() -> torch.device:
    on_host = dist.get_backend() == "fake" or (uses_gloo() and asked_device() != "cuda")
    if on_host or not usable_gpus():
        return torch.device("cpu")
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    if bound is not None:
        torch.cuda.set_device(bound)
    elif torch.cuda.current_device() == 0:  # Any other is the user's own choice.
        return _bind_gpu(shared=uses_gloo())
    return torch.device("cuda", torch.cuda.current_device())


def _bind_gpu(shared: bool) -> torch.device:
    gpus = torch.cuda.device_count()
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks_here > gpus and not shared:
        raise AutoparError(
            f"{ranks_here} ranks were started on a machine with {gpus} GPU(s). Start at most "
            f"{gpus}, or set {DEVICE_VARIABLE}=cpu to run them on the CPU."
        )
    # Schedulers such as Slurm may show each rank only its own GPU.
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("RANK")
    index = int(local_rank) % gpus if local_rank else torch.cuda.current_device()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _prepare_gpu(ranks_here: int) -> None:
    # Fixed segments leave gaps that can far exceed what a prediction allows for them.
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        C._accelerator_setAllocatorSettings("expandable_segments:True")
    if (cores := available_cores()) < ranks_here and os.environ.get("LOCAL_RANK", "0") == "0":
        warnings.warn(
            f"{ranks_here} ranks share {cores} CPU core(s), so their GPUs will wait for work. "
            "Under Slurm, add --cpus-per-task or --exclusive.",
            stacklevel=2,
        )


def _schedule_as_batch() -> None:
    # gloo's threads inherit this. It stops them pre-empting each other on every wake-up,
    # which makes a small collective several times faster.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _launcher_store(rank: int, world_size: int, device: torch.device) -> dist.Store:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise AutoparError(
            f"RANK and WORLD_SIZE are set, but not {' and '.join(missing)}. "
            "Start the job with torchrun, or set all four."
        )
    store, _, _ = next(dist.rendezvous("env://", rank, world_size, timeout=group_timeout()))
    store.set_timeout(group_timeout())
    return dist.PrefixStore(_agree_on_attempt(store, rank, world_size, device.type), store)


def _agree_on_attempt(store: dist.Store, rank: int, world_size: int, device_type: str) -> str:
    """A key prefix that only this attempt's ranks share. Raises unless all have one kind of device.

    torchrun's store outlives a restart and still holds the dead ranks' addresses, and its restart
    count can differ between nodes. So each rank posts a fresh token, and rank 0 answers that.
    """
    attempt = f"autopar/{uuid.uuid4().hex}"
    if rank > 0:
        store.set(f"autopar/hello/{rank}", attempt)
        attempt = store.get(attempt).decode()
    store.set(f"{attempt}/joined/{rank}", device_type)
    if rank == 0:
        kinds = _welcome(store, attempt, world_size)
        on_cpu = [peer for peer, kind in enumerate(kinds) if kind == b"cpu"]
        store.set(f"{attempt}/odd", str(on_cpu[:8]) if len(set(kinds)) > 1 else "")
    if odd := store.get(f"{attempt}/odd").decode():
        store.set(f"{attempt}/told/{rank}", "")
        if rank == 0:  # The store may live in this process, which is about to end.
            store.wait([f"{attempt}/told/{peer}" for peer in range(world_size)])
        mine = f" Here {_why_no_gpu()}" if device_type == "cpu" and not asked_device() else ""
        raise AutoparError(
            f"ranks {odd} have no GPU, and others have. Check those nodes, or set "
            f"{DEVICE_VARIABLE}=cpu on all.{mine}"
        )
    return attempt


def _welcome(store: dist.Store, attempt: str, world_size: int) -> list[bytes]:
    """Answer all ranks at once, until all have joined. Returns what each has said."""
    hellos = [f"autopar/hello/{peer}" for peer in range(1, world_size)]
    joined = [f"{attempt}/joined/{peer}" for peer in range(world_size)]
    deadline = time.monotonic() + group_timeout().total_seconds()
    while not store.check(joined):
        greeted = store.check(hellos)
        if greeted:
            tokens = [token.decode() for token in store.multi_get(hellos)]
            store.multi_set(tokens, [attempt] * len(tokens))  # type: ignore[attr-defined]
        if time.monotonic() > deadline:
            keys = enumerate(joined[1:] if greeted else hellos, start=1)
            raise CheckFailed(
                f"ranks {[peer for peer, key in keys if not store.check([key])]} did not join "
                f"within {group_timeout().total_seconds():g} s. "
                "Check their logs, or raise AUTOPAR_TIMEOUT_S."
            )
        time.sleep(0.01)
    return store.multi_get(joined)


def _stop_at_exit(owner_pid: int) -> None:
    if os.getpid() != owner_pid or not dist.is_initialized():
        return
    crashed = getattr(sys, "last_value", None) is not None
    if crashed and dist.get_backend() == "nccl":
        abort_process_group()  # Destroying would wait for the peers.
        return
    # A gloo thread that drops its last tensor needs the GIL, and aborts the process if the
    # interpreter is already finalising.
    time.sleep(0.05)
    dist.destroy_process_group()
