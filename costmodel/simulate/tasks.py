"""Plays lists of a Program's tasks on streams: compute, communication, and the host link."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from autopar.costmodel.simulate.block import BlockPricer
from autopar.costmodel.simulate.offload import Copies, copies_of
from autopar.costmodel.simulate.op import paging_s
from autopar.ir.graph import derived
from autopar.runtime.lower.groups import wire_op
from autopar.runtime.lower.partition import COMPUTING, COPYING
from autopar.runtime.lower.program import Program, Task

Loop = tuple[list[Task], int]  # Tasks, and how often they run in a row.
_COMMUNICATION, _TO_HOST, _FROM_HOST = range(3)


class Stretch(NamedTuple):
    seconds: float
    exposed_s: float  # The part of it that is lost to communication.
    tail_s: float  # How long communication goes on after it.
    peak_bytes: int  # Above what was live at its start.
    growth_bytes: int


class _Effect(NamedTuple):
    """Of one task. It waits, works, starts a collective, and then works again."""

    before_s: float = 0.0
    exposed_s: float = 0.0  # The part of its work that is lost to communication.
    climb_bytes: int = 0
    growth_bytes: int = 0
    # The queue of a collective that it starts, or waits for. Equal buckets take turns in one.
    starts: Any = None
    awaits: Any = None
    collective_s: float = 0.0
    after_s: float = 0.0
    stream: int = _COMMUNICATION


class TaskPlayer:
    def __init__(self, program: Program, pricer: BlockPricer) -> None:
        self.program, self.pricer, self.traffic = program, pricer, pricer.traffic
        self.split = "BW" in program.chunks[0].tasks
        queues: dict[Any, int] = {}
        self._queues = [
            queues.setdefault((b.traits, b.numel), len(queues)) for b in program.buckets
        ]
        self._seconds: dict[tuple[str, int], float] = {}

    def of_chunk(self, tasks: Iterable[Task]) -> list[Loop]:
        """Each block's task repeats with all that follow it, up to the next block's."""
        loops: list[Loop] = [([], 1)]
        for task in tasks:
            times = self.program.repeats[task.target] if task.kind in COMPUTING else None
            if times is not None and max(times, loops[-1][1]) > 1:
                loops.append(([], times))
            loops[-1][0].append(task)
        return loops

    def of_buckets(self, tasks: Iterable[Task]) -> Iterator[Loop]:
        buckets = self.program.buckets
        for times, run in itertools.groupby(tasks, lambda task: buckets[task.target].repeats):
            yield list(run), times

    def play(self, loops: Iterable[Loop], last: bool = False, busy_s: float = 0.0) -> Stretch:
        """`busy_s`: how long the communication stream is still taken at the start."""
        now = exposed = 0.0
        streams, live, peak = [busy_s, 0.0, 0.0], 0, 0
        done: dict[Any, deque[float]] = defaultdict(deque)
        under_way = Counter[int]()
        opened: set[int] = set()  # Buckets with a whole gradient buffer, from sharding stage 2.
        for tasks, times in loops:
            effects = [
                self._of_block(kind, at, opened)
                if kind in COMPUTING
                else self._of_copy(kind, at)
                if kind in COPYING
                else self._of_bucket(kind, at, opened, under_way, busy_s > 0)
                for kind, at, last_only in tasks
                if last or not last_only
            ]
            start, top, work_s, talks = live, live, 0.0, False
            for before_s, exposed_s, climb, growth, starts, awaits, _, after_s, _ in effects:
                top, live = max(top, live + climb), live + growth
                work_s, exposed = work_s + before_s + after_s, exposed + times * exposed_s
                talks = talks or starts is not None or awaits is not None
            peak = max(peak, top + max(live - start, 0) * (times - 1))
            live += (live - start) * (times - 1)
            if not talks:
                now += work_s * times
                continue
            for before_s, _, _, _, starts, awaits, collective_s, after_s, on in effects * times:
                if awaits is not None:
                    ready = done[awaits].popleft() if done[awaits] else busy_s
                    if ready > now:
                        now, exposed = ready, exposed + ready - now
                now += before_s
                if starts is not None:
                    streams[on] = (streams[on] if streams[on] > now else now) + collective_s
                    done[starts].append(streams[on])
                now += after_s
        return Stretch(now, exposed, max(streams[_COMMUNICATION] - now, 0.0), peak, live)

    def collective_s(self, kind: str, at: int) -> float:
        key = (kind, self._queues[at])
        if key not in self._seconds:
            collectives = self.program.buckets[at].collectives(kind, self.program.mesh)
            self._seconds[key] = sum(map(self.traffic.seconds, collectives))
        return self._seconds[key]

    def _of_block(self, kind: str, at: int, opened: set[int]) -> _Effect:
        block = (self.program.graph.blocks[at].pattern, self.program.blocks[at], self.split)
        cost, memory = self.pricer.block(*block), self.pricer.memory(*block)
        if kind == "forward":
            return _Effect(cost.forward_s, cost.forward_exposed_s, memory.forward_peak, memory.kept)
        seconds, buffers = 0.0, 0
        if kind == "weight_grads" or not self.split:
            seconds = cost.weight_grads_s
            for used in self.program.uses[at]:
                bucket = self.program.buckets[used]
                if bucket.sharding >= 2 and bucket.traits.trained and used not in opened:
                    opened.add(used)
                    buffers += (size := bucket.numel * bucket.grad_dtype.itemsize)
                    seconds += paging_s(self.traffic.cluster, size)
        if kind == "weight_grads":
            return _Effect(seconds, 0.0, buffers, buffers - memory.deferred)
        return _Effect(
            seconds + cost.backward_s - cost.hidden_s,
            cost.backward_exposed_s - cost.hidden_s,
            buffers - memory.kept + memory.backward_peak,
            buffers - memory.kept + memory.deferred,
        )

    @derived
    def copies(self, at: int) -> Copies:
        block = (self.program.graph.blocks[at].pattern, self.program.blocks[at], self.split)
        return copies_of(self.program, self.pricer, at, self.pricer.memory(*block))

    def _of_copy(self, kind: str, at: int) -> _Effect:
        if not self.program.blocks[at].offload:  # A first pass keeps nothing.
            return _Effect()
        size, link_s, own_s = self.copies(at)
        if kind == "stow":
            return _Effect(own_s, own_s, starts="stow", collective_s=link_s, stream=_TO_HOST)
        if kind == "fetch":
            return _Effect(own_s, own_s, size, size, "fetch", None, link_s, stream=_FROM_HOST)
        return (
            _Effect(growth_bytes=-size, awaits="stow")
            if kind == "drop"
            else _Effect(awaits="fetch")
        )

    def _of_bucket(
        self, kind: str, at: int, opened: set[int], under_way: Counter[int], is_busy: bool
    ) -> _Effect:
        cluster, bucket, queue = self.traffic.cluster, self.program.buckets[at], self._queues[at]
        launch_s, trip_s = cluster.launch_s, cluster.host_link_s(bucket.host_trip_bytes(kind))
        if kind == "refresh":  # Its copy is priced with the update.
            return _Effect(launch_s)
        if kind == "finish":
            seconds = self.collective_s(kind, at) + 2 * trip_s
            return _Effect(seconds + launch_s, seconds)
        weights = bucket.numel * bucket.weight_dtype.itemsize
        if kind == "free":
            return _Effect(launch_s, growth_bytes=-weights)
        grads = bucket.numel * bucket.grad_dtype.itemsize
        receives_parts = wire_op("reduce_scatter", cluster.device_type) != "reduce_scatter"
        parts = grads * (receives_parts and bucket.shards > 1)
        parts += bucket.host_trip_bytes("reduce")
        if kind in ("gather", "reduce"):
            under_way[at] += 1
            cast_s, seconds = 0.0, self.collective_s(kind, at)
            if kind == "gather" and bucket.has_master:
                width = bucket.master_dtype.itemsize + bucket.weight_dtype.itemsize
                cast_s = cluster.memory_s(bucket.shard_numel * width)
            lost_s = (1 - cluster.overlap) * seconds
            growth = parts if kind == "reduce" else weights * (bucket.sharding == 3)
            if cluster.device_type == "cpu":  # It makes the copies itself, there and back.
                cast_s += 2 * trip_s + paging_s(cluster, growth)
            else:
                seconds = max(seconds, trip_s)
            return _Effect(cast_s, lost_s, growth, growth, queue, None, seconds, lost_s + launch_s)
        awaits = queue if under_way[at] or is_busy else None
        under_way[at] = max(under_way[at] - 1, 0)
        if kind != "settle":
            return _Effect(launch_s, awaits=awaits)
        freed = parts + grads * (at in opened)
        opened.discard(at)
        adds = bucket.sharding >= 2 and self.program.micro_batches > 1
        add_s = cluster.memory_s(3 * grads // bucket.shards) if adds else 0.0
        return _Effect(launch_s + add_s, growth_bytes=-freed, awaits=awaits)
