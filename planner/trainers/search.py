"""The search, kept to what one trainer can run, so that each scored plan has its settings."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.simulate.block import block_repricers
from autopar.costmodel.simulate.op import repricers
from autopar.errors import PlanError
from autopar.frontend.job import Job
from autopar.ir.graph import Graph, derived
from autopar.ir.mesh import ProcessMesh
from autopar.ir.plan.cuts import Cuts
from autopar.ir.plan.strategy import FIELDS, Strategy
from autopar.ir.sharding.annotations import Replicate, pins_of
from autopar.ir.sharding.completion import Choices, Pins, tp_choices
from autopar.planner.expert_layouts import ByTheBook
from autopar.planner.report.phrases import assignments, value_text
from autopar.planner.search.pricing.prices import Prices
from autopar.planner.search.score import Scored, Scorer
from autopar.planner.search.space import (
    FOLD,
    LAYERS,
    MODE,
    SEQUENCE,
    SPREAD,
    VIRTUAL,
    Candidate,
    Settings,
    Space,
    Variant,
)
from autopar.planner.trainers.trainer import MESH, SPLIT_SPEC, Objection, Only, Trainer
from autopar.runtime.lower.partition import BlockProgram
from autopar.runtime.lower.program import Program


def allowed(trainer: type[Trainer], field: str) -> Only | None:
    """None if the trainer takes any value."""
    if field in trainer.free or field == SPREAD:
        return None
    return trainer.only.get(field) or Only((FIELDS[field].default,), "it has no such setting")


def check_pins(trainer: type[Trainer], strategy: Strategy) -> None:
    for field, value in strategy.pinned().items():
        if (only := allowed(trainer, field)) and value not in only.values:
            raise PlanError(
                f"{trainer.title} {trainer.version} cannot run {field}={value_text(value)}: "
                f"{only.why}. Use {' or '.join(map(value_text, only.values))}, or leave it out."
            )


class TrainerSpace(Space):
    def __init__(
        self,
        trainer: Trainer,
        job: Job,
        cluster: Cluster,
        degrees: Mapping[str, int],
        strategy: Strategy,
    ) -> None:
        self.trainer = trainer
        # The trainer's own attention kernel runs, wherever torch would pick a slower one.
        cluster = replace(cluster, device=replace(cluster.device, flash_slowdown=1.0), ops=())
        super().__init__(job, cluster, degrees, Strategy(trainer.defaults).updated(strategy))
        self.chooses_layers &= trainer.recomputes_some_layers

    def _graph(self, variant: Variant) -> Graph:
        graph = super()._graph(variant)
        repricers(graph)[:] = [self.trainer.reprice]
        block_repricers(graph)[:] = [self.trainer.reprice_block]
        return graph

    def mesh(self, degrees: Mapping[str, int]) -> ProcessMesh:
        """A trainer takes the ranks in order."""
        return replace(super().mesh(degrees), ranks=())

    @derived
    def _whole_routers(self, variant: Variant) -> Pins:
        routers = {"*.mlp.gate.weight": Replicate()} if self.trainer.shape.experts else None
        return pins_of(self.graph(variant), self.job.model, routers)

    def choices(self, settings: Settings) -> list[Choices]:
        graph, pins = self.graph(Variant.of(settings)), self._whole_routers(Variant.of(settings))
        return tp_choices(graph, settings[SEQUENCE], pins, fold=settings[FOLD])

    def recomputed(self, block: BlockProgram, mode: str) -> BlockProgram:
        return self.trainer.recomputed(super().recomputed(block, mode))

    @functools.cached_property
    def meshes(self) -> list[ProcessMesh]:
        found = {m: [*self.trainer.objections(m, self.pinned)] for m in super().meshes}
        if all(found.values()):  # A pin that is in the way says more than a mesh that is.
            mesh = min(found, key=lambda m: (found[m][0].field == MESH, len(found[m])))
            raise self.refusal(mesh, self.pinned, found[mesh][0])
        return [mesh for mesh, objections in found.items() if not objections]

    def refusal(self, mesh: ProcessMesh, settings: Settings, objection: Objection) -> PlanError:
        field, why = objection
        what = "" if field == MESH else f" with {assignments({field: settings[field]})[0]}"
        way = "another mesh, batch or number of devices" if field == MESH else "fewer pins"
        return PlanError(
            f"{self.trainer.title} {self.trainer.version} cannot run {mesh}{what}: {why}. "
            f"Try {way}."
        )

    def check(self, mesh: ProcessMesh, settings: Settings) -> None:
        settings = {**self.pinned, **settings}
        for objection in self.trainer.objections(mesh, settings):
            raise self.refusal(mesh, settings, objection)

    def values(self, toggle: str, mesh: ProcessMesh, chosen: Settings) -> list[Any]:
        """If the trainer runs none, one stays, so that `check` says why."""
        every, only = super().values(toggle, mesh, chosen), allowed(type(self.trainer), toggle)
        if only:
            every = [value for value in every if value in only.values] or [only.values[0]]
        known = {**self.pinned, **chosen}
        runnable = [
            value
            for value in every
            if all(
                o.field != toggle for o in self.trainer.objections(mesh, known | {toggle: value})
            )
        ]
        return runnable or every[:1]


class TrainerScorer(Scorer):
    space: TrainerSpace

    def program(self, candidate: Candidate, folded: bool = True) -> Program:
        program = super().program(candidate, folded)
        return replace(program, blocks=tuple(map(self.space.trainer.recomputed, program.blocks)))

    def score(self, candidate: Candidate, source: str) -> Scored:
        """Of the nearest plan that the trainer has settings for."""
        space, settings = self.space, dict(candidate.settings)
        mesh, counts = space.mesh(candidate.mesh.degrees), settings.pop(LAYERS, None)
        if counts and settings[MODE] != "none" and (mesh.pp == 1 or settings[VIRTUAL] == 1):
            settings[LAYERS] = [max(counts) if isinstance(counts, list) else counts] * mesh.pp
        space.check(mesh, settings)
        cuts = self._between_layers(mesh, candidate.cuts)
        return super().score(Candidate(mesh, settings, self.textbook(mesh, settings), cuts), source)

    def _between_layers(self, mesh: ProcessMesh, cuts: Cuts) -> Cuts:
        """The blocks are the embedding, the layers, and a norm that stays with the head."""
        trainer = self.space.trainer
        fewest = trainer.fewest_layers(mesh)
        first, last = 1 + fewest, trainer.shape.layers + 2 - fewest - len(cuts)
        moved = tuple(min(max(cut, first + at), last + at) for at, cut in enumerate(cuts))
        if cuts and (first > last or (moved != cuts and SPLIT_SPEC in self.space.pinned)):
            raise PlanError(
                f"{trainer.title} keeps the last norm with the head"
                f"{f', and on {mesh} needs a layer in each chunk' * fewest}. "
                f"Use fewer chunks, or another {SPLIT_SPEC}."
            )
        return moved


class TrainerSolver(ByTheBook):
    space: TrainerSpace

    def prices(self, mesh: ProcessMesh, settings: Settings) -> Prices:
        """Each branch of the search asks for these, and so ends where the trainer objects."""
        self.space.check(mesh, settings)
        return super().prices(mesh, settings)
