"""The search: an Optuna study finds the winner and the front, and MCMC refines the winner."""

import math
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autopar.errors import PlanError
from autopar.ir.graph import derived
from autopar.planner.search.anneal import Chain
from autopar.planner.search.best_first import NO_CAP, BestFirst, Proposal
from autopar.planner.search.bound import ASSUMPTIONS, Floors, least_bound_s
from autopar.planner.search.score import Scored, Scorer
from autopar.planner.search.solve import Solver
from autopar.planner.search.space import (
    COMPILE,
    DEGREE,
    FUSED_LOSS,
    LEVEL,
    MICRO_BATCHES,
    MODE,
    STAGE,
    Offloading,
    Variant,
    random_candidate,
)
from autopar.planner.search.study import Study

_WINNER_TRIALS, _FRONT_TRIALS = 24, 42  # At most, unless more are asked for.
_FRONT_STEP, _FRONT_STEPS = 0.85, 14  # Each point is looked for under this share of the last.
_FINALISTS, _FINAL = 3, 1.03  # The best meshes are polished if they come within this.
# The share of the work outside the layers below which unfusing the loss cannot gain much, and what
# another variant must gain on one plan to be searched.
_HEAD_SHARE, _OTHER_GAIN = 0.05, 0.99
_CHAIN_STEPS = 48
# Beside a plan that needs no offload: the trials for one that does, and what it must promise.
_OFFLOAD_TRIALS, _OFFLOAD_GAIN = 4, 0.97
_HOST_STEP, _HOST_STEPS = 0.9, 4
OnProgress = Callable[[str, float | None], None]  # The phase, and the best time so far.


class Search:
    def __init__(
        self,
        scorer: Scorer,
        seed: int = 0,
        textbook: bool = True,
        time_limit: float | None = None,
        progress: OnProgress | None = None,
    ) -> None:
        self.scorer, self.space, self.solver = scorer, scorer.space, Solver(scorer, textbook)
        self.seed, self.time_limit, self.phase = seed, time_limit or math.inf, "optuna"
        self.facts: dict[str, Any] = {"trials": 0, "stopped_early": False, "found_by": "optuna"}
        self.variants = [self.space.first_variant]  # Those that have been searched.
        if progress:
            scorer.on_score = lambda: progress(
                self.phase, scorer.best.time_s if scorer.best else None
            )

    @derived
    def floors(self, variant: Variant, offloading: Offloading | None = None) -> Floors:
        return Floors(self.solver, variant, offloading)

    def _queue(
        self, variant: Variant, offloadings: list[Offloading], after: BestFirst | None = None
    ) -> BestFirst:
        return BestFirst(*(self.floors(variant, one) for one in offloadings), after=after)

    @property
    def _offloadings(self) -> list[Offloading]:
        """Those that the host has any room for."""
        return self.space.offloadings if self.space.host_cap else self.space.offloadings[:1]

    def _stop(self) -> bool:
        """The time limit waits for one plan that fits, unless none seems to."""
        has_plan = self.scorer.best is not None or len(self.scorer.scored) > _WINNER_TRIALS
        late = has_plan and time.monotonic() - self.scorer.started > self.time_limit
        self.facts["stopped_early"] |= late
        return late

    def _require_a_plan(self) -> None:
        if not self.scorer.scored:
            raise self.solver.refusal or PlanError("no valid plan was found. Pin less.")

    def draw(self, trials: int) -> None:
        """Random whole plans, with random dist attrs and cuts."""
        self.phase, chance = "random", random.Random(self.seed)
        self.facts["found_by"] = "random"
        self.space.meshes  # noqa: B018 (Its errors are for the user, not for one draw.)
        while self.facts["trials"] < trials and not self._stop():
            self.facts["trials"] += 1
            with self.solver.unless_refused():
                self.scorer.score(random_candidate(self.space, chance), "random")
        self._require_a_plan()
        self.scorer.take_least_risk()

    def run(self, trials: int | None, path: Path | None) -> None:
        self.study = study = Study(self.solver, self.seed, path)
        self.facts["resumed_trials"] = study.resumed
        try:
            self.propose(trials)
            study.record()
            self._require_a_plan()
            self.refine()
            self.try_risk()
            if not self.scorer.best and any(self.space.offloadings[-1]):
                self._least_on_host()
        finally:
            self.facts["trials"] = study.trials
            study.record()

    def propose(self, trials: int | None) -> None:
        scorer, study, cap = self.scorer, self.study, self.scorer.memory_cap
        most = -(-trials // 2) if trials else _WINNER_TRIALS
        variant, plain = self.variants[0], self._offloadings[:1]
        queue = self._queue(variant, plain)
        self._descend(queue, cap, most)
        if not scorer.best:  # The first trials may miss the cap by what no bound sees.
            self._descend(queue, cap, _WINNER_TRIALS, until_one_fits=True)
        queue = self._offload(queue, min(trials - study.trials, most) if trials else most, most)
        if not scorer.best:
            queue = self._queue(variant, plain)
            self._descend(queue, NO_CAP, _WINNER_TRIALS, until_one_fits=True)
            self._front(queue, _FRONT_TRIALS // 3)
        if not scorer.best and self._offloadings[1:]:
            self._front(self._queue(variant, self._offloadings[1:]), _FRONT_TRIALS // 3)
        if not scorer.scored and any(self.space.offloadings[0]):  # The host rules out all pinned.
            self._least_on_host()
            if not scorer.scored:
                self._descend(self._on_host(math.inf), NO_CAP, _WINNER_TRIALS, until_one_fits=True)
        self._require_a_plan()
        for toggle in (FUSED_LOSS, COMPILE):
            queue = (
                self._try_other(toggle, trials - study.trials if trials else most, most) or queue
            )
        if self._wants_other_level():
            other = self.space.values(LEVEL, self.space.meshes[0], {})[1]
            self.variants.append(self._leader_variant._replace(level=other))
            left = trials - study.trials if trials and scorer.best else _WINNER_TRIALS // 3
            tried = plain if scorer.best and not self._offloads(scorer.best) else self._offloadings
            self._descend(self._queue(self.variants[-1], tried), cap, min(left, most))
        if scorer.best:
            self._front(
                queue, min(trials - study.trials, 3 * _FRONT_TRIALS) if trials else _FRONT_TRIALS
            )
        study.fill(trials or 0, self._stop)

    @property
    def _leader_variant(self) -> Variant:
        return Variant.of(
            min(self.scorer.scored.values(), key=self.scorer.order).candidate.settings
        )

    def _try_other(self, toggle: str, left: int, most: int) -> BestFirst | None:
        """The best plan with this toggle the other way. If that gains, it returns its queue."""
        scorer, others = self.scorer, self.space.values(toggle, self.space.meshes[0], {})[1:]
        if not others or left < (3 if scorer.best else 1) or self._stop():  # The front needs some.
            return None
        leader, cap = min(scorer.scored.values(), key=scorer.order), scorer.memory_cap
        mesh, settings = leader.candidate.mesh, {**leader.candidate.settings, toggle: others[0]}
        variant = Variant.of(settings)
        if toggle == FUSED_LOSS and not variant.fuses_loss and self._has_small_head:
            return None
        if toggle == COMPILE and not scorer.best:  # It saves no memory.
            return None
        self.study.run(Proposal(mesh, settings, cap))
        best = scorer.best
        gains = best and (not scorer.fits(leader) or best.time_s < _OTHER_GAIN * leader.time_s)
        if not gains and (best or not variant.fuses_loss):
            return None
        self.variants.append(variant)
        is_plain = scorer.best and not self._offloads(scorer.best)
        queue = self._queue(variant, self._offloadings[: 1 if is_plain else None])
        self._descend(queue, cap, min(left - 1, most // 2))
        return queue if self._leader_variant == variant else None

    @property
    def _has_small_head(self) -> bool:
        whole = self.floors(self.variants[0], self._offloadings[0]).whole
        seconds = whole.times("none", False).total_s
        return bool(seconds[~whole.lowered.is_layer].sum() < _HEAD_SHARE * seconds.sum())

    def _offloads(self, scored: Scored) -> bool:
        return Offloading.of(scored.candidate.settings) != self.space.offloadings[0]

    def _offload(self, plain: BestFirst, left: int, most: int) -> BestFirst:
        """Looks for a quicker way to fit than `plain` has found. Returns the winner's queue."""
        scorer, cap = self.scorer, self.scorer.memory_cap
        if not self._offloadings[1:]:
            return plain
        queue = self._queue(self.variants[0], self._offloadings[1:], after=plain)
        if before := scorer.best:
            # Bounds favour layouts with more in flight, so the winner's own gets its turn too.
            spent = self.study.trials
            near = BestFirst(*queue.floors.values(), around=before.candidate)
            for some, sure in ((queue, False), (near, True)):
                trials = min(left - (self.study.trials - spent), _OFFLOAD_TRIALS)
                self._descend(some, cap, trials, sure=sure, gain=_OFFLOAD_GAIN)
            if scorer.best.time_s > _OFFLOAD_GAIN * before.time_s:
                return plain
            most = max(left - (self.study.trials - spent), 0)
        if not self._descend(queue, cap, most):
            self._descend(queue, cap, _WINNER_TRIALS, until_one_fits=True)
        return queue

    def try_risk(self) -> None:
        """The winner's layout in the memory that is in doubt. It wins only if nothing else fits."""
        scorer, best = self.scorer, self.scorer.best
        if best and scorer.is_cautious and not self._stop():
            cap = scorer.memory_cap + best.memory_bytes - best.peak_bytes
            plan = best.candidate
            with self.solver.unless_refused():
                self.solver.solve(plan.mesh, plan.settings, best.source, cap, like=plan)
        scorer.take_least_risk()

    def _on_host(self, host_cap: float) -> BestFirst:
        offloadings = filter(any, self.space.offloadings)
        return BestFirst(*(Floors(self.solver, self.variants[0], o, host_cap) for o in offloadings))

    def _least_on_host(self) -> None:
        """Nothing fits. For the error: the plans that would, with more of the host's memory."""
        host_cap = math.inf
        for _ in range(_HOST_STEPS):
            queue = self._on_host(host_cap)
            found = self._descend(
                queue, self.scorer.memory_cap, _WINNER_TRIALS // 3, until_one_fits=True
            )
            if not found or self.scorer.best:
                return
            host_cap = _HOST_STEP * found.host_bytes

    def _descend(
        self,
        queue: BestFirst,
        cap: int,
        most: int,
        until_one_fits: bool = False,
        sure: bool = True,
        gain: float = 1.0,
    ) -> Scored | None:
        """The best plan under `cap`. Unless `sure`, it ends when no trial is expected to gain."""

        def best() -> Scored | None:
            fitting = (
                one for one in self.scorer.scored.values() if not one.excess(cap, queue.host_cap)
            )
            return min(fitting, key=lambda one: (one.time_s, one.memory_bytes), default=None)

        for _ in range(most):
            found = best()
            if (found and until_one_fits) or self._stop():
                break
            proposal = queue.propose(
                cap, gain * found.time_s if found else math.inf, sure, self._stop
            )
            if proposal is None:
                break
            queue.tell(self.study.run(proposal))
        return best()

    def _front(self, queue: BestFirst, trials: int) -> None:
        """Under lower and lower caps, and then as small as the last plan can be made."""
        if trials < 1 or not self.scorer.scored:
            return
        end, each = self.study.trials + trials - 1, min(max(trials // _FRONT_STEPS, 1), 3)
        step, cap = min(_FRONT_STEP ** (_FRONT_STEPS * each / trials), _FRONT_STEP), NO_CAP
        found: Scored | None = min(self.scorer.scored.values(), key=self.scorer.order)
        while queue and self.study.trials < end and not self._stop():
            cap = int(step * (found.memory_bytes if found else cap))
            found = self._descend(queue, cap, min(each, end - self.study.trials), sure=False)
        smallest = min(self.scorer.scored.values(), key=lambda one: one.memory_bytes).candidate
        least = {
            t: self.space.values(t, smallest.mesh, smallest.settings)[-1]
            for t in (MICRO_BATCHES, MODE, STAGE)
        }
        if not self._stop():
            self.study.run(Proposal(smallest.mesh, {**smallest.settings, **least, DEGREE: None}, 1))

    def _wants_other_level(self) -> bool:
        """Without O2's second copy of the weights, a plan that hardly shards them is smaller.

        With one micro-batch it also casts them no more often.
        """
        leader = min(self.scorer.scored.values(), key=self.scorer.order)
        mesh, settings = leader.candidate.mesh, leader.candidate.settings
        shards = (settings[DEGREE] or mesh.replicas) if settings[STAGE] else 1
        gains = settings[MODE] != "none" or not self.scorer.best or settings[MICRO_BATCHES] == 1
        gains = gains or self._offloads(leader)
        is_open = len(self.space.values(LEVEL, mesh, {})) > 1
        return is_open and shards <= 2 and gains and not self._stop()

    def refine(self) -> None:
        self.phase, scorer = "mcmc", self.scorer
        ranked = sorted(scorer.scored.values(), key=scorer.order)
        firsts = {str(scored.candidate.mesh): scored for scored in reversed(ranked)}
        chain, best = Chain(self.solver, self.seed, self._stop), ranked[0]
        for finalist in sorted(firsts.values(), key=scorer.order)[:_FINALISTS]:
            is_close = scorer.fits(finalist) and finalist.time_s <= _FINAL * best.time_s
            if is_close or not scorer.fits(best):
                best = min(best, chain.polish(finalist), key=scorer.order)
        if (annealed := chain.anneal(best, _CHAIN_STEPS)) is not best:
            best = chain.polish(annealed)
        self.facts["mcmc"] = {
            "start_s": ranked[0].time_s,
            "end_s": best.time_s,
            "steps": _CHAIN_STEPS,
        }

    def conclusions(self) -> dict[str, Any]:
        scorer, best = self.scorer, self.scorer.best
        assert best is not None
        # The floors count on the cap, so a plan that does not fit may be under them.
        too_large = [one.time_s for one in scorer.scored.values() if not scorer.fits(one)]
        settings = best.candidate.settings
        variants = {Variant.of(settings)._replace(level=one.level) for one in self.variants}
        floors = [self.floors(one, Offloading.of(settings)) for one in sorted(variants)]
        bound_s = min([least_bound_s(floors, scorer.memory_cap), *too_large])
        facts = {"lower_bound_s": bound_s or None, "lower_bound_assumes": ASSUMPTIONS}
        return self.facts | facts | ({"found_by": "mcmc"} if best.source == "mcmc" else {})
