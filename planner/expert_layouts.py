"""The best plans of the kinds that an expert would try by hand, to set the winner beside."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from autopar.errors import PlanError
from autopar.ir.mesh import ProcessMesh
from autopar.ir.sharding.dist_attr import AxisAttrs
from autopar.planner.search.best_first import BestFirst
from autopar.planner.search.bound import Floors
from autopar.planner.search.score import Scored, Scorer
from autopar.planner.search.solve import Solver
from autopar.planner.search.space import MICRO_BATCHES, SCHEDULE, STAGE, Candidate, Settings, Space

_TRIALS, _LEAST_GAIN = 4, 0.99


class Kind(NamedTuple):
    name: str
    has_mesh: Callable[[ProcessMesh, int], bool]  # Given the devices of a node.
    values: Mapping[str, tuple[Any, ...]]


KINDS = (
    Kind("FSDP", lambda mesh, _: mesh.dp == mesh.world_size, {STAGE: (2, 3)}),
    Kind(
        "dp × tp × pp",
        lambda mesh, node: mesh.dp < mesh.world_size and mesh.sep == 1 and mesh.tp <= node,
        {STAGE: (0, 1), SCHEDULE: ("1f1b", "interleaved")},
    ),
)


class _Narrowed(Space):
    """It shares the wider space's captures, and so all that has been priced."""

    def __init__(self, space: Space, kind: Kind) -> None:
        vars(self).update({name: held for name, held in vars(space).items() if "." not in name})
        node, self.kind = space.cluster.devices_per_domain, kind
        self.meshes = [
            mesh
            for mesh in space.meshes
            if kind.has_mesh(mesh, node) and all(self.values(t, mesh, {}) for t in kind.values)
        ]

    def values(self, toggle: str, mesh: ProcessMesh, chosen: Settings) -> list[Any]:
        every = super().values(toggle, mesh, chosen)
        if mesh.world_size != self.cluster.devices:  # A stand-in, on which blocks are lowered.
            return every
        own = [value for value in every if value in self.kind.values.get(toggle, every)]
        if not own and MICRO_BATCHES in chosen:  # A trainer's values may depend on their number.
            raise PlanError(f"no {toggle} makes this a layout of the kind {self.kind.name}.")
        return own

    def holds(self, candidate: Candidate) -> bool:
        mesh, settings = candidate.mesh, candidate.settings
        offloads = (on for t, on in settings.items() if "offload." in t and t not in self.pinned)
        is_plain = all(settings[t] in values for t, values in self.kind.values.items())
        return is_plain and not any(offloads) and str(mesh) in map(str, self.meshes)


class ByTheBook(Solver):
    """It tries only the column-then-row dist attrs."""

    def relaxed(self, mesh: ProcessMesh, settings: Settings) -> AxisAttrs:
        attrs = self.scorer.textbook(mesh, settings)
        assert attrs is not None
        return attrs


def expert_layouts(scorer: Scorer, searches: bool) -> dict[str, Scored | None]:
    """By each kind that the pins allow; None if none fits. It looks among the plans scored so far,
    and if it `searches`, among the kind's likeliest others.
    """
    found = {}
    for kind in KINDS:
        narrowed = type("Narrowed", (_Narrowed, type(scorer.space)), {})  # A trainer's rules stay.
        own, space = copy.copy(scorer), narrowed(scorer.space, kind)
        own.space, own.on_score = space, lambda: None
        own.scored = {k: one for k, one in scorer.scored.items() if space.holds(one.candidate)}
        own.best = min(filter(own.fits, own.scored.values()), key=own.order, default=None)
        if space.meshes and searches:
            _search(own)
        if own.best or (space.meshes and searches):
            found[kind.name] = own.best
    return found


def _search(scorer: Scorer) -> None:
    solver, cap = ByTheBook(scorer), scorer.memory_cap
    queue = BestFirst(Floors(solver, scorer.space.first_variant))
    for trial in range(3 * _TRIALS):
        if scorer.best and trial >= _TRIALS:
            return
        limit_s, scored = _LEAST_GAIN * scorer.best.time_s if scorer.best else math.inf, None
        if not (proposal := queue.propose(cap, limit_s, False, lambda: False)):
            return
        with solver.unless_refused():
            scored = solver.solve(proposal.mesh, proposal.toggles, "expert", cap)
        queue.tell(scored)
