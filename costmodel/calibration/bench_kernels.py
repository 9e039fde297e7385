"""Microbenchmarks of one device. Nothing here waits for another rank, so each may skip shapes."""

import itertools
import math
import mmap
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from autopar.costmodel.calibration.timing import (
    Timed,
    Timer,
    host_clock,
    is_out_of_memory,
    summarise,
    synchronize,
)
from autopar.costmodel.hardware.device import KernelShape
from autopar.costmodel.hardware.measurements import KernelPoint, Paging
from autopar.ir.ops.attention import attention
from autopar.ir.ops.attention_kernels import KERNELS, has_fast_cudnn
from autopar.ir.ops.cost import DTYPES
from autopar.ir.ops.cpu_product import product
from autopar.runtime.ranks.host_memory import LARGEST_ON_HEAP

_OPTIMIZER_TENSOR = {"cpu": 1 << 20, "cuda": 1 << 24}  # Elements in a typical weight.
_ALIGNMENT = 64  # Elements.


@dataclass(frozen=True)
class Case:
    kind: str
    dtype: str
    shape: KernelShape
    work: float
    prepare: Callable[[], Timed]


class Pool:
    """Hands out a different stretch of memory each time: in a real step, weights are not cached."""

    def __init__(self, nbytes: int, dtype: torch.dtype, device: torch.device) -> None:
        # Of a prime length, so that no two rows are alike.
        block = torch.randn(65521, device=device).mul(0.05).to(dtype)
        self.data = block.repeat(-(-nbytes // block.nbytes))
        self._offset = 0

    def take(self, *shape: int) -> torch.Tensor:
        size = math.prod(shape)
        start = self._offset if self._offset + size <= len(self.data) else 0
        self._offset = start + -(-size // _ALIGNMENT) * _ALIGNMENT
        return self.data[start : start + size].view(shape)

    def cycle(self, rows: int, columns: int) -> Iterator[torch.Tensor]:
        count = max(1, min(64, len(self.data) // (rows * columns)))
        return itertools.cycle([self.take(rows, columns) for _ in range(count)])

    def fresh(self, *shape: int) -> torch.Tensor:
        size = math.prod(shape)
        return self.data[:size].repeat(max(-(-size // len(self.data)), 1))[:size].view(shape)


def matmul_cases(dtype: str, device: torch.device) -> list[Case]:
    """The three products of a linear layer, each in the memory layout that training gives it."""
    if device.type == "cuda":
        tokens, pool_bytes = (16, 256, 1024, 4096, 16384), 1 << 29
        layers = [(128, 128), (768, 768), (512, 4096), (4096, 512), (2048, 2048), (1024, 4096)]
        layers += [(4096, 4096), (4096, 14336), (8192, 8192), (2048, 32768)]
    else:
        tokens, pool_bytes = (8, 32, 128, 512, 4096), 1 << 25
        layers = [(32, 32), (128, 128), (128, 512), (384, 384), (1024, 256), (1024, 1024)]
        layers += [(768, 3072)]
    pool = Pool(pool_bytes, DTYPES[dtype], device)

    def layer(rows: int, inputs: int, outputs: int) -> list[Case]:
        def forward() -> Timed:
            x, weights = pool.fresh(rows, inputs), pool.cycle(outputs, inputs)
            return lambda: product(x, next(weights))

        def input_grad() -> Timed:
            grad, weights = pool.fresh(rows, outputs), pool.cycle(outputs, inputs)
            return lambda: product(grad, next(weights).t())

        def weight_grad() -> Timed:
            grad, x = pool.fresh(rows, outputs).T, pool.fresh(rows, inputs)
            return lambda: torch.mm(grad, x)

        work = (rows + 16) * inputs * outputs  # Few rows still read the whole weight.
        return [
            Case("matmul", dtype, (rows, outputs, inputs, 1), work, forward),
            Case("matmul", dtype, (rows, inputs, outputs, 1), work, input_grad),
            Case("matmul", dtype, (outputs, inputs, rows, 1), work, weight_grad),
        ]

    def batched(m: int, n: int, k: int, batch: int) -> Case:
        def prepare() -> Timed:
            left, right = pool.fresh(batch, m, k), pool.fresh(batch, k, n)
            return lambda: torch.bmm(left, right)

        return Case("matmul", dtype, (m, n, k, batch), m * n * k * batch, prepare)

    lengths = (512, 2048) if device.type == "cuda" else (32, 256)
    cases = [case for rows in tokens for sizes in layers for case in layer(rows, *sizes)]
    return cases + [batched(s, *nk, 32) for s in lengths for nk in ((s, 64), (64, s))]


def attention_cases(dtype: str, device: torch.device, backward: bool) -> list[Case]:
    if device.type == "cuda":
        sizes = [(8, 8, 128), (4, 16, 512), (1, 4, 2048), (2, 32, 2048), (1, 32, 8192)]
        widths = (64, 128)
    else:
        sizes = [(1, 2, 16), (4, 4, 32), (4, 4, 128), (1, 4, 512), (1, 1, 2048)]
        widths = (32, 128)

    def case(batch: int, heads: int, length: int, width: int, causal: bool) -> Case:
        def prepare() -> Timed:
            size, kind = (batch, length, heads, width), DTYPES[dtype]
            q, k, v, grad = (
                torch.randn(size, dtype=kind, device=device).transpose(1, 2) for _ in range(4)
            )
            inputs = [tensor.requires_grad_() for tensor in (q, k, v)]

            def forward() -> torch.Tensor:
                return attention(q, k, v, None, 0.0, causal, None, KERNELS)

            if not backward:
                return forward
            output = forward()
            return lambda: torch.autograd.grad(output, inputs, grad, retain_graph=True)

        shape = (batch, heads, heads, length, length, width, int(causal))
        kind = "attention_backward" if backward else "attention"
        return Case(kind, dtype, shape, batch * heads * length**2 * (width + 32), prepare)

    return [case(*size, w, causal) for size in sizes for w in widths for causal in (True, False)]


def memory_cases(device: torch.device) -> list[Case]:
    def case(elements: int) -> Case:
        def prepare() -> Timed:
            left, right, total = (torch.ones(elements, device=device) for _ in range(3))
            return lambda: torch.add(left, right, out=total)

        return Case("memory", "fp32", (12 * elements,), elements, prepare)

    powers = range(10, 29, 2) if device.type == "cuda" else (8, 12, 14, 16, 18, 20, 21, 22, 23, 24)
    return [case(1 << power) for power in powers]


def paging(timer: Timer, effort: float) -> Paging | None:
    """How much longer a CPU takes to fill a large new tensor than one that it has."""

    def fill_new() -> None:  # Not through the allocator, whose heap may happen to have the room.
        pages = mmap.mmap(-1, LARGEST_ON_HEAP, mmap.MAP_PRIVATE)
        torch.frombuffer(pages, dtype=torch.float32).zero_()

    kept = torch.zeros(LARGEST_ON_HEAP // 4)
    extra_s = timer(fill_new, 0.3 * effort)[0] - timer(kept.zero_, 0.05 * effort)[0]
    return Paging(LARGEST_ON_HEAP, float(f"{kept.nbytes / extra_s:.4g}")) if extra_s > 0 else None


def optimizer_cases(device: torch.device, fused: bool) -> list[Case]:
    def case(elements: int) -> Case:
        def prepare() -> Timed:
            size = min(elements, _OPTIMIZER_TENSOR[device.type])
            values = torch.randn(size, device=device) * 0.02
            weights = [values.clone() for _ in range(elements // size)]
            for weight in weights:
                weight.grad = values * 0.01
            optimizer = torch.optim.AdamW(weights, fused=fused or None)
            if fused:  # It clips as it reads, as in an Engine's update.
                vars(optimizer)["grad_scale"] = torch.ones((), device=device)
            return optimizer.step

        kind = "optimizer_fused" if fused else "optimizer"
        return Case(kind, "fp32", (elements,), elements, prepare)

    powers = (12, 18, 22, 25, 28) if device.type == "cuda" else (10, 14, 17, 20, 23)
    return [case(1 << power) for power in powers]


def attention_slowdowns(timer: Timer, effort: float) -> dict[str, float]:
    """A GPU's other kernels over its fastest, forward and backward, with grouped heads."""
    device, length = timer.device, 4096 if effort >= 1 else 512
    q, k, v = (
        torch.randn(1, heads, length, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
        for heads in (32, 8, 8)
    )

    def seconds(kernels: tuple[str, ...], mask: torch.Tensor | None = None) -> float:
        def call() -> None:
            output = attention(q, k, v, mask, 0.0, False, None, kernels)
            torch.autograd.grad(output, (q, k, v), output)

        return timer(call, 0.2 * effort)[0]

    best_s = seconds(KERNELS)
    return {
        "flash": seconds(("flash",)) / best_s if has_fast_cudnn(device) else 1.0,
        "efficient": seconds(KERNELS, q.new_zeros(1, 1, length, length)) / best_s,
    }


def _planning_s(call: Timed, device: torch.device) -> float:
    """The host's part of a first call, in which cuDNN may plan for a second."""
    began = time.perf_counter()
    call()
    queued = time.perf_counter()
    synchronize(device)
    return min(queued - began, 2.0)


def measure(
    cases: Sequence[Case], timer: Timer, budget_s: float, skipped: list[str]
) -> list[KernelPoint]:
    """Smallest first, leaving out what would overrun the budget at the rate seen so far."""
    points: list[KernelPoint] = []
    clock = time.perf_counter if timer.device.type == "cuda" else host_clock()
    deadline, rates = clock() + budget_s, [0.0]
    for case in sorted(cases, key=lambda case: case.work):
        if len(points) >= 3 and 3 * case.work * min(rates[-3:]) > deadline - clock():
            break
        try:
            call = case.prepare()
            if timer.device.type == "cuda":
                deadline += _planning_s(call, timer.device)
            seconds, spread = timer(call, budget_s / len(cases) / 3)
            del call  # Its tensors make room for the next.
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            skipped.append(f"{case.kind} {case.dtype} {list(case.shape)}")
            continue
        rates.append(seconds / case.work)
        points.append(KernelPoint(case.kind, case.dtype, case.shape, seconds, spread))
    return points


def launch_s(device: torch.device) -> float:
    """The host's time for one eager op, as the mean over a forward and a backward pass."""
    x, ops, samples = torch.ones(8, device=device, requires_grad=True), 100, []
    # On a GPU autograd has a thread of its own, which this thread's clock would miss.
    clock = time.perf_counter if device.type == "cuda" else host_clock()
    scale = torch.ones_like(x)
    for _ in range(15):
        synchronize(device)
        began, y = clock(), x
        for _ in range(ops):
            y = y * scale
        y.backward(scale)
        samples.append((clock() - began) / (2 * ops))
    return summarise(samples)[0]


def families(device: torch.device) -> Iterator[tuple[str, float, Callable[[], list[Case]]]]:
    """Each family's name, its budget in seconds, and what builds its cases."""
    gpu = device.type == "cuda"
    for dtype in DTYPES:
        # Half precision is rare on CPUs, and can be 60 times slower than fp32.
        share = 2.0 if gpu else 1.0 if dtype == "fp32" else 0.1
        yield f"matmul {dtype}", 5 * share, partial(matmul_cases, dtype, device)
        for backward in (False, True):
            cases = partial(attention_cases, dtype, device, backward)
            yield f"attention {dtype}", (1.2 if backward else 0.6) * share, cases


def streaming_families(device: torch.device) -> list[list[Case]]:
    """Those that the memory's speed bounds, which CPU ranks share."""
    return [optimizer_cases(device, True), optimizer_cases(device, False), memory_cases(device)]
