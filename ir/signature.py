"""Which batches a captured graph serves: their structure, sizes and guards."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from autopar.ir.known_values import ValueGuards
from autopar.ir.live_numbers import LiveInputs
from autopar.ir.python_state import PythonState
from autopar.ir.sizes import SYMBOLIC, Shape, Size, Sym, evaluate, holds, product

Dims = frozenset[tuple[int, int]]  # Pairs of a leaf's position in the batch and one of its dims.
CONTENT = -1  # In place of a dim: the value of a leaf that is not a tensor.


class _Record(dict[str, Any]):
    """The fields of a mapping or an object of a class that pytree does not know."""

    kind: type


def _rebuild(values: Any, context: tuple[type, tuple[str, ...]]) -> Any:
    kind: Any = context[0]
    fields = dict(zip(context[1], values))
    if issubclass(kind, Mapping) and not dataclasses.is_dataclass(kind):
        return kind(fields)
    instance = kind.__new__(kind)
    for key, value in fields.items():
        object.__setattr__(instance, key, value)
    return instance


pytree.register_pytree_node(_Record, lambda r: (list(r.values()), (r.kind, tuple(r))), _rebuild)


def _fields(leaf: Any) -> Mapping[str, Any] | None:
    if isinstance(leaf, Tensor | type | torch.nn.Module):
        return None
    if isinstance(leaf, Mapping):
        return leaf
    if dataclasses.is_dataclass(leaf):
        return {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
    fields = getattr(leaf, "__dict__", {})
    return fields if any(isinstance(x, Tensor) for x in pytree.tree_leaves(fields)) else None


def _opened(leaf: Any) -> Any:
    fields = _fields(leaf)
    if fields is None:
        return leaf
    opened = _Record(
        (key, pytree.tree_map(_opened, value, is_leaf=_is_plain_list))
        for key, value in fields.items()
    )
    opened.kind = type(leaf)
    return opened


def _is_plain_list(node: Any) -> bool:
    """Texts or ids, one for each row, are one leaf, so that their number may change."""
    return type(node) in (list, tuple) and {type(item) for item in node} in ({str}, {int})


def flatten_batch(batch: Any) -> tuple[list[Any], pytree.TreeSpec]:
    """A batch's leaves. Mappings, dataclasses and objects that hold tensors are containers too."""
    found, spec = pytree.tree_flatten(batch, _is_plain_list)
    if any(_fields(leaf) is not None for leaf in found):
        opened = pytree.tree_unflatten([_opened(leaf) for leaf in found], spec)
        found, spec = pytree.tree_flatten(opened, _is_plain_list)
    return found, spec


def classes_in(spec: pytree.TreeSpec) -> list[Any]:
    named = [part for part in pytree.tree_leaves(spec.context) if isinstance(part, type)]
    return [spec.type, *named, *(kind for child in spec.children() for kind in classes_in(child))]


def map_tensors(batch: Any, change: Callable[[Tensor], Any]) -> Any:
    leaves, spec = flatten_batch(batch)
    return pytree.tree_unflatten([change(x) if isinstance(x, Tensor) else x for x in leaves], spec)


def common_rows(shapes: Iterable[Sequence[int]]) -> int:
    """A batch's number of rows: the first dim that most of its tensors have."""
    firsts = [shape[0] for shape in shapes if shape]
    return max(firsts, key=firsts.count, default=1)


def symbol_names(leaves: list[Any], varying: Dims) -> dict[tuple[int, int], str]:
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
    from torch._dynamo.source import ConstantSource

    symbol = shape_env.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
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

    def differing_dims(self, leaves: list[Any], spec: pytree.TreeSpec) -> Dims:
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
    return type(a) is type(b) and bool(a == b)
