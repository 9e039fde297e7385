"""From a mesh and toggles to a whole plan: dist attrs, cuts, and each layer's policy."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from autopar.errors import PlanError
from autopar.ir.mesh import ProcessMesh
from autopar.ir.placement import MICRO
from autopar.ir.sharding.completion import mesh_attrs
from autopar.ir.sharding.data_axes import split_rows
from autopar.ir.sharding.dist_attr import AxisAttrs
from autopar.planner.search.pricing.cuts import Chain, cuts_under_cap
from autopar.planner.search.pricing.lumps import Weights
from autopar.planner.search.pricing.policies import Policies, offloading, recomputing
from autopar.planner.search.pricing.prices import Prices, Stages, room
from autopar.planner.search.score import Scored, Scorer
from autopar.planner.search.space import (
    FOLD,
    LAYERS,
    MICRO_BATCHES,
    MODE,
    OFFLOAD_KEPT,
    OFFLOAD_LAYERS,
    SCHEDULE,
    SEP_METHOD,
    SEQUENCE,
    SHAPING,
    VIRTUAL,
    Candidate,
    Settings,
    Variant,
)

_CORRECTIONS = 3
_AS_GOOD = 0.99


class Solver:
    def __init__(self, scorer: Scorer, textbook: bool = True) -> None:
        """`textbook=False` leaves out the column-then-row dist attrs."""
        self.scorer, self.space, self.textbook = scorer, scorer.space, textbook
        self.refusal: PlanError | None = None
        self._attrs: dict[Any, AxisAttrs | None] = {}
        self._by_the_book: set[Any] = set()
        self._relaxed: dict[Any, AxisAttrs] = {}
        self._prices: dict[Any, Prices] = {}

    @contextlib.contextmanager
    def unless_refused(self) -> Iterator[None]:
        """Pins can rule out single meshes, as a split_spec that does not divide does."""
        try:
            yield
        except PlanError as error:
            self.refusal = self.refusal or error

    def relaxed(self, mesh: ProcessMesh, settings: Settings) -> AxisAttrs:
        """The relaxation's dist attrs for tp, at this mesh's own shapes."""
        key = (
            mesh.tp,
            mesh.sep,
            mesh.ep,
            mesh.row_parts * settings[MICRO_BATCHES],
            Variant.of(settings),
            settings[SEQUENCE],
            settings[FOLD],
            settings[SEP_METHOD],
        )
        if key not in self._relaxed:
            self._relaxed[key] = self._relax(mesh, settings)
        return self._relaxed[key]

    def _relax(self, mesh: ProcessMesh, settings: Settings) -> AxisAttrs:
        from autopar.planner.search.dist_attrs import relax

        prices = Prices(self.scorer, mesh, settings, self.scorer.textbook(mesh, settings))
        graph = self.space.graph(Variant.of(settings))
        others = dict(mesh_attrs(graph, replace(mesh, tp=1, ranks=()), None, settings[SEP_METHOD]))
        others |= {MICRO: split_rows(graph)} if prices.count > 1 else {}
        return relax(prices.pricer, self.space.choices(settings), others)

    def _tp(self, mesh: ProcessMesh, settings: Settings) -> AxisAttrs | None:
        """Solved for each degree, at the shapes that are asked for first.

        Once the relaxation has done no better than the textbook, that serves the other degrees.
        """
        key = (Variant.of(settings), settings[SEQUENCE], settings[FOLD])
        if mesh.tp > 1 and (mesh.tp, *key) not in self._attrs:
            chosen = self.scorer.textbook(mesh, settings)
            if key not in self._by_the_book:
                relaxed = self.relaxed(mesh, settings)
                book, own = (Prices(self.scorer, mesh, settings, tp) for tp in (chosen, relaxed))
                book_s, own_s = (one.times("none", False).total_s.sum() for one in (book, own))
                # The relaxation sees only time, and would give up what sequence parallelism saves.
                kept = [one.bytes("none", False).kept.sum() for one in (book, own)]
                is_better = own_s < book_s and (kept[1] <= kept[0] or not settings[SEQUENCE])
                chosen = relaxed if is_better or not self.textbook else chosen
                if self.textbook and not (is_better and own_s < _AS_GOOD * book_s):
                    self._by_the_book.add(key)
            self._attrs[mesh.tp, *key] = chosen
        return self._attrs.get((mesh.tp, *key))

    def prices(self, mesh: ProcessMesh, settings: Settings) -> Prices:
        key = (mesh, *(settings[toggle] for toggle in SHAPING))
        if key not in self._prices:
            self._prices[key] = Prices(self.scorer, mesh, settings, self._tp(mesh, settings))
        return self._prices[key]

    def solve(
        self,
        mesh: ProcessMesh,
        toggles: Settings,
        source: str,
        cap: int | None = None,
        like: Candidate | None = None,
    ) -> Scored:
        """The quickest plan under `cap`, or else the smallest. `like` gives its attrs and cuts."""
        scorer, space, cap = self.scorer, self.space, cap or self.scorer.memory_cap
        settings = space.settle(mesh, toggles)
        prices = Prices(scorer, mesh, settings, like.tp) if like else self.prices(mesh, settings)
        weights, offloads = prices.weights_under(settings), settings[OFFLOAD_KEPT]
        balanced, mode = prices.stages(settings[SCHEDULE], settings[VIRTUAL]), settings[MODE]
        given = like and Stages(prices, settings[SCHEDULE], like.cuts)
        # Sums by block miss buffers and messages, so each stage's room is corrected by simulation.
        rooms, tried = np.full(mesh.pp, prices.room(cap)), []
        base = "none" if space.chooses_layers or LAYERS in space.pinned else mode
        host_cap = space.host_cap
        host_rooms = host_cap - np.full(mesh.pp, weights.host_bytes / mesh.pp)
        for _ in range(_CORRECTIONS):
            stages = given or self._cut(balanced, weights, base, mode, rooms, offloads)
            if offloads:
                policies = offloading(stages, weights, mode, rooms, host_rooms)
            else:
                policies = recomputing(stages, weights, base, mode, rooms)
            chosen = settings | self._counts(stages, policies)
            scored = scorer.score(Candidate(mesh, chosen, prices.tp, stages.cuts), source)
            if scored in tried:
                break
            tried.append(scored)
            needs = [room(scorer, mesh, size) for size in scored.stage_bytes]
            rooms = prices.room(cap) - (needs - policies.peaks)
            on_host = [stage.host_memory_bytes for stage in scored.prediction.stages]
            host_rooms = host_cap - (on_host - policies.host_bytes)
        if all(scored.memory_bytes > cap for scored in tried):
            tried.append(scorer.score(Candidate(mesh, settings, prices.tp, stages.cuts), source))
        return min(
            tried,
            key=lambda s: (
                max(s.memory_bytes - cap, 0),
                s.excess(cap, host_cap),
                s.time_s,
                s.memory_bytes,
            ),
        )

    def _counts(self, stages: Stages, policies: Policies) -> dict[str, Any]:
        """The fields that say so, where they are the search's to choose."""
        space, every = self.space, stages.sum(stages.prices.lowered.is_layer).tolist()
        fields: dict[str, Any] = {}
        for is_free, counts, field, off in (
            (space.chooses_layers, policies.recomputed, LAYERS, {MODE: "none"}),
            (space.chooses_offloaded, policies.offloaded, OFFLOAD_LAYERS, {OFFLOAD_KEPT: False}),
        ):
            if is_free and counts != every:
                fields |= {field: counts} if any(counts) else off
        return fields

    def refit(self, scored: Scored) -> Scored:
        """The same plan, with as little recompute as fits."""
        plan = scored.candidate
        modes = self.space.values(MODE, plan.mesh, {})
        mode = plan.settings[MODE] if plan.settings[MODE] != "none" else modes[:2][-1]
        return self.solve(plan.mesh, {**plan.settings, MODE: mode}, scored.source, like=plan)

    def _cut(
        self,
        balanced: Stages,
        weights: Weights,
        base: str,
        mode: str,
        rooms: np.ndarray,
        offloads: bool,
    ) -> Stages:
        prices, schedule = balanced.prices, balanced.schedule
        free = balanced.cuts and self.space.strategy.pipeline.split_spec is None
        is_v = schedule.homes[0] == schedule.homes[-1]  # Then all stages hold about as much.
        if not free or is_v or (balanced.peaks(weights, base) <= rooms).all():
            return balanced
        homes, is_layer = [*schedule.homes], prices.lowered.is_layer
        plain_s, again_s = (balanced.times(one).total_s for one in (base, mode))
        kept, least = (prices.bytes(one, balanced.split).kept for one in (base, mode))
        if offloads:
            again_s, least = again_s + balanced.stalls_s(mode), least * ~is_layer
        fixed = weights.bytes * weights.shares + kept * ~is_layer
        chain = Chain(plain_s, again_s - plain_s, fixed, kept * is_layer, kept - least, is_layer)
        spikes = balanced.spikes(weights, base)
        share = (rooms - spikes)[homes] / schedule.virtual
        cuts = cuts_under_cap(
            chain, balanced.cuts, balanced.held[homes], share, schedule.virtual == 1
        )
        return Stages(prices, schedule.name, cuts)
