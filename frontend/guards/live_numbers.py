"""Python numbers that change from step to step, as inputs of a graph.

For one capture a stand-in takes each one's place. Arithmetic on it is remembered, to be done again
before each step. Where it meets a tensor it becomes a symbol, and any other use becomes a guard.
"""

import builtins
import contextlib
import functools
import math
import operator
import re
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from autopar.errors import CaptureError
from autopar.ir.graph import Node, Value, leaves
from autopar.ir.ops.custom import UserOp
from autopar.ir.sizes import SYMBOLIC, Sym
from autopar.torch_internals import DimDynamic, constant_source, pytree

Formula = Callable[[Sequence[Any]], Any]  # Of the batch's leaves.
_MATH = "exp expm1 log log1p log2 log10 sqrt pow sin cos tan tanh fabs floor ceil"
_OPEN = (Value, Sym, int, float, str, type(None), torch.dtype)
_ARITHMETIC = "add sub mul truediv floordiv mod pow"


def is_number(value: Any) -> bool:
    return type(value) is int or issubclass(type(value), float)


class Spot(NamedTuple):
    """An item of a dict or a list, a field of a class, a slot, or with no key a closure's cell."""

    holder: Any
    key: Any = None

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    def get(self) -> Any:
        try:
            if isinstance(self.key, types.MemberDescriptorType):
                return self.key.__get__(self.holder)
            if isinstance(self.holder, types.CellType):
                return self.holder.cell_contents
            return (vars(self.holder) if isinstance(self.holder, type) else self.holder)[self.key]
        except (AttributeError, LookupError, ValueError):
            return None

    def set(self, value: Any) -> None:
        if isinstance(self.key, types.MemberDescriptorType):
            self.key.__set__(self.holder, value)
        elif isinstance(self.holder, types.CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, type):
            type.__setattr__(self.holder, self.key, value)
        else:
            self.holder[self.key] = value


def reads_live_number(node: Node) -> bool:
    arguments = leaves((node.args, node.kwargs))
    return any(isinstance(x, Sym) and re.search(r"\bn\d", str(x)) for x in arguments)


@dataclass
class LiveInputs:
    """What a graph needs of them."""

    formulas: dict[str, tuple[Formula, type]] = field(default_factory=dict)
    conditions: list[tuple[Formula, Any]] = field(default_factory=list)
    is_typed: bool = False  # An int in a float's place would change some op's dtype.

    def check_uses(self, nodes: list[Node]) -> None:
        for node in nodes:
            arguments = leaves((node.args, node.kwargs))
            if isinstance(node.op, UserOp) and not all(isinstance(x, _OPEN) for x in arguments):
                raise CaptureError(f"an argument of {node.op_name} may hold a stand-in.")
            if reads_live_number(node):
                has_floats = any(value.dtype.is_floating_point for value in node.inputs)
                self.is_typed |= not has_floats and node.kwargs.get("dtype") is None

    def values(self, leaves: Sequence[Any]) -> dict[str, Any] | None:
        """Each symbol's value now, or None if Python would take another path."""
        try:
            if any(formula(leaves) != outcome for formula, outcome in self.conditions):
                return None
            now = {name: (formula(leaves), kind) for name, (formula, kind) in self.formulas.items()}
            for value, kind in now.values():
                if (type(value) is int) != (kind is int) and (kind is int or self.is_typed):
                    return None
            return {name: kind(value) for name, (value, kind) in now.items()}
        except (ArithmeticError, TypeError, ValueError):
            return None


class LiveNumbers:
    def __init__(self, spots: Collection[Spot], in_batch: dict[int, Any]) -> None:
        self._spots = [(spot, Live(self, spot.get(), _reading(spot))) for spot in spots]
        self.leaves = {at: Live(self, x, operator.itemgetter(at)) for at, x in in_batch.items()}
        self.begin(None)

    def begin(self, shape_env: Any) -> None:
        """Before each trace."""
        self.inputs, self._shape_env = LiveInputs(), shape_env
        self.symbols: dict[str, Any] = {}
        self._names: dict[Formula, str] = {}

    def symbol(self, live: "Live") -> Any:

        if live.formula not in self._names:
            name = self._names[live.formula] = f"n{len(self._names)}"
            kind, env = int if type(live.value) is int else float, self._shape_env
            value = kind(live.value)
            made = env.create_unspecified_symbol(value, constant_source(name), DimDynamic.DYNAMIC)
            wrap = env.create_symintnode if kind is int else env.create_symfloatnode
            self.symbols[name] = wrap(made, hint=value)
            self.inputs.formulas[name] = live.formula, kind
        return self.symbols[self._names[live.formula]]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            for spot, live in self._spots:
                restore.callback(spot.set, live.value)
                spot.set(live)
            yield


@contextlib.contextmanager
def lifting_functions() -> Iterator[None]:
    """These compiled functions would ask for the number itself, which fixes it."""
    with contextlib.ExitStack() as patches:
        for owner, names in ((math, _MATH), (builtins, "min max")):
            for name in names.split():
                lifted = functools.partial(_lifted, getattr(owner, name))
                patches.enter_context(mock.patch.object(owner, name, lifted))
        yield


def _reading(spot: Spot) -> Formula:
    return lambda leaves: spot.get()


def _lifted(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs or Live not in map(type, args):
        return function(*args, **kwargs)
    if any(isinstance(arg, (Tensor, *SYMBOLIC)) for arg in args):
        return function(*map(as_symbol, args))
    numbers = next(arg.numbers for arg in args if type(arg) is Live)
    parts = [arg.formula if type(arg) is Live else lambda _, arg=arg: arg for arg in args]

    def formula(leaves: Sequence[Any]) -> Any:
        return function(*[part(leaves) for part in parts])

    value = function(*[arg.value if type(arg) is Live else arg for arg in args])
    if is_number(value) and function not in (int, float, hash, operator.index):
        return Live(numbers, value, formula)
    numbers.inputs.conditions.append((formula, value))
    return value


def as_symbol(item: Any) -> Any:
    return item.numbers.symbol(item) if type(item) is Live else item


class Live:
    __slots__ = ("formula", "numbers", "value")

    def __init__(self, numbers: LiveNumbers, value: Any, formula: Formula) -> None:
        self.numbers, self.value, self.formula = numbers, value, formula

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(as_symbol, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __copy__(self, *memo: Any) -> "Live":
        return self

    __deepcopy__ = __copy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (_lifted(float if isinstance(self.value, float) else int, self),)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any) -> Any:
        return _lifted(getattr(ufunc, method), *args)


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: _lifted(function, *(reversed(args) if reflected else args))


for _name in f"{_ARITHMETIC} neg pos abs index eq ne lt le gt ge".split():
    setattr(Live, f"__{_name}__", _method(getattr(operator, _name)))

for _name in _ARITHMETIC.split():
    setattr(Live, f"__r{_name}__", _method(getattr(operator, _name), reflected=True))

for _function in (bool, int, float, round, hash, repr, str, format):
    setattr(Live, f"__{_function.__name__}__", _method(_function))
