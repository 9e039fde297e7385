"""Python functions, and ops run in a way of our own, that capture records as single nodes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from autopar.ir.graph import Value

F = TypeVar("F", bound=Callable[..., Any])


def is_capturing() -> bool:
    return hasattr(_get_current_dispatch_mode(), "record_primitive")


def is_traced(x: Tensor) -> bool:
    """Capture wants only a result's shape: working it out is slow, and kernels add guards."""
    return issubclass(type(x), Tensor) and hasattr(x, "tracked")


def traced_value(tensor: Tensor) -> Value:
    """For a rewrite that depends on how its operand was made."""
    return cast(Any, _get_current_dispatch_mode()).value_of(tensor)


def primitive(function: F) -> F:
    """While a model is captured, a call becomes one node; otherwise it simply runs."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        record = getattr(_get_current_dispatch_mode(), "record_primitive", None)
        return record(call, args) if record else function(*args)

    return cast(F, call)


@dataclass(frozen=True)
class WrappedOp:
    """Runs another op, whose name and rule it takes."""

    described_by: Any

    @property
    def __name__(self) -> str:
        return str(self.described_by.__name__)
