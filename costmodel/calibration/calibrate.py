"""Calibration: a profile of the devices at hand, from microbenchmarks, cached per machine."""

import contextlib
import hashlib
import math
import os
import socket
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from autopar.costmodel.calibration.bench_compiled import time_compiler
from autopar.costmodel.calibration.fitting import fit_links, fit_roofline
from autopar.costmodel.calibration.machine import cpu_model, host_memory_bytes, this_seat
from autopar.costmodel.calibration.survey import Report, Survey, nodes_of, sharers, survey
from autopar.costmodel.hardware.cluster import DEFAULT_PORT, Cluster, Host
from autopar.costmodel.hardware.device import DTYPE_BYTES, Device, mixed_warning
from autopar.costmodel.hardware.links import HostMemory, Network, NodeLink
from autopar.costmodel.hardware.measurements import CollectivePoint, KernelPoint, Paging
from autopar.costmodel.profile_format import read_profile
from autopar.errors import AutoparError
from autopar.files import cache_dir
from autopar.runtime.ranks.agreement import from_rank_zero
from autopar.runtime.ranks.launch import run_ranks
from autopar.runtime.ranks.process import (
    available_cores,
    start_process_group,
    under_launcher,
    usable_gpus,
)

MAX_CPU_RANKS = 64
_BENCHMARKS_VERSION = 5  # Raise it when a microbenchmark changes, so that caches are not reused.


def in_job() -> bool:
    """Whether this process is one rank of several, all of which make the same calls."""
    return under_launcher() or (dist.is_initialized() and dist.get_world_size() > 1)


def rank_count(devices: int | None) -> int:
    """How many ranks to measure on: the job's, or those asked for, or this machine's default."""
    if in_job():
        start_process_group()
        world = int(dist.get_world_size())
        if devices not in (None, world):
            raise AutoparError(
                f"{devices} devices were asked for, but the job has {world} ranks. "
                "Make them equal, or run without torchrun."
            )
        return world
    gpus = usable_gpus()
    if devices is None:
        return gpus or min(available_cores(), 8)
    if not 1 <= devices <= (gpus or MAX_CPU_RANKS):
        limit = f"has {gpus} GPU(s)" if gpus else f"can measure 1 to {MAX_CPU_RANKS} CPU ranks"
        raise AutoparError(
            f"{devices} devices were asked for, but this machine {limit}. "
            "To plan for other hardware, name a cluster, as in --cluster 64xh100."
        )
    return devices


def calibrate(
    devices: int | None = None, effort: float = 1.0, progress: bool = True, compiles: bool = True
) -> Cluster:
    """Measure this machine, or under torchrun the whole job, where every rank must call it.

    `effort` scales the time spent; below 1 the larger shapes are left out. So is the compiler
    then, or unless it `compiles`.
    """
    world, compiles = rank_count(devices), compiles and effort >= 1
    if in_job():
        cluster = build_profile(survey(effort, progress))
        found = from_rank_zero(lambda: time_compiler(cluster)) if compiles else None
    else:
        cluster = build_profile(run_ranks(survey, world, effort, progress)[0])
        ranks = 1 if usable_gpus() else min(world, available_cores())  # CPU ranks share memory.
        found = run_ranks(time_compiler, ranks, cluster)[0] if compiles else None
    return replace(cluster, compiler=found)


def cache_path(devices: int) -> Path:
    gpus = usable_gpus()
    parts = (
        _BENCHMARKS_VERSION,
        torch.__version__,
        socket.gethostname(),
        cpu_model(),
        available_cores(),
        host_memory_bytes() >> 30,
        gpus and (gpus, os.environ.get("CUDA_VISIBLE_DEVICES")),
        sorted(item for item in os.environ.items() if item[0].startswith("NCCL_P2P")),
    )
    digest = hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    return cache_dir() / "clusters" / f"{digest}-{devices}.json"


def remember(cluster: Cluster) -> Path | None:
    """Cache a profile of this machine. One of several nodes is not: their links may change."""
    if cluster.nodes > 1:
        return None
    try:
        cluster.save(path := cache_path(cluster.devices))
    except AutoparError as error:
        print(f"warning: the calibration is not cached: {error}", file=sys.stderr)
        return None
    return path


def local_cluster(devices: int | None = None) -> Cluster:
    world = rank_count(devices)
    cached: Cluster | None = None
    with contextlib.suppress(AutoparError):  # Missing or damaged: measure again.
        cached = read_profile(cache_path(world))
    if in_job():
        cached = _agreed(cached)
    if cached is not None and cached.devices == world:
        return cached
    # On a CPU the compiler would double a first use's wait, for a gain of a few percent.
    cluster = calibrate(world, compiles=usable_gpus() > 0)
    if not in_job() or dist.get_rank() == 0:
        remember(cluster)
    return cluster


def is_this_machine(cluster: Cluster) -> bool:
    """Whether it is this machine's cached profile, with whatever timed ops and host memory."""
    if cluster.basis == "measured":
        with contextlib.suppress(AutoparError):
            cached = read_profile(cache_path(cluster.devices))
            return (cached.device, cached.kernels) == (cluster.device, cluster.kernels)
    return False


def _agreed(cached: Cluster | None) -> Cluster | None:
    """Rank 0's cached profile, if the whole job is on its node."""
    found: list[Any] = [None] * dist.get_world_size()
    node = this_seat(start_process_group()).node
    dist.all_gather_object(found, (node, cached if dist.get_rank() == 0 else None))
    first: Cluster | None = found[0][1]
    return first if all(entry[0] == node for entry in found) else None


def build_profile(found: Survey) -> Cluster:
    reports, on_cpu = found.reports, found.device_type == "cpu"
    seats = [report.seat for report in reports]
    shares = [sharers(seats, rank) for rank in range(len(seats))] if on_cpu else []
    crowding = max([1.0] + [len(ranks) / cores for ranks, cores in shares])
    memories = [seat.memory_bytes for seat in seats]
    if on_cpu:
        memories = [memory // len(ranks) for memory, (ranks, _) in zip(memories, shares)]
    kernels = [replace(p, seconds=p.seconds * crowding) for p in _pooled(reports)]
    device = _device(found, kernels, min(memories), crowding)
    hosts = tuple(
        Host(seats[ranks[0]].hostname, reports[ranks[0]].addr, DEFAULT_PORT, ranks)
        for ranks in nodes_of(seats)
    )
    rate, latency_s = (1e9, 5e-5) if on_cpu else (1e11, 1e-6)  # Only where the fit starts.
    cluster = Cluster(
        name=f"{len(seats)} x {device.model}",
        device=device,
        hosts=hosts,
        node_link=NodeLink(rate, latency_s, 5 * latency_s),
        network=Network(rate / 10, _nics(found.collectives), latency_s, 5 * latency_s, latency_s),
        host_memory=_host_memory(reports, max(len(host.ranks) for host in hosts)),
        overlap=round(found.overlap, 3),
        basis="measured",
        kernels=tuple(_rounded(point) for point in kernels),
        collectives=tuple(_rounded(point) for point in found.collectives),
        warnings=_warnings(reports, min(memories), crowding),
        # Ranks that share a core take turns, which their crowding already prices.
        waiting=found.waiting if crowding == 1 else None,
        paging=_paging(reports, crowding),
    )
    return fit_links(cluster)


def _host_memory(reports: Sequence[Report], per_node: int) -> HostMemory:
    """Of the slowest link, and of the machine that has the least for each of its ranks."""
    seats = [report.seat for report in reports]
    ranks_on = Counter(seat.machine for seat in seats)
    share = min(seat.host_memory_bytes // ranks_on[seat.machine] for seat in seats)
    rates, latencies = zip(*(report.host_link for report in reports))
    return HostMemory(float(f"{min(rates):.4g}"), float(f"{max(latencies):.4g}"), share * per_node)


def _paging(reports: Sequence[Report], crowding: float) -> Paging | None:
    if not (found := [report.paging for report in reports if report.paging]):
        return None
    return replace(found[0], bytes_per_s=statistics.median(p.bytes_per_s for p in found) / crowding)


def _rounded(point: Any) -> Any:
    return replace(point, seconds=float(f"{point.seconds:.4g}"), spread=round(point.spread, 3))


def _pooled(reports: Sequence[Report]) -> list[KernelPoint]:
    """For each kernel, the median over devices of one model, and the slowest of the models."""
    found: dict[Any, dict[str, list[KernelPoint]]] = defaultdict(lambda: defaultdict(list))
    for report in reports:
        for point in report.kernels:
            found[point.kind, point.dtype, point.shape][report.seat.model].append(point)
    models = {report.seat.model for report in reports if report.kernels}

    def typical(same: list[KernelPoint]) -> KernelPoint:
        seconds = statistics.median(point.seconds for point in same)
        return replace(same[0], seconds=seconds, spread=statistics.mean(p.spread for p in same))

    return [
        max(map(typical, by_model.values()), key=lambda point: point.seconds)
        for by_model in found.values()
        if len(by_model) == len(models)  # Else the slowest may be the one that left it out.
    ]


def _device(
    found: Survey, kernels: Sequence[KernelPoint], memory_bytes: int, crowding: float
) -> Device:
    def points(kind: str, dtype: str) -> list[KernelPoint]:
        if chosen := [p for p in kernels if p.kind.startswith(kind) and p.dtype == dtype]:
            return chosen
        raise AutoparError(
            f"no {dtype} {kind} benchmark fitted in memory. Stop other jobs on the devices, "
            "and calibrate again."
        )

    def slowdown(kernel: str) -> float:
        return round(
            statistics.median(r.attention_slowdowns.get(kernel, 1) for r in found.reports), 3
        )

    seats = [report.seat for report in found.reports]
    processors = min(seat.processors for seat in seats)
    matmul = {dtype: fit_roofline(points("matmul", dtype), processors) for dtype in DTYPE_BYTES}
    smallest, *_, largest = sorted(points("memory", "fp32") * 2, key=lambda point: point.shape)
    best = {
        dtype: max(2 * math.prod(p.shape) / p.seconds for p in points("matmul", dtype))
        for dtype in DTYPE_BYTES
    }
    return Device(
        type=found.device_type,
        model=" + ".join(sorted({seat.model for seat in seats})),
        memory_bytes=memory_bytes,
        reserve_bytes=max(report.reserve_bytes for report in found.reports),
        launch_s=crowding * max(report.launch_s for report in found.reports),
        memory_bytes_per_s=largest.shape[0] / largest.seconds,
        peak_flops={dtype: max(1.02 * best[dtype], matmul[dtype].flops) for dtype in DTYPE_BYTES},
        matmul=matmul,
        attention={d: fit_roofline(points("attention", d), processors) for d in DTYPE_BYTES},
        processors=processors,
        kernel_overhead_s=smallest.seconds,
        communicator_bytes=max(report.communicator_bytes for report in found.reports),
        attention_kernel=max(report.attention_kernel for report in found.reports),  # cudnn if all.
        flash_slowdown=slowdown("flash"),
        efficient_slowdown=slowdown("efficient"),
    )


def _nics(points: Sequence[CollectivePoint]) -> int:
    """How many pairs of ranks can cross between two nodes before they slow each other."""
    pairs = [p for p in points if p.ranks == p.nodes == 2]
    alone = {(p.op, p.bytes): p.seconds for p in pairs if p.sharing == 1}
    shared = [p for p in pairs if p.sharing > 1 and (p.op, p.bytes) in alone]
    largest = {p.op: p for p in sorted(shared, key=lambda point: point.bytes)}
    counts = [p.sharing * min(alone[p.op, p.bytes] / p.seconds, 1) for p in largest.values()]
    return max(round(statistics.median(counts)), 1) if counts else 1


def _warnings(reports: Sequence[Report], memory_bytes: int, crowding: float) -> tuple[str, ...]:
    warnings = []
    if len(models := {report.seat.model for report in reports}) > 1:
        warnings.append(mixed_warning(list(models), memory_bytes))
    if crowding > 1:
        warnings.append(
            f"{crowding:g} ranks share each core, so each is priced as {crowding:g} times slower."
        )
    if max(report.contention for report in reports) > 1.3:
        warnings.append(
            "other processes were using the cores during calibration, so collectives may be "
            "priced too high. Run `autopar calibrate` again when the machine is idle."
        )
    if skipped := sorted({name for report in reports for name in report.skipped}):
        warnings.append(
            f"{len(skipped)} benchmark(s) ran out of memory, such as {skipped[0]}; "
            "their times are extrapolated."
        )
    return tuple(warnings)
