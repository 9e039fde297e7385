"""Goes through the textbook layouts best first, pricing only those that could still win."""

import contextlib
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from autopar.errors import PlanError
from autopar.ir.mesh import ProcessMesh
from autopar.ir.placement import MICRO
from autopar.ir.sharding.completion import mesh_attrs
from autopar.ir.sharding.data_axes import split_rows
from autopar.ir.sharding.dist_attr import AxisAttrs
from autopar.planner.search.score import Scorer
from autopar.planner.search.sketch import Estimate, Sketch
from autopar.planner.search.space import LEVEL, MICRO_BATCHES, SEQUENCE, Settings

_SLACK = 1.03  # An estimate this far above the best time may still turn out to win.


class Screen:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.space = scorer, scorer.space
        self.priced: list[Sketch] = []  # By `promising`, in the order of their bounds.
        self.refusal: PlanError | None = None
        self._sketches: dict[Any, Sketch] = {}
        self._witnesses: dict[Any, Sketch] = {}
        self._relaxed: dict[Any, AxisAttrs] = {}

    @contextlib.contextmanager
    def unless_refused(self) -> Iterator[None]:
        """Pins can rule out single meshes, as a split_spec that does not divide does."""
        try:
            yield
        except PlanError as error:
            self.refusal = self.refusal or error

    def relaxed(self, sketch: Sketch, most: float = math.inf) -> AxisAttrs | None:
        """The relaxation's dist attrs for tp, unless that would make more than `most` solved."""
        mesh, key = sketch.mesh, sketch.local_shapes
        if mesh.tp > 1 and key not in self._relaxed and len(self._relaxed) < most:
            from autopar.planner.search.dist_attrs import relax

            graph = sketch.program.graph
            others = dict(mesh_attrs(graph, replace(mesh, tp=1, ranks=()), None))
            others |= {MICRO: split_rows(graph)} if sketch.count > 1 else {}
            self._relaxed[key] = relax(sketch.pricer, self.space.choices(sketch.settings), others)
        return self._relaxed.get(key)

    def sketch(self, mesh: ProcessMesh, settings: Settings, tp: AxisAttrs | None = None) -> Sketch:
        key = (mesh, settings[MICRO_BATCHES], settings[LEVEL], settings[SEQUENCE], id(tp))
        if key not in self._sketches:
            self._sketches[key] = Sketch(self.scorer, mesh, settings, tp)
        return self._sketches[key]

    def sketches(self, mesh: ProcessMesh) -> list[Sketch]:
        space = self.space
        counts = space.values(MICRO_BATCHES, mesh, {})
        if mesh.sep > 1 and "sep" not in space.degrees:
            counts = counts[-1:]  # While a rank has rows to give, dp splits them with less traffic.
        levels, sequences = (space.values(toggle, mesh, {}) for toggle in (LEVEL, SEQUENCE))
        return [
            self.sketch(mesh, {MICRO_BATCHES: count, LEVEL: level, SEQUENCE: sequence})
            for count, level, sequence in itertools.product(counts, levels, sequences)
        ]

    def hopeful_s(self, sketch: Sketch) -> float:
        """A bound on a sketch from those that are priced already."""
        rows_s = [w.row_s for w in self._witnesses.values() if w.at_least_as_efficient_as(sketch)]
        return sketch.bound_s(max(rows_s, default=0.0))

    def promising(self, stop: Callable[[], bool]) -> Iterator[tuple[Sketch, Estimate]]:
        """Those that seem to fit, fastest first; then, while none does, the smallest others."""
        tie = itertools.count()
        everything = [sketch for mesh in self.space.meshes for sketch in self.sketches(mesh)]
        everything.sort(key=lambda s: (s.mesh.tp * s.mesh.sep, -s.rows, s.mesh.pp))
        queue: list[Any] = [(0, 0.0, next(tie), sketch, None) for sketch in everything]
        while queue and not stop():
            excess, time_s, _, sketch, estimate = heapq.heappop(queue)
            best = self.scorer.best
            if best and (excess or time_s > best.time_s * _SLACK):
                return
            if isinstance(estimate, Estimate):
                yield sketch, estimate
                continue
            with self.unless_refused():
                if estimate is None:
                    bound_s = self.hopeful_s(sketch)
                    if bound_s <= time_s or math.isclose(bound_s, time_s):
                        bound_s, estimate = sketch.bound_s(sketch.row_s), "priced"
                        self._witness(sketch)
                    heapq.heappush(queue, (0, bound_s, next(tie), sketch, estimate))
                    continue
                for found in sketch.estimates(self.scorer.memory_cap):
                    heapq.heappush(queue, (*found[:2], next(tie), sketch, found))
                self.priced.append(sketch)

    def _witness(self, sketch: Sketch) -> None:
        key = sketch.local_shapes
        if key not in self._witnesses or sketch.row_s < self._witnesses[key].row_s:
            self._witnesses[key] = sketch
