"""What the file of an op uses: rules, rewrites, and functions that capture records as one node."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from autopar.ir.graph import Node, Value
from autopar.ir.rules import RULES
from autopar.torch_internals import OpOverloadPacket, current_mode

aten = torch.ops.aten
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Keep:
    """A rewrite's answer to record the call after all, with tidier arguments or as another op."""

    args: tuple[Any, ...]
    op: Any = None


REWRITES: dict[Any, Callable[..., Any]] = {}


def overloads(ops: Iterable[Any]) -> list[Any]:
    found = []
    for op in ops:
        packet = isinstance(op, OpOverloadPacket)
        found += [getattr(op, name) for name in op.overloads()] if packet else [op]
    return found


def rule(*ops: Any) -> Callable[[F], F]:
    """Describe `ops`. The function gets their arguments, with Values in place of tensors."""

    def register(describe: F) -> F:
        RULES.update(dict.fromkeys(overloads(ops), describe))
        return describe

    return register


def rewrite(*ops: Any) -> Callable[[F], F]:
    """Capture `ops` as other ops. The function gets tensors; NotImplemented keeps the op."""

    def register(express: F) -> F:
        REWRITES.update(dict.fromkeys(overloads(ops), express))
        return express

    return register


def named(value: Value, without: Iterable[int] = ()) -> list[str]:
    """A factor for each dim; the dims in `without` are never split."""
    fixed = {dim % value.ndim for dim in without} if value.ndim else set()
    return ["_" if dim in fixed else f"d{dim}" for dim in range(value.ndim)]


def default_generator(device: torch.device) -> torch.Generator:
    on_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator


def is_capturing() -> bool:
    return hasattr(current_mode(), "record_primitive")


def is_traced(x: Tensor) -> bool:
    """Capture wants only a result's shape: working it out is slow, and kernels add guards."""
    return issubclass(type(x), Tensor) and hasattr(x, "tracked")


def traced_value(tensor: Tensor) -> Value:
    """For a rewrite that depends on how its operand was made."""
    return cast(Any, current_mode()).value_of(tensor)


def primitive(function: F) -> F:
    """While a model is captured, a call becomes one node; otherwise it simply runs."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        record = getattr(current_mode(), "record_primitive", None)
        return record(call, args) if record else function(*args)

    return cast(F, call)


@dataclass(frozen=True)
class WrappedOp:
    """Runs another op, whose name and rule it takes."""

    described_by: Any

    @property
    def __name__(self) -> str:
        return str(self.described_by.__name__)


# Adds dW into a tensor, or overwrites that if it is fresh.
AddWeightGrad = Callable[[Tensor, bool], Any]
Gradients = tuple[dict[int, Tensor], AddWeightGrad]


class SplitBackward(NamedTuple):
    """`function(grad, needed, part, *args)` gives dX by argument, and leaves dW for later.

    That lets a collective or a pipeline bubble hide dW, and a gathered weight be freed meanwhile.
    """

    function: Callable[..., Gradients]
    weight: int  # Which argument it is. Those before it must be tensors.
    saves: tuple[int, ...] = ()  # The arguments that dX needs. Other tensors arrive as None.
    saves_for_weight: tuple[int, ...] = ()
    is_product: bool = False  # Selective recompute keeps its result, and its dX is new memory.
    unless: Callable[..., Any] = lambda *args: False
    # `(total, grad, *args)` adds its first argument's dX to that of another op, in the same kernel.
    adds_input_grad: Callable[..., Any] | None = None
    forward: Callable[..., Tensor] | None = None  # In place of the op: it need record no history.


SPLIT_BACKWARDS: dict[Any, SplitBackward] = {}


def gradients(op: Any, **traits: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        SPLIT_BACKWARDS[op] = SplitBackward(function, **traits)
        return function

    return register


TRANSFER = "transfer"  # The kind of a Value that stands for tensors on their way between ranks.


@dataclass(eq=False, kw_only=True)
class Stage(Node):
    """A part of an op as it runs. The sizes of what passes between stages depend on the data."""

    operands: tuple[Value, ...]  # What stands for each input of the op, among its stages.
    slices: int  # Of the op's rows, each of which has such a stage.
    spread: float  # Of the load, as predictions assume it.
    carries: bool = False  # It only passes its input on, so a replay can do without it.

    @property
    def starts(self) -> int:
        return sum(value.kind == TRANSFER for value in self.outputs)

    @property
    def awaits(self) -> int:
        return sum(value.kind == TRANSFER for value in self.inputs)


class Staged(NamedTuple):
    """`function(node, is_routed, slices, spread)` gives the stages. The last has the result."""

    function: Callable[[Node, bool, int, float], list[Stage]]
    weights: tuple[int, ...]  # The inputs that stages can take as handles.


STAGED: dict[Any, Staged] = {}


def staged(op: Any, weights: tuple[int, ...]) -> Callable[[F], F]:
    def register(function: F) -> F:
        STAGED[op] = Staged(function, weights)
        return function

    return register
