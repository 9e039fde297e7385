"""A folded Program is priced exactly as the one that runs."""

import random
from dataclasses import replace

import pytest
from planning_jobs import JOBS, mlp, scorer_for

from autopar.costmodel.presets import preset
from autopar.costmodel.simulate.step import simulate
from autopar.ir.plan.cuts import even_cuts
from autopar.ir.plan.strategy import Strategy
from autopar.planner.predict import hand_layout
from autopar.planner.search.score import make_scorer
from autopar.planner.search.space import random_candidate


@pytest.mark.parametrize("name", JOBS)
def test_folding_changes_no_prediction(name):
    scorer, chance, folds = scorer_for(name), random.Random(0), 0
    space = scorer.space
    for _ in range(40):
        candidate = random_candidate(space, chance)
        if chance.random() < 0.5:
            even = even_cuts(space.example_graph, len(candidate.cuts) + 1)
            candidate = replace(candidate, cuts=even)
        folded, whole = (scorer.program(candidate, fold) for fold in (True, False))
        folds += len(folded.repeats) < len(whole.repeats)
        ours, theirs = (simulate(p, space.cluster, space.optimizer) for p in (folded, whole))
        assert ours.step_time_s == pytest.approx(theirs.step_time_s, rel=1e-9), (
            candidate.mesh,
            candidate.settings,
            candidate.cuts,
        )
        for mine, other in zip(ours.stages, theirs.stages, strict=True):
            assert mine.memory_bytes == other.memory_bytes
            assert mine.time_s == pytest.approx(other.time_s, abs=1e-9 * ours.step_time_s)
    assert folds >= 10


@pytest.mark.parametrize("mesh", [{"dp": 4}, {"dp": 2, "pp": 2}])
def test_depth_adds_no_tasks_and_no_buckets(mesh):
    sizes = set()
    for layers in (16, 126):
        scorer = make_scorer(mlp(8, 2048, [8192] * layers), preset("h100", 4), mesh, None)
        strategy = Strategy({"sharding.stage": 3})
        program = scorer.program(hand_layout(scorer, scorer.space.meshes[0], strategy))
        sizes.add((len(program.buckets), sum(len(c.tasks["B"]) for c in program.chunks)))
    assert len(sizes) == 1
