"""Runs a Program's update: the norm, clipping, loss scaling and the user's optimizer."""

import functools
import warnings
from collections import deque
from typing import Any

import torch
from torch import Tensor, optim

from autopar.ir.plan.precision import Precision
from autopar.runtime.lower.groups import WORLD
from autopar.runtime.lower.program import Program
from autopar.runtime.ranks.transfers import Readback, upload
from autopar.runtime.state.bucket import BucketState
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
            adam.step()
        return bool(adam.state[weight]["exp_avg"] == 1)


class Updater:
    def __init__(self, weights: Weights, optimizer: optim.Optimizer) -> None:
        self.weights, self.optimizer = weights, optimizer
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
        self, program: Program, loss_share: Tensor | None, max_norm: float | None, keep: bool
    ) -> Tensor:
        """Returns the sum of all ranks' `loss_share`. With `keep` the gradients stay."""
        weights, run = self.weights, _Update(self, loss_share, max_norm)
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

    def __init__(self, updater: Updater, loss_share: Tensor | None, max_norm: float | None) -> None:
        self.weights, self.optimizer, self.max_norm = updater.weights, updater.optimizer, max_norm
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
        is_adam = type(self.optimizer) in (optim.Adam, optim.AdamW)
        groups = self.optimizer.param_groups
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

    def publish(self, state: BucketState) -> None:
        if self.skips or state.summed is None:
            return
        weights, shard = self.weights, state.summed.to(state.master.dtype)
        if self.divisor is not None and not self.fused:
            shard.div_(self.divisor)
        for name in state.slots.keys() & weights.with_gradient:
            weights.parameters[name].grad = state.shard_view(shard, name, weights.pieces[name])

    def step(self) -> None:
        told = {"grad_scale": self.divisor, "found_inf": self.overflowed} if self.fused else {}
        told = {name: t.float() for name, t in told.items() if t is not None}  # Or a GradScaler's.
        try:
            vars(self.optimizer).update(told)
            if not self.skips:
                self.optimizer.step()
        finally:
            for name in told:
                vars(self.optimizer).pop(name, None)

    def rescale(self) -> None:
        if self.scale is not None:
            self.scale.update(self.overflowed)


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
