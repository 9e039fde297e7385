"""The search: screen the textbook layouts, let Optuna propose more, then refine the finalists."""

import itertools
import math
import random
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.profiles import load_cluster
from autopar.errors import AutoparError, PlanError
from autopar.frontend.job import Job
from autopar.ir.mesh import ProcessMesh
from autopar.ir.plan.strategy import Strategy
from autopar.planner.measure import check_measurable, keep_fastest
from autopar.planner.results.collect import collect, nothing_fits
from autopar.planner.results.result import Result
from autopar.planner.search.anneal import anneal, polish
from autopar.planner.search.score import Scored, Scorer, make_scorer
from autopar.planner.search.screen import Screen
from autopar.planner.search.sketch import Sketch
from autopar.planner.search.space import Settings, random_candidate

DEFAULT_TRIALS = 48
MAX_TRIALS = 100_000
_SCREENED = 120  # Layouts simulated, at most, in the order of their estimates.
_RELAXATIONS = 6
_FRONT_SKETCHES = 24
_HOPELESS = 3  # A trial whose bound is this many times the best time is pruned.
_POLISHED = 1.15  # Finalists within this of the best time.
_FRONT_CAPS = (0.85, 0.7, 0.55, 0.4, 0.25, 0.01)  # Of the winner's memory.
OnProgress = Callable[[str, float | None], None]  # The phase, and the best time so far.


def tune(
    job: Job,
    cluster: Cluster | str | Path | int | None = None,
    *,
    mesh: Mapping[str, int] | str | None = None,
    strategy: Strategy | Mapping[str, Any] | None = None,
    annotations: Mapping[str, Any] | None = None,
    memory: int | str | None = None,
    trials: int | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    sampler: str = "tpe",
    textbook: bool = True,
    measure: int | None = None,
    study: str | Path | None = None,
    progress: OnProgress | None = None,
) -> Result:
    """Search for the fastest plan that fits, and the front of time against memory.

    `cluster` is a profile, its file, a preset, or a number of ranks on this machine. `study` is
    the file that keeps the trials. `textbook=False` leaves out the column-then-row layouts.
    `measure` runs so many of the best plans on this machine, and keeps the fastest.
    """
    started = time.monotonic()
    trials = DEFAULT_TRIALS if trials is None else trials
    if sampler not in ("tpe", "random"):
        raise AutoparError(f"unknown sampler {sampler!r}. Use tpe or random.")
    if not 1 <= trials <= MAX_TRIALS or (time_limit is not None and not time_limit > 0):
        raise AutoparError(f"trials must be from 1 to {MAX_TRIALS:,}, and the time limit above 0.")
    if not isinstance(job, Job):
        raise AutoparError("give a Job: autopar.Job.from_file('model.py'), or Job(model, batch).")
    cluster = load_cluster(None, cluster) if isinstance(cluster, int) else load_cluster(cluster)
    if measure is not None:
        check_measurable(cluster, measure)
    scorer = make_scorer(job, cluster, mesh, strategy, annotations, memory, started)
    search = Search(scorer, seed, textbook, time_limit, progress)
    if sampler == "random":
        search.draw(trials)
    else:
        search.run(trials, Path(study) if study else None)
    if scorer.best is None:
        raise nothing_fits(scorer)
    result = collect(scorer, search.facts | {"sampler": sampler, "seed": seed})
    if measure:
        keep_fastest(job, result, measure)
    return result


class Search:
    def __init__(
        self,
        scorer: Scorer,
        seed: int,
        textbook: bool,
        time_limit: float | None,
        progress: OnProgress | None,
    ) -> None:
        self.scorer, self.space, self.screen = scorer, scorer.space, Screen(scorer)
        self.seed, self.textbook, self.time_limit = seed, textbook, time_limit
        self.facts: dict[str, Any] = {"trials": 0, "stopped_early": False}
        self.phase = "screening"
        if progress:
            scorer.on_score = lambda: progress(
                self.phase, scorer.best.time_s if scorer.best else None
            )

    def out_of_time(self) -> bool:
        late = time.monotonic() - self.scorer.started > (self.time_limit or math.inf)
        self.facts["stopped_early"] |= late
        return late

    def _stop_drawing(self) -> bool:
        return bool(self.scorer.scored) and self.out_of_time()

    def _stop(self) -> bool:
        return self.scorer.best is not None and self.out_of_time()

    def _require_a_plan(self) -> None:
        if not self.scorer.scored:
            raise self.screen.refusal or PlanError("no valid plan was found. Pin less.")

    def draw(self, trials: int) -> None:
        self.phase, chance = "random", random.Random(self.seed)
        self.space.meshes  # noqa: B018 (Its errors are for the user, not for one draw.)
        while self.facts["trials"] < trials and not self._stop_drawing():
            self.facts["trials"] += 1
            with self.screen.unless_refused():
                self.scorer.score(random_candidate(self.space, chance), "random")
        self._require_a_plan()

    def run(self, trials: int, path: Path | None) -> None:
        scorer = self.scorer
        self._screen()
        self._require_a_plan()
        if scorer.best is None:
            self._try_best_estimates(self.screen.priced, 1, 12)
            self._refine(self._leader())
        if scorer.best is None:
            return
        # Small plans for the front come from the fast sketches, and from those with few rows.
        small = [self.screen.sketches(m)[-1] for m in self.space.meshes if m.sep == 1]
        small.sort(key=self.screen.hopeful_s)
        sketches = [*self.screen.priced[:_FRONT_SKETCHES], *small[:_FRONT_SKETCHES]]
        for cap in [int(scorer.best.memory_bytes * share) for share in _FRONT_CAPS]:
            self._try_best_estimates(sketches, cap, 2)
        finalists = self._finalists(3)
        self._study(trials, path)
        self.phase = "polishing"
        for finalist in dict.fromkeys([*finalists, self._leader()]):
            if finalist.time_s <= _POLISHED * scorer.best.time_s:
                polish(self.screen, finalist, self._stop)
        self._refine(self._leader())

    def _leader(self) -> Scored:
        return min(self.scorer.scored.values(), key=self.scorer.order)

    def _finalists(self, count: int) -> list[Scored]:
        """The best plan of each of the best meshes."""
        ranked = sorted(self.scorer.scored.values(), key=self.scorer.order)
        firsts = {str(scored.candidate.mesh): scored for scored in reversed(ranked)}
        return sorted(firsts.values(), key=self.scorer.order)[:count]

    def _screen(self) -> None:
        scorer, misses = self.scorer, 0
        for sketch, estimate in itertools.islice(
            self.screen.promising(self._stop_drawing), _SCREENED
        ):
            with self.screen.unless_refused():
                self._try(sketch, estimate.toggles, "screening")
            misses += estimate.excess_bytes > 0
            if misses > _SCREENED // 8:
                break
        # Estimates judge tp by its textbook form, so among few meshes each gets one real chance.
        tried = {str(scored.candidate.mesh) for scored in scorer.scored.values()}
        for mesh in self.space.meshes if len(self.space.meshes) <= _FRONT_SKETCHES else ():
            if str(mesh) not in tried:
                self._try_best_estimates(self.screen.sketches(mesh), scorer.memory_cap, 1)

    def _try_best_estimates(self, sketches: list[Sketch], cap: int, count: int) -> None:
        estimates = []
        for sketch in dict.fromkeys(sketches) if not self._stop() else ():
            with self.screen.unless_refused():
                estimates.append((sketch.best_estimate(cap), sketch))
        for estimate, sketch in sorted(estimates, key=lambda pair: pair[0][:2])[:count]:
            with self.screen.unless_refused():
                self._try(sketch, estimate.toggles, "screening", cap)

    def _try(
        self, sketch: Sketch, toggles: Settings, source: str, cap: int | None = None
    ) -> Scored:
        tried = [sketch] if self.textbook or sketch.mesh.tp == 1 else []
        relaxed = self.screen.relaxed(sketch, most=_RELAXATIONS if tried else math.inf)
        if relaxed and (relaxed != sketch.tp or not tried):
            tried.append(self.screen.sketch(sketch.mesh, sketch.settings, relaxed))
        scored = [
            self.scorer.with_least_recompute(one.candidate(toggles), source, cap) for one in tried
        ]
        return min(scored, key=self.scorer.order)

    def _study(self, trials: int, path: Path | None) -> None:
        from autopar.planner.search.study import run_study, study_name

        space, self.phase = self.space, "optuna"
        name = study_name(
            space.example_graph.fingerprint,
            space.example_graph.signature.example_shapes,
            sorted(space.frozen),
            space.optimizer,
            space.cluster.fingerprint,
            [str(mesh) for mesh in space.meshes],
            sorted(space.pinned.items()),
            sorted(map(str, space.pins(space.first_level).items())),
            (self.scorer.memory_cap, self.seed, self.textbook),
        )

        def objective(mesh: ProcessMesh, toggles: Settings) -> Scored | None:
            sketch, best = self.screen.sketch(mesh, toggles), self.scorer.best
            with self.screen.unless_refused():
                limit_s = _HOPELESS * best.time_s if best else math.inf
                # The first bound needs no pricing.
                if (
                    self.screen.hopeful_s(sketch) < limit_s
                    and sketch.bound_s(sketch.row_s) < limit_s
                ):
                    return self._try(sketch, toggles, "optuna")
            return None

        counts = run_study(
            space, objective, self._finalists(8), trials, self.seed, path, name, self._stop
        )
        self.facts["trials"], self.facts["resumed_trials"] = counts

    def _refine(self, start: Scored) -> None:
        self.phase = "mcmc"
        steps = min(max(6000 // len(self.space.example_graph.blocks), 60), 240)
        best = anneal(self.scorer, start, steps, self.seed, self.out_of_time)
        self.facts["mcmc"] = {"start_s": start.time_s, "end_s": best.time_s, "steps": steps}
