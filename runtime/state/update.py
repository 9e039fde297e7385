"""Runs a Program's update: the norm, clipping, loss scaling and the user's optimizer."""

import contextlib
import functools
import warnings
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, optim

from autopar.errors import AutoparError
from autopar.frontend.optim.hooks import (
    POST_HOOKS,
    PRE_HOOKS,
    global_hooks,
    has_replaced_step,
    hooks_of,
    hooks_through,
    without_hooks,
)
from autopar.frontend.optim.parts import Counters, States, holding_only, is_torchs, nested
from autopar.frontend.optim.probe import is_declared
from autopar.frontend.optim.several import Several, each_of
from autopar.ir.plan.precision import Precision
from autopar.runtime.lower.groups import WORLD
from autopar.runtime.lower.program import Program
from autopar.runtime.ranks.transfers import Readback, upload
from autopar.runtime.state.bucket import BucketState
from autopar.runtime.state.foreign import around_own_step, guarded, watching_state
from autopar.runtime.state.optimizers import Optimizers
from autopar.runtime.state.turns import TurnTaker
from autopar.runtime.state.weights import Weights
from autopar.torch_internals import DisableTorchFunction, disable_current_modes, is_fake

GROWTH_INTERVAL = 2000  # Steps without an overflow before the scale doubles, as in torch.


@functools.cache
def _fused_adam_listens() -> bool:
    """`grad_scale` and `found_inf` are private. If torch ignored them, nothing would clip."""
    with disable_current_modes(), DisableTorchFunction():
        weight = torch.zeros(1, dtype=torch.float32, device="cpu")
        adam = optim.Adam([weight], betas=(0.5, 0.5), fused=True)
        for found_inf in (1.0, 0.0):
            weight.grad = torch.full_like(weight, 8.0)
            told = {"grad_scale": 4.0, "found_inf": found_inf}
            vars(adam).update({name: weight.new_tensor(value) for name, value in told.items()})
            with without_hooks(adam):
                adam.step()
        return bool(adam.state[weight]["exp_avg"] == 1)


class Updater:
    def __init__(self, weights: Weights, optimizers: Optimizers) -> None:
        self.weights, self.optimizers = weights, optimizers
        amp = weights.context.strategy.amp
        self.scale: LossScale | None = None
        if Precision.of(amp).scales_loss:
            self.scale = LossScale(amp.init_loss_scaling, weights.device, weights.links.rank == 0)
        self.grad_norm: Tensor | None = None
        self.measures_always = True  # Or not in `optimizer.step()`, where a script clips itself.

    @property
    def loss_scale(self) -> float:
        return self.scale.latest()[0] if self.scale else 1.0

    @property
    def skipped(self) -> bool:
        return self.scale is not None and self.scale.latest()[2]

    def update(
        self,
        program: Program,
        optimizer: optim.Optimizer,
        loss_share: Tensor | None,
        max_norm: float | None,
        keep: bool,
    ) -> Tensor:
        """Returns the sum of all ranks' `loss_share`. With `keep` the gradients stay."""
        weights, run = self.weights, _Update(self, optimizer, loss_share, max_norm)
        skipped = ("square", "total") if keep and not self.measures_always else ()
        try:
            for task in program.held(program.update, weights.links.coordinates["pp"]):
                if task.kind in skipped:
                    continue
                if task.target < 0:
                    getattr(run, task.kind)()
                elif weights.states[task.target].reduced:
                    getattr(run, task.kind)(weights.states[task.target])
        finally:
            for name in weights.with_gradient:
                weights.parameters[name].grad = None
        self.grad_norm = run.norm
        if not keep:
            weights.drop_gradients()
        return run.totals[0]


class _Update:
    """One run of a Program's update. Each method is a kind of task."""

    def __init__(
        self,
        updater: Updater,
        optimizer: optim.Optimizer,
        loss_share: Tensor | None,
        max_norm: float | None,
    ) -> None:
        self.weights, self.optimizer, self.max_norm = updater.weights, optimizer, max_norm
        self.steppers = [_Stepper(one, updater) for one in each_of(optimizer)]
        self.scale: Any = updater.scale
        self.totals = torch.zeros(2, dtype=torch.float64, device=self.weights.device)
        if loss_share is not None:
            self.totals[0] = loss_share.reshape(())
        self.squares: list[Tensor] = []
        self.divisor: Tensor | None = None
        self.overflowed: Tensor | None = None
        self.skips = False
        self.norm: Any = None
        # A fused Adam divides as it reads, which saves a pass over the gradients.
        is_adam = all(type(one) in (optim.Adam, optim.AdamW) for one in each_of(optimizer))
        is_adam = is_adam and not any(one.has_code_before for one in self.steppers)
        groups = optimizer.param_groups
        self.fused = is_adam and all(group["fused"] for group in groups) and _fused_adam_listens()

    def square(self, state: BucketState) -> None:
        self.squares.append(state.squares())

    def total(self) -> None:
        if self.squares:
            self.totals[1] = torch.stack(self.squares).sum()
        self.weights.links[WORLD].all_reduce(self.totals)()
        self.norm = self.totals[1].sqrt()

    def unscale(self) -> None:
        if self.scale is None:  # The script scales its own loss.
            return
        self.divisor, self.norm = self.scale.factor, self.norm / self.scale.factor
        self.overflowed = overflowed = ~self.totals[1].isfinite()
        # Only a fused optimizer can skip a step by itself. For any other the host must ask.
        self.skips = not self.fused and not is_fake(overflowed) and bool(overflowed.item())

    def clip(self) -> None:
        if self.max_norm is not None:
            excess = ((self.norm + 1e-6) / self.max_norm).clamp(min=1)
            self.divisor = excess if self.divisor is None else excess * self.divisor

    @functools.cached_property
    def _told(self) -> dict[str, Tensor]:
        told = {"grad_scale": self.divisor, "found_inf": self.overflowed} if self.fused else {}
        return {name: t.float() for name, t in told.items() if t is not None}  # Or a GradScaler's.

    def turns(self) -> None:
        def step(names: list[str]) -> None:
            for stepper in self.steppers:
                if own := stepper.names.intersection(names):
                    stepper.call(own, self._told)

        if not self.skips:
            taker = TurnTaker(
                self.weights, States(self.optimizer), None if self.fused else self.divisor, step
            )
            taker.run(frozenset().union(*(stepper.in_turns for stepper in self.steppers)))

    def publish(self, state: BucketState) -> None:
        if self.skips or state.summed is None or state.bucket.offloads:
            return
        weights, names = self.weights, state.slots.keys() & self.weights.with_gradient

        def ready(summed: Tensor) -> Tensor:
            cast = summed.to(state.master.dtype)
            return cast if self.divisor is None or self.fused else cast.div_(self.divisor)

        owners = weights.turns.owners.keys()
        shard = ready(state.summed) if owners.isdisjoint(state.slots) else None
        for name in names - owners:
            view = state.shard_view(
                state.summed if shard is None else shard, name, weights.pieces[name]
            )
            weights.parameters[name].grad = ready(view) if shard is None else view

    def step(self) -> None:
        for stepper in () if self.skips else self.steppers:
            stepper.finish(self._told)
        if isinstance(self.optimizer, Several):  # Or a scheduler of the whole list would warn.
            vars(self.optimizer)["_opt_called"] = True

    def rescale(self) -> None:
        if self.scale is not None:
            self.scale.update(self.overflowed)


class _Stepper:
    """One optimizer's step. As several calls, it looks like one to its counters and its hooks."""

    def __init__(self, optimizer: optim.Optimizer, updater: Updater) -> None:
        self.optimizer, self.weights = optimizer, updater.weights
        self.names, self.needs = (
            updater.optimizers.names(optimizer),
            updater.optimizers.needs(optimizer),
        )
        weights, may_offload = self.weights, self.weights.context.strategy.offload.optimizer
        self.in_turns = {
            name
            for name in (self.names if may_offload else self.needs.whole)
            if weights.bucket(name).offloads or weights.has_owner(name)
        }
        self._counters = Counters(optimizer) if self.in_turns else None
        self._is_replaced = has_replaced_step(optimizer)
        self.has_code_before = self._is_replaced or bool(hooks_of(optimizer, PRE_HOOKS))
        if self.in_turns and hooks_of(optimizer, PRE_HOOKS):
            raise AutoparError(
                f"a hook before {type(optimizer).__name__}'s step would not see the gradient of "
                f"{min(self.in_turns)}, which this plan steps apart. Drop the hook, and change "
                "gradients between engine.forward_backward and engine.update."
            )
        if self.in_turns and self._is_replaced:
            raise AutoparError(
                f"this {type(optimizer).__name__}'s `step` was replaced on the instance, and this "
                "plan calls it several times an update. Use a subclass, or a hook after the step."
            )
        self._states = None if is_torchs(optimizer) else States(optimizer)

    def call(self, names: Collection[str] | None, told: Mapping[str, Tensor]) -> None:
        with contextlib.ExitStack() as stack:
            if self._counters:
                self._counters.restore()
                stack.enter_context(without_hooks(self.optimizer))
            else:
                guard = functools.partial(guarded, self.weights)
                stack.enter_context(hooks_through(self.optimizer, guard))
            if self._states:
                stepped = self.names if names is None else names
                stack.enter_context(
                    watching_state(self.optimizer, self._states, self.needs, self.weights, stepped)
                )
            if names is not None:
                kept = {id(self.weights.parameters[name]) for name in names}
                stack.enter_context(holding_only(self.optimizer, kept, self.needs.drops_groups))
            if self._is_replaced:
                stack.enter_context(around_own_step(self.weights, self.optimizer))
            vars(self.optimizer).update(told)
            for name in told:
                stack.callback(vars(self.optimizer).pop, name, None)
            self.optimizer.step()

    def finish(self, told: Mapping[str, Tensor]) -> None:
        """With what lies in place. Each rank calls it at least once, so that its counters go on."""
        has_strangers = self.weights.context.mesh.pp > 1 and not is_declared(self.optimizer)
        rest = self.in_turns or has_strangers
        self.call((self.names & self.weights.slots.keys()) - self.in_turns if rest else None, told)
        for name in (self.needs.whole & self.weights.slots.keys()) - self.in_turns:
            self.weights.take_back(name)
        for one in [*nested(self.optimizer).values()][::-1] if self.in_turns else ():
            for hook in [
                *vars(one).get(POST_HOOKS, {}).values(),
                *global_hooks(POST_HOOKS).values(),
            ]:
                guarded(self.weights, hook)(one, (one,), {})


class LossScale:
    def __init__(self, initial: float, device: torch.device, warns: bool) -> None:
        self._device, self._warns = device, warns
        self._unread: deque[Readback] = deque()
        self.restore(initial, 0)

    def restore(self, scale: float, good_steps: int) -> None:
        self._read(wait=True)
        state = torch.tensor([scale, good_steps], dtype=torch.float64)
        self.factor, self._good_steps = upload(state, self._device)
        self._latest = float(scale), good_steps, False

    def update(self, overflowed: Tensor) -> None:
        good_steps = torch.where(overflowed, 0, self._good_steps + 1)
        grows = good_steps == GROWTH_INTERVAL
        self.factor = torch.where(overflowed, self.factor / 2, self.factor * (1 + grows))
        self._good_steps = good_steps * ~grows
        if not is_fake(overflowed):
            state = torch.stack([self.factor, self._good_steps, overflowed.double()])
            self._unread.append(Readback(state))
        self._read(wait=False)

    def latest(self) -> tuple[float, int, bool]:
        """The scale, the steps since it changed, and whether the last was skipped. It waits."""
        self._read(wait=True)
        return self._latest

    def _read(self, wait: bool) -> None:
        while self._unread and (wait or self._unread[0].has_arrived):
            scale, good_steps, skipped = self._unread.popleft().get().tolist()
            self._latest = scale, int(good_steps), bool(skipped)
            if skipped and self._warns:
                warnings.warn(
                    f"fp16 gradients overflowed: a step was skipped, "
                    f"and the loss scale is now {scale:g}.",
                    stacklevel=7,
                )
