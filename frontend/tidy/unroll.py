"""Puts copies of a traced layer's block in the place of the layers that the trace left out."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from autopar.ir.graph import Block, Graph, Node, Value, map_leaves


@dataclass
class Skipped:
    """The layers that follow `template` in its stack."""

    template: str
    paths: list[str] = field(default_factory=list)


class NotRepeated(Exception):
    """The traced layers around those that were left out do not form a plain chain."""


def unrolled(graph: Graph, runs: Sequence[Skipped]) -> Graph:
    """The copies share their template's masks and tables, so the result is only for planning."""
    blocks, copies = graph.blocks, {}
    for run in runs:
        at = _chain_at(graph, run.template)
        template, follower = blocks[at : at + 2]
        pairs = zip(template.inputs, follower.inputs)
        carried = {ours: template.outputs.index(v) for ours, v in pairs if v in template.outputs}
        chain = [template]
        for path in run.paths:
            inputs = {value: chain[-1].outputs[position] for value, position in carried.items()}
            chain.append(_copy(graph, template, path, inputs))
        _rewire(follower, dict(zip(template.outputs, chain[-1].outputs)))
        copies[template] = chain
    every = [copy for block in blocks for copy in copies.get(block, [block])]
    moved = {block: at for at, block in enumerate(every)}
    patterns = [moved[blocks[block.pattern]] for block in every]
    for block, pattern in zip(every, patterns):
        block.pattern = pattern
    return replace(graph, blocks=every)


def _chain_at(graph: Graph, name: str) -> int:
    """The template's place. Only the next block, which is its like, may read what it makes."""
    blocks = graph.blocks
    found = [at for at, block in enumerate(blocks[:-1]) if block.name.partition("#")[0] == name]
    if len(found) != 1 or blocks[found[0]].pattern != blocks[found[0] + 1].pattern:
        raise NotRepeated
    template, follower = blocks[found[0] : found[0] + 2]
    elsewhere = [v for block in blocks[found[0] + 2 :] for v in block.inputs] + graph.results
    if not template.is_layer or not set(template.outputs).isdisjoint(elsewhere):
        raise NotRepeated
    for ours, theirs in zip(template.inputs, follower.inputs):
        is_own = ours.kind == "parameter" and ours.name.startswith(f"{name}.")
        if not (ours.hoisted or theirs in template.outputs or is_own != (ours is theirs)):
            raise NotRepeated
    return found[0]


def _copy(graph: Graph, template: Block, path: str, values: dict[Value, Value]) -> Block:
    def renamed(name: str) -> str:
        tail = name.removeprefix(template.name)
        return path + tail if tail != name and tail[:1] in ("", ".", "#") else name

    for value in template.inputs:
        if value.kind == "parameter" and renamed(value.name) != value.name:
            if (weight := graph.parameters.get(renamed(value.name))) is None:  # It is tied.
                raise NotRepeated
            values[value], weight.requires_grad = weight, value.requires_grad

    def copied(leaf: Any) -> Any:
        return values.get(leaf, leaf) if type(leaf) is Value else leaf

    nodes = []
    for node in template.nodes:
        for v in node.outputs:
            values[v] = Value(
                v.shape, v.dtype, v.kind, v.name, None, v.requires_grad, v.hoisted, v.has_data
            )
        args, kwargs, outputs = map_leaves((node.args, node.kwargs, node.outputs), copied)
        places = (renamed(node.module), renamed(node.unit))
        nodes.append(Node(node.op, args, kwargs, outputs, *places, node.random))
    inputs, outputs = map_leaves((template.inputs, template.outputs), copied)
    return Block(path, True, nodes, inputs, outputs, template.pattern)


def _rewire(block: Block, values: dict[Value, Value]) -> None:
    def changed(leaf: Any) -> Any:
        return values.get(leaf, leaf) if type(leaf) is Value else leaf

    block.nodes = [node.rebuilt(changed) for node in block.nodes]
    block.inputs = map_leaves(block.inputs, changed)
