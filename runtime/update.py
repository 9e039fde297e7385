"""The second half of a step: the norm, clipping, loss scaling and the user's optimizer."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor, optim
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from autopar.ir.context import DistContext
from autopar.ir.errors import AutoparError, PlanError
from autopar.ir.precision import Precision
from autopar.runtime.buckets import sharding_degree
from autopar.runtime.communication import WORLD
from autopar.runtime.loss_scale import LossScale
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


@functools.cache
def _fused_adam_listens() -> bool:
    """`grad_scale` and `found_inf` are private. If torch ignored them, nothing would clip."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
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
