import json
from pathlib import Path

import pytest
from exactness import hand_plan

import autopar
from autopar.cli.main import main

NOISY = """
import torch
import torch.nn.functional as F
from torch import nn

class SkipRows(nn.Module):
    def forward(self, x):
        return x * (torch.rand_like(x[:, :1]) < 0.5) if self.training else x

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)
        self.drop, self.skip = nn.Dropout(0.5), SkipRows()

    def forward(self, x):
        x = self.skip(self.drop(self.norm(self.up(x)).tanh()))
        return self.down(F.dropout(x, 0.5, self.training)).float().square().mean()

def build_model():
    return Net()

def example_batch():
    return torch.randn(6, 4)
"""
TINY = "from tiny_gpt import compute_loss, example_batch, with_dropout as build_model\n"


@pytest.fixture(autouse=True)
def _in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def verify(capfd, source, mesh, strategy=None, flags="--json"):
    Path("model.py").write_text(source)
    job = autopar.Job.from_file("model.py")
    hand_plan(job.model, job.batch, mesh, strategy, job.compute_loss).save("plan.pkl")
    status = main(f"verify model.py --context plan.pkl {flags}".split())
    printed = capfd.readouterr().out
    return status, json.loads(printed) if "--json" in flags else printed


def test_a_model_with_dropout_and_batch_norm_matches(capfd):
    status, report = verify(capfd, NOISY, "dp=2", {"sharding.stage": 2})
    assert status == 0 and len(report["losses"]) == 3
    kinds = {"loss", "gradient norm", "gradients", "updated weights", "buffers"}
    assert {check["what"] for check in report["checks"]} == kinds
    assert report["notes"][0].startswith("Dropout is off") and "skip" in report["notes"][1]
    assert "not just those that were planned for" in report["notes"][2]


def test_without_dropout_the_graph_is_still_the_planned_one(capfd):
    status, report = verify(capfd, TINY, "tp=2")
    assert (status, report["notes"]) == (0, ["Dropout is off on both sides."])


@pytest.mark.parametrize(("dtype", "level"), [("bf16", "O1"), ("fp16", "O2")])
def test_low_precision_is_judged_in_that_precision(capfd, dtype, level):
    strategy = {"amp.dtype": dtype, "amp.level": level, "amp.init_loss_scaling": 2**18}
    status, report = verify(capfd, TINY, "tp=2", strategy)
    assert status == 0 and max(check["limit"] for check in report["checks"]) < 0.2, report


def test_a_difference_gives_status_1(capfd):
    # The model's own code takes another path while it is captured.
    source = TINY + (
        "import torch, tiny_gpt\n"
        "def compute_loss(model, batch):\n"
        "    extra = 0.01 * torch.compiler.is_compiling() * (model.gain - model.gain.detach())\n"
        "    return tiny_gpt.compute_loss(model, batch) + extra\n"
    )
    status, printed = verify(capfd, source, "", flags="--steps 1")
    assert status == 1 and "does NOT match" in printed and "gain" in printed


def test_noise_that_cannot_be_switched_off_is_explained(capfd):
    status, report = verify(capfd, NOISY.replace("if self.training else x", ""), "")
    assert status == 2 and "in skip draws random numbers even in eval mode" in report["error"]
