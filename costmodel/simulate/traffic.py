"""The time of a mesh's collectives, once its groups are placed on a cluster's nodes."""

import functools

from autopar.costmodel.hardware.cluster import Cluster
from autopar.ir.mesh import ProcessMesh
from autopar.runtime.lower.groups import Collective, Group, wire_op


class Traffic:
    def __init__(self, cluster: Cluster, mesh: ProcessMesh) -> None:
        self.cluster, self.mesh = cluster, mesh
        self.seconds = functools.cache(self._seconds)
        self.message_s = functools.cache(self._message_s)
        self.placed = functools.cache(self._placed)

    def _placed(self, group: Group) -> tuple[tuple[int, ...], int, int]:
        """The worst placed of the groups: its ranks, how many share a node, and its nodes."""
        cluster, mesh = self.cluster, self.mesh
        ends = {0, min(cluster.devices_per_node, mesh.world_size) - 1}
        ranks = [mesh.ranks[end] if mesh.ranks else end for end in sorted(ends)]
        nodes, members = max(
            (len(cluster.nodes_of(members)), members)
            for members in (group.members(mesh, rank) for rank in ranks)
        )
        return members, max(cluster.devices_per_node * nodes // len(members), 1), nodes

    def _seconds(self, collective: Collective) -> float:
        op, group, size = collective
        if group.ranks(self.mesh) == 1:
            return 0.0
        members, sharing, _ = self.placed(group)
        carrier = wire_op(op, self.cluster.device_type)
        seconds = self.cluster.collective_s(carrier, size, members, sharing)
        if carrier != op:  # The parts that arrive are then summed.
            seconds += (len(members) - 1) * self.cluster.memory_s(3 * size // len(members))
        if op in ("allgather", "reduce_scatter", "alltoall") and self._out_of_order(group):
            seconds += self.cluster.memory_s(2 * size) * (2 if op == "alltoall" else 1)
        return seconds

    def _out_of_order(self, group: Group) -> bool:
        """torch orders a group by rank, so the parts are copied into the mesh's order."""
        members = self.placed(group)[0]
        return list(members) != sorted(members)

    def _message_s(self, stages: tuple[int, int], size: int) -> float:
        """Between two stages, while their neighbours on the node send too."""
        pair = tuple(self.mesh.rank_at({"pp": stage}) for stage in stages)
        senders = min(self.mesh.stride("pp"), self.cluster.devices_per_node)
        return self.cluster.collective_s("sendrecv", size, pair, senders) if size else 0.0


@functools.lru_cache(maxsize=512)
def traffic_of(cluster: Cluster, mesh: ProcessMesh) -> Traffic:
    return Traffic(cluster, mesh)
