"""Dist attrs: the factor that each op splits on each axis, and the layouts that follow."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from autopar.ir.graph import Graph, Node, Value, derived
from autopar.ir.mesh import WEIGHT_AXES
from autopar.ir.placement import MICRO, PARTIAL, REPLICATE, Layout, Placement, Shard, layout_of
from autopar.ir.rules import Option
from autopar.ir.sizes import concrete

BlockOptions = tuple[Option | None, ...]  # One for each node of a block.
AxisAttrs = tuple[BlockOptions, ...]  # One for each block.
DistAttrs = Mapping[str, AxisAttrs]  # By axis. Where two axes clash on an op, the first one wins.
# No split, and every micro-batch gets the whole gradient of the op's results.
WHOLE = Option("whole", 1, 1, (), ())


@dataclass(frozen=True, eq=False)
class OpAttr:
    """One op on all axes: the layouts of its operands, and of their gradients."""

    node: Node
    options: dict[str, Option]
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    input_grads: tuple[Layout, ...]
    output_grads: tuple[Layout, ...]
    whole: "OpAttr | None" = None  # The op of the graph, if this is one of its stages.


@dataclass(frozen=True, eq=False)
class BlockAttrs:
    """Shared by all blocks of one pattern that are split alike, and stated on the first of them."""

    ops: tuple[OpAttr, ...]
    outputs: tuple[tuple[Layout, Layout], ...]  # Each block output's layout, and its gradient's.
    # For each weight among the inputs: its shards, and whether tp leaves it a partial sum.
    weights: tuple[tuple[Layout, bool], ...]


class WeightAttr(NamedTuple):
    """A parameter's durable dist attr."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # The model's own.
    layout: Layout
    tp_partial: bool  # Each tp rank computes a part of its gradient.
    blocks: tuple[str, ...]  # Those that read it.


def _gradient(placement: Placement, of_replica: Placement) -> Placement:
    if isinstance(placement, Shard):
        return placement
    return REPLICATE if placement is PARTIAL else of_replica


def resolve(graph: Graph, attrs: DistAttrs) -> list[BlockAttrs]:
    known: dict[tuple[int, ...], BlockAttrs] = {}
    resolved = []
    for block, *options in zip(graph.blocks, *attrs.values()):
        key = (block.pattern, *map(id, options))  # Hashing them would cost as much as a block has.
        if key not in known:
            known[key] = _resolve_block(graph, block.pattern, tuple(zip(attrs, options)))
        resolved.append(known[key])
    return resolved


@derived
def _resolve_block(
    graph: Graph, pattern: int, by_axis: tuple[tuple[str, BlockOptions], ...]
) -> BlockAttrs:
    block = graph.blocks[pattern]
    partial_grads: set[tuple[Value, str]] = set()
    ops = []
    for position, node in reversed(list(enumerate(block.nodes))):
        chosen: dict[str, Option] = {}
        own = {
            axis: options[position] for axis, options in by_axis if options[position] is not WHOLE
        }
        for axis, option in own.items():
            if option is not None and all(option.coexists(other) for other in chosen.values()):
                chosen[axis] = option
        # A replicated op on weights alone hands a partial gradient on, for the bucket to sum.
        on_weights = not any(value.has_data for value in node.outputs)
        passed: dict[str, Placement] = {
            axis: PARTIAL
            for axis in own
            if axis == MICRO
            or (
                on_weights
                and (axis != "tp" or any((v, axis) in partial_grads for v in node.outputs))
            )
        }
        if getattr(node.op, "has_own_backward", False):
            passed = {}  # A user's backward need not be linear in the gradient.
        op = op_attr(node, chosen, passed)
        for value, grad in zip(node.inputs, op.input_grads):
            partial_grads.update((value, axis) for axis, placement in grad if placement is PARTIAL)
        ops.append(op)
    ops.reverse()
    made = {v: pair for op in ops for v, *pair in zip(op.node.outputs, op.outputs, op.output_grads)}
    wanted: dict[Value, Layout] = {}
    for op in reversed(ops):
        wanted.update(zip(op.node.inputs, op.inputs))
    weights = tuple(
        (_storable(wanted[value]), (value, "tp") in partial_grads)
        for value in block.inputs
        if value.kind == "parameter"
    )
    return BlockAttrs(tuple(ops), tuple((made[v][0], made[v][1]) for v in block.outputs), weights)


def op_attr(node: Node, chosen: dict[str, Option], passed: Mapping[str, Placement]) -> OpAttr:
    """`passed` is the gradients' placement on the axes where the op is replicated."""
    unsplit = {axis: placement for axis, placement in passed.items() if axis not in chosen}
    inputs = [{a: o.inputs[i] for a, o in chosen.items()} for i in range(len(node.inputs))]
    outputs = [{a: o.outputs[i] for a, o in chosen.items()} for i in range(len(node.outputs))]
    return OpAttr(
        node,
        chosen,
        tuple(map(layout_of, inputs)),
        tuple(map(layout_of, outputs)),
        tuple(
            layout_of(unsplit | {a: _gradient(p, PARTIAL) for a, p in x.items()}) for x in inputs
        ),
        tuple(
            layout_of(unsplit | {a: _gradient(p, REPLICATE) for a, p in x.items()}) for x in outputs
        ),
    )


def _storable(layout: Layout) -> Layout:
    return tuple(pair for pair in layout if pair[0] in WEIGHT_AXES and isinstance(pair[1], Shard))


class Readers(NamedTuple):
    # By name, in the order of first use: each block that reads it, and which of its weights it is.
    of: dict[str, list[tuple[int, int]]]
    unread: list[str]


@derived
def weight_readers(graph: Graph) -> Readers:
    readers: dict[str, list[tuple[int, int]]] = {}
    for at, block in enumerate(graph.blocks):
        for ordinal, value in enumerate(v for v in block.inputs if v.kind == "parameter"):
            readers.setdefault(value.name, []).append((at, ordinal))
    return Readers(readers, [name for name in graph.parameters if name not in readers])


class WeightAttrs(Mapping[str, WeightAttr]):
    """Each weight is stored as its first reader wants it. They come in the order of first use."""

    def __init__(
        self, graph: Graph, resolved: Sequence[BlockAttrs], dtypes: Mapping[str, torch.dtype]
    ) -> None:
        self.graph, self.resolved, self.dtypes = graph, resolved, dtypes
        self.readers = weight_readers(graph)
        self._known: dict[str, WeightAttr] = {}

    def __getitem__(self, name: str) -> WeightAttr:
        if name not in self._known:
            readers = self.readers.of.get(name, ())
            wishes = [self.resolved[at].weights[ordinal] for at, ordinal in readers]
            layout = wishes[0][0] if wishes else ()
            partial = any(wish[1] for wish in wishes) and "tp" not in dict(layout)
            blocks = tuple([self.graph.blocks[at].name for at, _ in readers])
            shape = concrete(self.graph.parameters[name].shape, {})
            self._known[name] = WeightAttr(shape, self.dtypes[name], layout, partial, blocks)
        return self._known[name]

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(*self.readers)

    def __len__(self) -> int:
        return len(self.graph.parameters)
