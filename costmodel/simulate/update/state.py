"""What a rank's weights, gradients and optimizer state take, and the time of an update."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.simulate.update.optimizer import OptimizerModel as OptimizerModel
from autopar.costmodel.simulate.update.optimizer import StepKind
from autopar.costmodel.simulate.update.owners import pool_cost
from autopar.runtime.lower import turns
from autopar.runtime.lower.buckets import Bucket

# Ops on single numbers, by kind of task.
_LAUNCHES = {"total": 20, "clip": 5, "step": 5, "unscale": 3, "rescale": 12}


@dataclass(frozen=True)
class StateCost:
    memory: dict[str, int]  # By kind; it stays for the whole step.
    update_s: float
    update_scratch_bytes: int
    host_bytes: int = 0  # What is offloaded, which `memory` leaves out.


@dataclass
class _Steps:
    """What the optimizer does on one rank."""

    elements: Counter[tuple[float, bool]] = field(default_factory=Counter)  # By states and `fused`.
    pools: dict[turns.Pool, Counter[StepKind]] = field(default_factory=lambda: defaultdict(Counter))
    state_bytes: int = 0  # Of pieces.
    tensors: int = 0

    def add(self, bucket: Bucket, optimizer: OptimizerModel) -> float:
        """Returns the share of it that is stepped in pieces."""
        shares, total = Counter[tuple[float, bool]](), 0
        for name, (shape, times) in bucket.shapes.items() if optimizer.kinds else ():
            kind, size = optimizer.kinds.get(name), _room(shape) * times
            if kind and kind.shape == shape:
                total += size
                if kind.is_whole:
                    self.pools[turns.pool_of(bucket, shape)][kind] += times * bucket.repeats
                else:
                    shares[kind.states, kind.fused] += size
                    self.tensors += times * bucket.repeats
        is_cheapest = not total  # As is a bucket that stands for many in a bound.
        if is_cheapest:
            is_dealt = optimizer.whole and not bucket.is_cut
            shares[optimizer.states, optimizer.fused] = 1
            total = bucket.owners.ranks(bucket.mesh) if is_dealt else 1
            self.tensors += bucket.tensors * bucket.repeats * (not optimizer.whole)
        for (states, fused), size in shares.items():
            nbytes = bucket.shard_numel * bucket.master_dtype.itemsize * size // total
            self.state_bytes += bucket.repeats * int(states * nbytes)
            self.elements[states, fused] += bucket.repeats * nbytes // 4
        return 0.0 if is_cheapest and optimizer.whole else shares.total() / total


def _room(shape: tuple[int, ...]) -> int:
    return max(math.prod(shape), 1)


def state_cost(
    held: Iterable[Bucket],
    update: Mapping[str, Sequence[Bucket]],
    optimizer: OptimizerModel,
    cluster: Cluster,
    copies: int,
) -> StateCost:
    """`update` has each kind of task that a stage runs, and the buckets that it runs on.

    `copies` ranks share the norm of an unsharded bucket. Without a `total`, the buckets stand for
    all weights of all stages, and the result is a lower bound.
    """
    memory, trained = (
        Counter[str]({"weights": 0, "gradients": 0, "optimizer state": 0}),
        update.get("publish", ()),
    )
    host_masters = host_gradients = 0
    for bucket in held:
        shard = bucket.repeats * bucket.shard_numel
        if bucket.sharding < 3:
            memory["weights"] += bucket.repeats * bucket.numel * bucket.weight_dtype.itemsize
        if bucket.master_on_host:
            host_masters += shard * bucket.master_dtype.itemsize
            memory["weights"] += shard * bucket.weight_dtype.itemsize * (bucket.sharding == 3)
        elif bucket.has_master:
            kind = "weights" if bucket.master_dtype == bucket.weight_dtype else "optimizer state"
            memory[kind] += shard * bucket.master_dtype.itemsize
    steps, elements, cast_bytes, largest, travelling = _Steps(), 0, 0, 0, 0
    for bucket in trained:
        times, master = bucket.repeats, bucket.master_dtype.itemsize
        shard, grad = times * bucket.shard_numel, bucket.grad_dtype.itemsize
        if bucket.gradients_on_host:
            host_gradients += shard * grad
            travelling = max(travelling, bucket.shard_numel * grad)
        else:
            memory["gradients"] += (shard if bucket.sharding >= 2 else times * bucket.numel) * grad
        in_pieces = steps.add(bucket, optimizer)
        elements += shard * master // 4
        cast_bytes += int(shard * master * in_pieces) * (grad != master)
        largest = max(largest, min(bucket.shard_numel, bucket.largest) * master * (in_pieces > 0))
    offloads, is_fused = any(bucket.offloads for bucket in trained), optimizer.is_all_fused
    on_host = offloads, host_masters > 0, host_gradients > 0
    pools = [
        pool_cost(pool, frozenset(counts.items()), on_host, trained[0].mesh, cluster)
        for pool, counts in steps.pools.items()
    ]
    state_bytes = steps.state_bytes + sum(pool.state_bytes for pool in pools)
    norm_bytes = sum(
        b.numel * b.grad_dtype.itemsize // max(copies, b.shards) * b.repeats
        for b in update.get("square", ())
    )
    launches = steps.tensors * (3 if optimizer.fused else 8) + sum(
        _LAUNCHES.get(k, 0) for k in update
    )
    seconds = {
        "step": sum(StepKind(*kind).elements_s(cluster, n) for kind, n in steps.elements.items())
        + sum(pool.seconds for pool in pools),
        # A CPU sums squares at half the rate at which it adds two tensors.
        "square": cluster.memory_s(norm_bytes * (1 + (cluster.device_type == "cpu"))),
        "publish": cluster.memory_s(cast_bytes * 3 // 2),
        "clip": cluster.memory_s(0 if is_fused else 8 * elements),
    }
    if "total" not in update and optimizer.whole and trained:
        widest = max(bucket.master_dtype.itemsize for bucket in trained)
        most = max(bucket.owners.ranks(bucket.mesh) for bucket in trained)
        seconds["step"] += optimizer.whole_extra_s(cluster, widest) / most
    # torch's default steps all tensors at once on a GPU, and one at a time on a CPU.
    unfused = sum(n for (states, fused), n in steps.elements.items() if states > 1 and not fused)
    unfused *= largest > 0
    scratch = 4 * unfused if cluster.device_type == "cuda" else 2 * largest * (unfused > 0)
    scratch, spare = scratch + cast_bytes, 0  # What is counted for good, and free in the update.
    if not offloads:
        memory["optimizer state"] += state_bytes
    else:
        # Turns hide their steps behind their copies. The norm and the next forward copy again.
        copied = state_bytes + host_masters + host_gradients
        seconds["step"] = max(seconds["step"], cluster.host_link_s(copied))
        seconds["step"] += cluster.host_link_s(host_masters) + cluster.host_link_s(host_gradients)
        scratch = 0
        if "turns" in update:
            memory["gradients"] += (spare := travelling)  # The latest shard, on its way out.
            share = min(turns.TURN_ELEMENTS / max(steps.elements.total(), 1), 1)
            pieces = steps.state_bytes + (
                host_masters + host_gradients
            ) * steps.elements.total() / max(elements, 1)
            scratch = int(share * (3 * pieces + cast_bytes + 4 * unfused))
            seconds["step"] += 2 * cluster.host_link_s(int(share * pieces))
    return StateCost(
        dict(memory),
        sum(s for kind, s in seconds.items() if kind in update) + cluster.launch_s * launches,
        max([spare, scratch, *(pool.scratch_bytes for pool in pools)]) - spare,
        host_masters + host_gradients + state_bytes * offloads,
    )
