"""Predicts a step's time and each stage's peak memory from the Program that would run."""

import functools
import itertools
from dataclasses import asdict, dataclass, field
from typing import Any

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.simulate.block import BlockCost, BlockPricer
from autopar.costmodel.simulate.schedule import Stretches, extrapolate_schedule, run_schedule
from autopar.costmodel.simulate.state import OptimizerModel, state_cost
from autopar.costmodel.simulate.tasks import Stretch, TaskPlayer
from autopar.ir.graph import Value
from autopar.ir.mesh import DATA_AXES, WEIGHT_AXES
from autopar.ir.placement import MICRO, Layout, window
from autopar.ir.sizes import Shape
from autopar.runtime.lower.buckets import Bucket
from autopar.runtime.lower.collectives import AGREEMENT_BYTES, communicators, task_collectives
from autopar.runtime.lower.groups import WORLD, Collective
from autopar.runtime.lower.masks import planned_kernels
from autopar.runtime.lower.program import Program

# A caching allocator rounds sizes up and cannot reuse every gap.
GPU_FRAGMENTATION = 0.03


@dataclass
class StagePrediction:
    time_s: dict[str, float]  # compute, communication, bubble, optimizer
    memory_bytes: dict[str, int]  # By kind, at the peak.
    peak_memory_bytes: int


@dataclass
class Prediction:
    step_time_s: float
    peak_memory_bytes: int
    stages: list[StagePrediction]
    basis: str
    device_type: str
    attention: list[str]  # The kernels that a GPU runs.
    timeline: list[tuple[int, str, int, int, float, float]] = field(default_factory=list)

    def to_dict(self, memory_cap: int) -> dict[str, Any]:
        fullest = max(self.stages, key=lambda stage: stage.peak_memory_bytes)
        busiest = min(self.stages, key=lambda stage: stage.time_s["bubble"])
        return {
            "step_time_s": self.step_time_s,
            "peak_memory_bytes": self.peak_memory_bytes,
            "fits": self.peak_memory_bytes <= memory_cap,
            "time_s": busiest.time_s,
            "memory_bytes": fullest.memory_bytes,
            "stages": [asdict(stage) for stage in self.stages],
            "basis": self.basis,
            "device_type": self.device_type,
            "attention": self.attention,
        }


def block_costs(program: Program, cluster: Cluster) -> tuple[BlockPricer, list[BlockCost]]:
    pricer = BlockPricer(
        program.graph, cluster, program.mesh, program.micro_batches, program.strategy.amp
    )
    split = "BW" in program.chunks[0].tasks
    kinds = {lowered: block.pattern for block, lowered in zip(program.graph.blocks, program.blocks)}
    priced = {lowered: pricer.block(kind, lowered, split) for lowered, kind in kinds.items()}
    return pricer, [priced[lowered] for lowered in program.blocks]


def simulate(
    program: Program, cluster: Cluster, optimizer: OptimizerModel | None = None, trace: bool = False
) -> Prediction:
    """With `trace` the whole schedule is played, and kept as the prediction's timeline."""
    pricer, costs = block_costs(program, cluster)
    pp, count, traffic = program.mesh.pp, program.micro_batches, pricer.traffic
    player = TaskPlayer(program, costs, traffic, "BW" in program.chunks[0].tasks)

    @functools.cache
    def size(shape: Shape, layout: Layout) -> int:
        return window(shape, layout, pricer.place).numel

    def sizes(values: tuple[Value, ...]) -> list[int]:
        return [size(v.shape, program.layouts[v][0]) * v.dtype.itemsize for v in values]

    sent = [sizes(chunk.sends) for chunk in program.chunks]
    homes = program.schedule.homes
    links = [*itertools.pairwise(homes), (0, 0)]  # The last chunk sends nothing.
    message_s = [sum(traffic.message_s(link, n) for n in each) for link, each in zip(links, sent)]
    stretches = _stretches(program, player, pricer, message_s, [0, *map(sum, sent)])
    timeline: list[Any] = []
    table = (program.schedule, count, stretches, message_s)
    run = run_schedule(*table, timeline) if trace else extrapolate_schedule(*table)
    held: list[list[Bucket]] = [[] for _ in range(pp)]
    for bucket in program.buckets:
        for stage in bucket.holders:
            held[stage].append(bucket)
    played: list[list[tuple[Stretch, int]]] = [[] for _ in range(pp)]  # And how often.
    for (_, chunk, special), stretch in stretches.items():
        played[homes[chunk]].append((stretch, 1 if special else count - 1))
    endings = [
        player.play(
            program.held(program.after, stage), True, max(run.drained[stage] - run.ends[stage], 0)
        )
        for stage in range(pp)
    ]
    # Weights that two stages share are summed only when both are done; the norm waits for all.
    totals = (c for t in program.update if t.target < 0 for c in task_collectives(program, t))
    control = (Collective("allreduce", WORLD, AGREEMENT_BYTES), *totals)
    control_s = sum(map(traffic.seconds, control))
    reduced_s = max(end + ending.seconds for end, ending in zip(run.ends, endings)) + control_s
    replicas = program.mesh.size(axis for axis in DATA_AXES if axis not in WEIGHT_AXES)
    optimizer = optimizer or OptimizerModel()
    states = [
        state_cost(*own, optimizer, cluster, replicas) for own in zip(held, _updates(program))
    ]
    step_s = reduced_s + max(state.update_s for state in states)
    outside_bytes = cluster.outside_bytes(communicators(program))
    stages = []
    for stage, (state, ending, mine) in enumerate(zip(states, endings, played)):
        exposed_s = sum(s.exposed_s * n for s, n in mine) + ending.seconds + control_s
        compute_s = sum((s.seconds - s.exposed_s) * n for s, n in mine)
        # One message may be arriving, and one leaving, beside those that are in use.
        messages = max(
            (sum(each) for link, each in zip(links, sent) if stage in link), default=0
        ) * min(count, 2)
        working = max(
            int(run.peaks[stage]) + messages, state.update_scratch_bytes, ending.peak_bytes
        )
        memory = state.memory | {
            "activations": working + _hoisted_bytes(program, pricer, stage, micro=False)
        }
        if cluster.device_type == "cuda":
            memory["reserve"] = outside_bytes + int(GPU_FRAGMENTATION * sum(memory.values()))
        bubble_s = max(step_s - compute_s - exposed_s - state.update_s, 0.0)
        time_s = {
            "compute": compute_s,
            "communication": exposed_s,
            "bubble": bubble_s,
            "optimizer": state.update_s,
        }
        stages.append(StagePrediction(time_s, memory, sum(memory.values())))
        if trace:
            timeline.append(
                (stage, "reduce", stage, 0, run.ends[stage], run.ends[stage] + ending.seconds)
            )
            timeline.append((stage, "update", stage, 0, reduced_s, reduced_s + state.update_s))
    peak = max(stage.peak_memory_bytes for stage in stages)
    on_gpu = cluster.device_type == "cuda"
    kernels = planned_kernels(program.graph, cluster.device.fast_cudnn) if on_gpu else []
    return Prediction(step_s, peak, stages, cluster.basis, cluster.device_type, kernels, timeline)


def _updates(program: Program) -> list[dict[str, list[Bucket]]]:
    """For each stage and kind of task, the buckets to which this graph gives gradients."""
    active = {task.target for task in program.after}
    updates: list[dict[str, list[Bucket]]] = [
        {task.kind: [] for task in program.update if task.target < 0}
        for _ in range(program.mesh.pp)
    ]
    for kind, at, _ in program.update:
        for stage in program.buckets[at].holders if at in active else ():
            updates[stage].setdefault(kind, []).append(program.buckets[at])
    return updates


def _hoisted_bytes(program: Program, pricer: BlockPricer, at: int, micro: bool) -> int:
    """Masks and tables: of one micro-batch in chunk `at`, or of stage `at`'s whole step."""
    chunks = program.chunks[at : at + 1] if micro else program.chunks_on(at)
    feeds = {
        (feed.value, feed.layout)
        for lowered in {program.blocks[block] for chunk in chunks for block in chunk.blocks}
        for feed in lowered.feeds
        if feed.value.hoisted
        and feed.value.kind != "input"
        and (MICRO in dict(feed.layout)) == micro
    }
    return sum(pricer.hoisted_bytes(*feed) for feed in feeds)


def _stretches(
    program: Program,
    player: TaskPlayer,
    pricer: BlockPricer,
    message_s: list[float],
    received: list[int],
) -> Stretches:
    stretches: Stretches = {}
    unhidden, homes = 1 - pricer.cluster.overlap, program.schedule.homes
    for at, chunk in enumerate(program.chunks):
        inputs = received[at] + _hoisted_bytes(program, pricer, at, micro=True)
        for kind, tasks in chunk.tasks.items():
            usual = player.play(tasks)
            if kind != "F":
                special = (
                    player.play(tasks, last=True) if any(t.last_only for t in tasks) else usual
                )
            elif program.before and at == homes.index(homes[at]):
                special = player.play((*program.held(program.before, homes[at]), *tasks))._replace(
                    tail_s=0.0
                )
            else:
                special = usual
            # Sending takes the device's time too, as far as it is not hidden.
            link = at if kind == "F" else at - 1
            send_s = unhidden * message_s[link] if kind != "BW" and link >= 0 else 0.0
            growth = inputs if kind == "F" else -inputs if kind in ("B", "BW") else 0
            for is_special, stretch in ((False, usual), (True, special)):
                stretches[kind, at, is_special] = Stretch(
                    stretch.seconds + send_s,
                    stretch.exposed_s + send_s,
                    stretch.tail_s,
                    stretch.peak_bytes + max(growth, 0),
                    stretch.growth_bytes + growth,
                )
    message_s[:] = [seconds * (1 - unhidden) for seconds in message_s]
    return stretches
