"""Marks the runs of small local ops that are compiled, each into about one kernel.

Matmuls with weights, attention, moves and stages stay as they are, so no other lever is lost.
"""

import functools
import operator
from collections import defaultdict
from dataclasses import replace

from autopar.ir.graph import Graph, Node, derived
from autopar.ir.ops.attention import rotary
from autopar.ir.ops.base import aten
from autopar.ir.ops.norms import rms_norm
from autopar.runtime.lower.local import own_lowering
from autopar.runtime.lower.partition import BlockProgram, Call, Move
from autopar.runtime.lower.passes import register_pass
from autopar.runtime.lower.passes.matmul_overlap import overlap_input_grad
from autopar.runtime.lower.program import Program

_VIEWS = {
    aten.reshape,
    aten.permute,
    aten.expand,
    aten.slice,
    aten.select,
    aten.unbind,
    aten.split_with_sizes,
    aten.detach,
}
_SIMPLE = {
    aten.cat,
    aten.stack,
    aten.sum,
    aten.amax,
    aten.softmax,
    aten.log_softmax,
    aten.layer_norm,
}
_COMPOSITE = (rms_norm, rotary)  # Several kernels each, so worth compiling alone.


@register_pass(after=overlap_input_grad)
def mark_compiled_runs(program: Program) -> Program:
    if not program.strategy.compile.enable:
        return program
    blocks, collectors = (
        tuple(_with_runs(block, _fates(program.graph)) for block in some)
        for some in (program.blocks, program.collectors)
    )
    return replace(program, blocks=blocks, collectors=collectors)


class _Fates:
    """For each op of a pattern, which results pass it a gradient, in each block of that pattern.

    A run's backward takes zeros for a result that has none, and then makes NaN of 0 × inf where
    eager never goes. So the ops of a run have one fate.
    """

    def __init__(self, graph: Graph) -> None:
        roots = graph.outputs if graph.hands_out else graph.outputs[:1]
        reached = defaultdict(int, {value: 1 << at for at, value in enumerate(roots)})
        self.of = defaultdict[Node, list[int]](list)
        for block in reversed(graph.blocks):
            for node, first in zip(block.nodes[::-1], graph.blocks[block.pattern].nodes[::-1]):
                if made := [reached[value] for value in node.outputs if value.requires_grad]:
                    self.of[first].append(fate := functools.reduce(operator.or_, made))
                    for value in node.inputs:
                        reached[value] |= fate


@derived
def _fates(graph: Graph) -> _Fates:
    return _Fates(graph)


def _kind(node: Node) -> object:
    return getattr(node.op, "overloadpacket", None)


def _can_fuse(step: Call | Move) -> bool:
    if isinstance(step, Move) or step.direct or step.op.whole or own_lowering(step.op):
        return False
    node = step.op.node
    is_known = _kind(node) in _VIEWS | _SIMPLE or (
        _kind(node) is not None and node.rule.is_elementwise
    )
    is_plain = not node.random and not any(
        v.dtype.is_complex for v in (*node.inputs, *node.outputs)
    )
    return is_plain and (is_known or node.op in _COMPOSITE)


@derived
def _with_runs(block: BlockProgram, fates: _Fates) -> BlockProgram:
    """Such ops wait until another needs them, so that an activation meets its gate."""
    body: list[Call | Move] = []
    waiting: list[Call] = []
    for step in block.body:
        if isinstance(step, Call) and _can_fuse(step):
            own, others = fates.of[step.op.node], (fates.of[call.op.node] for call in waiting)
            if own and any(other and other != own for other in others):
                body, waiting = body + _marked(waiting, len(body) + 1), []
            waiting.append(step)
            continue
        is_needed = any(register in step.inputs for call in waiting for register in call.outputs)
        if is_needed or (isinstance(step, Call) and step.overlap):  # They run beside its transfer.
            body, waiting = body + _marked(waiting, len(body) + 1), []
        body.append(step)
    return replace(block, body=(*body, *_marked(waiting, len(body) + 1)))


def _marked(calls: list[Call], number: int) -> list[Call | Move]:
    nodes = [call.op.node for call in calls]
    working = [at for at, node in enumerate(nodes) if _kind(node) not in _VIEWS]
    large = [nodes[at] for at in working if any(value.ndim for value in nodes[at].inputs)]
    if len(large) < 2 and not any(node.op in _COMPOSITE for node in large):
        return list(calls)
    inside = range(working[0], working[-1] + 1)
    return [replace(call, run=number * (at in inside)) for at, call in enumerate(calls)]
