"""The trainers' own parsers and validation read the settings. docs/trainers.md installs them."""

import importlib.util
import json
import random
import subprocess
import sys

import pytest
import trainer_parsers
from trainer_plans import layout_facts, named_job, small_job

import autopar
from autopar.costmodel.profiles import load_cluster
from autopar.errors import PlanError
from autopar.planner.search.space import random_candidate
from autopar.planner.trainers.planning import TRAINERS, layout_of, trainer_scorer
from autopar.planner.trainers.torchtitan import CONFIGS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def require(name):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{trainer_parsers.PACKAGES[name]} is not installed")


def random_plans(scorer, count):
    """They reach what no winner has."""
    chance, plans = random.Random(0), []
    for _ in range(20 * count):
        try:
            scored = scorer.score(random_candidate(scorer.space, chance), "random")
        except PlanError:
            continue
        plans.append(scorer.context(scored))
        if len(plans) == count:
            return plans
    raise AssertionError("too few random plans are valid")


def assert_read_as_scored(trainer, job, plans):
    cases = [
        {"settings": trainer.settings(layout_of(trainer, plan)), "devices": plan.mesh.world_size}
        for plan in plans
    ]
    command = [sys.executable, trainer_parsers.__file__, trainer.name]
    done = subprocess.run(command, input=json.dumps(cases), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    answer = json.loads(done.stdout.splitlines()[-1])
    assert answer["version"] == trainer.version
    for plan, read in zip(plans, answer["read"], strict=True):
        expected = layout_facts(plan) | {"batch": [*job.batch["input_ids"].shape]}
        assert {name: read[name] for name in expected} == expected
        if trainer.name == "megatron":
            vocab = -(-trainer.shape.vocab // plan.mesh.tp) * plan.mesh.tp
            assert read["shape"] == [*trainer.shape._replace(vocab=vocab)]
        else:  # It built its model, and split it. A weight has a master and two moments.
            assert read["weights"] == sum(p.numel() for p in job.model.parameters())
            state = plan.predicted["stages"][0]["memory_bytes"]["optimizer state"]
            assert state == pytest.approx(12 * read["first_rank_weights"], rel=0.01)


@pytest.mark.parametrize("model", ["llama-3-8b", "llama-70b", "qwen3-30b-a3b"])
@pytest.mark.parametrize("name", TRAINERS)
def test_the_front_and_random_plans_are_read_as_they_were_scored(name, model):
    require(name)
    job = named_job(model)
    result = autopar.tune(job, "64xh100", trainer=name, trials=8)
    drawn = random_plans(trainer_scorer(name, job, load_cluster("32xh100"), None, None), 12)
    assert_read_as_scored(result.trainer, job, [*result.pareto, *drawn])


LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.mark.parametrize(
    ("changes", "pins"),
    [
        ({"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True}, {"amp.dtype": "fp16"}),
        ({"model_type": "qwen2", "num_key_value_heads": 8}, {"amp.master_grad": False}),
        ({"model_type": "mixtral"}, {"recompute.layers": 1}),
    ],
)
def test_megatron_reads_other_families_and_pins(tmp_path, changes, pins):
    require("megatron")
    job = small_job(tmp_path, **changes)
    scorer = trainer_scorer("megatron", job, load_cluster("8xh100"), None, pins)
    assert_read_as_scored(scorer.space.trainer, job, random_plans(scorer, 12))


def test_torchtitans_configs_have_the_listed_sizes():
    require("torchtitan")
    command = [sys.executable, trainer_parsers.__file__, "torchtitan_shape"]
    cases = [{"config": config} for config in CONFIGS.values()]
    done = subprocess.run(command, input=json.dumps(cases), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout.splitlines()[-1])["read"] == [[*shape] for shape in CONFIGS]
