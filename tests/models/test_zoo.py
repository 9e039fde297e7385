"""The zoo. CI runs a sample; benchmarks/zoo.py runs all of it and writes the table."""

import pytest
from zoo import ZOO
from zoo_checks import Subject

SAMPLE = ("T5", "U-Net", "Recommender", "CLIP", "ResNet", "LSTM")
NAMES = [name if name in SAMPLE else pytest.param(name, marks=pytest.mark.slow) for name in ZOO]
# Mamba loops over the sequence in Python. LLaVA fills places that only the data tells.
FIXED_SIZES = {"Mamba": ["length"], "LLaVA": ["rows"]}
COUPLE_ROWS = {"ResNet", "SegFormer"}  # By batch norm.


@pytest.mark.parametrize("name", NAMES)
def test_splits_its_work_and_stays_exact(name):
    subject = Subject(ZOO[name])
    assert subject.fixed_sizes() == FIXED_SIZES.get(name, [])
    assert subject.ops_that_gather_rows() == []
    assert subject.couples_rows() == (name in COUPLE_ROWS)
    assert not ZOO[name].is_transformer or subject.block_weight_share() < 0.65
    subject.assert_exact([subject.plan("dp=2"), *subject.random_plans(2, range(3))])


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_searched_and_random_plans_on_four_ranks(name):
    subject = Subject(ZOO[name])
    subject.assert_exact([subject.searched_plan(4), *subject.random_plans(4, range(5))])
