"""One rank's part in a calibration: run every microbenchmark, and pool the results."""

import itertools
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from autopar.costmodel.calibration import bench_collectives as comm
from autopar.costmodel.calibration import bench_kernels
from autopar.costmodel.calibration.bench_host import time_host_link
from autopar.costmodel.calibration.bench_waiting import WaitingTrace
from autopar.costmodel.calibration.machine import Seat, own_address, this_seat
from autopar.costmodel.calibration.timing import Timer, host_clock
from autopar.costmodel.hardware.links import OPS
from autopar.costmodel.hardware.measurements import CollectivePoint, KernelPoint, Paging, Waiting
from autopar.ir.ops.attention_kernels import has_fast_cudnn
from autopar.progress import progress_bar
from autopar.runtime.ranks.process import start_process_group

T = TypeVar("T")
_COLLECTIVES_BUDGET_S = {"cpu": 6.0, "cuda": 30.0}
# A shared host is disturbed for seconds at a time, so samples taken back to back are not enough.
_SWEEPS = {"cpu": 3, "cuda": 1}
_WAITING_SPELL_S = 1.5
_SIZES = {
    "cpu": [1 << power for power in (8, 13, 16, 18, 20, 22, 24, 26)],
    "cuda": [1 << power for power in (10, 14, 17, 19, 20, 21, 22, 23, 24, 25, 26, 28, 30)],
}


@dataclass
class Report:
    """What one rank found. Only ranks that had cores to themselves time kernels."""

    seat: Seat
    addr: str
    kernels: list[KernelPoint] = field(default_factory=list)
    launch_s: float = 0.0
    paging: Paging | None = None
    host_link: tuple[float, float] = (1e10, 1e-5)  # Its rate, and its latency.
    reserve_bytes: int = 0
    communicator_bytes: int = 0
    attention_kernel: str = "flash"
    attention_slowdowns: dict[str, float] = field(default_factory=dict)
    # Wall time over this rank's own CPU time, while it timed kernels.
    contention: float = 1.0
    skipped: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Survey:
    device_type: str
    reports: list[Report]
    collectives: list[CollectivePoint]
    overlap: float
    waiting: Waiting | None


@dataclass(frozen=True)
class Seating:
    """Equal groups that are timed at once, as they would run in training."""

    groups: tuple[tuple[int, ...], ...]
    nodes: int = 1
    sharing: int = 1


def nodes_of(seats: Sequence[Seat]) -> list[tuple[int, ...]]:
    nodes = defaultdict(list)
    for rank, seat in enumerate(seats):
        nodes[seat.node].append(rank)
    return [tuple(ranks) for ranks in nodes.values()]


def sharers(seats: Sequence[Seat], rank: int) -> tuple[list[int], int]:
    """The ranks on `rank`'s machine, and how many cores they have between them."""
    ranks = [other for other, seat in enumerate(seats) if seat.machine == seats[rank].machine]
    return ranks, len(frozenset().union(*(seats[other].cores for other in ranks)))


def layouts(nodes: Sequence[tuple[int, ...]]) -> list[Seating]:
    found = []
    widest, width = max(map(len, nodes)), min(map(len, nodes))
    for size in sorted({size for size in (2, 4, 8, widest) if 2 <= size <= widest}):
        spans = [node[i : i + size] for node in nodes for i in range(0, len(node) - size + 1, size)]
        found.append(Seating(tuple(spans)))
    for count in sorted({2, len(nodes)}) if len(nodes) > 1 else ():
        rails = tuple(tuple(node[i] for node in nodes[:count]) for i in range(width))
        if count == 2:
            found.append(Seating(rails[:1], count))  # Against the next, this counts the NICs.
        found.append(Seating(rails, count, width))
        found.append(Seating((tuple(rank for node in nodes[:count] for rank in node),), count))
    return list(dict.fromkeys(found))


def _from_all(value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def survey(effort: float, progress: bool) -> Survey:
    """Call on every rank. `effort` scales the time budgets."""
    device = start_process_group()
    rank, threads = dist.get_rank(), torch.get_num_threads()
    report = Report(this_seat(device), own_address())
    seats = _from_all(report.seat)
    neighbours, cores = sharers(seats, rank)
    # Ranks beyond the cores sit the kernels out; their slowdown is added as a factor.
    active = device.type == "cuda" or neighbours.index(rank) < cores
    if progress and rank == 0:
        print(f"calibrating {len(seats)} devices...", file=sys.stderr, flush=True)
    plans = layouts(nodes_of(seats))
    collectives: list[CollectivePoint] = []
    overlap = 0.0
    sweeps = max(int(_SWEEPS[device.type] * min(effort, 1)), 1)
    generators = [device] if device.type == "cuda" else []
    try:
        if device.type == "cpu":
            torch.set_num_threads(max(1, cores // len(neighbours)))
        with (
            progress_bar("calibrating", progress and rank == 0, live=False) as show,
            torch.random.fork_rng(generators),
            torch.enable_grad(),
        ):
            trace = WaitingTrace(device, effort * _WAITING_SPELL_S)

            def spell(number: int) -> None:
                """The ranks leave the trace together, and so contend for memory as in a step."""
                trace.extend()
                for cases in bench_kernels.streaming_families(device):
                    if active and number < sweeps:
                        how = (Timer(device), effort, report.skipped)
                        report.kernels += bench_kernels.measure(cases, *how)

            spell(0)
            if active:
                _time_kernels(report, device, effort, show)
            spell(1)
            report.host_link = time_host_link(device, effort)
            report.reserve_bytes = _outside_bytes(device)
            budget_s = effort * _COLLECTIVES_BUDGET_S[device.type] / max(len(plans), 2) / len(OPS)
            for index, layout in enumerate(plans):
                show(f"collectives on {len(layout.groups[0])}", 0.6 + 0.4 * index / len(plans))
                before = _outside_bytes(device)
                with comm.joined(layout.groups, device) as member:
                    collectives += _time_ops(layout, member, budget_s, sweeps, report.skipped)
                    taken = _outside_bytes(device) - before
                    report.communicator_bytes = max(report.communicator_bytes, taken)
            if plans:
                show("overlap", 1.0)
                overlap = _time_overlap(collectives, device, effort)
            spell(2)
    finally:
        torch.set_num_threads(threads)
    return Survey(device.type, _from_all(report), collectives, overlap, trace.waiting())


def _time_kernels(
    report: Report, device: torch.device, effort: float, show: Callable[[str, float], None]
) -> None:
    timer, families = Timer(device), list(bench_kernels.families(device))
    total_s, done_s = sum(budget_s for _, budget_s, _ in families), 0.0
    clock = host_clock() if device.type == "cpu" else time.perf_counter
    wall_began, own_began = time.perf_counter(), clock()
    points = []
    for name, budget_s, cases in families:
        show(name, 0.6 * done_s / total_s)
        points += bench_kernels.measure(cases(), timer, budget_s * effort, report.skipped)
        done_s += budget_s
    drifts = zip(points, timer.drift())
    report.kernels += [replace(point, seconds=point.seconds / drift) for point, drift in drifts]
    if device.type == "cuda":
        report.attention_kernel = "cudnn" if has_fast_cudnn(device) else "flash"
        report.attention_slowdowns = bench_kernels.attention_slowdowns(timer, effort)
    else:
        report.paging = bench_kernels.paging(timer, effort)
    report.launch_s = bench_kernels.launch_s(device)
    report.contention = (time.perf_counter() - wall_began) / (clock() - own_began)


def _time_ops(
    layout: Seating, member: comm.Member, budget_s: float, sweeps: int, skipped: list[str]
) -> list[CollectivePoint]:
    """Each op and size in its middle sweep: a step meets the usual noise too, but no burst."""
    sizes, found = _SIZES[member.device.type], []
    share_s = budget_s / len(sizes) / 2 / sweeps
    for sweep, op in itertools.product(range(sweeps), OPS):
        wanted = sizes[:-1] if sweep else sizes  # The largest takes longer than all the others.
        found += _time_op(op, layout, member, wanted, budget_s, share_s, skipped)
    swept = defaultdict(list)
    for point in sorted(found, key=lambda point: (OPS.index(point.op), point.bytes)):
        swept[point.op, point.bytes].append(point)
    usual = [
        replace(same[0], seconds=statistics.median_low(point.seconds for point in same))
        for same in swept.values()
    ]
    return [  # A size that came out slower than a larger one was disturbed.
        replace(p, seconds=min(q.seconds for q in usual if q.op == p.op and q.bytes >= p.bytes))
        for p in usual
    ]


def _time_op(
    op: str,
    layout: Seating,
    member: comm.Member,
    sizes: Sequence[int],
    budget_s: float,
    share_s: float,
    skipped: list[str],
) -> list[CollectivePoint]:
    """Growing sizes, each sampled for `share_s`, until the next would overrun the budget."""
    if op == "sendrecv" and member.size > 2:
        return []  # Training sends between pairs.
    points: list[CollectivePoint] = []
    for size in sizes:
        nbytes = comm.whole_bytes(op, size, member.size)
        if len(points) >= 2:
            # Only the part above the latency grows. These times are the same on all ranks.
            growing_s = points[-1].seconds - min(point.seconds for point in points)
            allowed_s = budget_s / (4 if size > 1 << 22 else 1)
            if growing_s * nbytes / points[-1].bytes > allowed_s:
                break
        if (call := comm.prepared(op, nbytes, member)) is None:
            skipped.append(f"{op} of {nbytes} bytes")
            break
        seconds, spread = comm.time_collective(call, member.device, share_s)
        points.append(
            CollectivePoint(op, member.size, nbytes, seconds, layout.nodes, layout.sharing, spread)
        )
    return points


def _time_overlap(points: Sequence[CollectivePoint], device: torch.device, effort: float) -> float:
    world = dist.get_world_size()
    reduces = [p for p in points if p.op == "allreduce" and p.ranks == world]
    nbytes = max((p.bytes for p in reduces if p.seconds < 0.03 * effort), default=1 << 16)
    member = comm.Member(dist.group.WORLD, tuple(range(world)), world, device)
    return comm.measure_overlap(member, min(nbytes, 1 << 27), repeats=9 if effort >= 1 else 3)


def _outside_bytes(device: torch.device) -> int:
    """Device memory that torch's allocator does not hold: the context and NCCL's buffers."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return max(total - free - torch.cuda.memory_reserved(device), 0)
