"""The second half of a step: the norm, clipping, loss scaling and the user's optimizer."""

import functools
import warnings
from collections import deque

import torch
from torch import Tensor, optim

from autopar.ir.plan.precision import Precision
from autopar.runtime.lower.groups import WORLD
from autopar.runtime.ranks.transfers import Readback, upload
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

    @property
    def loss_scale(self) -> float:
        return self.scale.latest()[0] if self.scale else 1.0

    @property
    def skipped(self) -> bool:
        return self.scale is not None and self.scale.latest()[2]

    def update(
        self, loss_share: Tensor | None, max_grad_norm: float | None, keep: bool = False
    ) -> Tensor:
        """Returns the sum of all ranks' `loss_share`, which rides along with the norm.

        With `keep` the gradients stay, as after torch's own step.
        """
        weights = self.weights
        states = [state for state in weights.states.values() if state.reduced]
        totals = torch.zeros(2, dtype=torch.float64, device=weights.device)
        if loss_share is not None:
            totals[0] = loss_share.reshape(())
        if states:
            totals[1] = torch.stack([state.squares() for state in states]).sum()
        weights.links[WORLD].all_reduce(totals)()
        self.grad_norm = totals[1].sqrt()
        if self.scale is None:
            self._step(self.grad_norm, max_grad_norm, None, None)
        else:
            self.grad_norm, overflowed = self.grad_norm / self.scale.factor, ~totals[1].isfinite()
            # Only a fused optimizer can skip a step by itself. For any other the host must ask.
            if self._fused or is_fake(overflowed) or not overflowed.item():
                self._step(self.grad_norm, max_grad_norm, self.scale.factor, overflowed)
            self.scale.update(overflowed)
        if not keep:
            weights.drop_gradients()
        return totals[0]

    @property
    def _fused(self) -> bool:
        """A fused Adam divides as it reads, which saves a pass over the gradients."""
        groups = self.optimizer.param_groups
        is_adam = type(self.optimizer) in (optim.Adam, optim.AdamW)
        return is_adam and all(group["fused"] for group in groups) and _fused_adam_listens()

    def _step(
        self, norm: Tensor, max_norm: float | None, scale: Tensor | None, overflowed: Tensor | None
    ) -> None:
        weights, optimizer, fused, divisor = self.weights, self.optimizer, self._fused, scale
        if max_norm is not None:
            divisor = ((norm + 1e-6) / max_norm).clamp(min=1) * (1 if scale is None else scale)
        for state in weights.states.values():
            if not state.reduced or state.summed is None:
                continue
            shard = state.summed.to(state.master.dtype)
            if divisor is not None and not fused:
                shard.div_(divisor)
            for name in state.slots.keys() & weights.with_gradient:
                weights.parameters[name].grad = state.shard_view(shard, name, weights.pieces[name])
        told = {"grad_scale": divisor, "found_inf": overflowed} if fused else {}
        try:
            vars(optimizer).update({name: t.float() for name, t in told.items() if t is not None})
            optimizer.step()
        finally:
            for name in told:
                vars(optimizer).pop(name, None)
            for name in weights.with_gradient:
                weights.parameters[name].grad = None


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
                    stacklevel=6,
                )
