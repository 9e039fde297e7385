"""With all-to-alls under way beside other work, ranks still meet in one order."""

import functools

from exactness import built, capture_here, plan_for, random_plan
from hypothesis import given, settings
from hypothesis import strategies as st
from routed_models import Routed, evenly

from autopar.ir.ops.base import TRANSFER
from autopar.runtime.lower.actions import action_table, forwards_of
from autopar.runtime.lower.collectives import _runs
from autopar.runtime.lower.lower import lower
from autopar.runtime.lower.partition import Call

_WAYS = {"SEND_F": 1, "RECV_F": -1, "SEND_B": -1, "RECV_B": 1}


@functools.cache
def captured():
    model = built(functools.partial(Routed, layers=6))
    return model, capture_here(model, lambda model, batch: model(**batch).sqrt(), evenly())


def meetings(program, rank):
    """Who must be there, and for what, if every collective and message blocks."""
    mesh, homes = program.mesh, program.schedule.homes
    place = mesh.coordinates(rank)
    row = action_table(program.schedule, program.micro_batches)[place["pp"]]
    actions = [None, *forwards_of(row) * bool(program.collectors), *row, None]
    for action, run in zip(
        actions, _runs(program, program.graph.example, rank, row, ()), strict=True
    ):
        if action and action.kind in _WAYS:
            other = action.chunk + _WAYS[action.kind]
            peer = mesh.rank_at(place | {"pp": homes[other]})
            yield frozenset([rank, peer]), (action.kind[-1], min(other, action.chunk), action.micro)
        else:
            yield from ((frozenset(c.group.members(mesh, rank)), c.op) for c in run)


def transfers(calls, side):
    pairs = (zip(getattr(call, side), getattr(call.op.node, side)) for call in calls)
    return [register for own in pairs for register, value in own if value.kind == TRANSFER]


@settings(max_examples=30)
@given(st.integers(0, 10_000))
def test_no_deadlock_under_overlap_in_any_schedule(seed):
    model, graph = captured()
    plan = functools.partial(plan_for, model, graph)
    context = random_plan(plan, seed, 8, len(graph.blocks), ("tp", "pp", "ep", "ep"))
    context.strategy.ep_optimization.overlap = True
    program = lower(graph, context)
    for block in {*program.blocks, *program.collectors}:
        calls = [step for step in block.body if isinstance(step, Call)]
        started, awaited = (transfers(calls, side) for side in ("outputs", "inputs"))
        assert started == awaited  # A communicator finishes them in that order.
    rows = [[*meetings(program, rank)][::-1] for rank in range(8)]
    while any(rows):
        ready = {
            row[-1] for row in rows if row and all(rows[r][-1:] == row[-1:] for r in row[-1][0])
        }
        assert ready, [row[-1:] for row in rows]
        for rank in (rank for ranks, _ in ready for rank in ranks):
            rows[rank].pop()
