"""Plays one list of a Program's tasks on a compute stream and a communication stream."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autopar.costmodel.simulate.block import BlockCost
from autopar.costmodel.simulate.traffic import Traffic
from autopar.runtime.lower.groups import wire_op
from autopar.runtime.lower.program import Program, Task


class Stretch(NamedTuple):
    seconds: float
    exposed_s: float  # The part of it that is lost to communication.
    tail_s: float  # How long communication goes on after it.
    peak_bytes: int  # Above what was live at its start.
    growth_bytes: int


class TaskPlayer:
    def __init__(
        self, program: Program, costs: Sequence[BlockCost], traffic: Traffic, split: bool
    ) -> None:
        self.program, self.costs, self.traffic, self.split = program, costs, traffic, split
        self._seconds: dict[tuple[str, int], float] = {}

    def collective_s(self, kind: str, at: int) -> float:
        if (kind, at) not in self._seconds:
            collectives = self.program.buckets[at].collectives(kind, self.program.mesh)
            self._seconds[kind, at] = sum(map(self.traffic.seconds, collectives))
        return self._seconds[kind, at]

    def play(self, tasks: Iterable[Task], last: bool = False, busy_s: float = 0.0) -> Stretch:
        """`busy_s`: how long the communication stream is still taken at the start."""
        cluster, buckets = self.traffic.cluster, self.program.buckets
        unhidden = 1 - cluster.overlap
        receives_parts = wire_op("reduce_scatter", cluster.device_type) != "reduce_scatter"
        now = exposed = 0.0
        stream, live, peak = busy_s, 0, 0
        done: dict[int, float] = {}
        opened: set[int] = set()  # Buckets with a whole gradient buffer, from sharding stage 2.
        for kind, at, last_only in tasks:
            if kind == "forward":
                cost = self.costs[at]
                now, exposed = now + cost.forward_s, exposed + cost.forward_exposed_s
                peak, live = max(peak, live + cost.memory.forward_peak), live + cost.memory.kept
            elif kind in ("backward", "weight_grads"):
                cost, memory = self.costs[at], self.costs[at].memory
                if kind == "weight_grads" or not self.split:
                    now += cost.weight_grads_s
                    for used in self.program.uses[at]:
                        if (
                            buckets[used].sharding >= 2
                            and buckets[used].traits.trained
                            and used not in opened
                        ):
                            opened.add(used)
                            live += buckets[used].numel * buckets[used].grad_dtype.itemsize
                if kind == "backward":
                    now += cost.backward_s - cost.hidden_s
                    exposed += cost.backward_exposed_s - cost.hidden_s
                    peak = max(peak, live - memory.kept + memory.backward_peak)
                    live += memory.deferred - memory.kept
                else:
                    peak, live = max(peak, live), live - memory.deferred
            elif at >= 0 and (last or not last_only):
                bucket = buckets[at]
                weights, grads = (
                    bucket.numel * d.itemsize for d in (bucket.weight_dtype, bucket.grad_dtype)
                )
                parts = grads * (receives_parts and bucket.shards > 1)
                if kind in ("gather", "reduce"):
                    if kind == "gather" and bucket.has_master:
                        size = bucket.shard_numel * (
                            bucket.master_dtype.itemsize + bucket.weight_dtype.itemsize
                        )
                        now += cluster.memory_s(size)
                    seconds = self.collective_s(kind, at)
                    done[at] = stream = max(stream, now) + seconds
                    now, exposed = now + unhidden * seconds, exposed + unhidden * seconds
                    live += parts if kind == "reduce" else weights * (bucket.sharding == 3)
                    peak = max(peak, live)
                elif kind == "free":
                    live -= weights
                else:
                    ready = (
                        done.get(at, busy_s)
                        if kind != "finish"
                        else now + self.collective_s(kind, at)
                    )
                    now, exposed = max(now, ready), exposed + max(ready - now, 0)
                    if kind == "settle":
                        live -= parts + grads * (at in opened)
                        opened.discard(at)
                        if bucket.sharding >= 2 and self.program.micro_batches > 1:
                            now += cluster.memory_s(3 * grads // bucket.shards)
                now += cluster.launch_s
        return Stretch(now, exposed, max(stream - now, 0.0), peak, live)
