"""Cuts the blocks into chunks, and finds the values that cross each cut."""

import itertools
from dataclasses import replace

from autopar.ir.graph import Graph, Value, derived
from autopar.runtime.lower.program import Chunk, Program, Task


@derived
def last_readers(graph: Graph) -> dict[Value, int]:
    """For each value that a later block reads, the last such block."""
    read = ((value, at) for at, block in enumerate(graph.blocks) for value in block.inputs)
    return {value: at for value, at in read if value in graph.producers}


def cut_into_chunks(program: Program) -> Program:
    graph = program.graph
    kinds = {action.kind for action in program.schedule.order(1)[0]}
    bounds = [0, *program.cuts, len(graph.blocks)]
    # A value that skips chunks is handed on by each of them.
    crossing = [
        tuple(v for v, last in last_readers(graph).items() if graph.producers[v][0] < cut <= last)
        for cut in bounds
    ]
    chunks = []
    for index, (first, end) in enumerate(itertools.pairwise(bounds)):
        backwards = range(end - 1, first - 1, -1)
        tasks = {
            "F": [Task("forward", block) for block in range(first, end)],
            "B": [Task("backward", block) for block in backwards],
            "BX": [Task("backward", block) for block in backwards],
            "BW": [Task("weight_grads", block) for block in backwards],
        }
        kept = {kind: tuple(listed) for kind, listed in tasks.items() if kind in kinds}
        chunks.append(Chunk(range(first, end), crossing[index], crossing[index + 1], kept))
    return replace(program, chunks=tuple(chunks))
