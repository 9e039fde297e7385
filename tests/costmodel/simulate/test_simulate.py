from unittest import mock

import numpy as np
import pytest
import small_models
from hypothesis import given
from hypothesis import strategies as st

import autopar
from autopar.costmodel.profiles import load_cluster
from autopar.costmodel.simulate import step
from autopar.costmodel.simulate.schedule import run_schedule
from autopar.costmodel.simulate.tasks import Stretch
from autopar.ir.plan.schedules import Schedule
from autopar.planner.predict import hand_layout
from autopar.planner.search.score import make_scorer
from autopar.runtime.lower.actions import KINDS

SECONDS = {"F": 1.0, "B": 2.0, "BX": 1.0, "BW": 1.0}


@given(
    st.sampled_from(["gpipe", "1f1b", "interleaved", "zero_bubble"]),
    st.integers(2, 6),
    st.integers(1, 4),
    st.integers(2, 3),
)
def test_bubbles_equal_their_closed_forms(schedule, pp, rounds, virtual):
    virtual, count = virtual if schedule == "interleaved" else 1, rounds * pp
    stretches = np.zeros((pp * virtual, len(KINDS), 2, len(Stretch._fields)))
    stretches[..., 0] = [[SECONDS[kind] / virtual] for kind in KINDS]
    run = run_schedule(
        Schedule(schedule, pp, virtual), count, stretches, [0.0] * pp * virtual, [0.0] * pp
    )
    bubble = (pp - 1) * (1 if schedule == "zero_bubble" else 3 / virtual)
    assert max(run.ends) == pytest.approx(3 * count + bubble)


@pytest.fixture(scope="module")
def scorer():
    with autopar.lazy_init():
        model = small_models.llama(9, hidden_size=1024, intermediate_size=4096, vocab_size=8000)
    job = autopar.Job(model, small_models.tokens(rows=128, length=512, mask=False))
    return make_scorer(job, load_cluster("8xa100-40g"), {"dp": 2, "pp": 4}, None)


def layout(scorer, strategy):
    return hand_layout(scorer, scorer.space.meshes[0], autopar.Strategy(strategy))


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero_bubble"])
def test_a_long_schedule_is_extrapolated_faithfully(scorer, schedule):
    virtual = 2 if schedule == "interleaved" else 1
    candidate = layout(
        scorer,
        {
            "pipeline": {"schedule": schedule, "virtual_stages": virtual},
            "gradient_merge.micro_batches": 64,
        },
    )
    quick = scorer.predict(candidate, trace=True)
    with mock.patch.object(step, "extrapolate_schedule", run_schedule):
        played = scorer.predict(candidate, trace=True)
    exact = {event[:4]: event[4:] for event in played.timeline}
    for event in quick.timeline:
        assert event[4:] == pytest.approx(exact[event[:4]], abs=0.01 * played.step_time_s)
    assert quick.step_time_s == pytest.approx(played.step_time_s, rel=0.01)
    assert quick.peak_memory_bytes == played.peak_memory_bytes
    assert max(end for *_, end in played.timeline) == pytest.approx(played.step_time_s)
    for stage in quick.stages:
        assert sum(stage.time_s.values()) == pytest.approx(quick.step_time_s)


def test_overlap_hides_communication(scorer):
    common = {"sharding.stage": 3, "gradient_merge.micro_batches": 8}
    hidden, exposed = (
        scorer.predict(layout(scorer, common | {"dp_optimization.overlap_comm_calc": on}))
        for on in (True, False)
    )
    assert hidden.step_time_s < exposed.step_time_s
    assert hidden.peak_memory_bytes > exposed.peak_memory_bytes
