"""Which batches a captured graph serves: their structure, sizes and guards."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor

from autopar.frontend.guards.known_values import ValueGuards
from autopar.frontend.guards.live_numbers import LiveInputs
from autopar.frontend.guards.python_state import PythonState
from autopar.ir.batch import common_rows
from autopar.ir.sizes import SYMBOLIC, Shape, Size, Sym, evaluate, holds, product
from autopar.torch_internals import DimDynamic, PythonPrinter, ShapeEnv, constant_source, pytree

LeafDims = frozenset[
    tuple[int, int]
]  # Pairs of a leaf's position in the batch and one of its dims.
CONTENT = -1  # In place of a dim: the value of a leaf that is not a tensor.


def symbol_names(leaves: list[Any], varying: LeafDims) -> dict[tuple[int, int], str]:
    """The dims to trace as symbols: rows ("b"), likely sequences, and those seen to vary."""
    tensors = [
        (at, leaf) for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.ndim
    ]
    rows = common_rows(leaf.shape for _, leaf in tensors)
    names: dict[tuple[int, int], str] = {}
    by_size: dict[int, str] = {}
    for at, leaf in tensors:
        tokens = leaf.ndim == (3 if leaf.is_floating_point() else 2)
        for dim, size in enumerate(leaf.shape):
            if size < 2:
                continue
            if dim == 0 and size == rows:
                names[at, dim] = "b"
            elif (at, dim) in varying or (dim == 1 and tokens):
                names[at, dim] = by_size.setdefault(size, f"s{len(by_size) or ''}")
    return names


def new_symbol(shape_env: ShapeEnv, name: str, example: int) -> Any:

    symbol = shape_env.create_symbol(example, constant_source(name), DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=example)


class SizePrinter:
    """Turns the tracer's symbolic numbers into Sizes, once tracing has settled them."""

    def __init__(self, shape_env: Any, names: Mapping[sympy.Symbol, str]) -> None:
        self._shape_env = shape_env
        self._names = {
            old: sympy.Symbol(n, integer=True, positive=True) for old, n in names.items()
        }
        self._sizes: dict[Any, Any] = {}

    def name_numbers(self, symbols: Mapping[str, Any]) -> None:
        """Unlike sizes, these need be neither whole nor positive."""
        for name, number in symbols.items():
            self._names[number.node._expr] = sympy.Symbol(name, **number.node._expr.assumptions0)

    def source(self, expression: Any) -> str:
        return str(PythonPrinter().doprint(expression.xreplace(self._names)))

    def __call__(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        node = number.node
        if node._expr not in self._sizes:
            expression = self._shape_env.replace(node._expr)
            if not expression.free_symbols:
                size: Any = node.pytype(expression)
            elif node.pytype is int:
                size = self._factored(self._shape_env.simplify(expression))
            else:
                size = Sym(1, (f"({self.source(expression)})",))
            self._sizes[node._expr] = size
        return self._sizes[node._expr]

    def _factored(self, expression: Any) -> Size:
        if expression.is_Add:
            expression = sympy.factor(expression)
        sizes: list[Size] = []
        for factor in sympy.Mul.make_args(expression):
            base, power = factor.as_base_exp()
            if factor.is_Integer:
                sizes.append(int(factor))
            elif power.is_Integer and power > 0 and not factor.is_Rational:
                text = self.source(base)
                sizes.append(Sym(1, (text if base.is_Symbol else f"({text})",) * int(power)))
            else:
                return Sym(1, (f"int({self.source(expression)})",))
        return product(sizes)


@dataclass
class Signature:
    spec: pytree.TreeSpec
    tensors: dict[int, tuple[Shape, torch.dtype]]  # By position among the batch's leaves.
    others: dict[int, Any]  # The leaves that are not tensors; their values are frozen.
    guards: list[str]
    example: dict[str, int]
    example_shapes: dict[int, tuple[int, ...]]
    unread: dict[int, type]  # Leaves that the model never looks at, and their classes.
    histories: dict[int, tuple[bool, bool]]
    values: ValueGuards  # `bind` leaves them to its caller, who knows where the content is.
    numbers: LiveInputs
    python_state: PythonState | None = None
    mask_inputs: dict[int, Tensor] = field(default_factory=dict)

    def bind(self, leaves: list[Any], spec: pytree.TreeSpec) -> dict[str, int] | None:
        """The symbols' values for this batch, or None if the graph does not serve it."""
        if spec != self.spec or not all(_equal(leaves[at], v) for at, v in self.others.items()):
            return None
        if any(type(leaves[at]) is not kind for at, kind in self.unread.items()):
            return None
        env: dict[str, int] = {}
        sizes: list[tuple[Size, int]] = []
        for at, (shape, dtype) in self.tensors.items():
            leaf = leaves[at]
            if not isinstance(leaf, Tensor) or leaf.dtype != dtype or leaf.ndim != len(shape):
                return None
            if history_of(leaf) != self.histories[at]:
                return None
            sizes += zip(shape, leaf.shape)
        for size, actual in sizes:
            if isinstance(size, Sym) and str(size) in self.example:
                env[str(size)] = actual
        if min(env.values(), default=2) < 2 or (numbers := self.numbers.values(leaves)) is None:
            return None
        env = self.example | env | numbers
        if any(evaluate(size, env) != actual for size, actual in sizes):
            return None
        if not all(holds(guard, env) for guard in self.guards):
            return None
        return env if self.python_state is None or self.python_state.unchanged() else None

    def differing_dims(self, leaves: list[Any], spec: pytree.TreeSpec) -> LeafDims:
        if spec != self.spec:
            return frozenset()
        changed = {(at, CONTENT) for at, was in self.others.items() if not _equal(leaves[at], was)}
        return frozenset(changed).union(
            (at, dim)
            for at, shape in self.example_shapes.items()
            for dim, (was, now) in enumerate(zip(shape, getattr(leaves[at], "shape", ())))
            if was != now
        )


def history_of(tensor: Tensor) -> tuple[bool, bool]:
    return tensor.requires_grad, tensor.is_leaf


def snapshot(leaf: Any) -> Any:
    """A loader may fill the same list or array again for the next batch."""
    return leaf.copy() if isinstance(leaf, list | set | np.ndarray) else leaf


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return type(a) is type(b) and bool(np.array_equal(a, b))
    try:
        return type(a) is type(b) and bool(a == b)
    except (RuntimeError, ValueError):  # It has compared tensors or arrays deep within.
        return False
