"""Lowers one block to local ops and the moves between their layouts. Equal blocks lower once."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from autopar.ir.graph import Block, Node, Value
from autopar.ir.ops.base import SPLIT_BACKWARDS, STAGED
from autopar.ir.placement import (
    MICRO,
    PARTIAL,
    REPLICATE,
    Layout,
    Shard,
    depth,
    describe,
    layout_of,
)
from autopar.ir.sharding.dist_attr import BlockAttrs, OpAttr
from autopar.runtime.lower.reshard import Step, reshard_steps

ABSENT = -1  # The register of an output that is not computed.
# The kinds of task whose target is a block: those that compute, and those that copy what it keeps.
COMPUTING, COPYING = ("forward", "backward", "weight_grads"), ("stow", "drop", "fetch", "unpack")
BLOCK_TASKS = (*COMPUTING, *COPYING)


class CompiledRun(NamedTuple):
    """Calls that are compiled together."""

    places: range
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Feed(NamedTuple):
    """An argument of a lowered block."""

    position: int  # Among the block's inputs.
    value: Value
    layout: Layout
    register: int
    direct: bool = False  # The op gets a handle to the weight, and writes its gradient itself.


@dataclass(frozen=True)
class Call:
    op: OpAttr
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    direct: bool = False
    defer: bool = False  # Its weight gradient waits for a collective to hide.
    keep: str = ""  # Under selective recompute: "result", or "shape" if a later step keeps that.
    overlap: bool = False  # Other work runs while its transfers are under way.
    run: int = 0  # Neighbours with the same number, if not 0, are compiled together.

    @property
    def is_product(self) -> bool:
        split = SPLIT_BACKWARDS.get(self.op.node.op)
        return self.direct and split is not None and split.is_product

    def __str__(self) -> str:
        ins, outs = (", ".join(f"r{r}" for r in side) for side in (self.inputs, self.outputs))
        return f"{outs} = {self.op.node.op_name}({ins})  # {describe(self.op.outputs[0])}"


@dataclass(frozen=True)
class Move:
    value: Value
    inputs: tuple[int]
    outputs: tuple[int]
    source: Layout
    layout: Layout
    forward: tuple[Step, ...]
    backward: tuple[Step, ...]
    overlap: bool = False
    keep: str = ""
    owned: tuple[bool, bool] = (False, False)  # Nothing else reads its input; or its gradient.

    @property
    def collects(self) -> bool:
        return any(step.kind == "collect" for step in self.forward)

    def __str__(self) -> str:
        steps = " / ".join(" ".join(map(str, s)) or "-" for s in (self.forward, self.backward))
        return f"r{self.outputs[0]} = reshard(r{self.inputs[0]})  # {steps}"


@dataclass(frozen=True, eq=False)
class BlockProgram:
    feeds: tuple[Feed, ...]
    body: tuple[Call | Move, ...]
    outputs: tuple[int, ...]  # The block's outputs, then the graph's results among them.
    # Its policy: what it keeps for its backward, and whether that waits in the host's memory.
    recompute: str = "none"
    offload: bool = False
    only_collects: bool = False  # It belongs to the first pass, which has no backward.

    def readers(self) -> dict[int, list[Call | Move]]:
        found = defaultdict(list)
        for instruction in self.body:
            for register in instruction.inputs:
                found[register].append(instruction)
        return found

    @functools.cached_property
    def runs(self) -> list[CompiledRun]:
        found, numbers = [], [step.run if isinstance(step, Call) else 0 for step in self.body]
        for number in filter(None, dict.fromkeys(numbers)):
            places = range(start := numbers.index(number), start + numbers.count(number))
            calls = self.body[start : places.stop]
            made = [register for call in calls for register in call.outputs]
            read = dict.fromkeys(r for call in calls for r in call.inputs if r not in made)
            later = {*self.outputs, *(r for step in self.body[places.stop :] for r in step.inputs)}
            found.append(CompiledRun(places, tuple(read), tuple(r for r in made if r in later)))
        return found

    @functools.cached_property
    def summing(self) -> dict[int, list[int]]:
        """By register, where the matmuls stand that read it and add up its gradient themselves."""
        found = defaultdict(list)
        for at, call in enumerate(self.body):
            if isinstance(call, Call) and call.is_product:
                node = call.op.node
                if SPLIT_BACKWARDS[node.op].adds_input_grad and node.inputs[0].requires_grad:
                    found[call.inputs[0]].append(at)
        return {register: places for register, places in found.items() if len(places) > 1}

    def moves(self) -> Iterator[Move]:
        return (instruction for instruction in self.body if isinstance(instruction, Move))

    def __str__(self) -> str:
        return "\n".join(map(str, self.body))


Arrival = tuple[Layout, Layout] | None  # An input's layout and its gradient's; None if hoisted.

Returned = tuple[int, str]  # A position among the outputs, and "loss" or "output".


def result_layout(role: str, made: Layout) -> Layout:
    """A loss stays a partial sum, and outputs stay in micro-batches: the executor joins those.

    Micro-batches lie within a rank's rows, so those cannot be gathered before they are joined.
    """
    if role == "loss":
        return made
    in_time = dict(made).get(MICRO)
    if not isinstance(in_time, Shard):
        return ((MICRO, in_time),) if in_time else ()
    return tuple((a, p) for a, p in made if p == in_time and depth(a, p) <= depth(MICRO, p))


def joined_layout(role: str, made: Layout) -> Layout:
    """Of an output whose micro-batches are joined. It is gathered once a step."""
    return tuple(pair for pair in result_layout(role, made) if pair[0] != MICRO)


def partition(
    block: Block,
    attrs: BlockAttrs,
    arrivals: tuple[Arrival, ...],
    results: tuple[Returned, ...],
) -> BlockProgram:
    return _Partitioner(block, attrs, arrivals).lower(results)


class _Partitioner:
    def __init__(self, block: Block, attrs: BlockAttrs, arrivals: tuple[Arrival, ...]) -> None:
        self.block, self.attrs = block, attrs
        self.positions = {value: at for at, value in enumerate(block.inputs)}
        self.source = {v: arrival for v, arrival in zip(block.inputs, arrivals) if arrival}
        self.registers: dict[tuple[Value, Layout, Layout | None], int] = {}
        self.feeds: list[Feed] = []
        self.body: list[Call | Move] = []
        self.grads_given: dict[tuple[Value, Layout], list[Layout]] = defaultdict(list)
        for op in attrs.ops:
            self.source.update(zip(op.node.outputs, zip(op.outputs, op.output_grads)))
            for value, layout, grad in zip(op.node.inputs, op.inputs, op.input_grads):
                if any(output.requires_grad for output in op.node.outputs):
                    self.grads_given[value, layout].append(grad)

    def lower(self, results: tuple[Returned, ...]) -> BlockProgram:
        for op in self.attrs.ops:
            node = op.node
            differentiated = any(output.requires_grad for output in node.outputs)
            handles = [
                at
                for at in direct_operands(node)
                if self._as_stored(node.inputs[at], op.inputs[at], op.input_grads[at])
            ]
            inputs = tuple(
                self._feed(value, layout, direct=True)
                if index in handles
                else self._read(value, layout, grad if differentiated else None)
                for index, (value, layout, grad) in enumerate(
                    zip(node.inputs, op.inputs, op.input_grads)
                )
            )
            outputs = tuple(self._register((v, *self.source[v])) for v in node.outputs)
            self.body.append(Call(op, inputs, outputs, direct=bool(handles)))
        outputs = [self._made(value) for value in self.block.outputs]  # type: ignore[assignment]
        for position, role in results:
            value = self.block.outputs[position]
            layout = result_layout(role, self.source[value][0])
            outputs.append(self._read(value, layout, () if role == "loss" else None))  # type: ignore[attr-defined]
        return BlockProgram(tuple(self.feeds), tuple(self.body), tuple(outputs))

    def _as_stored(self, weight: Value, layout: Layout, grad: Layout) -> bool:
        stored, stored_grad = self.source[weight]
        return layout == stored and (grad == stored_grad or not weight.requires_grad)

    def _register(self, key: tuple[Value, Layout, Layout | None]) -> int:
        return self.registers.setdefault(key, len(self.registers))

    def _feed(self, value: Value, layout: Layout, direct: bool = False) -> int:
        key = (value, layout, None if direct or value.hoisted else self.source[value][1])
        if key not in self.registers:
            self.feeds.append(
                Feed(self.positions[value], value, layout, self._register(key), direct)
            )
        return self.registers[key]

    def _made(self, value: Value) -> int:
        key = (value, *self.source[value])
        return self.registers[key] if key in self.registers else self._feed(value, key[1])

    def _read(self, value: Value, layout: Layout, grad: Layout | None) -> int:
        """A register that holds `value` in `layout`, and takes a gradient in `grad`."""
        if value.hoisted:
            return self._feed(value, layout)
        made, made_grad = self.source[value]
        register, shared_grad = self._made(value), made_grad
        if layout != made:  # Readers that want the same layout share one move.
            given = self.grads_given.get((value, layout)) or [grad or ()]
            shared_grad = _merged(given, made_grad)
            register = self._move(value, register, (made, made_grad), (layout, shared_grad))
        if grad is None or not value.requires_grad:
            return register
        return self._move(value, register, (layout, shared_grad), (layout, grad))

    def _move(
        self,
        value: Value,
        register: int,
        source: tuple[Layout, Layout],
        target: tuple[Layout, Layout],
    ) -> int:
        key = (value, *target)
        if key not in self.registers:
            forward = reshard_steps(source[0], target[0])
            backward = reshard_steps(target[1], source[1]) if value.requires_grad else ()
            self.body.append(
                Move(
                    value,
                    (register,),
                    (self._register(key),),
                    source[0],
                    target[0],
                    forward,
                    backward,
                )
            )
        return self.registers[key]


def _merged(given: list[Layout], wanted: Layout) -> Layout:
    """Where partial and replicated gradients meet, sum the partial ones only if that is due."""
    merged = {}
    for axis in {axis for grad in given for axis, _ in grad}:
        placements = {dict(grad).get(axis, REPLICATE) for grad in given}
        mixed = PARTIAL if axis in dict(wanted) else REPLICATE
        merged[axis] = placements.pop() if len(placements) == 1 else mixed
    return layout_of(merged)


def direct_operands(node: Node) -> list[int]:
    """Which of the node's inputs can be given as handles."""
    if staged := STAGED.get(node.op):
        weights = staged.weights
    else:
        split = SPLIT_BACKWARDS.get(node.op)
        weights = (split.weight,) if split and not split.unless(*node.args) else ()
    return [at for at in weights if node.inputs[at].kind == "parameter"]
