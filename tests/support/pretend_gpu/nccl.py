"""NCCL's rules over gloo, below every call of torch.distributed.

A group gets gloo as its backend for CUDA tensors and none for the host's, so torch itself refuses
a host tensor. Each collective runs at once and blocks, which is the strictest reading of NCCL: all
ranks need one order over all communicators. Its buffers then stay out of bounds until `wait`.
"""

import functools

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils import _pytree as pytree

from pretend_gpu.rules import CALLS, IN_FLIGHT, GpuFault, check_access, overlap, span, where
from pretend_gpu.tensor import CPU, OWN_KERNELS, Gpu, OnGpu

BACKEND = "cuda:gloo"
BLOCKED = []  # The collective that the device is in, if any.
CONNECTED = set()  # The groups that hold memory.
_BATCH = []  # While a batch of messages is being posted, the works of those so far.
_NOT_FOR_NCCL = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
# Each op's arguments that it reads, and those that it writes.
_BUFFERS = {
    "allreduce_": ([0], [0]),
    "broadcast_": ([0], [0]),
    "reduce_": ([0], [0]),
    "allgather_": ([1], [0]),
    "gather_": ([1], [0]),
    "_allgather_base_": ([1], [0]),
    "_reduce_scatter_base_": ([1], [0]),
    "alltoall_base_": ([1], [0]),
    "send": ([0], []),
    "recv_": ([], [0]),
    "barrier": ([], []),
}


class Work(dist._Work):
    def __init__(self, name, reads, writes):
        super().__init__()
        self.name, self.reads, self.writes, self.line = name, reads, writes, where()
        IN_FLIGHT.append(self)

    def wait(self, timeout=None):
        if self in IN_FLIGHT:
            IN_FLIGHT.remove(self)
        self.reads = self.writes = []
        return True

    def __str__(self):
        return f"{self.name} at {self.line}"


def _check(name, tensor, writes):
    if not isinstance(tensor, OnGpu):
        raise GpuFault(f"{name} got a tensor on the host, at {where()}")
    if not tensor.is_contiguous() or tensor.dtype in _NOT_FOR_NCCL:
        raise GpuFault(f"{name} got {tensor.dtype} with strides {tensor.stride()}, at {where()}")
    check_access(tensor.inner, writes, name)
    return tensor.inner


def _finish(works):
    BLOCKED.append(works)
    try:
        for work in works:
            work.wait()
    finally:
        BLOCKED.pop()


def _collective(op, *args, **kwargs):
    name = op._opname
    group_at = next(at for at, arg in enumerate(args) if isinstance(arg, torch.ScriptObject))
    group = dist.ProcessGroup.unbox(args[group_at])
    if torch.device("cpu") in group._device_types and name in ("send", "recv_"):
        raise GpuFault(f"gloo cannot {name} a tensor on a GPU, at {where()}")
    reads, writes = (
        [_check(name, t, written) for at in places for t in pytree.tree_leaves(args[at])]
        for written, places in enumerate(_BUFFERS[name])
    )
    inner = list(pytree.tree_map_only(OnGpu, lambda t: t.inner, args))
    if name.endswith("base_") and overlap(reads[0], writes[0]):
        part, whole = sorted((reads[0], writes[0]), key=torch.Tensor.numel)
        if span(part)[1] != span(whole)[1] + group.rank() * part.nbytes:
            raise GpuFault(f"{name} is in place at the wrong offset, at {where()}")
        inner[1] = inner[1].clone()
    CALLS["kernels"] += 1
    CONNECTED.add(group.group_name)
    inner[group_at] = _on_host(group).boxed()
    result = op(*inner, **kwargs)
    started = dist._Work.unbox(result[1] if isinstance(result, tuple) else result)
    _BATCH[-1].append(started) if _BATCH else _finish([started])
    work = Work(name, reads, writes).boxed()
    return (args[0], work) if isinstance(result, tuple) else work


def _on_host(group):
    """A group that hands host tensors to the same gloo backend."""
    twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    twin._register_backend(CPU, twin.BackendType.GLOO, group._get_backend(Gpu.device))
    return twin


def _init_process_group(real, backend=None, *args, device_id=None, **kwargs):
    real(BACKEND if backend == "nccl" else backend, *args, **kwargs)
    dist.group.WORLD.bound_device_id = device_id


def _new_group(real, *args, **kwargs):
    """With a bound device, each new group is a split in which all ranks take part."""
    CALLS["splits"] += 1
    return real(*args, **kwargs)


def _split_group(real, *args, **kwargs):
    options = dist.group.WORLD._get_backend(Gpu.device).options  # torch cannot copy gloo's.
    return _new_group(real, *args, pg_options=options, **kwargs)


def _destroy(real, group=None):
    CONNECTED.discard(getattr(group, "group_name", None))
    real(group)


def _batch(real, messages):
    _BATCH.append([])
    try:
        return real(messages)
    finally:
        _finish(_BATCH.pop())


def _get_backend(real, group=None):
    return "nccl" if real(group) == BACKEND else real(group)


def install():
    OWN_KERNELS["c10d"] = _collective
    for name, wrapper in {
        "init_process_group": _init_process_group,
        "split_group": _split_group,
        "new_group": _new_group,
        "destroy_process_group": _destroy,
        "batch_isend_irecv": _batch,
        "get_backend": _get_backend,
    }.items():
        setattr(dist, name, functools.partial(wrapper, getattr(c10d, name)))
