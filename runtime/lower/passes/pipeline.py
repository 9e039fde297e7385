"""Cuts the blocks into chunks, and finds the values that cross each cut."""

import itertools
from dataclasses import replace

from autopar.ir.graph import Graph, Value, derived
from autopar.runtime.lower.folding import fold
from autopar.runtime.lower.program import Chunk, Program, Task

_BLOCK_TASKS = {"F": "forward", "B": "backward", "BX": "backward", "BW": "weight_grads"}


@derived
def last_readers(graph: Graph) -> dict[Value, int]:
    """For each value that a later block reads, the last such block."""
    read = ((value, at) for at, block in enumerate(graph.blocks) for value in block.inputs)
    return {value: at for value, at in read if value in graph.producers}


@derived
def crossing(graph: Graph) -> list[tuple[Value, ...]]:
    """For a cut before each block. A value that skips chunks is handed on by each of them."""
    values: list[tuple[Value, ...]] = [()] * (len(graph.blocks) + 1)
    for value, last in last_readers(graph).items():
        for cut in range(graph.producers[value][0] + 1, last + 1):
            values[cut] += (value,)
    return values


def cut_into_chunks(program: Program) -> Program:
    across = crossing(program.graph)
    used = program.schedule.kinds
    bounds = [0, *program.cuts, len(program.blocks)]
    spans = [range(*pair) for pair in itertools.pairwise(bounds)]
    originals, repeats = fold(program, spans)
    lowered = {at: [block for block in spans[at] if block in repeats] for at in set(originals)}
    tasks = {
        at: {
            kind: tuple([Task(task, block) for block in blocks[:: 1 if kind == "F" else -1]])
            for kind, task in _BLOCK_TASKS.items()
            if kind in used
        }
        for at, blocks in lowered.items()
    }
    chunks = tuple(
        Chunk(lowered[at], across[span.start], across[span.stop], tasks[at], at)
        for at, span in zip(originals, spans)
    )
    return replace(program, chunks=chunks, repeats=repeats)
