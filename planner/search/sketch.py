"""Quick, hopeful estimates of one layout under each schedule, sharding and recompute mode."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from autopar.costmodel.simulate.block import BlockCost, BlockPricer
from autopar.costmodel.simulate.state import state_cost
from autopar.costmodel.simulate.step import GPU_FRAGMENTATION
from autopar.costmodel.simulate.traffic import traffic_of
from autopar.ir.graph import derived
from autopar.ir.mesh import ProcessMesh
from autopar.ir.placement import Place, Shard, window
from autopar.ir.plan.cuts import Cuts, pinned_cuts
from autopar.ir.plan.schedules import SCHEDULES, Schedule
from autopar.ir.sharding.dist_attr import AxisAttrs, WeightAttr
from autopar.planner.search.balance import balanced_cuts
from autopar.planner.search.score import BARE, Scorer
from autopar.planner.search.space import (
    DEGREE,
    LEVEL,
    MATMUL_OVERLAP,
    MICRO_BATCHES,
    MODE,
    SCHEDULE,
    SEQUENCE,
    STAGE,
    VIRTUAL,
    Candidate,
    Settings,
)
from autopar.runtime.lower.buckets import plan_buckets
from autopar.runtime.lower.groups import count_communicators
from autopar.runtime.lower.partition import BlockProgram
from autopar.runtime.lower.passes.recompute import recomputed
from autopar.runtime.lower.program import Program


class Estimate(NamedTuple):
    excess_bytes: int  # Over the memory cap.
    time_s: float
    toggles: Settings


class State(NamedTuple):
    """Of an average pipeline rank's weights."""

    bytes: int
    update_s: float
    gather_s: float
    reduce_s: float
    finish_s: float


@functools.cache
def _first_rank(schedule: str, pp: int, virtual: int, count: int) -> tuple[float, bool]:
    """How many of its stages' activations rank 0 holds at most, and if backward is split."""
    if pp == 1:
        return 1, False
    short = min(count, 4 * pp)
    kinds = [action.kind for action in SCHEDULES[schedule][0](0, pp, virtual, short)]
    most = max(itertools.accumulate({"F": 1, "BX": 0}.get(kind, -1) for kind in kinds))
    return most * (count / short if most == short * virtual else 1), "BW" in kinds


@derived
def _weight_kinds(program: Program, frozen: frozenset[str]) -> Counter[Any]:
    return Counter((w.shape, w.layout, w.dtype, n in frozen) for n, w in program.weights.items())


class Sketch:
    """One mesh, micro-batch count, precision and set of dist attrs. It is priced on first use."""

    def __init__(
        self, scorer: Scorer, mesh: ProcessMesh, settings: Settings, tp: AxisAttrs | None
    ) -> None:
        self.scorer, self.space, self.mesh = scorer, scorer.space, mesh
        self.settings = {toggle: settings[toggle] for toggle in (MICRO_BATCHES, LEVEL, SEQUENCE)}
        self.count: int = settings[MICRO_BATCHES]
        self.rows = -(-self.space.rows // (mesh.row_parts * self.count))  # A rank's, at a time.
        self.tp = tp or scorer.textbook(mesh, settings)
        self.costs = functools.cache(self._costs)
        self.cuts = functools.cache(self._cuts)

    @property
    def local_shapes(self) -> tuple[Any, ...]:
        """Equal for sketches in which a rank runs the same ops on the same shapes."""
        mesh, settings = self.mesh, self.settings
        return mesh.tp, mesh.sep, mesh.ep, self.rows, settings[LEVEL], settings[SEQUENCE]

    @functools.cached_property
    def program(self) -> Program:
        """Lowered blocks hold no degrees, so one lowering serves all meshes with these axes."""
        mesh, level = self.mesh, self.settings[LEVEL]
        small = ProcessMesh(
            dp=min(mesh.dp, 2), tp=min(mesh.tp, 2), sep=mesh.sep, ep=min(mesh.ep, 2)
        )
        key, memo = ("sketch", small, self.count > 1, self.tp), self.scorer.memo
        if (level, key) not in memo:
            overlap = self.space.values(MATMUL_OVERLAP, mesh, {})[0]
            settings = {MICRO_BATCHES: min(self.count, 2), LEVEL: level, MATMUL_OVERLAP: overlap}
            memo[level, key] = self.scorer.program(Candidate(small, BARE | settings, self.tp, ()))
        return memo[level, key]

    @functools.cached_property
    def blocks(self) -> Counter[tuple[int, BlockProgram]]:
        program = self.program
        return Counter(
            (b.pattern, lowered) for b, lowered in zip(program.graph.blocks, program.blocks)
        )

    @functools.cached_property
    def pricer(self) -> BlockPricer:
        program = self.program
        return BlockPricer(
            program.graph, self.space.cluster, self.mesh, self.count, program.strategy.amp
        )

    @functools.cached_property
    def row_s(self) -> float:
        """The device-seconds that one row of the batch takes."""
        return sum(self._seconds) * self.mesh.tp * self.mesh.sep / self.rows

    def bound_s(self, row_s: float) -> float:
        """A step time that no schedule would beat, at this cost of a row."""
        mesh = self.mesh
        total_s = row_s * self.rows / (mesh.tp * mesh.sep)
        return total_s * max((self.count + (mesh.pp - 1) / 8) / mesh.pp, 0.6)

    def at_least_as_efficient_as(self, other: "Sketch") -> bool:
        """Splitting a row further, or running fewer at a time, never makes it cheaper."""
        mesh, theirs = self.mesh, other.mesh
        alike = mesh.tp == 1 or self.settings[SEQUENCE] == other.settings[SEQUENCE]
        coarser = (
            all(theirs[axis] % mesh[axis] == 0 for axis in ("tp", "sep")) and mesh.ep == theirs.ep
        )
        return (
            alike
            and coarser
            and self.rows >= other.rows
            and self.settings[LEVEL] == other.settings[LEVEL]
        )

    def best_estimate(self, cap: int) -> Estimate:
        return min(self.estimates(cap), key=lambda estimate: estimate[:2])

    def _costs(self, mode: str) -> dict[Any, BlockCost]:
        graph = self.program.graph
        has_layers = any(graph.blocks[kind].is_layer for kind, _ in self.blocks)
        costs = {}
        for kind, lowered in self.blocks:
            again = mode != "none" and (graph.blocks[kind].is_layer or not has_layers)
            costs[kind, lowered] = self.pricer.block(
                kind, recomputed(lowered, mode) if again else lowered, False
            )
        return costs

    @functools.cached_property
    def _seconds(self) -> list[float]:
        costs = self.costs("none")
        return [
            costs[b.pattern, lowered].total_s
            for b, lowered in zip(self.program.graph.blocks, self.program.blocks)
        ]

    def _cuts(self, stages: int) -> Cuts:
        graph, spec = self.program.graph, self.space.strategy.pipeline.split_spec
        return pinned_cuts(graph, spec, stages) or balanced_cuts(self._seconds, stages)

    def candidate(self, toggles: Settings) -> Candidate:
        settings = self.space.settle(self.mesh, {**toggles, **self.settings}) | self.settings
        return Candidate(
            self.mesh, settings, self.tp, self.cuts(self.mesh.chunks(settings[VIRTUAL]))
        )

    def _state(self, stage: int, degree: int | None) -> State:
        space, mesh, level = self.space, self.mesh, self.settings[LEVEL]
        key = ("state", mesh, level, id(self.program), stage, degree)
        if key not in self.scorer.memo:
            strategy = space.strategy.updated(
                {LEVEL: level, STAGE: stage, SCHEDULE: "1f1b"}
                | ({DEGREE: degree} if degree else {})
            )
            lumps, frozen = self._lumps
            buckets = plan_buckets(lumps, [[*lumps]], frozen, mesh, strategy)
            trained = [bucket for bucket in buckets if bucket.traits.trained]
            update = {task.kind: trained for task in self.program.update}
            cost = state_cost(buckets, update, space.optimizer, space.cluster, mesh.dp * mesh.sep)
            seconds = [
                sum(
                    traffic_of(space.cluster, mesh).seconds(c)
                    for b in some
                    for c in b.collectives(action, mesh)
                )
                for action, some in (
                    ("gather", buckets if stage == 3 else trained),
                    ("reduce", trained),
                    ("finish", trained),
                )
            ]
            self.scorer.memo[key] = State(sum(cost.memory.values()), cost.update_s, *seconds)
        return self.scorer.memo[key]

    @functools.cached_property
    def _lumps(self) -> tuple[dict[str, WeightAttr], set[str]]:
        """All weights that are sharded alike, as one weight of a pipeline rank's average size."""
        mesh = self.mesh
        totals = Counter[Any]()
        for (shape, layout, dtype, fixed), n in _weight_kinds(
            self.program, self.space.frozen
        ).items():
            numel = window(shape, layout, Place({}, mesh.degrees, {})).numel
            totals["ep" in dict(layout), dtype, fixed] += n * numel
        lumps = {}
        for traits, numel in totals.items():
            size = numel // mesh.pp * (mesh.ep if traits[0] else 1) + 1
            layout = (("ep", Shard(0, 1, size)),) if traits[0] else ()
            lumps[str(traits)] = WeightAttr((size,), traits[1], layout, False, (str(traits),))
        return lumps, {str(traits) for traits in totals if traits[2]}

    def _totals(self, mode: str) -> tuple[float, float, int, int]:
        """Of one micro-batch through the whole model: time, forward time, bytes kept, and spike."""
        costs = [(cost, self.blocks[key]) for key, cost in self.costs(mode).items()]
        return (
            sum(cost.total_s * n for cost, n in costs),
            sum(cost.forward_s * n for cost, n in costs),
            sum(cost.memory.kept * n for cost, n in costs),
            min(
                cost.memory.backward_peak - cost.memory.kept
                for cost, n in costs
                if n == max(self.blocks.values())
            ),
        )

    def _shardings(self) -> Iterator[tuple[int, int | None]]:
        space, mesh = self.space, self.mesh
        in_a_node = space.cluster.devices_per_node // mesh.tp
        for stage in space.values(STAGE, mesh, {}):
            degrees = space.values(DEGREE, mesh, {STAGE: stage})
            for degree in degrees:
                if degree == degrees[0] or (degree == in_a_node and stage >= 2):
                    yield stage, degree

    def estimates(self, cap: int) -> Iterator[Estimate]:
        """For each schedule and sharding, with no more recompute than `cap` seems to need."""
        space, pp, count = self.space, self.mesh.pp, self.count
        cluster, totals = space.cluster, functools.cache(self._totals)
        room = (cap - cluster.outside_bytes(count_communicators(self.mesh))) / (
            1 + GPU_FRAGMENTATION * (cluster.device_type == "cuda")
        )
        modes = space.values(MODE, self.mesh, {})
        total_s, forward_s, kept, spike = totals("none")
        for schedule in space.values(SCHEDULE, self.mesh, {}):
            for virtual in space.values(VIRTUAL, self.mesh, {SCHEDULE: schedule}):
                stages = self.mesh.chunks(virtual)
                bounds = [0, *self.cuts(stages), len(self._seconds)]
                chunks = [sum(self._seconds[a:b]) for a, b in itertools.pairwise(bounds)]
                busiest_s = max(np.bincount(Schedule.of(schedule, pp, stages).homes, chunks))
                held, split = _first_rank(schedule, pp, stages // pp, count)
                # Weight gradients fill all of the bubble but its forward part.
                fill_s = (forward_s if split else total_s) * (pp - 1) / stages
                path_s = total_s * (2 / 3 if split else 1)
                compute_s = max(count * busiest_s, count * total_s / pp + fill_s, path_s)
                for stage, degree in self._shardings():
                    state = self._state(stage, degree)
                    needed = state.bytes + held * kept / stages + spike - room
                    for mode in modes if needed > 0 else modes[:1]:
                        again_s, _, least, peak = totals(mode)
                        saving = held * (kept - least) / stages + spike - peak
                        share = 1.0 if len(modes) < 3 or saving <= 0 else min(needed / saving, 1.0)
                        busy_s = compute_s * (1 + share * (again_s / total_s - 1))
                        toggles = {
                            SCHEDULE: schedule,
                            VIRTUAL: virtual,
                            STAGE: stage,
                            DEGREE: degree,
                            MODE: mode,
                        }
                        excess = max(int(needed - saving), 0)
                        yield Estimate(
                            excess, self._with_traffic(busy_s, busiest_s, stage, state), toggles
                        )

    def _with_traffic(self, busy_s: float, micro_batch_s: float, stage: int, state: State) -> float:
        overlap, count = self.space.cluster.overlap, self.count
        gather_s = state.gather_s * (2 * count if stage == 3 else 1)
        reduce_s = state.reduce_s * (count if stage >= 2 else 1)
        hidden_s = min(overlap * gather_s, busy_s if stage == 3 else micro_batch_s / 3)
        hidden_s += min(overlap * reduce_s, (busy_s if stage >= 2 else micro_batch_s) * 2 / 3)
        return (
            busy_s + gather_s + reduce_s - min(hidden_s, busy_s) + state.finish_s + state.update_s
        )
