"""The time of a mesh's collectives, once its groups are placed on a cluster's nodes."""

import functools
from typing import Any, NamedTuple

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.hardware.links import Spread
from autopar.ir.graph import derived
from autopar.ir.mesh import ProcessMesh
from autopar.runtime.lower.groups import Collective, Group, wire_op


class Placed(NamedTuple):
    """The worst placed of a mesh's groups along some axes."""

    spread: Spread
    in_order: bool  # torch orders a group by rank; else the parts are copied into the mesh's order.


@derived
def _known_places(cluster: Cluster, ranks: tuple[int, ...]) -> dict[Any, Placed]:
    return {}


class Traffic:
    def __init__(self, cluster: Cluster, mesh: ProcessMesh) -> None:
        self.cluster, self.mesh = cluster, mesh
        self._places = _known_places(cluster, mesh.ranks)

    @derived
    def placed(self, group: Group) -> Placed:
        cluster, mesh = self.cluster, self.mesh
        # Meshes share it where the group's positions are the same. Nested axes count as one.
        runs: list[tuple[int, int]] = []
        for axis in (axis for axis in group.axes if mesh[axis] > 1):
            stride, size = mesh.stride(axis), mesh[axis]
            outer = runs.pop()[1] if runs and runs[-1][0] == stride * size else 1
            runs.append((stride, outer * size))
        last = min(cluster.devices_per_domain, mesh.world_size) - 1
        key = (*runs, group[1:], last)
        if key not in self._places:
            ranks = [mesh.ranks[end] if mesh.ranks else end for end in sorted({0, last})]
            nodes, members = max(
                (len(cluster.domains_of(members)), members)
                for members in (group.members(mesh, rank) for rank in ranks)
            )
            sharing = max(cluster.devices_per_domain * nodes // len(members), 1)
            in_order = list(members) == sorted(members)
            self._places[key] = Placed(cluster.spread(members, sharing), in_order)
        return self._places[key]

    @derived
    def seconds(self, collective: Collective) -> float:
        op, group, size = collective
        spread, in_order = self.placed(group)
        if spread.ranks == 1:
            return 0.0
        carrier = wire_op(op, self.cluster.device_type)
        seconds = self.cluster.spread_s(carrier, size, spread)
        if carrier != op:  # The parts that arrive are then summed.
            seconds += (spread.ranks - 1) * self.cluster.memory_s(3 * size // spread.ranks)
        if op in ("allgather", "reduce_scatter", "alltoall") and not in_order:
            seconds += self.cluster.memory_s(2 * size) * (2 if op == "alltoall" else 1)
        return seconds

    @derived
    def message_s(self, stages: tuple[int, int], size: int) -> float:
        """Between two stages, while their neighbours on the node send too."""
        pair = tuple(self.mesh.rank_at({"pp": stage}) for stage in stages)
        senders = min(self.mesh.stride("pp"), self.cluster.devices_per_domain)
        return self.cluster.collective_s("sendrecv", size, pair, senders) if size else 0.0


@functools.lru_cache(maxsize=4096)
def traffic_of(cluster: Cluster, mesh: ProcessMesh) -> Traffic:
    return Traffic(cluster, mesh)
