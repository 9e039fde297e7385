"""What a rank's weights, gradients and optimizer state take, and the time of an update."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from autopar.costmodel.hardware.cluster import Cluster
from autopar.runtime.lower.buckets import Bucket


@dataclass(frozen=True)
class OptimizerModel:
    states: float = 2  # Tensors of a weight's size that it keeps.
    fused: bool = True

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer | None) -> "OptimizerModel":
        """Found by stepping a small one of the same class and settings."""
        if optimizer is None:
            return cls()
        settings = {k: v for k, v in optimizer.param_groups[0].items() if k != "params"}
        fused = bool(settings.get("fused"))
        with contextlib.suppress(Exception):  # A class with other arguments is taken to be Adam.
            weight = torch.nn.Parameter(torch.ones(64, 64))
            weight.grad = torch.ones_like(weight)
            small = type(optimizer)([{**settings, "params": [weight], "capturable": False}])  # type: ignore[call-arg]
            small.step()
            held = [t for t in small.state[weight].values() if isinstance(t, torch.Tensor)]
            return cls(round(sum(t.numel() for t in held) / weight.numel(), 1), fused)
        return cls(fused=fused)

    def step_s(self, cluster: Cluster, elements: int) -> float:
        """The profile times AdamW; others move as much more or less as they keep."""
        return cluster.optimizer_s(elements, self.fused) * (3 + 2 * self.states) / 7


@dataclass(frozen=True)
class StateCost:
    memory: dict[str, int]  # By kind; it stays for the whole step.
    update_s: float
    update_scratch_bytes: int


def state_cost(
    held: Iterable[Bucket],
    active: set[Bucket],
    optimizer: OptimizerModel,
    cluster: Cluster,
    copies: int,
) -> StateCost:
    """`active` buckets get gradients. `copies` ranks share the norm of an unsharded one."""
    memory = Counter[str]({"weights": 0, "gradients": 0, "optimizer state": 0})
    elements = tensors = cast_bytes = norm_bytes = largest = 0
    for bucket in held:
        shard, master = bucket.shard_numel, bucket.master_dtype.itemsize
        if bucket.sharding < 3:
            memory["weights"] += bucket.numel * bucket.weight_dtype.itemsize
        if bucket.has_master:
            is_copy = bucket.master_dtype != bucket.weight_dtype
            memory["optimizer state" if is_copy else "weights"] += shard * master
        if bucket not in active:
            continue
        grad = bucket.grad_dtype.itemsize
        memory["gradients"] += (shard if bucket.sharding >= 2 else bucket.numel) * grad
        memory["optimizer state"] += int(optimizer.states * shard * master)
        elements += shard * master // 4
        tensors += len(bucket.offsets)
        cast_bytes += shard * master * (grad != master)
        norm_bytes += bucket.numel * grad // max(copies, bucket.shards)
        ends = [*bucket.offsets.values(), bucket.numel]
        largest = max(largest, min(shard, max(b - a for a, b in itertools.pairwise(ends))) * master)
    seconds = optimizer.step_s(cluster, elements) + cluster.memory_s(norm_bytes)
    seconds += cluster.memory_s(cast_bytes * 3 // 2)
    scratch = 0
    if not optimizer.fused:
        seconds += cluster.memory_s(8 * elements)  # The clip.
        # torch's default steps all tensors at once on a GPU, and one at a time on a CPU.
        scratch = 4 * elements if cluster.device_type == "cuda" else 2 * largest
        scratch *= optimizer.states > 1
    seconds += cluster.launch_s * (tensors * (3 if optimizer.fused else 8) + 30)
    return StateCost(dict(memory), seconds, scratch + cast_bytes)
