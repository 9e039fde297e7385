"""The recipes of docs/architecture.md, pasted into a copy of the source."""

import re

import torch
from cpu_profile import cpu_cluster
from exactness import assert_exact, built, planner
from source_copy import ROOT, call_in, copy_source
from torch import nn

import autopar

RECIPE = re.compile(r"```python\n# (?:at the end of )?(\S+\.py)\n(.*?)```", re.DOTALL)


class Turn(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(12, 12), nn.Linear(12, 12)

    def forward(self, x):
        a, b = (layer(x).unflatten(-1, (4, 3)) for layer in (self.a, self.b))
        return x + torch.linalg.cross(a, b).flatten(-2).tanh()


def turns():
    return nn.Sequential(*(Turn() for _ in range(5)), nn.Linear(12, 64))


def loss(model, batch):
    return model(batch).tanh().square().mean()


def tuned(rows, **options):
    job = autopar.Job(built(turns), torch.randn(rows, 12), loss)
    return autopar.tune(job, cpu_cluster(2), **options)


def use_the_recipes():
    assert not tuned(4096, mesh="dp=2", trials=2).summary()["replicated_ops"]
    tried = tuned(4096, mesh="pp=2").details["tried"]
    assert "v_shaped" in {plan["strategy"]["pipeline.schedule"] for plan in tried}
    assert {plan["strategy"]["head_recompute.enable"] for plan in tried} == {False, True}
    batches = [torch.randn(6, 12) for _ in range(2)]
    plan = planner(turns, batches[0], loss)
    levers = {"pipeline.schedule": "v_shaped", "pipeline.virtual_stages": 2}
    levers |= {"head_recompute.enable": True, "gradient_merge.micro_batches": 3}
    assert_exact(turns, batches, [plan("pp=2", levers), plan("pp=2,tp=2", levers, 1)], loss)


def test_an_op_a_pass_and_a_schedule_each_take_one_file(tmp_path):
    assert "cross" in str(tuned(4096, mesh="dp=2", trials=2).summary()["replicated_ops"])
    copy_source(tmp_path)
    recipes = RECIPE.findall((ROOT / "docs" / "architecture.md").read_text())
    assert len(recipes) == 3
    for path, code in recipes:
        with open(tmp_path / path, "a") as file:
            file.write(code)
    call_in(tmp_path, use_the_recipes)
