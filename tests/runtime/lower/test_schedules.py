from collections import Counter
from graphlib import TopologicalSorter
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autopar import Strategy
from autopar.errors import PlanError
from autopar.ir.plan.schedules import SCHEDULES, Action, Schedule
from autopar.runtime.lower.actions import action_table as table_of

PEERS = {"SEND_F": ("RECV_F", 1), "RECV_F": ("SEND_F", -1)}
PEERS |= {"SEND_B": ("RECV_B", -1), "RECV_B": ("SEND_B", 1)}
TYPICAL = {"F": 1, "B": 2, "BX": 1, "BW": 1}


def scheduled(name, pp, virtual):
    trains = name != "forward_only"
    return Schedule.of(name if trains else "interleaved", pp, pp * virtual, trains)


def compute_order(name, pp, virtual, count):
    return tuple(tuple(scheduled(name, pp, virtual).row(stage, count)) for stage in range(pp))


def action_table(name, pp, virtual, count):
    return table_of(scheduled(name, pp, virtual), count)


@st.composite
def pipelines(draw):
    name = draw(st.sampled_from([*sorted(SCHEDULES), "forward_only"]))
    virtual = draw(st.integers(1, 4)) if name in ("interleaved", "forward_only") else 1
    return name, draw(st.integers(2, 9)), virtual, draw(st.integers(1, 28))


def peer(action):
    kind, step = PEERS[action.kind]
    return Action(kind, action.chunk + step, action.micro)


def needs(action, last, backward):
    kind, chunk, micro = action
    if kind == "F":
        kinds = ["RECV_F"] if chunk > 0 else []
    elif kind in ("B", "BX"):
        kinds = ["F", "RECV_B"] if chunk < last else ["F"]
    else:
        kinds = {"BW": ["BX"], "SEND_F": ["F"], "SEND_B": [backward]}.get(kind, [])
    return [Action(needed, chunk, micro) for needed in kinds]


def makespan(table, last, costs, one_stream):
    """Messages are posted without waiting, and on one stream they also finish in that order."""
    backward = "BX" if any(action.kind == "BX" for action in table[0]) else "B"
    after = {}
    for row in table:
        compute, message = [], []
        for action in row:
            if action.kind in PEERS:
                shared = action if action.kind.startswith("SEND") else peer(action)
                after.setdefault(shared, []).extend(compute + message)
                after.setdefault(action, []).extend([shared] if shared != action else [])
                message = [shared] if one_stream else []
            else:
                after[action] = compute + needs(action, last, backward)
                compute = [action]
    ends = {}
    for action in TopologicalSorter(after).static_order():
        ends[action] = max((ends[a] for a in after[action]), default=0) + costs.get(action.kind, 0)
    return max(ends.values())


def most_held(row, takes, frees):
    return max(accumulate((a.kind in takes) - (a.kind in frees) for a in row))


@given(pipelines())
def test_each_action_runs_once_in_order_on_its_rank(pipeline):
    name, pp, virtual, count = pipeline
    kinds = {"forward_only": ["F"], "zero_bubble": ["F", "BX", "BW"]}.get(name, ["F", "B"])
    for rank, (row, full) in enumerate(zip(compute_order(*pipeline), action_table(*pipeline))):
        assert tuple(action for action in full if action.kind not in PEERS) == row
        assert set(Counter(full).values()) == {1}
        assert len(row) == len(kinds) * virtual * count
        for kind in kinds:
            for chunk in range(rank, pp * virtual, pp):
                assert [a.micro for a in row if a[:2] == (kind, chunk)] == list(range(count))


@given(pipelines())
def test_no_deadlock_when_every_message_blocks(pipeline):
    name, pp, virtual, _ = pipeline
    rows = [list(reversed(row)) for row in action_table(*pipeline)]
    backward = "BX" if name == "zero_bubble" else "B"
    done = set()
    while any(rows):
        before = len(done)
        for row in filter(None, rows):
            other = rows[peer(row[-1]).chunk % pp] if row[-1].kind in PEERS else None
            if other is None or other[-1:] == [peer(row[-1])]:
                for action in [row.pop()] + ([] if other is None else [other.pop()]):
                    assert done.issuperset(needs(action, pp * virtual - 1, backward))
                    done.add(action)
        assert len(done) > before, f"stuck at {[str(row[-1]) for row in rows if row]}"


@given(pipelines(), st.integers(1, 3), st.booleans())
def test_the_bubble_has_its_closed_form(pipeline, dx, one_stream):
    name, pp, virtual, count = pipeline
    costs = TYPICAL if one_stream else {"F": 1, "B": dx + 1, "BX": dx, "BW": 1}
    each = 1 if name == "forward_only" else costs["F"] + costs["B"]
    # With fewer micro-batches than ranks, each further lap of the ring waits for the first.
    bubble = (pp - 1 + (virtual - 1) * max(0, pp - count)) * each
    if name == "zero_bubble":
        bubble = (pp - 1) * (costs["F"] + costs["BX"]) - (min(pp, count) - 1) * costs["BW"]
    total = makespan(action_table(*pipeline), pp * virtual - 1, costs, one_stream)
    assert total == virtual * count * each + bubble


@given(pipelines())
def test_few_received_messages_wait_for_their_use(pipeline):
    _, pp, virtual, count = pipeline
    # Where the ring closes, a round's micro-batches beyond `pp` arrive before their turn.
    allowed = 3 if virtual == 1 else 4 + count % pp
    for row in action_table(*pipeline):
        received = {(a.kind[-1], *a[1:]) for a in row if a.kind.startswith("RECV")}
        row = [
            a
            for a in row
            if a.kind != "BW" and (a.kind in PEERS or (a.kind[0], *a[1:]) in received)
        ]
        assert most_held(row, ["RECV_F"], ["F"]) <= allowed
        assert most_held(row, ["RECV_B"], ["B", "BX"]) <= allowed


@pytest.mark.parametrize(
    ("name", "held"), [("gpipe", [8] * 4), ("1f1b", [4, 3, 2, 1]), ("zero_bubble", [4] * 4)]
)
def test_micro_batches_held_at_once(name, held):
    assert [most_held(row, ["F"], ["B", "BW"]) for row in compute_order(name, 4, 1, 8)] == held


@pytest.mark.parametrize("name", SCHEDULES)
def test_one_rank_alternates(name):
    assert " ".join(map(str, action_table(name, 1, 1, 2)[0])) == "F0.0 B0.0 F0.1 B0.1"


def test_impossible_schedules_are_refused():
    with pytest.raises(PlanError, match="Did you mean 'gpipe'"):
        Strategy({"pipeline.schedule": "gpip"})
    with pytest.raises(PlanError, match="schedule=interleaved"):
        compute_order("1f1b", 2, 2, 2)
