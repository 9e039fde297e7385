"""A schedule with fewer micro-batches that holds as much at once as the whole one does."""

import operator

from autopar.runtime.program import Program
from autopar.runtime.schedules import Action, Table, action_table

_KINDS = ("RECV_F", "F", "SEND_F", "RECV_B", "B", "SEND_B", "BW")
_Moment = tuple[str, int, bool]  # An action's kind and chunk, and if it is in the last micro-batch.


def with_micro_batches(program: Program, count: int) -> Table:
    """The first `count - 1` micro-batches, which are the largest, and then the last."""
    table = action_table(program.schedule, program.mesh.pp, program.virtual_stages, count)
    last = program.micro_batches - 1
    return tuple(
        tuple(a._replace(micro=last) if a.micro == count - 1 else a for a in row) for row in table
    )


def enough_micro_batches(program: Program) -> int:
    """Few micro-batches with which each rank meets each action holding all it ever holds there."""
    pp, whole = program.mesh.pp, program.micro_batches
    needed = [_loads(row, whole - 1) for row in with_micro_batches(program, whole)]
    counts = {3, *(rounds * (pp + extra) + 1 for rounds in range(1, 5) for extra in range(3))}
    for count in sorted(n for n in counts | {n - 1 for n in counts} if 3 <= n < whole):
        reached = (_loads(row, whole - 1) for row in with_micro_batches(program, count))
        if all(map(_covers, reached, needed)):
            return count
    return whole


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
            loads.setdefault((kind, chunk, micro == last), set()).add(tuple(waiting))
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
