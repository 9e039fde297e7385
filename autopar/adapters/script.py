"""`autopar.prepare`: a script for one device runs on every rank, and its model under a plan."""

import contextlib
import copy
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions.utils import lazy_property
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from autopar.engine import Engine
from autopar.errors import AutoparError, CaptureError, CheckFailed
from autopar.frontend.capture import capture
from autopar.frontend.job import Job
from autopar.frontend.optim.several import OneOrSeveral, is_optimizer
from autopar.frontend.trace.model_state import Function
from autopar.frontend.trace.results import flatten_result
from autopar.ir.batch import flatten_batch, map_tensors, objects_in
from autopar.ir.graph import Value
from autopar.ir.ops.base import is_capturing
from autopar.ir.plan.context import DistContext
from autopar.ir.plan.precision import Precision
from autopar.ir.plan.strategy import Strategy
from autopar.runtime.execute.calls import Call, Calls
from autopar.runtime.ranks.agreement import agree, from_rank_zero
from autopar.runtime.ranks.faults import watching_peers
from autopar.runtime.ranks.random_state import random_state, set_random_state
from autopar.runtime.ranks.watchdog import PROGRESS
from autopar.runtime.state.guard import Guard
from autopar.runtime.state.parameters.pending import content
from autopar.runtime.state.state_dicts import (
    take_back_copies,
    whole_optimizer_state,
    with_whole_state,
)

_MICRO_BATCHES = "gradient_merge.micro_batches"
_FUSED_LOSS = "fused_passes.linear_cross_entropy"
_ENGINES = weakref.WeakKeyDictionary[nn.Module, "weakref.ref[ScriptEngine]"]()


def prepare(
    model: nn.Module, optimizer: OneOrSeveral | None = None, *loaders: Any, **options: Any
) -> Any:
    """Returns what it was given. Every rank runs the same script, on the same global batches.

    The options are those of `Engine`: context, mesh, strategy and annotations.
    """
    if unknown := options.keys() - {"context", "mesh", "strategy", "annotations"}:
        raise AutoparError(
            f"prepare takes context, mesh, strategy and annotations, not {min(unknown)}."
        )
    if not isinstance(model, nn.Module) or not (optimizer is None or is_optimizer(optimizer)):
        raise AutoparError("the arguments are prepare(model, optimizer, loader).")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise AutoparError(f"prepare takes the plain model. Drop {type(model).__name__}.")
    if any(isinstance(one, Optimizer) for one in loaders):
        raise AutoparError("give several optimizers as a list: prepare(model, [one, other]).")
    for loader in (one for one in loaders if isinstance(one, DataLoader)):
        for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
            if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
                raise AutoparError(
                    "every rank reads the same global batch. Drop the DistributedSampler, and "
                    "give the loader the global batch size."
                )
    engine = ScriptEngine(model, optimizer, **options)
    engine.route()
    engine.share_random_state()
    return model if optimizer is None and not loaders else (model, optimizer, *loaders)


def engine_of(model: nn.Module) -> "ScriptEngine":
    """The Engine behind a model that was prepared, or whose trainer has a plan."""
    engine = _ENGINES[model]() if isinstance(model, nn.Module) and model in _ENGINES else None
    if engine is None:
        raise AutoparError("this model has not been through autopar.prepare or autopar.attach.")
    return engine


def _as_called(model: nn.Module, batch: Any) -> Any:
    """The model's own hooks have run outside, and the script's autocast comes with the batch."""
    method, args, kwargs, autocast = batch
    device = next(model.parameters()).device.type
    given, form = flatten_batch((args, kwargs))
    with (
        _caching_nothing((args, kwargs)),
        torch.autocast(device, autocast) if autocast else contextlib.nullcontext(),
    ):
        result = method(model, *args, **kwargs)
    now, form_now = flatten_batch((args, kwargs))
    if form != form_now or any(map(operator.is_not, given, now)):
        raise CaptureError(
            "it changes a list, a dict or an object among its arguments. Return what it adds."
        )
    return result


@contextlib.contextmanager
def _caching_nothing(arguments: Any) -> Iterator[None]:
    """To read a cached property, as a distribution's `probs`, is no change of an argument."""
    unread = [
        (one, name)
        for one in objects_in(arguments)
        for name, member in inspect.getmembers_static(type(one))
        if isinstance(member, functools.cached_property | lazy_property) and name not in vars(one)
    ]
    yield
    for one, name in unread:
        vars(one).pop(name, None)


def _forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return model.forward(*args, **kwargs)


def _loss_to_plan_for(model: nn.Module, batch: Any) -> Tensor:
    """The model's own, or one that gives every output a gradient."""
    leaves = flatten_result(_as_called(model, batch))[0]
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    outputs = [x for x in tensors if x.is_floating_point() and x.requires_grad]
    if own := [x for x in outputs if x.ndim == 0]:
        return own[0]
    # A first call that only evaluates may have none, as where it returns an accuracy.
    trained = [p for p in model.parameters() if p.requires_grad]
    return functools.reduce(torch.add, [x.sum() for x in outputs or tensors + trained[-1:]])


class ScriptEngine(Engine):
    """Runs a script's own calls. `reads_early` says that it reads results before their backward."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: OneOrSeveral | None,
        context: DistContext | str | Path | None = None,
        reads_early: bool = False,
        **options: Any,
    ) -> None:
        if model in _ENGINES:
            raise AutoparError("this model has a plan already. Build a new one.")
        self.guard, self._reads_early = Guard(gathers=True), reads_early
        self.guard.forward = vars(model), model.forward
        self.calls = Calls(self._collective, lambda: (self.steps, self.updates, self.guard.writes))
        self._example: Any = None
        vars(model)["forward"] = model.forward
        super().__init__(model, None, optimizer, context, **options)
        self._use_optimizer()
        with_whole_state(model)
        _ENGINES[model] = weakref.ref(self)

    def route(self) -> None:
        """From now on the model's `forward`, as it is now, runs under the plan."""
        if not self.is_routed:
            self.guard.forward = vars(self.model), self.model.forward
            self.model.forward = self._routed = _Routed(self, self.model.forward)
            if callable(generate := getattr(self.model, "generate", None)):
                vars(self.model)["generate"] = _OnWholeModel(self, generate)

    @property
    def is_routed(self) -> bool:
        return hasattr(self, "_routed")

    def share_random_state(self) -> None:
        """A script that sets no seed must still shuffle and draw alike on all ranks."""
        set_random_state(from_rank_zero(lambda: random_state(self.device)), self.device)

    def use(self, optimizer: Optimizer) -> None:
        with self.guard.lifted():
            self.optimizer = optimizer
            self._use_optimizer()

    def optimizer_state_for_saving(self, saves: bool) -> dict[str, Any]:
        """Whole, on the host of each rank that `saves`. All ranks must call."""
        with self.guard.lifted():
            state = self.optimizer.state_dict()
        whole_optimizer_state(self.optimizer, state, "cpu" if saves else "meta")
        return state

    @contextlib.contextmanager
    def _collective(self, name: str) -> Iterator[None]:
        """The script's own modes must not reach a capture, a calibration or a step."""
        with (
            watching_peers(name),
            PROGRESS.within(name),
            torch.inference_mode(False),
            torch.autocast(self.device.type, enabled=False),
            self.guard.lifted(),
        ):
            yield

    def call(
        self,
        method: Callable[..., Any],
        args: Any,
        kwargs: Mapping[str, Any],
        seed: int | None = None,
    ) -> Any:
        """`method(model, *args, **kwargs)`. Without a `seed`, torch's own generator gives one."""
        kind = self.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        mode = "forward" if torch.is_grad_enabled() else "forward without gradients"
        batch = method, *map_tensors((tuple(args), dict(kwargs)), _as_input), autocast
        chance = torch.Generator().set_state(torch.get_rng_state())
        drawn = int(torch.randint(1 << 62, (), generator=chance, device="cpu"))
        with self._collective("forward"):
            self._example = batch
            try:
                entry, request, env = self._choose(mode, batch, drawn if seed is None else seed)
            finally:
                self._example = None
            executor = self._executor_of(mode, entry)
            if seed is None and (executor.is_random or entry.graph.signature.values.drawing):
                way_out = "Seed torch alike on all, and let all draw the same numbers from it."
                agree(f"dropout or noise from seed {drawn}", way_out, wait=False)
                torch.set_rng_state(chance.get_state())
            if mode == "forward":
                self._check_precision(autocast)
                self._program, self._are_applied = executor.program, False
            unfused = functools.partial(self.programs[mode].unfused_executor_of, entry)
            call = Call(self.calls, executor, request.leaves, env, request.seed or 0, unfused)
            result, fields, written = call.start()
        for (path, key), value in fields.items():
            vars(self.model.get_submodule(path))[key] = value
        for at, value in written.items():
            if value.requires_grad:
                raise AutoparError(
                    "the model writes a trained result into its argument. Return it."
                )
            request.leaves[at].copy_(value)
        return result

    def _check_precision(self, autocast: torch.dtype | None) -> None:
        if (
            Precision.of(self.weights.context.strategy.amp).scales_loss
            and autocast != torch.float16
        ):
            raise AutoparError(
                "this plan is for fp16, whose loss a prepared script scales itself. Use "
                "torch.autocast and a GradScaler in the script, or tune for bf16."
            )

    def _functions(self) -> dict[str, Function]:
        return super()._functions() | dict.fromkeys(
            ("forward", "forward without gradients"), _as_called
        )

    def _start(self, context: DistContext) -> None:
        super()._start(context)
        self.updater.scale, self.updater.measures_always = None, False

    def _optimizer_step(self, optimizer: Optimizer, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if self.context is not None:
            self.calls.settle()
            updates = self.updates
            super()._optimizer_step(optimizer)
            if self.updates > updates:
                self.calls.has_updated = True
                take_back_copies(set(map(id, self.weights.parameters.values())))
        return loss

    @contextlib.contextmanager
    def gathered(self) -> Iterator[nn.Module]:
        self.calls.settle()
        with super().gathered() as model:
            yield model

    def _planner(self, batch: Any) -> Callable[[], DistContext]:
        plan = super()._planner(batch)

        def for_training() -> DistContext:
            """A script may evaluate first."""
            was_off = not any(module.training for module in self.model.modules())
            with contextlib.ExitStack() as restore:
                if was_off:
                    restore.callback(self.model.eval)
                    self.model.train()
                return plan()

        return for_training

    def _job(self, batch: Any) -> Job:
        if batch is not self._example:
            return super()._job(batch)
        return Job(self.model, batch, _loss_to_plan_for, self.optimizer)

    def _search(self, job: Job, cluster: Any, strategy: Strategy) -> DistContext:
        """No prediction holds a script's second forward, or its read of a fused loss's logits.

        So micro-batches, where they would cost that, and a fused loss are the last ways to fit.
        """
        if job.batch is not self._example:
            return super()._search(job, cluster, strategy)
        has_own_loss = functools.cache(lambda: self._has_own_loss(job))
        is_free = _MICRO_BATCHES not in strategy.pinned() and self._mesh.get("pp", 1) == 1
        plain = Strategy({_FUSED_LOSS: False}).updated(strategy)
        if is_free and (self._reads_early or not has_own_loss()):
            with contextlib.suppress(CheckFailed):
                return super()._search(job, cluster, plain.updated({_MICRO_BATCHES: 1}))
        try:
            return super()._search(job, cluster, plain)
        except CheckFailed:
            if _FUSED_LOSS in strategy.pinned() or not has_own_loss():
                raise
        return super()._search(job, cluster, strategy)

    def _has_own_loss(self, job: Job) -> bool:
        how: Any = {"device_type": self.device.type, "mode": "forward"}
        graph = capture(self.model, _as_called, job.batch, **how)
        leaves = graph.output_leaves[: graph.output_spec.child(0).num_leaves]
        return any(isinstance(x, Value) and x.requires_grad and not x.shape for x in leaves)


def _as_input(tensor: Tensor) -> Tensor:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise AutoparError(
            "an input of the prepared model needs a gradient, which would not come back. Put the "
            "modules that make it into the model, or detach it."
        )
    return content(tensor).detach()


class _Routed:
    """Stands for a model's `forward`. A copy of the model gets the plain one."""

    def __init__(self, engine: ScriptEngine, forward: Callable[..., Any]) -> None:
        functools.update_wrapper(self, forward, updated=())
        self.engine, self.forward = engine, forward

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            raise AutoparError(
                "a prepared model cannot run within another's pass. Prepare only the outer."
            )
        if self.engine.guard.is_lifted:
            return self.forward(*args, **kwargs)
        return self.engine.call(_forward, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.forward, memo)

    def __reduce__(self) -> Any:
        return self.forward.__reduce__()


class _OnWholeModel(_Routed):
    """For `generate`, whose loop reads each result and changes its cache."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if self.engine.guard.is_lifted else self.engine.gathered():
            return self.forward(*args, **kwargs)
