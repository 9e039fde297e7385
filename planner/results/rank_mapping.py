"""Which rank runs where, and the lines that launch a plan."""

from collections.abc import Sequence
from typing import Any

from autopar.costmodel.hardware.cluster import Cluster
from autopar.ir.graph import derived
from autopar.ir.mesh import ProcessMesh


def rank_mapping(mesh: ProcessMesh, cluster: Cluster) -> list[dict[str, Any]]:
    """In Paddle's format: on each machine, a position in the mesh and its local device."""
    return _mapping(cluster, mesh.ranks or range(mesh.world_size))


@derived
def _mapping(cluster: Cluster, ranks: Sequence[int]) -> list[dict[str, Any]]:
    position = {rank: at for at, rank in enumerate(ranks)}
    return [
        {
            "hostname": host.hostname,
            "addr": host.addr,
            "port": host.port,
            "ranks": {str(position[rank]): [device] for device, rank in enumerate(host.ranks)},
        }
        for host in cluster.hosts
    ]
