"""Which rank runs where, and the lines that launch a plan."""

import itertools
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from autopar.costmodel.cluster import Cluster
from autopar.ir.mesh import ProcessMesh


def placements(mesh: ProcessMesh, cluster: Cluster) -> Iterator[ProcessMesh]:
    """The mesh with its axes nested in each other order. Inner axes get the faster links."""
    used = [axis for axis in mesh.order if mesh[axis] > 1]
    if cluster.nodes > 1 or cluster.topology is not None:
        for order in itertools.islice(itertools.permutations(used), 1, None):
            yield replace(mesh, order=(*(axis for axis in mesh.order if axis not in used), *order))


def rank_mapping(mesh: ProcessMesh, cluster: Cluster) -> list[dict[str, Any]]:
    """In Paddle's format: on each machine, a position in the mesh and its local device."""
    position = {rank: at for at, rank in enumerate(mesh.ranks or range(mesh.world_size))}
    return [
        {
            "hostname": host.hostname,
            "addr": host.addr,
            "port": host.port,
            "ranks": {str(position[rank]): [device] for device, rank in enumerate(host.ranks)},
        }
        for host in cluster.hosts
    ]


def launch_lines(mapping: list[dict[str, Any]], model: str, context: str) -> list[str]:
    """One line for one machine; for several, torchrun's line for the first, second and last."""
    run = f"run {model} --context {shlex.quote(context)}"
    if len(mapping) == 1:
        return [f"autopar {run}"]
    master = f"--master-addr {shlex.quote(mapping[0]['addr'])} --master-port {mapping[0]['port']}"
    return [
        f"torchrun --nnodes {len(mapping)} --node-rank {node} "
        f"--nproc-per-node {len(mapping[node]['ranks'])} {master} -m autopar {run}"
        for node in sorted({0, 1, len(mapping) - 1})
    ]
