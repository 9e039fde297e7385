"""The public Engine: the runtime's, which also finds a plan when it is given none."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from autopar.errors import PlanError
from autopar.frontend.job import Job
from autopar.frontend.lazy.init import is_lazy, materialize, named_tensors
from autopar.frontend.optim.several import OneOrSeveral
from autopar.frontend.trace.model_state import Function
from autopar.ir.mesh import ProcessMesh, parse_degrees
from autopar.ir.plan.context import DistContext
from autopar.ir.plan.strategy import Strategy
from autopar.ir.sharding.annotations import Annotations, check_annotations
from autopar.planner.hand_plan import hand_plan
from autopar.runtime.engine import PlannedEngine
from autopar.runtime.loop.fit import fit
from autopar.runtime.ranks.agreement import from_rank_zero
from autopar.runtime.ranks.process import group_timeout
from autopar.runtime.state.weights import state_dict_with
from autopar.units import format_seconds

Mesh = str | Mapping[str, int] | None
StrategyLike = Strategy | Mapping[str, Any] | None


class Engine(PlannedEngine):
    """Trains `model` under a plan. Every rank makes the same calls, with the same global batch.

    Without a `context`, rank 0 searches at the first batch, within `mesh`, `strategy` and
    `annotations`. An `example_batch` makes that happen at once.
    """

    fit = fit
    _searches = True

    def __init__(
        self,
        model: nn.Module,
        compute_loss: Function | None = None,
        optimizer: OneOrSeveral | None = None,
        context: DistContext | str | Path | None = None,
        max_grad_norm: float | None = None,
        *,
        strategy: StrategyLike = None,
        mesh: Mesh = None,
        annotations: Annotations | None = None,
        example_batch: Any = None,
    ) -> None:
        self._strategy, self._mesh = Strategy(strategy), parse_degrees(mesh)
        self._annotations = annotations
        if annotations:
            check_annotations(model, annotations)
        context = self._given(context)
        if context is not None:
            self._check_against(context)
        super().__init__(model, compute_loss, optimizer, context, max_grad_norm)
        if example_batch is not None:
            self._ensure_started(example_batch)

    def _check_against(self, context: DistContext) -> None:
        planned = context.mesh.degrees | context.strategy.to_dict()
        for name, value in (self._mesh | self._strategy.pinned()).items():
            if planned[name] != value:
                raise PlanError(
                    f"{name} is {planned[name]!r} in the plan, and {value!r} in the Engine's "
                    "arguments. Drop the argument, or drop the plan to search at launch."
                )

    def _ensure_started(self, batch: Any = None) -> None:
        if self.context is not None:
            return
        if batch is None:
            raise PlanError(
                "this Engine makes its plan at the first batch, and has seen none. "
                "Call step first, or pass example_batch= or context=."
            )
        # Planning must not leave rank 0's random numbers out of step with the others'.
        with torch.random.fork_rng(devices=[]):
            context = from_rank_zero(self._planner(batch))
        self._start(context)

    def _planner(self, batch: Any) -> Callable[[], DistContext]:
        """Called on every rank; its result runs on rank 0."""
        mesh, kind = ProcessMesh(**self._mesh), self.device.type  # type: ignore[arg-type]
        if not self._searches or (dist.get_world_size() == mesh.world_size == 1 and kind == "cpu"):
            return lambda: hand_plan(
                self._job(batch), mesh, self._strategy, kind, self._annotations
            )

        from autopar.costmodel.profiles import load_cluster

        cluster = load_cluster()

        return lambda: self._search(self._job(batch), cluster, self._strategy)

    def _job(self, batch: Any) -> Job:
        return Job(self.model, batch, self.compute_loss, self.optimizer)

    def _search(self, job: Job, cluster: Any, strategy: Strategy) -> DistContext:
        from autopar.planner.report.phrases import describe
        from autopar.planner.tune import tune

        plan = tune(
            job,
            cluster,
            mesh=self._mesh,
            strategy=strategy,
            annotations=self._annotations,
            time_limit=group_timeout().total_seconds() / 2,  # The others are waiting.
        ).best
        step = format_seconds(plan.predicted["step_time_s"])
        layout = describe(plan.mesh, plan.strategy)
        print(f"autopar: {layout}, predicted at {step} a step.", file=sys.stderr)
        return plan

    def full_state_dict(self) -> dict[str, Any]:
        """On rank 0, a state dict that loads into the plain model. All ranks must call."""
        if self.context is not None or self._after_start:
            return super().full_state_dict()
        if self.rank != 0:
            return {}
        lazy = [item for item in named_tensors(self.model).items() if is_lazy(item[1])]
        values = {id(tensor): materialize(tensor, name, self.seed) for name, tensor in lazy}
        return state_dict_with(self.model, values)
