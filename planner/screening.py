"""Quick, hopeful estimates of the textbook layouts, which decide what is worth simulating."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from autopar.costmodel.block_cost import BlockCost, BlockPricer
from autopar.costmodel.simulate import GPU_FRAGMENTATION
from autopar.costmodel.state_cost import state_cost
from autopar.costmodel.traffic import traffic_of
from autopar.ir.dist_attr import AxisAttrs, WeightAttr
from autopar.ir.mesh import ProcessMesh
from autopar.ir.placement import Place, Shard, window
from autopar.ir.stages import Cuts, check_enough_blocks, cuts_from_spec
from autopar.planner.balance import balanced_cuts
from autopar.planner.scoring import Candidate, Scorer, stage_count
from autopar.planner.space import (
    DEGREE,
    LEVEL,
    MATMUL_OVERLAP,
    MICRO,
    MODE,
    SCHEDULE,
    SEQUENCE,
    STAGE,
    VIRTUAL,
    Settings,
)
from autopar.runtime.buckets import plan_buckets
from autopar.runtime.passes.recompute import recomputed
from autopar.runtime.program import Program
from autopar.runtime.schedules import SCHEDULES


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
    kinds = [action.kind for action in SCHEDULES[schedule].order(0, pp, virtual, short)]
    most = max(itertools.accumulate({"F": 1, "BX": 0}.get(kind, -1) for kind in kinds))
    return most * (count / short if most == short * virtual else 1), "BW" in kinds


class Screen:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.space = scorer, scorer.space
        self._programs: dict[Any, tuple[Program, Counter[Any]]] = {}
        self._sketches: dict[Any, Sketch] = {}
        self.states: dict[Any, State] = {}

    def sketch(
        self, mesh: ProcessMesh, settings: Settings, tp: AxisAttrs | None = None
    ) -> "Sketch":
        tp = tp or self.scorer.textbook(mesh, settings)
        key = (mesh, settings[MICRO], settings[LEVEL], settings[SEQUENCE], id(tp))
        if key not in self._sketches:
            # Lowered blocks hold no degrees, so one lowering serves all meshes with these axes.
            small = ProcessMesh(
                dp=min(mesh.dp, 2), tp=min(mesh.tp, 2), sep=mesh.sep, ep=min(mesh.ep, 2)
            )
            shared = (small, settings[MICRO] > 1, settings[LEVEL], id(tp))
            if shared not in self._programs:
                plain = {
                    MICRO: min(settings[MICRO], 2),
                    MODE: "none",
                    STAGE: 0,
                    DEGREE: 1,
                    VIRTUAL: 1,
                }
                plain |= {
                    LEVEL: settings[LEVEL],
                    MATMUL_OVERLAP: self.space.values(MATMUL_OVERLAP, mesh, {})[0],
                }
                program = self.scorer.program(Candidate(small, plain, tp, ()))
                blocks = Counter(
                    (b.kind, lowered) for b, lowered in zip(program.graph.blocks, program.blocks)
                )
                self._programs[shared] = program, blocks
            self._sketches[key] = Sketch(self, mesh, settings, tp, *self._programs[shared])
        return self._sketches[key]

    def sketches(self, mesh: ProcessMesh) -> Iterator["Sketch"]:
        space = self.space
        counts = space.values(MICRO, mesh, {})
        if mesh.sep > 1 and "sep" not in space.degrees:
            counts = counts[-1:]  # While a rank has rows to give, dp splits them with less traffic.
        for micro, level, sequence in itertools.product(
            counts, *(space.values(t, mesh, {}) for t in (LEVEL, SEQUENCE))
        ):
            yield self.sketch(mesh, {MICRO: micro, LEVEL: level, SEQUENCE: sequence})


class Sketch:
    """One mesh, micro-batch count, precision and set of dist attrs, with its blocks priced."""

    def __init__(
        self,
        screen: Screen,
        mesh: ProcessMesh,
        settings: Settings,
        tp: AxisAttrs | None,
        program: Program,
        blocks: Counter[Any],
    ) -> None:
        self.screen, self.mesh, self.tp, self.program, self.blocks = (
            screen,
            mesh,
            tp,
            program,
            blocks,
        )
        self.settings = {toggle: settings[toggle] for toggle in (MICRO, LEVEL, SEQUENCE)}
        self.count: int = settings[MICRO]
        self.pricer = BlockPricer(
            program.graph, screen.space.cluster, mesh, self.count, program.strategy.amp
        )
        self.costs = functools.cache(self._costs)
        self.cuts = functools.cache(self._cuts)
        costs = self.costs("none")
        total_s = sum(costs[key].total_s * n for key, n in blocks.items())
        self.bound_s = total_s * max((self.count + (mesh.pp - 1) / 8) / mesh.pp, 0.6)

    def _costs(self, mode: str) -> dict[Any, BlockCost]:
        graph = self.program.graph
        has_layers = any(graph.blocks[kind].is_layer for kind, _ in self.blocks)
        costs = {}
        for kind, lowered in self.blocks:
            again = mode != "none" and (graph.blocks[kind].is_layer or not has_layers)
            costs[kind, lowered] = self.pricer.block(
                kind, recomputed(graph, lowered, mode) if again else lowered, False
            )
        return costs

    @functools.cached_property
    def _seconds(self) -> list[float]:
        costs = self.costs("none")
        return [
            costs[b.kind, lowered].total_s
            for b, lowered in zip(self.program.graph.blocks, self.program.blocks)
        ]

    def _cuts(self, stages: int) -> Cuts:
        graph, spec = self.program.graph, self.screen.space.strategy.pipeline.split_spec
        check_enough_blocks(graph, stages)
        return (
            cuts_from_spec(graph, spec, stages)
            if spec and stages > 1
            else balanced_cuts(self._seconds, stages)
        )

    def candidate(self, toggles: Settings) -> Candidate:
        settings = self.screen.space.settle(self.mesh, {**toggles, **self.settings}) | self.settings
        return Candidate(self.mesh, settings, self.tp, self.cuts(stage_count(self.mesh, settings)))

    def _state(self, stage: int, degree: int | None) -> State:
        space, mesh, level = self.screen.space, self.mesh, self.settings[LEVEL]
        key = (mesh, level, id(self.tp), stage, degree)
        if key not in self.screen.states:
            strategy = space.strategy.updated(
                {LEVEL: level, STAGE: stage} | ({DEGREE: degree} if degree else {})
            )
            lumps, frozen = self._lumps
            buckets = plan_buckets(lumps, [[*lumps]], frozen, mesh, strategy)
            trained = {bucket for bucket in buckets if bucket.traits.trained}
            cost = state_cost(buckets, trained, space.optimizer, space.cluster, mesh.dp * mesh.sep)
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
            self.screen.states[key] = State(sum(cost.memory.values()), cost.update_s, *seconds)
        return self.screen.states[key]

    @functools.cached_property
    def _lumps(self) -> tuple[dict[str, WeightAttr], set[str]]:
        """All weights that are sharded alike, as one weight of a pipeline rank's average size."""
        mesh, frozen, memo = self.mesh, self.screen.space.frozen, self.program.graph.memo
        if ("weight kinds", id(self.program)) not in memo:
            kinds = Counter(
                (w.shape, w.layout, w.dtype, n in frozen) for n, w in self.program.weights.items()
            )
            memo["weight kinds", id(self.program)] = kinds
        totals = Counter[Any]()
        for (shape, layout, dtype, fixed), n in memo["weight kinds", id(self.program)].items():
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
        space, mesh = self.screen.space, self.mesh
        in_a_node = space.cluster.devices_per_node // mesh.tp
        for stage in space.values(STAGE, mesh, {}):
            degrees = space.values(DEGREE, mesh, {STAGE: stage})
            for degree in degrees:
                if degree == degrees[0] or (degree == in_a_node and stage >= 2):
                    yield stage, degree

    def estimates(self, cap: int) -> Iterator[Estimate]:
        """For each schedule and sharding, with no more recompute than `cap` seems to need."""
        space, pp, count = self.screen.space, self.mesh.pp, self.count
        cluster, totals = space.cluster, functools.cache(self._totals)
        room = (cap - cluster.reserve_bytes) / (
            1 + GPU_FRAGMENTATION * (cluster.device_type == "cuda")
        )
        modes = space.values(MODE, self.mesh, {})
        total_s, forward_s, kept, spike = totals("none")
        for schedule in space.values(SCHEDULE, self.mesh, {}):
            for virtual in space.values(VIRTUAL, self.mesh, {SCHEDULE: schedule}):
                stages = stage_count(self.mesh, {VIRTUAL: virtual})
                bounds = [0, *self.cuts(stages), len(self._seconds)]
                chunks = [sum(self._seconds[a:b]) for a, b in zip(bounds, bounds[1:])]
                busiest_s = max(sum(chunks[rank::pp]) for rank in range(pp))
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
        overlap, count = self.screen.space.cluster.overlap, self.count
        gather_s = state.gather_s * (2 * count if stage == 3 else 1)
        reduce_s = state.reduce_s * (count if stage >= 2 else 1)
        hidden_s = min(overlap * gather_s, busy_s if stage == 3 else micro_batch_s / 3)
        hidden_s += min(overlap * reduce_s, (busy_s if stage >= 2 else micro_batch_s) * 2 / 3)
        return (
            busy_s + gather_s + reduce_s - min(hidden_s, busy_s) + state.finish_s + state.update_s
        )
