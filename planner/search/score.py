"""Lowers and simulates candidates, and remembers every one."""

import functools
import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.simulate.step import Prediction, simulate
from autopar.frontend.job import Job
from autopar.ir.mesh import ProcessMesh, parse_degrees
from autopar.ir.plan.context import DistContext
from autopar.ir.plan.schedules import Schedule
from autopar.ir.plan.strategy import Strategy
from autopar.ir.sharding.completion import complete, mesh_attrs
from autopar.ir.sharding.dist_attr import AxisAttrs, resolve, weight_attrs
from autopar.planner.search.space import (
    BUCKET_MB,
    DEGREE,
    FUSE,
    LAYERS,
    LEVEL,
    MICRO_BATCHES,
    MODE,
    SEQUENCE,
    STAGE,
    VIRTUAL,
    Candidate,
    Settings,
    Space,
)
from autopar.runtime.lower.buckets import Bucket, plan_buckets
from autopar.runtime.lower.passes import run_passes
from autopar.runtime.lower.passes.partition import RowsCoupled
from autopar.runtime.lower.passes.recompute import recomputable
from autopar.runtime.lower.program import Program
from autopar.units import parse_bytes

_BUCKET_TOGGLES = (LEVEL, STAGE, DEGREE, FUSE, BUCKET_MB)
_RECENT_BUCKETS = 32  # Neighbouring candidates mostly share their buckets.
# Overrides the pins that would not suit a stand-in mesh, on which blocks are only lowered.
BARE: dict[str, Any] = {MODE: "none", STAGE: 0, DEGREE: 1, VIRTUAL: 1}


@dataclass(frozen=True, eq=False)
class Scored:
    candidate: Candidate
    prediction: Prediction
    source: str  # The part of the search that proposed it.
    at_s: float

    @property
    def time_s(self) -> float:
        return self.prediction.step_time_s

    @property
    def memory_bytes(self) -> int:
        return self.prediction.peak_memory_bytes


class Scorer:
    def __init__(self, space: Space, memory_cap: int, started: float | None = None) -> None:
        self.space, self.memory_cap = space, memory_cap
        self.started = started or time.monotonic()
        self.scored: dict[Any, Scored] = {}
        self.best: Scored | None = None  # The fastest that fits.
        self.on_score: Callable[[], None] = lambda: None
        self._textbook = functools.cache(self._complete)
        self._recent_buckets = OrderedDict[Any, tuple[Bucket, ...]]()
        self.memo: dict[Any, Any] = {}  # What sketches and candidates share.

    def fits(self, scored: Scored) -> bool:
        return scored.memory_bytes <= self.memory_cap

    def order(self, scored: Scored) -> tuple[int, float, int]:
        """Plans that fit, by time and then memory; then the others, by how far they miss."""
        return max(scored.memory_bytes - self.memory_cap, 0), scored.time_s, scored.memory_bytes

    def _complete(self, level: str, sequence: bool, degree: int) -> AxisAttrs:
        return complete(
            self.space.choices({LEVEL: level, SEQUENCE: sequence}), degree, textbook=True
        )

    def textbook(self, mesh: ProcessMesh, settings: Settings) -> AxisAttrs | None:
        return self._textbook(settings[LEVEL], settings[SEQUENCE], mesh.tp) if mesh.tp > 1 else None

    def strategy(self, candidate: Candidate) -> Strategy:
        return self.space.strategy.updated(
            {k: v for k, v in candidate.settings.items() if v is not None}
        )

    def program(self, candidate: Candidate) -> Program:
        space, mesh, strategy = self.space, candidate.mesh, self.strategy(candidate)
        graph = space.graph(candidate.settings[LEVEL])
        attrs = mesh_attrs(graph, mesh, candidate.tp)
        resolved = tuple(resolve(graph, attrs))
        if resolved not in self.memo:
            self.memo[resolved] = weight_attrs(graph, list(resolved), space.dtypes)
        weights = self.memo[resolved]
        toggles = [candidate.settings.get(toggle) for toggle in _BUCKET_TOGGLES]
        key = (resolved, str(mesh), candidate.cuts, *toggles)
        if (buckets := self._recent_buckets.pop(key, None)) is None:
            bounds = itertools.pairwise([0, *candidate.cuts, len(graph.blocks)])
            stages = [[block.name for block in graph.blocks[a:b]] for a, b in bounds]
            buckets = tuple(plan_buckets(weights, stages, space.frozen, mesh, strategy))
        self._recent_buckets[key] = buckets
        if len(self._recent_buckets) > _RECENT_BUCKETS:
            self._recent_buckets.popitem(last=False)
        return run_passes(Program(graph, mesh, strategy, attrs, weights, candidate.cuts, buckets))

    def predict(self, candidate: Candidate, trace: bool = False) -> Prediction:
        return simulate(self.program(candidate), self.space.cluster, self.space.optimizer, trace)

    def score(self, candidate: Candidate, source: str) -> Scored:
        key = candidate.key
        if key not in self.scored:
            scored = Scored(
                candidate, self.predict(candidate), source, time.monotonic() - self.started
            )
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

    def with_least_recompute(
        self, candidate: Candidate, source: str, cap: int | None = None
    ) -> Scored:
        """Recompute in each stage only as many layers as its memory needs."""
        if candidate.settings[MODE] == "none" or not self.space.chooses_layers:
            return self.score(candidate, source)
        cap = cap or self.memory_cap
        nowhere = self.score(candidate.changed({MODE: "none"}), source)
        beaten = self.best and self.best.memory_bytes <= cap and self.best.time_s < nowhere.time_s
        if beaten or nowhere.memory_bytes <= cap:
            return nowhere
        everywhere = self.score(candidate, source)
        if everywhere.memory_bytes > cap:
            return everywhere
        most, counts = self.layer_counts(candidate), []
        for layers, low, high in zip(most, everywhere.prediction.stages, nowhere.prediction.stages):
            excess = high.peak_memory_bytes - cap
            saving = max(high.peak_memory_bytes - low.peak_memory_bytes, 1)
            counts.append(min(max(math.floor(layers * excess / saving + 0.9), 0), layers))
        while counts != most:
            scored = self.score(candidate.changed({LAYERS: counts}), source)
            over = [stage.peak_memory_bytes > cap for stage in scored.prediction.stages]
            more = [min(count + extra, layers) for count, extra, layers in zip(counts, over, most)]
            if more == counts:
                return everywhere if any(over) else scored
            counts = more
        return everywhere

    def context(self, scored: Scored) -> DistContext:
        candidate = scored.candidate
        graph = self.space.graph(candidate.settings[LEVEL])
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
    scorer = Scorer(space, cap or cluster.memory_bytes, started)
    in_halves = BARE | {LEVEL: space.first_level, MICRO_BATCHES: 2}
    try:
        scorer.program(Candidate(ProcessMesh(), in_halves, None, ()))
    except RowsCoupled as reason:
        if pins.gradient_merge.micro_batches > 1:
            raise RowsCoupled(f"{reason} Leave {MICRO_BATCHES} at 1.") from None
        space.coupling = str(reason)
    return scorer
