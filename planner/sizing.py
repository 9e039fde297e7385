"""How many GPUs a job needs, and how its days and its cost change with their number."""

import bisect
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from autopar.costmodel.presets import gpu_name, preset
from autopar.costmodel.throughput import batch_tokens
from autopar.errors import AutoparError, PlanError
from autopar.frontend.capture_cache import UnchangingJob
from autopar.frontend.job import Job
from autopar.ir.mesh import ProcessMesh
from autopar.ir.plan.context import DistContext
from autopar.planner.results.collect import assumptions, model_facts, nothing_fits, plan_of
from autopar.planner.results.result import entry
from autopar.planner.search.best_first import BestFirst
from autopar.planner.search.run import Search
from autopar.planner.search.score import Scored, Scorer, make_scorer
from autopar.planner.search.space import Offloading, Space

DEFAULT_TOKENS = 10**12
MOST_DEVICES = 1 << 14
_USUAL_STATE_BYTES = 16  # Of one weight under AdamW. It only tells where to start.
_INNER_GROWTH, _NEAR_MISS = 4, 1.25
# A doubling must make a step this much quicker to be listed; while a deadline is missed, the less.
_WORTH_IT, _STILL_HELPS = 1.5, 1.1
_WASTEFUL = 1.5  # The doublings end with one that takes this many times the fewest GPU-hours.
_LEAST_GAIN = 0.98  # A trial must promise this share of the best time.
_DAY_S = 86_400


@dataclass(frozen=True)
class Budget:
    tokens: int | None = None
    steps: int | None = None
    days: float | None = None
    price: float | None = None  # Of one GPU-hour.


def _least_bytes(scorer: Scorer) -> float:
    return min((one.memory_bytes for one in scorer.scored.values()), default=math.inf)


class _WinnerOnly(Search):
    """The front and the chain take most of a search, so they run only to make a near miss fit."""

    @property
    def _just_misses(self) -> bool:
        scorer = self.scorer
        return scorer.best is None and _least_bytes(scorer) < _NEAR_MISS * scorer.memory_cap

    def _front(self, queue: BestFirst, trials: int) -> None:
        if self._just_misses:
            super()._front(queue, trials)

    def refine(self) -> None:
        if self._just_misses:
            super().refine()

    def _descend(self, *args: Any, **how: Any) -> Scored | None:
        how.setdefault("gain", _LEAST_GAIN)
        return super()._descend(*args, **how)

    def _least_on_host(self) -> None:
        pass


class Sizing:
    def __init__(
        self,
        job: Job,
        gpu: str,
        budget: Budget,
        pins: Mapping[str, Any],
        progress: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`pins` are the `mesh`, `strategy`, `memory` and `host_memory` of `tune`."""
        self.job, self.gpu, self.budget = UnchangingJob(job), gpu_name(gpu), budget
        self.pins, self.progress = dict(pins), progress
        self.host_memory = self.pins.pop("host_memory", None)
        self.unit = ProcessMesh(**pins["mesh"]).world_size  # Every count is a multiple of it.
        self.node = preset(gpu, MOST_DEVICES).devices_per_node
        self.plans: dict[int, DistContext | None] = {}
        self.unfit: Scorer | None = None  # If nothing fits: the search that came nearest.
        self.refusal: PlanError | None = None
        self.first = self._scorer(self.unit)
        self.pins["strategy"] = self.first.space.strategy  # With the routing that it sampled.
        self.tokens_a_step = batch_tokens(self.first.space.example_graph)
        self.steps = self._steps()

    def _scorer(self, devices: int) -> Scorer:
        cluster = preset(self.gpu, devices).with_host_memory(self.host_memory)
        return make_scorer(self.job, cluster, **self.pins)

    def _steps(self) -> int | None:
        budget = self.budget
        if budget.steps:
            return budget.steps
        if self.tokens_a_step:
            return -(-(budget.tokens or DEFAULT_TOKENS) // self.tokens_a_step)
        if budget.tokens or budget.days or budget.price:
            raise AutoparError(
                "this batch has no tokens, so the run's length is unknown. Give it with --steps N."
            )
        return None

    def _step_s(self, devices: int) -> float | None:
        """None if no plan fits."""
        if devices not in self.plans:
            self.progress(devices)
            self.plans[devices] = None
            try:
                scorer = self.first if devices == self.unit else self._scorer(devices)
                self._narrow(scorer.space)
                _WinnerOnly(scorer).run(None, None)
            except PlanError as error:  # The pins may suit only some counts.
                self.refusal = self.refusal or error
            else:
                self.plans[devices] = plan_of(scorer, scorer.best) if scorer.best else None
                self.unfit = min(filter(None, (self.unfit, scorer)), key=_least_bytes)
        plan = self.plans[devices]
        return plan.predicted["step_time_s"] if plan else None

    def _narrow(self, space: Space) -> None:
        """By the next smaller count's winner: no layer split far more, and no new offload."""
        fewer = [
            plan for n, plan in sorted(self.plans.items()) if plan and n < space.cluster.devices
        ]
        if fewer:
            most = _INNER_GROWTH * fewer[-1].mesh.tp * fewer[-1].mesh.sep
            space.meshes = [m for m in space.meshes if m.tp * m.sep <= most] or space.meshes
            had = Offloading.of(fewer[-1].strategy.to_dict())
            space.offloadings = [o for o in space.offloadings if all(map(operator.le, o, had))]

    @property
    def _least_gpu_s(self) -> float:
        """Of a step, at the counts searched so far."""
        return min(n * plan.predicted["step_time_s"] for n, plan in self.plans.items() if plan)

    def _is_in_time(self, devices: int) -> bool:
        longest_s = self.budget.days * _DAY_S / (self.steps or 1) if self.budget.days else math.inf
        if self._least_gpu_s / devices > longest_s:
            return False
        return (step_s := self._step_s(devices)) is not None and step_s <= longest_s

    def _fewest(self, too_few: int, enough: int, holds: Callable[[int], Any], tries: int) -> int:
        """By bisection, in whole nodes where there are several."""
        counts = [
            count
            for count in range(too_few + self.unit, enough + 1, self.unit)
            if count <= self.node or count % self.node == 0 or count == enough
        ]
        for _ in range(tries):
            if len(counts) > 1:
                middle = (len(counts) - 1) // 2
                counts = counts[: middle + 1] if holds(counts[middle]) else counts[middle + 1 :]
        return counts[-1]

    def _counts(self) -> list[int]:
        doublings = [self.unit << n for n in range(max(MOST_DEVICES // self.unit, 1).bit_length())]
        state = _USUAL_STATE_BYTES * sum(p.numel() for p in self.job.model.parameters())
        start = bisect.bisect_left(doublings[:-1], state / self.first.memory_cap)
        counts = [*itertools.takewhile(self._step_s, doublings[start::-1])][::-1]
        for devices in doublings[start + 1 :]:
            step_s = self._step_s(devices)
            if counts:
                gain = (self._step_s(counts[-1]) or 0) / step_s if step_s else 0
                if gain < (_WORTH_IT if self._is_in_time(counts[-1]) else _STILL_HELPS):
                    break
            if step_s:
                counts.append(devices)
                if self._is_in_time(devices) and step_s * devices > _WASTEFUL * self._least_gpu_s:
                    break
        if not counts:
            way = "a larger GPU"
            raise nothing_fits(self.unfit, way) if self.unfit else cast(PlanError, self.refusal)
        if counts[0] > self.unit:
            counts.append(self._fewest(counts[0] // 2, counts[0], self._step_s, tries=16))
        in_time = min(filter(self._is_in_time, counts), default=0)
        if in_time // 2 in counts:
            counts.append(self._fewest(in_time // 2, in_time, self._is_in_time, tries=2))
        return sorted({*counts})

    def _option(self, devices: int) -> dict[str, Any]:
        plan, price = self.plans[devices], self.budget.price
        assert plan is not None
        days = self.steps and self.steps * plan.predicted["step_time_s"] / _DAY_S
        hours = days and days * 24 * devices
        figures = {"days": days, "gpu_hours": hours, "cost": price and hours and price * hours}
        return {"devices": devices, **entry(plan), **figures}

    def answer(self) -> dict[str, Any]:
        counts, budget, space = self._counts(), self.budget, self.first.space
        in_time = min(filter(self._is_in_time, counts), default=None)
        return {
            "ok": in_time is not None,
            "fewest": counts[0],
            "fewest_in_time": in_time if budget.days else None,
            "options": [self._option(devices) for devices in counts],
            "model": model_facts(space),
            "gpu": self.gpu,
            "memory_cap_bytes": self.first.memory_cap,
            "steps": self.steps,
            "tokens": self.steps and self.tokens_a_step and self.steps * self.tokens_a_step,
            "deadline_days": budget.days,
            "price": budget.price,
            "notes": [*preset(self.gpu, counts[-1]).warnings, *assumptions(space)],
        }
