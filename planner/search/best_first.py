"""Proposes meshes and toggles in the order of their lower bounds, and none that a bound rules out.

The space is a tree: a mesh with the toggles that shape its ops, then a sharding, then a schedule. A
branch is priced only when its bound comes first. Bounds rise as the cap falls, so one heap serves
all the caps of a front.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autopar.ir.mesh import ProcessMesh
from autopar.ir.plan.schedules import Schedule
from autopar.planner.search import bound
from autopar.planner.search.score import Scored
from autopar.planner.search.space import (
    DEGREE,
    MICRO_BATCHES,
    MODE,
    OFFLOAD_STATE,
    SCHEDULE,
    STAGE,
    VIRTUAL,
    Candidate,
    Offloading,
    Settings,
    Variant,
)

NO_CAP = 1 << 60
# What a branch's bound is known from.
_DEGREES, _COLLECTIVES, _PRICES, _SHARDING, _SCHEDULE, _CUTS = range(6)


class Proposal(NamedTuple):
    mesh: ProcessMesh
    toggles: Settings
    cap: int


@dataclass(eq=False)
class _Branch:
    mesh: ProcessMesh
    toggles: dict[str, Any]
    depth: int
    cap: int = 0  # Under which its bound was last worked out.
    bound_s: float = 0.0
    plans: list[Scored] = field(default_factory=list)
    tried: dict[str, tuple[int, int]] = field(default_factory=dict)  # By mode: cap, and bytes.

    @property
    def likenesses(self) -> list[Any]:
        """The closest first."""
        toggles, pp = self.toggles, self.mesh.pp
        layout = (pp > 1, toggles[MODE] == "none", toggles[SCHEDULE], toggles[STAGE] >= 2)
        alike = [(*layout, pp, toggles[VIRTUAL]), (*layout, pp), layout, pp]
        offloading = Offloading.of(toggles)
        return [self, *((offloading, key) for key in alike if any(offloading)), *alike]


class BestFirst:
    def __init__(
        self,
        *floors: bound.Floors,
        after: "BestFirst | None" = None,
        around: Candidate | None = None,
    ) -> None:
        """A tree for each of `floors`. They may start where `after`, with less offload, stands, or
        hold only the mesh, micro-batches and schedule of the plan that they are `around`.
        """
        self.solver, self.space, self.host_cap = (
            floors[0].solver,
            floors[0].space,
            floors[0].host_cap,
        )
        self.floors = {one.offloading: one for one in floors}
        # By pp, since the longer a pipeline, the further its plans are from their bounds.
        self._heaps: dict[int, list[tuple[float, int, _Branch]]] = defaultdict(list)
        self._ties = itertools.count()
        self._leaves: list[_Branch] = []  # Those that have left a heap under the present cap.
        # The least of like plans' times, over their bounds.
        self._gaps: dict[Any, float] = dict(after._gaps) if after else {}
        self._asked: _Branch | None = None
        self._too_large: list[_Branch] = []
        if around:
            self._start_around(around)
        else:
            self._start_at(after._without_cap() if after else self._roots(floors[0].variant))

    def _start_at(self, starts: Iterator[tuple[float, _Branch]]) -> None:
        for bound_s, start in starts:
            for offloading in self.floors:
                mesh, toggles = start.mesh, start.toggles | offloading.toggles
                self._push(bound_s, _Branch(mesh, toggles, start.depth))
                is_past = start.depth >= _SHARDING and mesh.replicas == 1  # Offload opens a stage.
                for stage in self.space.values(STAGE, mesh, toggles) if is_past else ():
                    if stage not in self.space.values(STAGE, mesh, start.toggles):
                        self._push(bound_s, _Branch(mesh, toggles | {STAGE: stage}, start.depth))

    def _start_around(self, plan: Candidate) -> None:
        for offloading in self.floors:
            toggles = {**plan.settings, **offloading.toggles}
            for stage, degree in self.space.shardings(plan.mesh, toggles[OFFLOAD_STATE]):
                sharded = toggles | {STAGE: stage, DEGREE: degree}
                self._push(0.0, _Branch(plan.mesh, sharded, _SCHEDULE))

    def _roots(self, variant: Variant) -> Iterator[tuple[float, _Branch]]:
        for mesh in self.space.meshes:
            for toggles in self.space.likely_shapings(mesh, variant):
                yield 0.0, _Branch(mesh, toggles, _DEGREES)

    def _without_cap(self) -> Iterator[tuple[float, _Branch]]:
        """Each open branch, with a bound that no offload beats. Nothing new is priced for it."""
        waiting = (branch for heap in self._heaps.values() for *_, branch in heap)
        for branch in (*waiting, *self._leaves, *self._too_large):
            depth = min(max(branch.depth - (not branch.cap), _DEGREES), _SCHEDULE)
            with self.solver.unless_refused():
                yield self._bound_s(_Branch(branch.mesh, branch.toggles, depth, NO_CAP)), branch

    def __bool__(self) -> bool:
        return bool(self._leaves) or any(self._heaps.values())

    def _push(self, bound_s: float, branch: _Branch) -> None:
        branch.bound_s = bound_s
        if bound_s < math.inf:
            heapq.heappush(self._heaps[branch.mesh.pp], (bound_s, next(self._ties), branch))
        else:
            self._too_large.append(branch)

    def _expected_s(self, leaf: _Branch) -> float:
        return leaf.bound_s * next((self._gaps[k] for k in leaf.likenesses if k in self._gaps), 1)

    def propose(
        self, cap: int, limit_s: float, sure: bool, stop: Callable[[], bool]
    ) -> Proposal | None:
        """The likeliest of those that may fit in `cap` and beat `limit_s`. Caps must only fall.

        Unless `sure`, it must also be expected to.
        """
        leaves = self._leaves
        while leaves and leaves[0].cap != cap:
            self._push(leaves[-1].bound_s, leaves.pop())
        ranked = [(self._expected_s(leaf), leaf) for leaf in leaves if leaf.bound_s < limit_s]
        unlikely = (math.inf if sure else limit_s, None)
        best_s, self._asked = min([unlikely, *ranked], key=lambda pair: pair[0])
        while not stop():
            tops = [
                (h[0][0] * self._gaps.get(pp, 1), pp)
                for pp, h in self._heaps.items()
                if h and h[0][0] < limit_s
            ]
            if not tops or min(tops)[0] >= best_s:
                break
            bound_s, _, branch = heapq.heappop(self._heaps[min(tops)[1]])
            with self.solver.unless_refused():
                if branch.cap != cap:
                    branch.cap = cap
                    self._push(max(bound_s, self._bound_s(branch)), branch)
                elif branch.depth < _CUTS:
                    for child in self._children(branch):
                        self._push(bound_s, child)
                else:
                    leaves.append(branch)
                    if (expected_s := self._expected_s(branch)) < best_s:
                        best_s, self._asked = expected_s, branch
        leaf = self._asked
        return Proposal(leaf.mesh, dict(leaf.toggles), cap) if leaf else None

    def tell(self, scored: Scored | None) -> None:
        """What became of the last proposal."""
        leaf = self._asked
        assert leaf is not None
        self._leaves.remove(leaf)
        if scored is None:
            return
        over = max(scored.memory_bytes / leaf.cap, 1)
        for key in leaf.likenesses:
            gap = max(scored.time_s / leaf.bound_s, 1) * over
            self._gaps[key] = min(self._gaps.get(key, gap), gap)
        leaf.plans.append(scored)
        leaf.tried[leaf.toggles[MODE]] = leaf.cap, scored.memory_bytes
        self._push(max(leaf.bound_s, self._bound_s(leaf)), leaf)

    def _children(self, branch: _Branch) -> Iterator[_Branch]:
        space, mesh = self.space, branch.mesh
        changes: list[Settings] = [{}]
        if branch.depth == _SHARDING:
            changes = [
                {SCHEDULE: schedule, VIRTUAL: virtual}
                for schedule in space.values(SCHEDULE, mesh, {})
                for virtual in space.values(VIRTUAL, mesh, {SCHEDULE: schedule})
            ]
        elif branch.depth == _COLLECTIVES:
            changes = [*space.overlaps(mesh, branch.toggles)]
        elif branch.depth == _PRICES:
            shardings = space.shardings(mesh, branch.toggles[OFFLOAD_STATE])
            changes = [{STAGE: stage, DEGREE: degree} for stage, degree in shardings]
        return (_Branch(mesh, {**branch.toggles, **more}, branch.depth + 1) for more in changes)

    def _bound_s(self, branch: _Branch) -> float:
        mesh, toggles, cap = branch.mesh, branch.toggles, branch.cap
        floors, depth = self.floors[Offloading.of(toggles)], branch.depth
        if depth == _DEGREES:
            return floors.shared_s(mesh, toggles[MICRO_BATCHES], cap)
        prices = self.solver.prices(mesh, toggles)
        one = floors.with_collectives(prices) if depth == _COLLECTIVES else bound.priced(prices)
        shardings = self.space.shardings(mesh, toggles[OFFLOAD_STATE])
        if depth >= _SHARDING:
            shardings = [(toggles[STAGE], toggles[DEGREE])]
        schedule = None
        if depth >= _SCHEDULE:
            schedule = Schedule.of(toggles[SCHEDULE], mesh.pp, mesh.chunks(toggles[VIRTUAL]))
        least_s = floors.sharded_s(prices, one, shardings, cap, schedule)
        if depth < _CUTS or least_s == math.inf:
            return least_s
        # A mode is done with if it has been tried under this cap, or cannot come under it.
        done = {mode for mode, (at, size) in branch.tried.items() if at == cap or size > at}
        fitting = [plan for plan in branch.plans if not plan.excess(cap, self.host_cap)]
        if any(plan.candidate.settings[MODE] == "none" for plan in fitting):
            done = {*self.space.values(MODE, mesh, {})}
        mode, bound_s = bound.best_mode(prices, toggles, cap, done)
        toggles[MODE] = mode or toggles.get(MODE)
        return min([bound_s, *(plan.time_s for plan in fitting)])
