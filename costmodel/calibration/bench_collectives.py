"""Microbenchmarks of collectives. Every rank of the job calls each function here, in one order.

Any choice that rests on a time or on free memory is agreed over all ranks first; otherwise
they would make different calls, and hang.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from autopar.costmodel.calibration.timing import (
    Timed,
    busy_matrix,
    is_out_of_memory,
    summarise,
    synchronize,
)
from autopar.runtime.ranks.links import all_gather_single, reduce_scatter_single
from autopar.runtime.ranks.process_groups import split_world

Groups = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Member:
    """This rank's place in one of several disjoint groups; `group` is None if it is in none."""

    group: dist.ProcessGroup | None
    ranks: tuple[int, ...]
    size: int
    device: torch.device


@contextmanager
def joined(groups: Groups, device: torch.device) -> Iterator[Member]:
    mine = next((ranks for ranks in groups if dist.get_rank() in ranks), ())
    made = split_world(groups)
    member = Member(made if mine else None, tuple(sorted(mine)), len(mine or groups[0]), device)
    if member.group is not None:
        # NCCL needs all members in a group's first call, which a batch of sends may not have.
        dist.all_reduce(torch.zeros(1, device=device), group=member.group)
        synchronize(device)
    yield member
    # Not after a failure: the peers may be stuck in a call, and destroying would wait for them.
    largest([0.0], device)
    if made is not None:
        dist.destroy_process_group(made)


def largest(values: Sequence[float], device: torch.device) -> list[float]:
    """The largest of each value over all ranks. It is a barrier too."""
    synchronize(device)  # Two NCCL communicators must not have work in flight at once.
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    result: list[float] = tensor.tolist()
    return result


def whole_bytes(op: str, nbytes: int, ranks: int) -> int:
    """The nearest size below that the op can split into equal fp32 parts."""
    unit = 4 * ranks if op in ("allgather", "reduce_scatter", "alltoall") else 4
    return max(nbytes // unit, 1) * unit


def _prepare(op: str, nbytes: int, member: Member) -> Timed:
    group, ranks = member.group, member.ranks
    if group is None:
        return lambda: None
    whole = torch.zeros(nbytes // 4, device=member.device)  # Zeros stay finite when summed.
    if op == "allreduce":
        return lambda: dist.all_reduce(whole, group=group)
    if op == "reduce":
        return lambda: dist.reduce(whole, ranks[0], group=group)
    if op == "broadcast":
        return lambda: dist.broadcast(whole, ranks[0], group=group)
    if op in ("allgather", "reduce_scatter"):
        part = torch.zeros(len(whole) // len(ranks), device=member.device)
        if op == "allgather":
            return lambda: all_gather_single(whole, part, group=group)
        return lambda: reduce_scatter_single(part, whole, group=group)
    received = torch.zeros_like(whole)
    if op == "alltoall":
        return lambda: dist.all_to_all_single(received, whole, group=group)
    index = ranks.index(dist.get_rank())
    pair = [
        dist.P2POp(dist.isend, whole, ranks[(index + 1) % len(ranks)], group),
        dist.P2POp(dist.irecv, received, ranks[index - 1], group),
    ]
    return lambda: [work.wait() for work in dist.batch_isend_irecv(pair)]


def prepared(op: str, nbytes: int, member: Member) -> Timed | None:
    """A call that runs the collective once, or None if any rank lacks the memory."""
    call = None
    try:
        call = _prepare(op, nbytes, member)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    return None if largest([call is None], member.device)[0] else call


def mean_s(call: Timed, calls: int, device: torch.device) -> float:
    """This rank's mean over calls made back to back, as nccl-tests times them."""
    synchronize(device)
    began = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize(device)
    return (time.perf_counter() - began) / calls


def time_collective(call: Timed, device: torch.device, budget_s: float) -> tuple[float, float]:
    """The median and spread of the slowest rank's time."""
    call()  # Connects the peers and touches the buffers.
    (once_s,) = largest([mean_s(call, 1, device)], device)
    if once_s > 2 * budget_s:
        return min(once_s, *largest([mean_s(call, 1, device)], device)), 0.0
    affordable = int(budget_s / max(once_s, 1e-6))
    calls = min(max(affordable // 7, 1), 20)
    samples = [mean_s(call, calls, device) for _ in range(min(max(affordable // calls, 3), 7))]
    return summarise(largest(samples, device))


def measure_overlap(member: Member, nbytes: int, repeats: int) -> float:
    """Run an all-reduce beside matmuls that outlast it, and see how much of its time vanishes."""
    device = member.device
    buffer = torch.zeros(whole_bytes("allreduce", nbytes, 1) // 4, device=device)
    on_gpu = device.type == "cuda"
    matrix = busy_matrix(4096, torch.float16, device) if on_gpu else torch.randn(256, 256)

    def timed(matmuls: int, reduce: bool) -> float:
        def run() -> None:
            work = dist.all_reduce(buffer, group=member.group, async_op=True) if reduce else None
            for _ in range(matmuls):
                torch.mm(matrix, matrix)
            if work is not None:
                work.wait()

        largest([0.0], device)
        return largest([mean_s(run, 1, device)], device)[0]

    timed(2, True)
    matmuls = min(int(1.5 * timed(0, True) / (timed(16, False) / 16)) + 1, 5000)
    rounds = [(timed(0, True), timed(matmuls, False), timed(matmuls, True)) for _ in range(repeats)]
    reduce_s, compute_s, both_s = map(min, zip(*rounds))  # The least disturbed of each.
    return min(max((reduce_s + compute_s - both_s) / min(reduce_s, compute_s), 0.0), 1.0)
