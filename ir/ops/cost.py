"""The terms in which an op states its cost. One that states none is timed by what it runs."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from autopar.ir.graph import Node, Value
from autopar.ir.sizes import Env

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FP8 = torch.float8_e4m3fn  # Only products take it.
Cluster = Any  # The cost model's, which lies above this layer.
# An autograd Function in Python takes the host about as long as this many plain ops.
FUNCTION_CALLS = 4


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    """Profiles have no rates for fp64 or integers, which are priced as fp32."""
    if dtype == FP8:
        return "fp8"
    return next((name for name, known in DTYPES.items() if known == dtype), "fp32")


def slowdown(cluster: Cluster, dtype: torch.dtype, *widths: int) -> float:
    """Of a matmul in a training step, against a lone one whose rows start every 16 bytes."""
    aligned = cluster.device_type != "cuda" or dtype.itemsize > 2 or math.gcd(8, *widths) == 8
    return (1 if aligned else cluster.unaligned_slowdown) / cluster.device.sustained


class Work(NamedTuple):
    device_s: float = 0.0
    calls: float = 0  # Ops that the host launches.

    def plus(self, other: "Work") -> "Work":
        return Work(self.device_s + other.device_s, self.calls + other.calls)

    def seconds(self, cluster: Cluster) -> float:
        """A GPU runs behind its host, so the slower of the two counts; a CPU is its own host."""
        host_s = self.calls * cluster.launch_s
        return (
            self.device_s + host_s if cluster.device_type == "cpu" else max(self.device_s, host_s)
        )


class Hiding(NamedTuple):
    """Of an op's own exchanges, in one direction."""

    share: float = 0.0  # Of their time, that its compute runs beside.
    beside_s: float = 0.0  # That compute.


@dataclass
class OpCost:
    sizes: list[int]  # Each operand's local bytes, outputs last.
    forward: Work = field(default_factory=Work)
    backward: Work = field(default_factory=Work)
    weight_grad: Work = field(default_factory=Work)  # The part of backward that can be put off.
    saved: frozenset[int] = frozenset()
    saved_bytes: int = 0
    views: bool = False
    passed_grads: frozenset[int] = frozenset()
    recycled_grads: frozenset[int] = frozenset()
    forward_scratch: int = 0
    backward_scratch: int = 0
    load: float = 1.0  # What its collectives take on the busiest rank, over what they take evenly.
    hiding: tuple[Hiding, Hiding] = (Hiding(), Hiding())  # Forward and backward.

    @functools.cached_property
    def all_sizes(self) -> list[int]:
        return [*self.sizes, self.saved_bytes, self.forward_scratch, self.backward_scratch]

    @functools.cached_property
    def flow(self) -> tuple[Any, ...]:
        """Which buffers it shares and keeps, whatever their sizes."""
        grads = (self.passed_grads, self.recycled_grads, self.weight_grad.calls > 0)
        return self.views, self.saved, *grads


class Site(NamedTuple):
    """An op where it runs."""

    node: Node
    direct: bool  # It gets a handle to its weight.
    shapes: list[tuple[int, ...]]  # Local, for inputs and then outputs. A stage has its op's.
    cluster: Cluster
    grad_dtype: torch.dtype | None  # Of the buckets, if it differs from the weights' own.
    env: Env
    mask_form: Callable[[Value], Any]
    counted_share: Callable[[Value], float]  # Of the example's rows, in a loss.
    ranks: int = 1  # Among which a stage's rows are routed.
    part: Any = None  # Of a factor that the op's rule keeps `apart`, if that is split.

    def copies(self, *sizes: float) -> Work:
        return Work(sum(self.cluster.memory_s(int(size)) for size in sizes), len(sizes))

    def matmul(self, m: int, n: int, k: int, dtype: torch.dtype, count: int = 1) -> Work:
        factor = slowdown(self.cluster, dtype, self.shapes[0][-1], self.shapes[-1][-1])
        return Work(count * factor * self.cluster.matmul_s(m, n, k, dtype_name(dtype)), 2 * count)


Pricer = Callable[[Site, OpCost], None]
PRICERS: dict[Any, Pricer] = {}
UNPROBED: set[Any] = set()


def prices(op: Any, probed: bool = True) -> Callable[[Pricer], Pricer]:
    """Correct an op's probed cost, where its shapes matter or a GPU runs another kernel.

    Unless `probed`, the function states all of it.
    """

    def register(pricer: Pricer) -> Pricer:
        PRICERS[op] = pricer
        if not probed:
            UNPROBED.add(op)
        return pricer

    return register


def python_function(site: Site, cost: OpCost) -> None:
    overhead = Work(0, FUNCTION_CALLS)
    cost.forward, cost.backward = cost.forward.plus(overhead), cost.backward.plus(overhead)
