"""A health check: time one collective on each of a mesh's groups, against thresholds."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from autopar.costmodel.calibration import bench_collectives as comm
from autopar.costmodel.calibration.calibrate import in_job, rank_count
from autopar.costmodel.hardware.links import OPS, bus_factor
from autopar.errors import AutoparError, did_you_mean
from autopar.ir.mesh import ProcessMesh, parse_degrees
from autopar.runtime.ranks.launch import run_ranks
from autopar.runtime.ranks.process import start_process_group

DEFAULT_SIZES = tuple(1 << power for power in range(20, 31))
MAX_BYTES = 1 << 36
# The axes whose groups run each op in training; the first choice that the mesh has is taken.
_REPLICAS = (("dp",), ("sep", "ep"))
_AXES = dict.fromkeys(("allreduce", "reduce", "broadcast"), _REPLICAS) | {
    "allgather": (("tp",),),
    "reduce_scatter": (("tp",),),
    "alltoall": (("ep",), ("sep",)),
    "sendrecv": (("pp",),),
}


class SlowCollectiveWarning(RuntimeWarning):
    """A group took longer than its threshold."""


@dataclass(frozen=True)
class PerfResult:
    op: str
    axis: str
    ranks: tuple[int, ...]
    bytes: int
    seconds: float
    max_seconds: float | None

    @property
    def algorithm_bytes_per_s(self) -> float:
        return self.bytes / self.seconds

    @property
    def bus_bytes_per_s(self) -> float:
        return self.algorithm_bytes_per_s * bus_factor(self.op, len(self.ranks))

    @property
    def ok(self) -> bool:
        return self.max_seconds is None or self.seconds <= self.max_seconds

    def __str__(self) -> str:
        over = "" if self.ok else f", over the limit of {self.max_seconds:g} s"
        return (
            f"{self.op} of {self.bytes} bytes on the {self.axis} group of ranks "
            f"{list(self.ranks)} took {self.seconds:.3g} s{over}"
        )


def collective_perf(
    comm_type: str,
    round: int = 50,
    size_and_time: Mapping[int, float | None] | None = None,
    mesh: str | Mapping[str, int] | ProcessMesh | None = None,
    devices: int | None = None,
) -> list[PerfResult]:
    """The mean time of `round` calls, after a warm-up, for each size and each group.

    `size_and_time` maps bytes to the most seconds allowed (None or -1 for no limit); a slower
    group gets a SlowCollectiveWarning. With no sizes it scans 1 MiB to 1 GiB. With no mesh all
    ranks are one group. Under torchrun every rank must call it; otherwise it starts its own.
    """
    results = measure(comm_type, round, size_and_time, mesh, devices)
    if not in_job() or dist.get_rank() == 0:
        for result in results:
            if not result.ok:
                warnings.warn(str(result), SlowCollectiveWarning, stacklevel=2)
    return results


def measure(
    comm_type: str,
    rounds: int,
    size_and_time: Mapping[int, float | None] | None,
    mesh: str | Mapping[str, int] | ProcessMesh | None,
    devices: int | None,
) -> list[PerfResult]:
    spelt = str(comm_type).lower().replace("_", "").replace("-", "")
    op = next((op for op in OPS if op.replace("_", "") == spelt), None)
    if op is None:
        raise AutoparError(
            f"unknown collective {comm_type!r}.{did_you_mean(str(comm_type), OPS)} "
            f"Use one of {', '.join(OPS)}."
        )
    if not isinstance(rounds, int) or rounds < 1:
        raise AutoparError(f"the number of rounds must be 1 or more, not {rounds!r}.")
    limits = _limits(size_and_time)
    axis, groups = _groups(op, mesh, devices)
    if in_job():
        return _on_rank(op, rounds, limits, axis, groups)
    return run_ranks(_on_rank, sum(map(len, groups)), op, rounds, limits, axis, groups)[0]


def _limits(size_and_time: Mapping[int, float | None] | None) -> dict[int, float | None]:
    limits: dict[int, float | None] = {}
    for size, limit in (size_and_time or dict.fromkeys(DEFAULT_SIZES)).items():
        if not isinstance(size, int) or not 4 <= size <= MAX_BYTES:
            raise AutoparError(f"a size must be from 4 bytes to 64 GiB, not {size!r}.")
        if limit not in (None, -1) and not (
            isinstance(limit, int | float) and 0 <= limit < math.inf
        ):
            raise AutoparError(f"the limit for {size} bytes must be in seconds, not {limit!r}.")
        limits[size] = None if limit == -1 else limit
    return limits


def _groups(
    op: str, mesh: str | Mapping[str, int] | ProcessMesh | None, devices: int | None
) -> tuple[str, list[tuple[int, ...]]]:
    if not mesh:
        if (world := rank_count(devices)) < 2:
            raise AutoparError("a collective needs 2 ranks or more. Add --devices 2.")
        return "whole", [tuple(range(world))]
    if not isinstance(mesh, ProcessMesh):
        degrees: dict[str, Any] = parse_degrees(mesh)
        mesh = ProcessMesh(**degrees)
    world = rank_count(devices if devices is not None or in_job() else mesh.world_size)
    if world != mesh.world_size:
        raise AutoparError(
            f"the mesh {mesh} has {mesh.world_size} ranks, but there are {world}. Make them equal."
        )
    for axes in _AXES[op]:
        if mesh.size(axes) > 1:
            return "+".join(axis for axis in axes if mesh[axis] > 1), mesh.groups(axes)
    axis = _AXES[op][0][0]
    raise AutoparError(
        f"{op} is checked on {axis} groups, and the mesh {mesh} has none. "
        f"Give {axis}=2 or more, or no mesh to check all ranks as one group."
    )


def _on_rank(
    op: str,
    rounds: int,
    limits: Mapping[int, float | None],
    axis: str,
    groups: Sequence[tuple[int, ...]],
) -> list[PerfResult]:
    device, results = start_process_group(), []
    with comm.joined(groups, device) as member:  # All groups at once, as in training.
        for size, limit in sorted(limits.items()):
            nbytes = comm.whole_bytes(op, size, member.size)
            if (call := comm.prepared(op, nbytes, member)) is None:
                raise AutoparError(f"{op} of {size} bytes does not fit in memory. Use less.")
            comm.mean_s(call, min(rounds, 5), device)
            comm.largest([0.0], device)
            own_s = comm.mean_s(call, rounds, device)
            del call  # Free the buffers before the next size is allocated.
            times = comm.largest([own_s * (dist.get_rank() in ranks) for ranks in groups], device)
            results += [PerfResult(op, axis, g, nbytes, t, limit) for g, t in zip(groups, times)]
    return results
