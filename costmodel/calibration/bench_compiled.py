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
_BUDGET_S, _HOST_ROUNDS, _COLD_SHAPE = 0.1, 60, (4096, 2048)
_PASSES_APART, _PASSES_FUSED = 14, 8  # Of a gate over memory, forward and backward.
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


def _wall_s(calls: list[Timed], rounds: int, device: torch.device) -> list[float]:
    """On a CPU a step's matmuls push the host's code out of the caches, and so do these."""
    samples, ballast = [], torch.ones(_COLD_SHAPE if device.type == "cpu" else (1, 1))
    for call in calls * rounds:  # In turn, so that a busy spell slows them alike.
        torch.mm(ballast[:16], ballast.t())
        synchronize(device)
        began = time.perf_counter()
        call()
        samples.append(time.perf_counter() - began)
    return [statistics.median(samples[at :: len(calls)]) for at in range(len(calls))]


def time_compiler(cluster: Cluster) -> Compiler | None:
    """On a rank of this cluster. None if it has no compiler that works."""
    device = start_process_group()
    if not has_compiler(device.type):
        return None
    try:
        with torch.enable_grad(), torch.random.fork_rng([device] * (device.type == "cuda")):
            return _timed(device, cluster.launch_s)
    except RuntimeError as error:  # As where Python's headers are missing.
        cause = str(error).strip().splitlines()[0]
        warnings.warn(f"torch.compile fails here, so no search will use it: {cause}", stacklevel=2)
        return None


def _timed(device: torch.device, launch_s: float) -> Compiler:
    """The rate is relative to that of the uncompiled ops, whose arithmetic no formula counts."""
    rows = _MANY_ROWS[device.type]
    gate, norm = (torch.compile(function, dynamic=False) for function in (_gate, _sum_and_norm))
    fused, apart = (_both_ways(run, rows, device) for run in (gate, _gate))
    fused()  # This also starts the compiler.
    small, plain = (_both_ways(run, _FEW_ROWS, device) for run in (norm, torch.add))
    compile_s = max(*_wall_s([small], 1, device), Compiler.compile_s)  # A warm cache hides it.
    small_s, plain_s = _wall_s([small, plain], _HOST_ROUNDS, device)
    timer, host_s = Timer(device), small_s * (device.type == "cpu")
    pairs = [[timer(run, _BUDGET_S)[0] for run in (fused, apart)] for _ in range(5)]
    # On a busy machine a small call waits for a core, and can outlast a large one.
    ratio = statistics.median(max(ours - host_s, ours / 2) / theirs for ours, theirs in pairs)
    calls = 1 + max(small_s - plain_s, 0) / 2 / launch_s
    return Compiler(
        round(calls, 1), round(ratio * _PASSES_APART / _PASSES_FUSED, 2), round(compile_s, 1)
    )
