"""Which micro-batches and stages a dry run can leave out without missing the peak of memory."""

import operator

from autopar.ir.plan.schedules import Action, Table
from autopar.runtime.lower.actions import action_table
from autopar.runtime.lower.program import Program

_KINDS = ("RECV_F", "F", "SEND_F", "RECV_B", "B", "SEND_B", "BW")
_Moment = tuple[str, int, bool]  # An action's kind and chunk, and if it is in the last micro-batch.


def with_micro_batches(program: Program, count: int) -> Table:
    """The first `count - 1` micro-batches, which are the largest, and then the last."""
    table = action_table(program.schedule, count)
    last = program.micro_batches - 1
    return tuple(
        tuple(a._replace(micro=last) if a.micro == count - 1 else a for a in row) for row in table
    )


def enough_micro_batches(program: Program) -> int:
    """Few micro-batches with which each rank meets each action holding all it ever holds there."""
    pp, whole = program.mesh.pp, program.micro_batches
    needed = [_loads(row, whole - 1) for row in with_micro_batches(program, whole)]
    counts = {3, *(k * (pp + i) + j for k in range(1, 5) for i in range(3) for j in range(2))}
    counts |= {whole * k // max(whole // pp, 1) for k in range(2, 9)}  # The first k rounds.
    for count in sorted(n for n in counts if 3 <= n < whole):
        reached = (_loads(row, whole - 1) for row in with_micro_batches(program, count))
        if all(map(_covers, reached, needed)):
            return count
    return whole


def bounding_stages(program: Program, table: Table) -> list[int]:
    """For each stage, the first with the same blocks that always holds at least as much."""
    loads = [_loads(row, program.micro_batches - 1) for row in table]
    contents = [_content(program, stage) for stage in range(len(table))]
    found: list[int] = []
    for stage, content in enumerate(contents):
        alike = (other for other in sorted(set(found)) if contents[other] == content)
        found.append(next((other for other in alike if _covers(loads[other], loads[stage])), stage))
    return found


def _content(program: Program, stage: int) -> tuple[object, ...]:
    chunks = program.chunks_on(stage)
    return (
        [[program.blocks[at] for at in chunk.blocks] for chunk in chunks],
        [[[(v.shape, v.dtype) for v in side] for side in (c.receives, c.sends)] for c in chunks],
        [
            (bucket.numel, bucket.shards, bucket.traits[1:], len(bucket.holders))
            for bucket in program.buckets
            if stage in bucket.holders
        ],
    )


def _loads(row: tuple[Action, ...], last: int) -> dict[_Moment, set[tuple[int, ...]]]:
    """At each compute action: how many micro-batches of each chunk wait after each of `_KINDS`."""
    chunks = sorted({action.chunk for action in row})
    places = [
        chunks.index(chunk) * len(_KINDS) + _KINDS.index("B" if kind == "BX" else kind)
        for kind, chunk, _ in row
    ]
    ends = {(action.chunk, action.micro): at for at, action in enumerate(row)}
    waiting = [0] * (len(chunks) * len(_KINDS))
    latest: dict[tuple[int, int], int] = {}
    loads: dict[_Moment, set[tuple[int, ...]]] = {}
    for at, (kind, chunk, micro) in enumerate(row):
        if not kind.startswith(("SEND", "RECV")):
            loads.setdefault((kind, chunks.index(chunk), micro == last), set()).add(tuple(waiting))
        if (chunk, micro) in latest:
            waiting[latest.pop((chunk, micro))] -= 1
        if at != ends[chunk, micro]:
            latest[chunk, micro] = places[at]
            waiting[places[at]] += 1
    return loads


def _covers(
    reached: dict[_Moment, set[tuple[int, ...]]], needed: dict[_Moment, set[tuple[int, ...]]]
) -> bool:
    return all(
        any(all(map(operator.ge, load, wanted)) for load in reached[moment])
        for moment, loads in needed.items()
        for wanted in loads - reached[moment]
    )
