"""Folding: equal chunks, and runs of equal blocks, are lowered once, so that depth costs nothing.

A folded Program can be simulated, but not run. The same passes make both.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from autopar.ir.graph import Graph, Value
from autopar.ir.sharding.dist_attr import weight_readers
from autopar.runtime.lower.buckets import bucket_ends
from autopar.runtime.lower.program import Program, results_by_block

# A block's tasks reach to its neighbours' buckets, so each end of a run stays as it is.
_EDGE = 2


def block_kinds(
    graph: Graph, dtypes: Mapping[str, torch.dtype], frozen: Collection[str]
) -> tuple[int, ...]:
    """Equal for blocks that differ only in whose weights they read, and which block they follow."""
    readers, results = weight_readers(graph).of, results_by_block(graph)

    def source(value: Value, reader: int) -> Any:
        if value.kind == "parameter":
            shared = len(readers[value.name]) > 1
            return dtypes[value.name], value.name in frozen, shared and reader + 1
        block, position = graph.producers.get(value, (reader - 1, None))
        return position if block == reader - 1 else value

    kinds: dict[Any, int] = {}
    return tuple(
        kinds.setdefault((b.pattern, *results[at], *(source(v, at) for v in b.inputs)), at)
        for at, b in enumerate(graph.blocks)
    )


def fold(program: Program, spans: Sequence[range]) -> tuple[tuple[int, ...], dict[int, int]]:
    """Each chunk's original, and for each block that is lowered, how many it stands for."""
    if not program.kinds:
        return tuple(range(len(spans))), dict.fromkeys(range(len(program.blocks)), 1)
    lowered = (program.blocks, program.collectors or program.blocks)
    marks = list(zip(program.kinds, program.resolved, *lowered))
    firsts: dict[Any, int] = {}
    # The first chunk also holds the weights that nothing reads.
    originals = tuple(
        firsts.setdefault((at == 0, *marks[span.start : span.stop]), at)
        for at, span in enumerate(spans)
    )
    repeats: dict[int, int] = {}
    for span in (spans[at] for at in firsts.values()):
        if len(span) <= 2 * _EDGE + 1:
            repeats |= dict.fromkeys(span, 1)
            continue
        own = marks[span.start : span.stop]
        weights = {mark: program.weights_of([at]) for mark, at in dict(zip(own, span)).items()}
        ends = bucket_ends(
            [weights[m] for m in own], program.frozen, program.mesh, program.strategy
        )
        start = span.start
        for _, run in itertools.groupby(zip(own, ends)):
            blocks = range(start, start := start + len(list(run)))
            repeats |= dict.fromkeys(blocks[: _EDGE + 1], 1) | dict.fromkeys(blocks[-_EDGE:], 1)
            if len(blocks) > 2 * _EDGE:
                repeats[blocks[_EDGE]] = len(blocks) - 2 * _EDGE
    return originals, repeats
