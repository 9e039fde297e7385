"""Splits an op such as `experts` into stages. With `overlap`, work runs beside its transfers.

That work is the op itself on the other half of the tokens, all in the block that does not depend on
it, such as shared experts, and in backward its weight gradients.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from autopar.ir.graph import Value, derived
from autopar.ir.ops.base import SPLIT_BACKWARDS, STAGED, Stage
from autopar.ir.sharding.dist_attr import OpAttr
from autopar.runtime.lower.partition import BlockProgram, Call, Move
from autopar.runtime.lower.program import Program

_SLICES = 2
Steps = list[Call | Move]


def split_into_stages(program: Program) -> Program:
    options = program.strategy.ep_optimization
    how = (options.overlap, options.load_spread)
    return replace(program, blocks=tuple([_staged(block, *how) for block in program.blocks]))


@derived
def stages_of(op: OpAttr, overlap: bool, spread: float) -> list[OpAttr]:
    """The op itself, if it has none."""
    if op.node.op not in STAGED:
        return [op]
    is_routed = any(option.factor in op.node.rule.rule.routes for option in op.options.values())
    slices = _SLICES if overlap and is_routed else 1
    nodes = STAGED[op.node.op].function(op.node, is_routed, slices, spread)
    return [OpAttr(node, op.options, (), op.outputs, (), (), op) for node in nodes]


def _is_staged(step: Call | Move) -> bool:
    return isinstance(step, Call) and step.op.node.op in STAGED


@derived
def _staged(block: BlockProgram, overlap: bool, spread: float) -> BlockProgram:
    if not any(map(_is_staged, block.body)):
        return block
    used = (register for step in block.body for register in (*step.inputs, *step.outputs))
    free = itertools.count(max(used) + 1)
    handles = {feed.register for feed in block.feeds if feed.direct}
    body: Steps = []
    after = list(block.body)
    while any(map(_is_staged, after)):
        before, (call, *after) = _split_at_staged(after)
        assert isinstance(call, Call)
        calls = _calls(call, stages_of(call.op, overlap, spread), free, handles)
        if cast(Stage, calls[0].op.node).slices > 1:
            following, later = _split_at_staged(after)
            before, beside, following = _by_dependence(before, call, following)
            calls, after = _overlapped(calls, beside), following + later  # type: ignore[assignment]
        body += [*before, *calls]
    return replace(block, body=(*body, *after))


def _split_at_staged(steps: Steps) -> tuple[Steps, Steps]:
    at = next((at for at, step in enumerate(steps) if _is_staged(step)), len(steps))
    return steps[:at], steps[at:]


def _calls(call: Call, ops: list[OpAttr], free: Iterator[int], handles: set[int]) -> list[Call]:
    registers: dict[Value, int] = dict(zip(cast(Stage, ops[0].node).operands, call.inputs))
    registers.update(zip(ops[-1].node.outputs, call.outputs))
    calls = []
    for op in ops:
        inputs = tuple(registers[value] for value in op.node.inputs)
        outputs = tuple(registers.setdefault(value, next(free)) for value in op.node.outputs)
        calls.append(Call(op, inputs, outputs, direct=not handles.isdisjoint(inputs)))
    return calls


def _by_dependence(before: Steps, call: Call, after: Steps) -> tuple[Steps, Steps, Steps]:
    """What the call needs, what has nothing to do with it, and what needs it."""
    needed, derived_from = set(call.inputs), set(call.outputs)
    for step in reversed(before):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
    for step in after:
        if not derived_from.isdisjoint(step.inputs):
            derived_from.update(step.outputs)
    groups: tuple[Steps, Steps, Steps] = ([], [], [])
    for step in (*before, *after):
        is_needed = not needed.isdisjoint(step.outputs)
        groups[0 if is_needed else 2 if step.outputs[0] in derived_from else 1].append(step)
    return groups


def _overlapped(calls: Sequence[Call], beside: Steps) -> Steps:
    """The last product of `beside` hides the way back, and the rest of it the way out."""
    nodes = [cast(Stage, call.op.node) for call in calls]
    marked = [
        replace(call, overlap=bool(node.starts or node.awaits), defer=call.direct)
        for call, node in zip(calls, nodes)
    ]
    started = next(at for at, node in enumerate(nodes) if node.starts) + 1
    products = (
        at
        for at, step in enumerate(beside)
        if isinstance(step, Call) and step.op.node.op in SPLIT_BACKWARDS
    )
    last = max(products, default=len(beside))
    return [*marked[:started], *beside[:last], *marked[started:-1], *beside[last:], marked[-1]]
