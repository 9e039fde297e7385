"""Lowers and simulates candidates, and remembers every one."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.simulate.step import Prediction, simulate
from autopar.frontend.job import Job
from autopar.ir.graph import derived
from autopar.ir.mesh import ProcessMesh, parse_degrees
from autopar.ir.plan.context import DistContext
from autopar.ir.plan.schedules import Schedule
from autopar.ir.plan.strategy import Strategy
from autopar.ir.sharding.completion import complete, mesh_attrs
from autopar.ir.sharding.dist_attr import AxisAttrs, BlockAttrs, WeightAttrs, resolve
from autopar.planner.search.space import (
    DEGREE,
    FOLD,
    MICRO_BATCHES,
    MODE,
    SCHEDULE,
    SEQUENCE,
    STAGE,
    VIRTUAL,
    Candidate,
    Offloading,
    Settings,
    Space,
    Variant,
)
from autopar.runtime.lower.folding import block_kinds
from autopar.runtime.lower.passes import run_passes
from autopar.runtime.lower.passes.gradient_merge import RowsCoupled
from autopar.runtime.lower.passes.recompute import recomputable
from autopar.runtime.lower.program import Program
from autopar.units import parse_bytes

# Overrides the pins that would not suit a stand-in mesh, on which blocks are only lowered.
BARE: dict[str, Any] = {MODE: "none", STAGE: 0, DEGREE: 1, SCHEDULE: "1f1b", VIRTUAL: 1}
BARE |= Offloading().toggles


@dataclass(frozen=True, eq=False)
class Scored:
    candidate: Candidate
    prediction: Prediction
    source: str  # The part of the search that proposed it.
    at_s: float
    most_doubt_bytes: float = 0  # How much of a stage's doubt the search counts as needed.

    @property
    def time_s(self) -> float:
        return self.prediction.step_time_s

    @property
    def peak_bytes(self) -> int:
        return self.prediction.peak_memory_bytes

    @functools.cached_property
    def stage_bytes(self) -> list[int]:
        return [
            stage.peak_memory_bytes + int(min(stage.doubt_bytes, self.most_doubt_bytes))
            for stage in self.prediction.stages
        ]

    @functools.cached_property
    def memory_bytes(self) -> int:
        """What must be under the cap."""
        return max(self.stage_bytes)

    @property
    def host_bytes(self) -> int:
        return self.prediction.host_memory_bytes

    def excess(self, cap: int, host_cap: float) -> float:
        """The bytes by which it misses the two caps."""
        return max(self.memory_bytes - cap, 0) + max(self.host_bytes - host_cap, 0)


class Scorer:
    def __init__(self, space: Space, memory_cap: int, started: float | None = None) -> None:
        self.space, self.memory_cap = space, memory_cap
        self.started = started or time.monotonic()
        self.scored: dict[Any, Scored] = {}
        self.best: Scored | None = None  # The fastest that fits.
        self.on_score: Callable[[], None] = lambda: None
        # A cap of the user's own is taken at its word. The device's must hold the doubt too.
        on_gpu = space.cluster.device_type == "cuda"
        self.is_cautious = on_gpu and memory_cap == space.cluster.memory_bytes
        self._most_doubt_bytes = math.inf if self.is_cautious else 0

    def may_fit(self, scored: Scored) -> bool:
        """If nothing that is in doubt comes about."""
        is_within = scored.peak_bytes <= self.memory_cap
        return is_within and scored.host_bytes <= self.space.host_cap

    def take_least_risk(self) -> None:
        """Where every plan that fits is in doubt, the one with the most room to spare wins."""
        doubtful = [] if self.best else list(filter(self.may_fit, self.scored.values()))
        if doubtful:
            spare = self.memory_cap - min(one.peak_bytes for one in doubtful)
            self.scored = {k: replace(v, most_doubt_bytes=spare) for k, v in self.scored.items()}
            self.best = min(self.scored.values(), key=self.order)
            self.is_cautious, self._most_doubt_bytes = False, spare

    def fits(self, scored: Scored) -> bool:
        return not scored.excess(self.memory_cap, self.space.host_cap)

    def order(self, scored: Scored) -> tuple[float, float, int]:
        """Plans that fit, by time and then memory; then the others, by how far they miss."""
        excess = scored.excess(self.memory_cap, self.space.host_cap)
        return excess, scored.time_s, scored.memory_bytes

    @derived
    def _textbook(self, variant: Variant, sequence: bool, fold: bool, degree: int) -> AxisAttrs:
        choices = self.space.choices(variant.toggles | {SEQUENCE: sequence, FOLD: fold})
        return complete(choices, degree, textbook=True)

    def textbook(self, mesh: ProcessMesh, settings: Settings) -> AxisAttrs | None:
        if mesh.tp == 1:
            return None
        return self._textbook(Variant.of(settings), settings[SEQUENCE], settings[FOLD], mesh.tp)

    def strategy(self, candidate: Candidate) -> Strategy:
        return self.space.strategy.updated(
            {k: v for k, v in candidate.settings.items() if v is not None}
        )

    @derived
    def _kinds(self, variant: Variant) -> tuple[int, ...]:
        return block_kinds(self.space.graph(variant), self.space.dtypes, self.space.frozen)

    @derived
    def _weights(self, variant: Variant, resolved: tuple[BlockAttrs, ...]) -> WeightAttrs:
        return WeightAttrs(self.space.graph(variant), resolved, self.space.dtypes)

    def program(self, candidate: Candidate, folded: bool = True) -> Program:
        mesh, variant = candidate.mesh, Variant.of(candidate.settings)
        graph, strategy = self.space.graph(variant), self.strategy(candidate)
        attrs = mesh_attrs(graph, mesh, candidate.tp, strategy.sep_optimization.method)
        weights = self._weights(variant, tuple(resolve(graph, attrs)))
        facts = (
            self.space.frozen,
            self._kinds(variant) if folded else (),
            self.space.optimizer.whole,
        )
        return run_passes(
            Program(graph, mesh, strategy, attrs, weights, candidate.cuts, (), *facts)
        )

    def predict(self, candidate: Candidate, trace: bool = False) -> Prediction:
        return simulate(self.program(candidate), self.space.cluster, self.space.optimizer, trace)

    def score(self, candidate: Candidate, source: str) -> Scored:
        key = candidate.key
        if key not in self.scored:
            prediction, doubt = self.predict(candidate), self._most_doubt_bytes
            scored = Scored(candidate, prediction, source, time.monotonic() - self.started, doubt)
            self.scored[key] = scored
            if self.fits(scored) and (
                self.best is None or self.order(scored) < self.order(self.best)
            ):
                self.best = scored
            self.on_score()
        return self.scored[key]

    def layer_counts(self, candidate: Candidate) -> list[int]:
        graph, pp = self.space.example_graph, candidate.mesh.pp
        name = self.strategy(candidate).pipeline.schedule
        schedule = Schedule.of(name, pp, len(candidate.cuts) + 1)
        return [len(recomputable(graph, candidate.cuts, schedule, stage)) for stage in range(pp)]

    def context(self, scored: Scored) -> DistContext:
        candidate = scored.candidate
        graph = self.space.graph(Variant.of(candidate.settings))
        context = DistContext.of(
            graph,
            candidate.mesh,
            self.strategy(candidate),
            self.space.dtypes,
            candidate.tp,
            candidate.cuts,
        )
        return replace(context, predicted=scored.prediction.to_dict(self.memory_cap))


def make_scorer(
    job: Job,
    cluster: Cluster,
    mesh: Any,
    strategy: Any,
    annotations: Any = None,
    memory: Any = None,
    started: float | None = None,
) -> Scorer:
    degrees, pins, cap = (
        parse_degrees(mesh),
        Strategy(strategy),
        memory is not None and parse_bytes(memory),
    )
    space = Space(job, cluster, degrees, pins, annotations)
    scorer = Scorer(space, min(cap or cluster.memory_bytes, cluster.memory_bytes), started)
    in_halves = BARE | space.first_variant.toggles | {MICRO_BATCHES: 2}
    try:
        scorer.program(Candidate(ProcessMesh(), in_halves, None, ()))
    except RowsCoupled as reason:
        if pins.gradient_merge.micro_batches > 1:
            raise RowsCoupled(f"{reason} Leave {MICRO_BATCHES} at 1.") from None
        space.coupling = str(reason)
    return scorer
