"""Predicts a step's time and each stage's peak memory from the Program that would run."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autopar.costmodel.hardware.allocator import Overhead, overhead
from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.simulate.block import BlockPricer
from autopar.costmodel.simulate.schedule import Stretches, extrapolate_schedule
from autopar.costmodel.simulate.tasks import Loop, Stretch, TaskPlayer
from autopar.costmodel.simulate.update.state import OptimizerModel, StateCost, state_cost
from autopar.costmodel.simulate.waiting import lateness_s
from autopar.ir.graph import Value, derived
from autopar.ir.mesh import DATA_AXES, WEIGHT_AXES
from autopar.ir.placement import MICRO, Layout
from autopar.runtime.lower.actions import KINDS
from autopar.runtime.lower.buckets import Bucket
from autopar.runtime.lower.collectives import AGREEMENT_BYTES, communicators, task_collectives
from autopar.runtime.lower.groups import WORLD, Collective
from autopar.runtime.lower.hoisted.masks import planned_kernels
from autopar.runtime.lower.partition import BlockProgram
from autopar.runtime.lower.program import Program, Tasks

Load = tuple[int, ...]  # The originals of a stage's chunks.


@dataclass
class StagePrediction:
    time_s: dict[str, float]  # compute, communication, bubble, optimizer
    memory_bytes: dict[str, int]  # By kind, at the peak.
    peak_memory_bytes: int
    offloaded_bytes: dict[str, int] = field(default_factory=dict)  # By kind: the most on the host.
    wasted_bytes: int = 0  # The part of the reserve that is gaps in the allocator's pages.
    doubt_bytes: int = 0  # What it may need beyond its peak.

    @property
    def host_memory_bytes(self) -> int:
        return sum(self.offloaded_bytes.values())


@dataclass
class Prediction:
    step_time_s: float
    peak_memory_bytes: int
    stages: list[StagePrediction]
    basis: str
    device_type: str
    attention: list[str]  # The kernels that a GPU runs.
    first_pass_s: float = 0.0  # What coupled rows add, before the first stage can begin the step.
    timeline: list[tuple[int, str, int, int, float, float]] = field(default_factory=list)
    host_cap_bytes: int | None = None  # What a device may offload, if it is known.
    device_bytes: int = 0

    @property
    def doubt_bytes(self) -> int:
        """What a device may need beyond the peak."""
        most = max(stage.peak_memory_bytes + stage.doubt_bytes for stage in self.stages)
        return most - self.peak_memory_bytes

    @property
    def is_risky(self) -> bool:
        return 0 <= self.device_bytes - self.peak_memory_bytes < self.doubt_bytes

    @functools.cached_property
    def host_memory_bytes(self) -> int:
        return max(stage.host_memory_bytes for stage in self.stages)

    def to_dict(self, memory_cap: int) -> dict[str, Any]:
        fullest = max(self.stages, key=lambda stage: stage.peak_memory_bytes)
        busiest = min(self.stages, key=lambda stage: stage.time_s["bubble"])
        on_host = max(self.stages, key=lambda stage: stage.host_memory_bytes)
        fits_host = self.host_cap_bytes is None or self.host_memory_bytes <= self.host_cap_bytes
        return {
            "step_time_s": self.step_time_s,
            "peak_memory_bytes": self.peak_memory_bytes,
            "fits": self.peak_memory_bytes <= memory_cap and fits_host,
            "doubt_bytes": self.doubt_bytes,
            "risky": self.is_risky,
            "host_memory_bytes": self.host_memory_bytes,
            "host_cap_bytes": self.host_cap_bytes,
            "offloaded_bytes": on_host.offloaded_bytes,
            "time_s": busiest.time_s,
            "memory_bytes": fullest.memory_bytes,
            "stages": [dict(vars(stage)) for stage in self.stages],
            "basis": self.basis,
            "device_type": self.device_type,
            "attention": self.attention,
            "first_pass_s": self.first_pass_s,
        }


def pricer_for(
    program: Program, cluster: Cluster, pricing: type[BlockPricer] = BlockPricer
) -> BlockPricer:
    mesh, amp = program.mesh, program.strategy.amp
    return pricing(program.graph, cluster, mesh, program.micro_batches, amp)


def simulate(
    program: Program,
    cluster: Cluster,
    optimizer: OptimizerModel | None = None,
    trace: bool = False,
    pricing: type[BlockPricer] = BlockPricer,
) -> Prediction:
    """With `trace` the prediction has a timeline, without the middle of a long schedule."""
    step = _Step(program, cluster, optimizer or OptimizerModel(), pricing)
    pp, count, homes = program.mesh.pp, program.micro_batches, program.schedule.homes
    links = [*itertools.pairwise(homes), (0, 0)]  # The last chunk sends nothing.
    sent = [step.sizes(chunk.sends) for chunk in program.chunks]
    message_s = [step.message_s(*pair) for pair in zip(links, sent)]
    timeline: list[Any] = []
    starts, busy_s, exposed_s = [0.0] * pp, np.zeros(pp), np.zeros(pp)
    before = program.first_pass
    first = _Step(before, cluster, step.optimizer, pricing) if before else None
    for one in filter(None, (first, step)):
        stretches = one.stretches(message_s, [0, *map(sum, sent)], begins=one is (first or step))
        actions_s = stretches[:, :, 0, 0].sum(1) / 2
        delays_s = [
            s * cluster.overlap + (s and lateness_s(cluster, action_s))
            for s, action_s in zip(message_s, actions_s.tolist())
        ]
        table = (one.program.schedule, count, stretches, delays_s)
        run = extrapolate_schedule(*table, starts, timeline if trace and one is step else None)
        of_chunks = np.einsum("ckst,s->tc", stretches[..., :2], [count - 1, 1])
        busy_s += np.bincount(homes, of_chunks[0])
        exposed_s += np.bincount(homes, of_chunks[1])
        if one is first:
            starts = run.ends
    messages = [0] * pp
    for link, sizes in zip(links, sent):
        for stage in link:  # One message may be arriving, and one leaving, beside those in use.
            messages[stage] = max(messages[stage], sum(sizes) * min(count, 2))
    endings = [
        step.ending(loads, max(drained - end, 0))
        for loads, drained, end in zip(step.loads, run.drained, run.ends)
    ]
    # Weights that two stages share are summed only when both are done; the norm waits for all.
    totals = (c for t in program.update if t.target < 0 for c in task_collectives(program, t))
    control = (Collective("allreduce", WORLD, AGREEMENT_BYTES), *totals)
    control_s = sum(map(step.traffic.seconds, control))
    reduced_s = max(end + ending.seconds for end, ending in zip(run.ends, endings)) + control_s
    states = list(map(step.state, step.loads))
    step_s = reduced_s + max(state.update_s for state in states)
    outside_bytes = cluster.outside_bytes(communicators(program))
    stages, stowed = [], step.stowed_bytes()
    for stage, (state, ending) in enumerate(zip(states, endings)):
        working = max(
            int(run.peaks[stage]) + messages[stage], state.update_scratch_bytes, ending.peak_bytes
        )
        hoisted = step.hoisted_bytes(step.loads[stage], False)
        memory = state.memory | {"activations": working + hoisted}
        on_host = {"optimizer state": state.host_bytes, "activations": stowed[stage]}
        on_host = {kind: size for kind, size in on_host.items() if size}
        extra = Overhead()
        if cluster.device_type == "cuda":
            extra = overhead(
                sum(memory.values()), working, *step.blocks_and_largest(step.loads[stage])
            )
            memory["reserve"] = outside_bytes + extra.wasted_bytes
        elif on_host:  # It is the same memory.
            memory["offloaded"] = sum(on_host.values())
        time_s = {
            "compute": float(busy_s[stage] - exposed_s[stage]),
            "communication": float(exposed_s[stage]) + ending.seconds + control_s,
            "bubble": 0.0,
            "optimizer": state.update_s,
        }
        time_s["bubble"] = max(step_s - sum(time_s.values()), 0.0)
        stages.append(StagePrediction(time_s, memory, sum(memory.values()), on_host, *extra))
        if trace and first:
            timeline.append((stage, "collect", stage, 0, 0.0, starts[stage]))
        if trace:
            timeline.append(
                (stage, "reduce", stage, 0, run.ends[stage], run.ends[stage] + ending.seconds)
            )
            timeline.append((stage, "update", stage, 0, reduced_s, reduced_s + state.update_s))
    peak = max(stage.peak_memory_bytes for stage in stages)
    on_gpu = cluster.device_type == "cuda"
    kernels = planned_kernels(program.graph, cluster.device.fast_cudnn) if on_gpu else []
    return Prediction(
        step_s,
        peak,
        stages,
        cluster.basis,
        cluster.device_type,
        kernels,
        starts[homes[0]],
        timeline,
        cluster.host_memory_bytes if on_gpu and cluster.host_memory.capacity_bytes else None,
        cluster.memory_bytes,
    )


def stage_state(
    program: Program, held: Sequence[int], optimizer: OptimizerModel, cluster: Cluster
) -> StateCost:
    """Of a stage that holds these buckets. Only those that get gradients are updated."""
    active = {task.target for task in program.after}
    update: dict[str, list[Bucket]] = {task.kind: [] for task in program.update if task.target < 0}
    times = Counter(held)
    for kind, at, _ in program.update:
        if at in active and at in times:
            update.setdefault(kind, []).extend([program.buckets[at]] * times[at])
    replicas = program.mesh.size(axis for axis in DATA_AXES if axis not in WEIGHT_AXES)
    return state_cost([program.buckets[at] for at in held], update, optimizer, cluster, replicas)


class _Step:
    """What chunks and stages come to. Equal ones are played once."""

    def __init__(
        self,
        program: Program,
        cluster: Cluster,
        optimizer: OptimizerModel,
        pricing: type[BlockPricer],
    ) -> None:
        self.program, self.cluster, self.optimizer = program, cluster, optimizer
        self.pricer = pricer_for(program, cluster, pricing)
        self.traffic = self.pricer.traffic
        self.player = TaskPlayer(program, self.pricer)
        self.loads: list[Load] = [()] * program.mesh.pp
        for chunk, home in zip(program.chunks, program.schedule.homes):
            self.loads[home] += (chunk.original,)
        self._owned: dict[int, list[int]] = defaultdict(list)
        for at, bucket in enumerate(program.buckets):
            for reader in bucket.traits.chunks:
                self._owned[reader].append(at)

    def sizes(self, values: Sequence[Value]) -> tuple[int, ...]:
        return tuple([self.pricer.bytes(value, self.program.layout(value)) for value in values])

    @derived
    def message_s(self, link: tuple[int, int], sizes: tuple[int, ...]) -> float:
        return sum(self.traffic.message_s(link, size) for size in sizes if link[0] != link[1])

    @derived
    def _held(self, load: Load) -> list[list[int]]:
        """Each chunk's buckets. One that several of them read goes with the first."""
        buckets = self.program.buckets
        return [
            [
                b
                for b in self._owned[at]
                if next(c for c in buckets[b].traits.chunks if c in load) == at
            ]
            for at in load
        ]

    def _loops(self, tasks: Tasks, held: list[list[int]]) -> list[Loop]:
        """A stage's share of tasks on buckets: those that start work, then those that end it."""
        loops: list[Loop] = []
        for _, phase in itertools.groupby(tasks, lambda task: task.kind in ("wait", "finish")):
            listed = list(phase)
            for own in map(set, held):
                loops += self.player.of_buckets([task for task in listed if task.target in own])
        return loops

    @derived
    def state(self, load: Load) -> StateCost:
        held = [at for own in self._held(load) for at in own]
        return stage_state(self.program, held, self.optimizer, self.cluster)

    @derived
    def ending(self, load: Load, busy_s: float) -> Stretch:
        return self.player.play(
            self._loops(self.program.after, self._held(load)[::-1]), True, busy_s
        )

    @derived
    def _beginning(self, load: Load) -> Stretch:
        """A stage's first forward, with the gathers before it."""
        gathers = self._loops(self.program.before, self._held(load))
        forward = self.player.of_chunk(self.program.chunks[load[0]].tasks["F"])
        return self.player.play([*gathers, *forward])._replace(tail_s=0.0)

    @derived
    def _played(self, chunk: int, kind: str) -> tuple[Stretch, Stretch]:
        """In most micro-batches, and in the last."""
        tasks = self.program.chunks[chunk].tasks[kind]
        loops = self.player.of_chunk(tasks)
        usual = self.player.play(loops)
        return usual, self.player.play(loops, True) if any(t.last_only for t in tasks) else usual

    @derived
    def hoisted_bytes(self, load: Load, micro: bool) -> int:
        """Masks and tables: of one micro-batch, or with what is collected, of the whole step."""
        program = self.program
        blocks = {program.blocks[at] for chunk in load for at in program.chunks[chunk].blocks}
        feeds = {feed for block in blocks for feed in _hoisted_feeds(block, micro)}
        collected = (
            program.repeats[at] * self.pricer.bytes(*held)
            for chunk in (() if micro else load)
            for at in program.chunks[chunk].blocks
            for held in _collected(program.blocks[at])
        )
        return sum(self.pricer.hoisted_bytes(*feed) for feed in feeds) + sum(collected)

    @derived
    def blocks_and_largest(self, load: Load) -> tuple[int, int]:
        """How many blocks a stage runs, and the bytes of the largest tensor that those make."""
        program, split = self.program, self.player.split
        held = [at for chunk in load for at in program.chunks[chunk].blocks]
        kinds = {(program.graph.blocks[at].pattern, program.blocks[at]) for at in held}
        largest = max((self.pricer.memory(*kind, split).largest for kind in kinds), default=0)
        return sum(program.repeats[at] for at in held), largest

    def stowed_bytes(self) -> list[int]:
        """The most activations that each stage has on the host: the schedule, with only those."""
        program, pp = self.program, self.program.mesh.pp
        if not program.strategy.offload.activations:
            return [0] * pp
        table = np.zeros((len(program.chunks), len(KINDS), 2, len(Stretch._fields)))
        for at, chunk in enumerate(program.chunks):
            stowing = (block for block in chunk.blocks if program.blocks[block].offload)
            size = sum(program.repeats[b] * self.player.copies(b).bytes for b in stowing)
            for kind, growth in (("F", size), ("B", -size), ("BX", -size)):
                table[at, KINDS.index(kind)] = Stretch(0, 0, 0, max(growth, 0), growth)
        how = (table, [0.0] * len(table), [0.0] * pp)
        return [
            *map(int, extrapolate_schedule(program.schedule, program.micro_batches, *how).peaks)
        ]

    def stretches(self, message_s: list[float], received: list[int], begins: bool) -> Stretches:
        """`begins`: nothing runs before it in a step."""
        program, homes = self.program, self.program.schedule.homes
        table = np.zeros((len(homes), len(KINDS), 2, len(Stretch._fields)))
        originals, inputs = [chunk.original for chunk in program.chunks], np.array(received[:-1])
        used = [(KINDS.index(kind), kind) for kind in program.chunks[0].tasks]
        hoisted = np.zeros(len(homes))
        for at in set(originals):
            hoisted[at] = self.hoisted_bytes((at,), True)
            for place, kind in used:
                table[at, place] = self._played(at, kind)
        table, inputs = table[originals], inputs + hoisted[originals]
        for stage, load in enumerate(self.loads) if program.before and begins else ():
            table[homes.index(stage), 0, 1] = self._beginning(load)
        # Sending takes the device's time too, as far as it is not hidden.
        onwards_s = (1 - self.cluster.overlap) * np.array(message_s)
        for place, kind in used:
            send_s = onwards_s if kind == "F" else np.roll(onwards_s, 1) * (kind != "BW")
            growth = inputs * {"F": 1, "BX": 0}.get(kind, -1)
            added = (send_s, send_s, 0 * send_s, np.maximum(growth, 0), growth)
            table[:, place] += np.transpose(added)[:, None]
        return table


@derived
def _hoisted_feeds(block: BlockProgram, micro: bool) -> list[tuple[Value, Layout]]:
    hoisted = (feed for feed in block.feeds if feed.value.hoisted and feed.value.kind != "input")
    return [(feed.value, feed.layout) for feed in hoisted if (MICRO in dict(feed.layout)) == micro]


@derived
def _collected(block: BlockProgram) -> list[tuple[Value, Layout]]:
    steps = ((move.value, step) for move in block.moves() for step in move.forward)
    return [(value, step.others) for value, step in steps if step.kind == "collect"]
