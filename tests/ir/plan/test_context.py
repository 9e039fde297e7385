"""A dist context is plain data that keeps loading, and anything else is refused clearly."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from exactness import assert_exact, built, plan_for
from small_models import llama, three_steps, tokens

from autopar.engine import Engine
from autopar.errors import PlanError
from autopar.frontend.capture import capture
from autopar.frontend.job import default_loss
from autopar.ir.mesh import ProcessMesh
from autopar.ir.plan.context import DistContext
from autopar.ir.sharding.completion import complete, mesh_attrs, tp_choices
from autopar.runtime.ranks.launch import run_ranks

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(scope="module")
def context():
    return DistContext.load(FIXTURES / "dist_context_v1.pkl")


def test_a_plan_in_the_first_format_still_trains_exactly(context):
    assert DistContext.load(FIXTURES / "dist_context_v1.json") == context
    assert (context.mesh.tp, context.mesh.pp, context.mesh.ranks) == (2, 2, (3, 1, 0, 2))
    assert context.strategy.gradient_merge.micro_batches == 2
    assert_exact(llama, three_steps(), [context])


@pytest.mark.parametrize("name", ["plan.json", "dist_context.pkl"])
def test_a_round_trip(context, tmp_path, name):
    context.save(tmp_path / name)
    loaded = DistContext.load(tmp_path / name if name == "plan.json" else tmp_path)
    assert loaded == context and loaded.fingerprint == context.fingerprint


def test_op_dist_attrs_come_back_as_they_were_given():
    model = built(llama)
    graph, mesh = capture(model, default_loss, tokens()), ProcessMesh(tp=2)
    textbook = mesh_attrs(graph, mesh, complete(tp_choices(graph, False), 2, textbook=True))
    assert plan_for(model, graph, mesh).attrs_for(graph) == textbook
    for seed in range(10):
        strategy = {"mp_optimization.sequence_parallel": seed % 2 == 1}
        first = DistContext.from_dict(plan_for(model, graph, mesh, strategy, seed).to_dict())
        dtypes = {name: weight.dtype for name, weight in first.weights.items()}
        again = DistContext.of(graph, mesh, first.strategy, dtypes, first.attrs_for(graph)["tp"])
        assert again == first


@pytest.mark.parametrize("suffix", ["pkl", "json"])
def test_a_cut_file(tmp_path, suffix):
    content = (FIXTURES / f"dist_context_v1.{suffix}").read_bytes()
    for length in (0, 1, 20, len(content) // 2, len(content) - 2):
        (tmp_path / "plan").write_bytes(content[:length])
        with pytest.raises(PlanError, match="damaged or is not a dist context"):
            DistContext.load(tmp_path / "plan")


@pytest.mark.parametrize("content", [{"weights": 1}, [1, 2], None, torch.ones(2)])
def test_a_foreign_pickle(tmp_path, content):
    (tmp_path / "plan.pkl").write_bytes(pickle.dumps(content))
    with pytest.raises(PlanError, match="not a dist context"):
        DistContext.load(tmp_path / "plan.pkl")


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_a_pickle_runs_no_code(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "plan.pkl").write_bytes(pickle.dumps(MakesAFolder(), protocol))
    with pytest.raises(PlanError, match="not a dist context"):
        DistContext.load(tmp_path / "plan.pkl")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "Upgrade autopar"),
        ({"mesh": {"dp": 4}}, "does not match its fingerprint"),
        ({"predicted": 3}, "damaged"),
    ],
)
def test_an_edited_plan(context, tmp_path, change, message):
    (tmp_path / "plan.json").write_text(json.dumps(context.to_dict() | change))
    with pytest.raises(PlanError, match=message):
        DistContext.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": 1}, r"layers\.1\..* is absent here"),
        ({"layers": 3}, r"layers\.2\..* absent in the plan"),
        ({"vocab_size": 60}, r"is \[60, 32\] here and \[51, 32\] in the plan"),
    ],
)
def test_another_model(context, changes, message):
    shapes = {name: tuple(p.shape) for name, p in llama(**changes).named_parameters()}
    with pytest.raises(PlanError, match=f"another model: .*{message}"):
        context.check_model(shapes)


def launch(context):
    Engine(llama(), context=context)


def test_another_world_size(context):
    with pytest.raises(PlanError, match="world size of 4, but 1 rank was launched"):
        run_ranks(launch, 1, context)
