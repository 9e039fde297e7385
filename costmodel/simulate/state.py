"""What a rank's weights, gradients and optimizer state take, and the time of an update."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from autopar.costmodel.hardware.cluster import Cluster
from autopar.runtime.lower.buckets import Bucket

# Ops on single numbers, by kind of task.
_LAUNCHES = {"total": 20, "clip": 5, "step": 5, "unscale": 3, "rescale": 12}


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
    update: Mapping[str, Sequence[Bucket]],
    optimizer: OptimizerModel,
    cluster: Cluster,
    copies: int,
) -> StateCost:
    """`update` has each kind of task that a stage runs, and the buckets that it runs on.

    `copies` ranks share the norm of an unsharded bucket.
    """
    memory = Counter[str]({"weights": 0, "gradients": 0, "optimizer state": 0})
    for bucket in held:
        if bucket.sharding < 3:
            memory["weights"] += bucket.repeats * bucket.numel * bucket.weight_dtype.itemsize
        if bucket.has_master:
            kind = "weights" if bucket.master_dtype == bucket.weight_dtype else "optimizer state"
            memory[kind] += bucket.repeats * bucket.shard_numel * bucket.master_dtype.itemsize
    elements = tensors = cast_bytes = largest = 0
    for bucket in update.get("publish", ()):
        times, master = bucket.repeats, bucket.master_dtype.itemsize
        shard, grad = times * bucket.shard_numel, bucket.grad_dtype.itemsize
        memory["gradients"] += (shard if bucket.sharding >= 2 else times * bucket.numel) * grad
        memory["optimizer state"] += times * int(optimizer.states * bucket.shard_numel * master)
        elements += shard * master // 4
        tensors += times * bucket.tensors
        cast_bytes += shard * master * (grad != master)
        largest = max(largest, min(bucket.shard_numel, bucket.largest) * master)
    norm_bytes = sum(
        b.numel * b.grad_dtype.itemsize // max(copies, b.shards) * b.repeats
        for b in update.get("square", ())
    )
    launches = tensors * (3 if optimizer.fused else 8) + sum(_LAUNCHES.get(k, 0) for k in update)
    seconds = {
        "step": optimizer.step_s(cluster, elements),
        "square": cluster.memory_s(norm_bytes),
        "publish": cluster.memory_s(cast_bytes * 3 // 2),
        "clip": cluster.memory_s(0 if optimizer.fused else 8 * elements),
    }
    # torch's default steps all tensors at once on a GPU, and one at a time on a CPU.
    scratch = 4 * elements if cluster.device_type == "cuda" else 2 * largest
    return StateCost(
        dict(memory),
        sum(s for kind, s in seconds.items() if kind in update) + cluster.launch_s * launches,
        scratch * (optimizer.states > 1 and not optimizer.fused) + cast_bytes,
    )
