"""Records the collectives that reach torch.distributed, whoever calls them."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from autopar.runtime.checks.memory_meter import tensors_within
from autopar.torch_internals import TorchDispatchMode

# For each op of torch.distributed: our name for it, and which argument is the whole buffer.
_OPS = {
    "allreduce_": ("allreduce", 0),
    "broadcast_": ("broadcast", 0),
    "_allgather_base_": ("allgather", 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "alltoall_base_": ("alltoall", 1),
    "send": ("sendrecv", 0),
    "recv_": ("receive", 0),
}


class Logged(NamedTuple):
    op: str
    ranks: tuple[int, ...]  # The group, in order of rank.
    bytes: int
    peer: int | None = None  # The other end of a message.


class CollectiveLog(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Logged] = []
        self._members: dict[Any, tuple[int, ...]] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func.namespace == "c10d":
            self.note(func, args)
        return func(*args, **(kwargs or {}))

    def note(self, func: Any, args: tuple[Any, ...]) -> None:
        op, buffer = _OPS.get(func._opname, (func._opname, 0))
        at = next(at for at, arg in enumerate(args) if isinstance(arg, torch.ScriptObject))
        group = dist.ProcessGroup.unbox(args[at])
        if group not in self._members:
            self._members[group] = tuple(dist.get_process_group_ranks(group))
        ranks = self._members[group]
        size = sum(t.numel() * t.element_size() for t in tensors_within(args[buffer]))
        peer = ranks[args[at + 1]] if op in ("sendrecv", "receive") else None
        self.entries.append(Logged(op, ranks, size, peer))
