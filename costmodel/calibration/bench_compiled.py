"""Times `torch.compile` on the two runs that most layers have: a gate, and a sum with a norm."""

import statistics
import time
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.costmodel.calibration.timing import Timed, Timer, synchronize
from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.hardware.compiler import Compiler
from autopar.runtime.ranks.process import start_process_group
from autopar.torch_internals import has_compiler

_WIDTH = {"cpu": 512, "cuda": 4096}
_FEW_ROWS, _MANY_ROWS = 2, {"cpu": 2048, "cuda": 8192}
_BUDGET_S, _HOST_ROUNDS = 0.1, 200
Run = Callable[[Tensor, Tensor], Tensor]


def _gate(x: Tensor, y: Tensor) -> Tensor:
    return F.silu(x) * y


def _sum_and_norm(x: Tensor, y: Tensor) -> Tensor:
    return F.rms_norm(x + y, x.shape[-1:])


def _both_ways(run: Run, rows: int, device: torch.device) -> Timed:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    x, y, grad = torch.randn(3, rows, _WIDTH[device.type], dtype=dtype, device=device).unbind()
    inputs = [one.clone().requires_grad_() for one in (x, y)]
    return lambda: torch.autograd.grad(run(*inputs), inputs, grad)


def _wall_s(call: Timed, rounds: int, device: torch.device) -> float:
    samples = []
    for _ in range(rounds):
        synchronize(device)
        began = time.perf_counter()
        call()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples)


def time_compiler(cluster: Cluster) -> Compiler | None:
    """On a rank of this cluster. None if it has no compiler that works."""
    device = start_process_group()
    if not has_compiler(device.type):
        return None
    try:
        with torch.enable_grad(), torch.random.fork_rng([device] * (device.type == "cuda")):
            return _timed(device, cluster.launch_s, cluster.memory_s)
    except RuntimeError as error:  # As where Python's headers are missing.
        cause = str(error).strip().splitlines()[0]
        warnings.warn(f"torch.compile fails here, so no search will use it: {cause}", stacklevel=2)
        return None


def _timed(device: torch.device, launch_s: float, memory_s: Callable[[int], float]) -> Compiler:
    timer, rows, found = Timer(device), _MANY_ROWS[device.type], []
    size = rows * _WIDTH[device.type] * (2 if device.type == "cuda" else 4)
    for function in (_gate, _sum_and_norm):
        run = torch.compile(function, dynamic=True)
        large, small, plain = (
            _both_ways(*how, device)
            for how in ((run, rows), (run, _FEW_ROWS), (torch.add, _FEW_ROWS))
        )
        compile_s = _wall_s(large, 1, device)
        small_s, plain_s = (_wall_s(call, _HOST_ROUNDS, device) for call in (small, plain))
        kernels_s = timer(large, _BUDGET_S)[0] - small_s * (device.type == "cpu")
        calls = 1 + max(small_s - plain_s, 0) / 2 / launch_s
        found.append((calls, kernels_s / (memory_s(3 * size) + memory_s(5 * size)), compile_s))
    calls, slowdown = (round(statistics.mean(column), 2) for column in [*zip(*found)][:2])
    # The first also started the compiler. A warm cache hides the time, so the default is a floor.
    return Compiler(calls, max(slowdown, 0.01), round(max(found[-1][2], Compiler.compile_s), 1))
