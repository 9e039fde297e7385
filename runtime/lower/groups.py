"""Groups of ranks on a mesh, and collectives as data."""

from collections.abc import Iterable
from typing import NamedTuple

from autopar.ir.mesh import AXES, ProcessMesh


class Group(NamedTuple):
    """Ranks along `axes`: all of them, `size` of them `stride` apart, or those at `only`."""

    axes: tuple[str, ...]
    size: int = 0
    stride: int = 1
    only: tuple[int, ...] = ()
    second: bool = False  # Another communicator of the same ranks.

    def ranks(self, mesh: ProcessMesh) -> int:
        return len(self.only) or self.size or mesh.size(self.axes)

    def members(self, mesh: ProcessMesh, rank: int) -> tuple[int, ...]:
        line = mesh.group(self.axes, rank)
        if self.only:
            return tuple(line[index] for index in self.only)
        if not self.size:
            return line
        return self._around(line, line.index(rank))

    def _around(self, line: tuple[int, ...], at: int) -> tuple[int, ...]:
        first = at - at // self.stride % self.size * self.stride
        return line[first : first + self.size * self.stride : self.stride]

    def all_members(self, mesh: ProcessMesh) -> set[tuple[int, ...]]:
        """Each rank's `members`."""
        lines = mesh.groups(self.axes)
        if self.size:
            firsts = [at for at in range(len(lines[0])) if at // self.stride % self.size == 0]
            return {self._around(line, at) for line in lines for at in firsts}
        return {self.members(mesh, line[0]) if self.only else line for line in lines}

    def plainest(self, mesh: ProcessMesh) -> "Group":
        """Equal for groups that are the same communicator."""
        axes = tuple(axis for axis in self.axes if mesh[axis] > 1)
        if self.ranks(mesh) == mesh.size(axes):
            return Group(tuple(sorted(axes)), second=self.second)
        return self._replace(axes=axes)

    def index(self, mesh: ProcessMesh, rank: int) -> int:  # type: ignore[override]
        coordinates, at = mesh.coordinates(rank), 0
        for axis in self.axes:
            at = at * mesh[axis] + coordinates[axis]
        return self.only.index(at) if self.only else at // self.stride % self.ranks(mesh)

    def __str__(self) -> str:
        return (
            "world" if self == WORLD else "×".join(self.axes) + f"[{self.size}]" * bool(self.size)
        )


WORLD = Group(tuple(AXES))

# NCCL runs a communicator's messages one after another, so each direction has its own.
ONWARDS, BACKWARDS = Group(("pp",)), Group(("pp",), second=True)

MESH_GROUPS = (WORLD, *(Group((axis,)) for axis in AXES), BACKWARDS)


def count_communicators(mesh: ProcessMesh, groups: Iterable[Group] = ()) -> int:
    """For the mesh's own groups and these."""
    return len({group.plainest(mesh) for group in (*MESH_GROUPS, *groups) if group.ranks(mesh) > 1})


class Collective(NamedTuple):
    op: str
    group: Group
    bytes: int  # The whole buffer on one rank, as nccl-tests counts it.


def wire_op(op: str, device_type: str) -> str:
    """The collective that carries `op`. gloo's reduce-scatter is slower than its all-reduce."""
    return "alltoall" if op == "reduce_scatter" and device_type == "cpu" else op
