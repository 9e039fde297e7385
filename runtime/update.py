"""The second half of a step: the norm, clipping, loss scaling and the user's optimizer."""

import math
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, optim

from autopar.ir.context import DistContext
from autopar.ir.errors import AutoparError, PlanError
from autopar.ir.precision import Precision
from autopar.runtime.buckets import sharding_degree
from autopar.runtime.communication import WORLD
from autopar.runtime.weights import Weights

_ELEMENTWISE: set[type] = {
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.Adadelta,
    optim.Adagrad,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
}
GROWTH_INTERVAL = 2000  # Steps without an overflow before the loss scale doubles, as in torch.


def elementwise_optimizer(kind: type[optim.Optimizer]) -> type[optim.Optimizer]:
    """Declare that an optimizer updates each element by itself, so that it may be given pieces."""
    _ELEMENTWISE.add(kind)
    return kind


def needs_whole_weights(optimizer: optim.Optimizer | None) -> bool:
    return optimizer is not None and type(optimizer) not in _ELEMENTWISE


def check_optimizer(
    optimizer: optim.Optimizer, context: DistContext, named: Iterable[tuple[str, Tensor]]
) -> None:
    if isinstance(optimizer, optim.LBFGS | optim.SparseAdam):
        raise AutoparError(
            f"{type(optimizer).__name__} needs a closure or sparse gradients. "
            "Use another optimizer."
        )
    names = {id(parameter): name for name, parameter in named}
    sharded = (
        context.strategy.sharding.stage > 0 and sharding_degree(context.mesh, context.strategy) > 1
    )
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if id(parameter) not in names:
            raise AutoparError(
                "the optimizer holds a tensor that is not a parameter of this model. "
                "Build it from model.parameters()."
            )
        name = names[id(parameter)]
        if needs_whole_weights(optimizer) and (sharded or context.weights[name].layout):
            raise PlanError(
                f"{type(optimizer).__name__} may need whole tensors, and this plan splits {name}. "
                "Tune with this optimizer, or declare it with autopar.elementwise_optimizer if it "
                "treats each element by itself."
            )


class Updater:
    def __init__(self, weights: Weights, optimizer: optim.Optimizer) -> None:
        self.weights, self.optimizer = weights, optimizer
        amp = weights.context.strategy.amp
        self.scales_loss = Precision.of(amp).scales_loss
        self.loss_scale = float(amp.init_loss_scaling) if self.scales_loss else 1.0
        self.good_steps = 0  # Since the loss scale last changed.
        self.skipped = False
        self.grad_norm: Tensor | None = None

    def update(self, loss_share: Tensor | None, max_grad_norm: float | None) -> Tensor:
        """Returns the sum of all ranks' `loss_share`, which rides along with the norm."""
        weights = self.weights
        states = [state for state in weights.states.values() if state.reduced]
        totals = torch.zeros(2, dtype=torch.float64, device=weights.device)
        if loss_share is not None:
            totals[0] = loss_share.reshape(())
        if states:
            totals[1] = torch.stack([state.squares() for state in states]).sum()
        weights.links[WORLD].all_reduce(totals)()
        self.grad_norm = totals[1].sqrt() / self.loss_scale
        self.skipped = self.scales_loss and not self._finite(self.grad_norm)
        if not self.skipped:
            self._step(self.grad_norm, max_grad_norm)
        if self.scales_loss:
            self._rescale()
        weights.drop_gradients()
        return totals[0]

    @staticmethod
    def _finite(norm: Tensor) -> bool:
        """The one place where a step waits for the device: all ranks must skip together."""
        return torch._subclasses.fake_tensor.is_fake(norm) or math.isfinite(norm.item())

    def _step(self, norm: Tensor, max_norm: float | None) -> None:
        weights, optimizer = self.weights, self.optimizer
        divisor = torch.full_like(norm, self.loss_scale) if self.scales_loss else None
        if max_norm is not None:
            divisor = ((norm + 1e-6) / max_norm).clamp(min=1) * self.loss_scale
        # A fused Adam divides as it reads, which saves a pass over the gradients.
        fused = type(optimizer) in (optim.Adam, optim.AdamW) and all(
            g["fused"] for g in optimizer.param_groups
        )
        for state in weights.states.values():
            if not state.reduced or state.summed is None:
                continue
            shard = state.summed.to(state.master.dtype)
            if divisor is not None and not fused:
                shard.div_(divisor)
            for name in state.slots.keys() & weights.with_gradient:
                weights.parameters[name].grad = state.shard_view(shard, name, weights.pieces[name])
        try:
            if fused and divisor is not None:
                vars(optimizer)["grad_scale"] = divisor.float()
            optimizer.step()
        finally:
            vars(optimizer).pop("grad_scale", None)
            for name in weights.with_gradient:
                weights.parameters[name].grad = None

    def _rescale(self) -> None:
        self.good_steps = 0 if self.skipped else self.good_steps + 1
        if self.skipped:
            self.loss_scale /= 2
            if self.weights.links.rank == 0:
                warnings.warn(
                    f"fp16 gradients overflowed: this step was skipped, "
                    f"and the loss scale is now {self.loss_scale:g}.",
                    stacklevel=4,
                )
        elif self.good_steps == GROWTH_INTERVAL:
            self.loss_scale, self.good_steps = self.loss_scale * 2, 0
