"""`x[mask]`, whose number of rows depends on data, as a tensor that keeps every row.

The model sees an unknown size. Afterwards that size becomes the mask's length, sums leave out the
rows that were not chosen, and means divide by the mask's count. Any other use is refused.
"""

import re
import traceback
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from autopar.errors import CaptureError
from autopar.frontend.guards.known_values import UNKNOWN_SIZE
from autopar.frontend.user_code import user_line
from autopar.ir.graph import Node, Value, ancestors, frozen, leaves, map_leaves
from autopar.ir.ops.base import aten, primitive, rewrite
from autopar.ir.ops.indexing import Indices, index, index_put, marked
from autopar.ir.placement import PARTIAL, Shard
from autopar.ir.rules import is_pointwise
from autopar.ir.sizes import Size, Sym, quotient
from autopar.torch_internals import assume, current_mode, statically_known_true


@dataclass(frozen=True)
class Selection:
    mask: Value  # One dim.
    count: torch.SymInt
    line: str


class Selections:
    """The masks that a trace has indexed with. Masks that are computed alike share a count."""

    def __init__(self, shape_env: Any) -> None:
        self.shape_env = shape_env
        self.by_mask: dict[int, Selection] = {}
        self._numbers: dict[Any, int] = {}

    def count(self, mask: Value) -> torch.SymInt:
        numbers = self._numbers
        for value in (v for v in ancestors(mask) if v not in numbers):
            key: Any = id(value)
            if value.node and not value.node.random:
                call = map_leaves((value.node.args, value.node.kwargs), self._numbered)
                key = (value.node.op, frozen(call), value.node.outputs.index(value))
            numbers[value] = numbers.setdefault(key, len(numbers))
        if numbers[mask] not in self.by_mask:
            count = self.shape_env.create_unbacked_symint()
            assume(count >= 0)
            line = user_line(traceback.extract_stack())
            self.by_mask[numbers[mask]] = Selection(mask, count, line)
        return self.by_mask[numbers[mask]].count

    def _numbered(self, leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return f"%{self._numbers[leaf]}"
        return str(leaf) if isinstance(leaf, torch.SymInt | torch.SymFloat) else leaf

    def explain(self, size: Any) -> bool:
        """Whether a size depends on nothing unknown but these counts."""
        if isinstance(size, int) or size.node.has_hint():
            return True
        counts = {s for one in self.by_mask.values() for s in one.count.node.expr.free_symbols}
        unknown = filter(self.shape_env.is_unbacked_symint, size.node.expr.free_symbols)
        return counts.issuperset(unknown)


def is_counted(mask: Tensor) -> bool:
    """Whether the mask is taken as the list of its places, whose length a guard fixes."""
    tracer: Any = current_mode()
    return bool(tracer.counts_masks and tracer.knows(mask))


def _count_of(mask: Tensor) -> Any:
    tracer: Any = current_mode()
    return tracer.selections.count(tracer.value_of(mask))


def chosen_rows(x: Tensor, dim: int, mask: Tensor) -> Tensor:
    """`x[mask]`, for a mask over the dims from `dim` on."""
    if x.shape[dim : dim + mask.ndim] != mask.shape:
        raise IndexError(f"a mask of shape {list(mask.shape)} does not fit {list(x.shape)}")
    flat = mask.bool().flatten()
    count = _count_of(flat)
    return resized(x.flatten(dim, dim + mask.ndim - 1), dim, count, flat, count)


def every_row(chosen: Tensor, dim: int, mask: Tensor) -> Tensor | None:
    """Rows that `mask` chose, back in their places among zeros; None if they are other rows."""
    flat = mask.bool().flatten()
    count = _count_of(flat)
    if not statically_known_true(chosen.shape[dim] == count):
        return None
    return resized(chosen, dim, flat.shape[0], flat, count).unflatten(dim, mask.shape)


@primitive
def resized(x: Tensor, dim: int, size: Any, mask: Tensor, count: Any) -> Tensor:
    """From all rows to the chosen ones, or back. No finished graph holds it."""
    return x.new_empty((*x.shape[:dim], size, *x.shape[dim + 1 :]))


def _is_unknown(size: Any) -> bool:
    return isinstance(size, Sym) and re.search(r"\bu\d+\b", str(size)) is not None


def keep_every_row(
    nodes: list[Node], results: list[Any], selections: list[tuple[Size, Selection]]
) -> list[Node]:
    """The nodes that the results need, free of the selections' counts, which come as Sizes."""
    needed = {v for result in results if isinstance(result, Value) for v in ancestors(result)}
    nodes = [node for node in nodes if not needed.isdisjoint(node.outputs)]
    counts = [count for count, _ in selections]
    for count, selection in selections:
        rows = _Rows(count, selection)
        # The model may have forced a count to equal another size, which only data could confirm.
        if not re.fullmatch(r"u\d+", str(count)) or counts.count(count) > 1:
            if any(node.op is resized for node in nodes):
                rows.refuse()
            continue
        if any(rows.dims(x) if isinstance(x, Value) else rows.depends(x) for x in results):
            rows.refuse()
        nodes = rows.kept(nodes)
    return nodes


class _Rows:
    def __init__(self, count: Size, selection: Selection) -> None:
        self.count, self.mask, self.line = count, selection.mask, selection.line
        self.nodes: list[Node] = []
        self.dim: dict[Value, int] = {}

    def refuse(self) -> NoReturn:
        raise CaptureError(f"{UNKNOWN_SIZE}\n{self.line}")

    def depends(self, size: Any) -> bool:
        return isinstance(size, Sym) and re.search(rf"\b{self.count}\b", str(size)) is not None

    def dims(self, value: Value) -> list[int]:
        return [dim for dim, size in enumerate(value.shape) if self.depends(size)]

    def kept(self, nodes: list[Node]) -> list[Node]:
        if any(map(_is_unknown, self.mask.shape)) and any(node.op is resized for node in nodes):
            self.refuse()
        # Rules are read first, while shapes still tell the chosen rows from all others.
        summing = [self._sums_rows(node) for node in nodes]
        for value in self.dim:
            value.shape = tuple(self.mask.shape[0] if n == self.count else n for n in value.shape)
        for node, sums in zip(nodes, summing):
            self._add(node, sums)
        for node in self.nodes:  # What needed only the count before now needs the mask.
            for output in node.outputs:
                output.hoisted = not node.random and all(value.hoisted for value in node.inputs)
                output.has_data = any(value.has_data for value in node.inputs)
        return self.nodes

    def _sums_rows(self, node: Node) -> bool:
        operands = [*node.inputs, *node.outputs]
        shards = {}
        for at, value in enumerate(operands):
            if dims := self.dims(value):
                if len(dims) > 1 or value.shape[dims[0]] != self.count:
                    self.refuse()
                self.dim[value], shards[at] = dims[0], Shard(dims[0], 1, self.count)
        if not shards or (node.op is resized and node.args[4] == self.count):
            return False
        for option in node.rule.following(*next(iter(shards.items()))):
            placed = enumerate((*option.inputs, *option.outputs))
            split = {at: placement for at, placement in placed if isinstance(placement, Shard)}
            if split == shards and option.factor not in node.rule.rule.own:
                return PARTIAL in option.outputs
        self.refuse()

    def _add(self, node: Node, sums: bool) -> None:
        if node.op is resized and node.args[4] == self.count:
            self._masked(node, node.inputs[0], node.args[1], 0, node.outputs[0])
            return
        has_rows = any(value in self.dim for value in (*node.inputs, *node.outputs))
        if not has_rows and not any(map(self.depends, leaves((node.args, node.kwargs)))):
            self.nodes.append(node)
            return
        # Rows that were not chosen hold junk, which must reach no sum, weight gradient or index.
        shared = any(value.requires_grad and value not in self.dim for value in node.inputs)

        def argument(leaf: Any) -> Any:
            if isinstance(leaf, Value) and leaf in self.dim:
                floating = leaf.dtype.is_floating_point
                if sums or (shared if floating else not is_pointwise(node.op)):
                    return self._masked(node, leaf, self.dim[leaf], int(floating and not sums))
            return self._counted(node, leaf) if self.depends(leaf) else leaf

        args, at = list(node.args), node.rule.rule.shape_arg
        if at is not None:
            args[at] = list(node.outputs[0].shape)
        masks = [shared and value in self.dim for value in node.outputs]
        outputs = [replace(v) if masked else v for v, masked in zip(node.outputs, masks)]
        args, kwargs = map_leaves((tuple(args), node.kwargs), argument)
        self.nodes.append(replace(node, args=args, kwargs=kwargs, outputs=tuple(outputs)))
        for raw, value in zip(outputs, node.outputs):
            if raw is not value:
                self._masked(node, raw, self.dim[value], 0, value)

    def _emit(self, near: Node, op: Any, args: tuple[Any, ...], output: Value) -> Value:
        node = Node(op, args, {}, (output,), near.module, near.unit)
        output.kind = "result"
        self.nodes.append(node)
        return output

    def _masked(
        self, near: Node, value: Value, dim: int, fill: int, output: Value | None = None
    ) -> Value:
        shape = (*self.mask.shape, *[1] * (value.ndim - dim - 1))
        args = (self.mask, list(shape))
        mask = self._emit(near, aten.reshape.default, args, Value(shape, torch.bool))
        filler = bool(fill) if value.dtype == torch.bool else fill
        return self._emit(
            near, aten.where.ScalarOther, (mask, value, filler), output or replace(value)
        )

    def _counted(self, node: Node, size: Sym) -> Value:
        """A count that scales a tensor, as in a mean."""
        factor = quotient(size, self.count)
        scales = node.op in (aten.div.Tensor, aten.mul.Tensor) and node.args[1] is size
        if not scales or factor is None or self.depends(factor):
            self.refuse()
        total = self._emit(node, aten.sum.default, (self.mask,), Value((), torch.int64))
        return self._emit(node, aten.mul.Tensor, (total, factor), Value((), torch.int64))


def _masks(indices: Indices) -> list[int]:
    kinds = (torch.bool, torch.uint8)
    return [at for at, ids in enumerate(indices) if ids is not None and ids.dtype in kinds]


def _lone_mask(indices: Indices) -> int | None:
    given = [at for at, ids in enumerate(indices) if ids is not None]
    return given[0] if len(given) == 1 and indices[given[0]].ndim else None


def _as_places(x: Tensor, indices: Indices) -> list[Any]:
    """The indices, with the places that each mask chooses in its stead."""
    places: list[Any] = []
    for at, ids in enumerate(indices):
        if at not in _masks(indices):
            places.append(ids)
        elif x.shape[len(places) : len(places) + ids.ndim] != ids.shape or not ids.ndim:
            raise IndexError(f"a mask of shape {list(ids.shape)} does not fit {list(x.shape)}")
        else:
            places += ids.nonzero().unbind(1)
    return places


@rewrite(aten.index.Tensor, aten._unsafe_index.Tensor)
def read(x: Tensor, indices: Indices) -> Any:
    if not _masks(indices):
        return index(x, marked(x, indices))
    dim = _lone_mask(indices)
    if dim is None or is_counted(indices[dim]):
        return index(x, _as_places(x, indices))
    return chosen_rows(x, dim, indices[dim])


@rewrite(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return read(x, [mask]) if x.ndim else NotImplemented


@rewrite(aten.index_put.default)
def write(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Any:
    if not _masks(indices):
        return index_put(x, marked(x, indices), values, accumulate)
    if (dim := _lone_mask(indices)) is None:
        return index_put(x, _as_places(x, indices), values, accumulate)
    mask = indices[dim]
    trailing = x.ndim - dim - mask.ndim
    if values.ndim > trailing:  # Each chosen place has values of its own.
        if is_counted(mask):
            return index_put(x, _as_places(x, indices), values, accumulate)
        spread = every_row(values, values.ndim - trailing - 1, mask)
        if spread is None:
            return NotImplemented
        values = spread
    mask = mask.bool().reshape(*mask.shape, *[1] * trailing)
    return torch.where(mask, x + values if accumulate else values, x).to(x.dtype)
