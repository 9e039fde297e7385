"""Which optimizers can work on pieces of weights."""

from collections.abc import Iterable

from torch import Tensor, optim

from autopar.errors import AutoparError, PlanError
from autopar.ir.plan.context import DistContext
from autopar.runtime.lower.buckets import sharding_degree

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
