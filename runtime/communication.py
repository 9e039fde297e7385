"""Groups of ranks and their collectives: one code path for NCCL and gloo."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.ir.mesh import AXES, ProcessMesh
from autopar.runtime.process import group_timeout

Wait = Callable[[], Any]


class Group(NamedTuple):
    """Ranks along `axes`: all of them, `size` of them `stride` apart, or those at `only`."""

    axes: tuple[str, ...]
    size: int = 0
    stride: int = 1
    only: tuple[int, ...] = ()

    def ranks(self, mesh: ProcessMesh) -> int:
        return len(self.only) or self.size or mesh.size(self.axes)

    def members(self, mesh: ProcessMesh, rank: int) -> tuple[int, ...]:
        line = mesh.group(self.axes, rank)
        if self.only:
            return tuple(line[index] for index in self.only)
        if not self.size:
            return line
        at = line.index(rank)
        first = at - at // self.stride % self.size * self.stride
        return line[first : first + self.size * self.stride : self.stride]

    def index(self, mesh: ProcessMesh, rank: int) -> int:  # type: ignore[override]
        coordinates, at = mesh.coordinates(rank), 0
        for axis in self.axes:
            at = at * mesh[axis] + coordinates[axis]
        return self.only.index(at) if self.only else at // self.stride % self.ranks(mesh)

    def __str__(self) -> str:
        return (
            "world" if self == WORLD else "×".join(self.axes) + f"[{self.size}]" * bool(self.size)
        )


WORLD = Group(AXES)


class Collective(NamedTuple):
    op: str
    group: Group
    bytes: int  # The whole buffer on one rank, as nccl-tests counts it.


def wire_op(op: str, device_type: str) -> str:
    """The collective that carries `op`. gloo's reduce-scatter is slower than its all-reduce."""
    return "alltoall" if op == "reduce_scatter" and device_type == "cpu" else op


def _done() -> None:
    pass


class Link:
    """One rank's end of a group. Each collective starts at once and returns its wait."""

    def __init__(self, members: tuple[int, ...], rank: int, group: Any) -> None:
        self.members, self.size, self.index = members, len(members), members.index(rank)
        self._group = group
        # torch numbers a group's members by rank; a rank mapping may order ours otherwise.
        by_rank = sorted(range(self.size), key=members.__getitem__)
        self._by_rank = by_rank if by_rank != list(range(self.size)) else None

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Wait:
        assert tensor.is_contiguous(), "gloo silently reduces the wrong elements otherwise"
        if self.size == 1 or not tensor.numel():
            return _done
        return dist.all_reduce(tensor, op, self._group, async_op=True).wait

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.size > 1 and tensor.numel():
            dist.broadcast(tensor, self.members[source], self._group)

    def all_gather(self, whole: Tensor, part: Tensor) -> Wait:
        """`part` may be this rank's slice of `whole`."""
        if not whole.numel():
            return _done
        if self._by_rank is None:
            return all_gather_single(whole.view(-1), part.view(-1), self._group, async_op=True).wait
        rows = torch.empty_like(whole).view(self.size, -1)
        all_gather_single(rows.view(-1), part.view(-1), self._group)
        whole.view(self.size, -1)[self._by_rank] = rows
        return _done

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> Wait:
        """`part` may be this rank's slice of `whole`."""
        if not whole.numel():
            return _done
        rows = whole.view(self.size, -1)
        rows = rows if self._by_rank is None else rows[self._by_rank]
        if wire_op("reduce_scatter", "cuda" if whole.is_cuda else "cpu") == "reduce_scatter":
            work = reduce_scatter_single(
                part.view(-1), rows.view(-1), group=self._group, async_op=True
            )
            return work.wait
        received = torch.empty_like(rows)
        work = dist.all_to_all_single(received, rows, group=self._group, async_op=True)

        def wait() -> None:
            work.wait()
            total = torch.add(received[0], received[1], out=part.view(-1))
            for row in received[2:]:
                total += row

        return wait

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        order = self._by_rank
        if order is not None:
            parts = rows.split(sent)
            rows = torch.cat([parts[index] for index in order])
            sent, received = [sent[i] for i in order], [received[i] for i in order]
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(result, rows.contiguous(), received, sent, self._group)
        if order is None:
            return result
        parts = result.split(received)
        return torch.cat([parts[order.index(index)] for index in range(self.size)])

    def send(self, tensor: Tensor, index: int) -> Wait:
        work = dist.isend(tensor, self.members[index], self._group) if tensor.numel() else None
        return (lambda: (work.wait(), tensor)) if work else _done

    def receive(self, tensor: Tensor, index: int) -> Wait:
        work = dist.irecv(tensor, self.members[index], self._group) if tensor.numel() else None
        return work.wait if work else _done


# Newer torch renames these two, and warns about the old names.
def all_gather_single(*args: Any, **kwargs: Any) -> Any:
    return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(*args, **kwargs)


def reduce_scatter_single(*args: Any, **kwargs: Any) -> Any:
    return getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(*args, **kwargs)


# Process groups are costly and never freed, so all Engines of a process share them.
_GROUPS: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _process_group(ranks: tuple[int, ...], backend: str | None = None) -> Any:
    if len(ranks) == dist.get_world_size() and backend is None:
        return None
    made = _GROUPS.setdefault(dist.group.WORLD, {})
    if (ranks, backend) not in made:
        made[ranks, backend] = dist.new_group(list(ranks), group_timeout(), backend)
    return made[ranks, backend]


def host_link() -> Link:
    """All ranks, for small tensors on the host, so that checks never stall a GPU."""
    ranks = tuple(range(dist.get_world_size()))
    on_host = len(ranks) == 1 or dist.get_backend() in ("gloo", "fake")
    return Link(ranks, dist.get_rank(), _process_group(ranks, None if on_host else "gloo"))


class Communicator:
    def __init__(self, mesh: ProcessMesh) -> None:
        self.mesh, self.rank = mesh, dist.get_rank()
        self.coordinates = mesh.coordinates(self.rank)
        self._links: dict[Group, Link] = {}
        self._created: set[Group] = set()
        self.create([WORLD, *(Group((axis,)) for axis in AXES)])

    def create(self, groups: Iterable[Group]) -> None:
        """Every rank must call this with the same groups, in the same order."""
        for group in groups:
            if group in self._created:
                continue
            self._created.add(group)
            if group.ranks(self.mesh) == 1:
                self._links[group] = Link((self.rank,), self.rank, None)
                continue
            mine = group.members(self.mesh, self.rank)
            # A fake group has no peers that would need the other groups too.
            ranks = [self.rank] if dist.get_backend() == "fake" else range(self.mesh.world_size)
            covered: set[int] = set()
            for rank in ranks:
                if rank not in covered:
                    members = group.members(self.mesh, rank)
                    covered.update(members)
                    made = _process_group(tuple(sorted(members)))
                    if members == mine and self.rank in mine:
                        self._links[group] = Link(mine, self.rank, made)

    def __getitem__(self, group: Group | str) -> Link:
        return self._links[Group((group,)) if isinstance(group, str) else group]
