"""Computes just the part of a weightless value that is asked for, with no communication."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopar.ir.graph import Graph, Value, map_leaves, tensors_in
from autopar.ir.mesh import ProcessMesh
from autopar.ir.placement import ROW_AXES, STRIP, Layout, Place, Shard
from autopar.ir.rules import Option
from autopar.ir.sharding.dist_attr import OpAttr, op_attr
from autopar.runtime.execute.moves import bind_steps, run_steps
from autopar.runtime.lower import local as local_ops
from autopar.runtime.lower.program import Program
from autopar.runtime.lower.reshard import reshard_steps
from autopar.runtime.ranks.transfers import upload

Wanted = tuple[Value, Layout]
# The whole of an input, buffer or constant, of which at least the part in this layout is set.
Source = Callable[[Value, Layout], Any]


def _producing(graph: Graph, value: Value, layout: Layout) -> OpAttr:
    """How to run a value's node so that it yields as little beyond `layout` as it can."""
    key = ("hoisted", value, layout)
    if key not in graph.memo:
        node = value.node
        assert node is not None
        chosen: dict[str, Option] = {}
        operand = len(node.inputs) + node.outputs.index(value)
        for axis, shard in layout:
            for option in node.rule.following(operand, shard) if isinstance(shard, Shard) else ():
                if all(option.coexists(other) for other in chosen.values()):
                    chosen[axis] = option
                    break
        graph.memo[key] = op_attr(node, chosen, {})
    return graph.memo[key]


def demands(graph: Graph, value: Value, layout: Layout) -> list[Wanted]:
    """All that must be computed for `value` in `layout`, each after what it needs."""
    key = ("demands", value, layout)
    if key not in graph.memo:
        order: dict[Wanted, None] = {}
        stack = [((value, layout), False)]
        while stack:
            wanted, done = stack.pop()
            if done or wanted[0].node is None:
                order[wanted] = None
            elif wanted not in order:
                op = _producing(graph, *wanted)
                stack += [
                    (wanted, True),
                    *((need, False) for need in zip(op.node.inputs, op.inputs)),
                ]
        graph.memo[key] = list(order)
    return graph.memo[key]


def is_own_rows(value: Value, layout: Layout, mesh: ProcessMesh) -> bool:
    by_rows = Shard(0, 1, value.shape[0])
    return all(dict(layout).get(axis) == by_rows for axis in ROW_AXES if mesh[axis] > 1)


def inputs_read_whole(program: Program) -> list[Value]:
    """Those of which a rank reads more than its own rows, such as labels for their count."""
    graph = program.graph
    roots: set[Wanted] = {(value, ()) for value in graph.results if value.hoisted}
    for block, lowered in zip(graph.blocks, program.blocks):
        fed = ((block.inputs[feed.place], feed.layout) for feed in lowered.feeds)
        roots.update(pair for pair in fed if pair[0].hoisted)
    read = {pair for root in roots for pair in demands(graph, *root) if pair[0].kind == "input"}
    whole = {value for value, layout in read if not is_own_rows(value, layout, program.mesh)}
    return [value for value in graph.inputs if value in whole]


def _last_readers(graph: Graph, root: Wanted) -> dict[Wanted, Wanted]:
    if ("read last by", root) not in graph.memo:
        graph.memo["read last by", root] = {
            need: (value, layout)
            for value, layout in demands(graph, *root)
            if value.node
            for need in zip(value.node.inputs, _producing(graph, value, layout).inputs)
        }
    return graph.memo["read last by", root]


@dataclass(frozen=True)
class Evaluator:
    graph: Graph
    source: Source
    device: torch.device
    links: Any = None

    def compute(self, root: Value, root_layout: Layout, place: Place, shared: Any = None) -> Tensor:
        """Between a mask's strips, the dict `shared` keeps what is the same for all of them."""
        known: dict[Wanted, Tensor] = dict(shared or {})
        last_readers = _last_readers(self.graph, (root, root_layout))
        for wanted in demands(self.graph, root, root_layout):
            if wanted in known:
                continue
            value, layout = wanted
            made: Layout = ()
            if value.node is None:
                tensor = self.source(value, layout)
            else:
                op = _producing(self.graph, value, layout)
                index = op.node.outputs.index(value)
                tensor, made = self._run(op, known, place)[index], op.outputs[index]
                for need in zip(op.node.inputs, op.inputs):
                    if last_readers[need] == wanted:
                        known.pop(need, None)
            if made != layout:
                steps = bind_steps(reshard_steps(made, layout), value, place, self.links)
                tensor = run_steps(tensor, steps)
            known[wanted] = upload(tensor, self.device)
            if shared is not None and STRIP not in dict(layout):
                shared[wanted] = known[wanted]
        return known[root, root_layout]

    def _run(self, op: OpAttr, known: dict[Wanted, Tensor], place: Place) -> list[Tensor]:
        node, layouts = op.node, iter(op.inputs)

        def local(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return known[leaf, next(layouts)]
            return local_ops.bound(leaf, place, self.device)

        args, kwargs = map_leaves((list(node.args), node.kwargs), local)
        if op.options and (at := node.rule.rule.shape_arg) is not None:
            args[at] = local_ops.local_shape_arg(op, place)
        if op.options and (own := local_ops.own_lowering(op)):
            return tensors_in(own(local_ops.part_of(op, place, self.links), *args, **kwargs))
        return tensors_in(node.op(*args, **kwargs))
