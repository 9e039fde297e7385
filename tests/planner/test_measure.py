"""Plans run for real, and one that dies or stalls takes no other with it."""

import os

import pytest
from exactness import planner

from autopar.errors import AutoparError
from autopar.frontend.job import Job
from autopar.planner.measure import measure_plans

MODEL = """
import os, pathlib, threading, torch
from torch import nn

def build_model():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))

def example_batch():
    return torch.ones(4, 8)

def compute_loss(model, batch):
    return model(batch).square().mean()

def build_optimizer(model):
    def misbehave(*args):
        pathlib.Path(__file__).with_name(f"{os.getpid()}.pid").touch()
        if os.environ["RANK"] != "1" or not optimizer.state:
            return
        first, piece = (optimizer.state.get(one.weight, {}).get("exp_avg") for one in model)
        if piece.ndim == 1:
            os._exit(7)
        if piece.shape != (8, 8):
            raise ValueError("half a weight")
        if first is None:
            threading.Event().wait()

    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.register_step_pre_hook(misbehave)
    return optimizer
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    return Job.from_file(tmp_path / "model.py")


@pytest.mark.slow
def test_a_crash_or_a_stall_fails_only_its_own_plan(job, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPAR_TIMEOUT_S", "10")
    plan = planner(job.build_real_model, job.batch, job.compute_loss)
    plans = [plan("dp=2", {"sharding.stage": 1}), plan("pp=2"), plan("dp=2"), plan("tp=2")]
    died, stalled, sound, raised = measure_plans(job, plans, rounds=2)
    assert "rank 1 exited with status 7" in died["failed"]
    assert "stalled" in stalled["failed"] and "in misbehave" in stalled["failed"]
    assert "half a weight" in raised["failed"] and "in misbehave" in raised["failed"]
    assert "failed" not in sound and len(sound["round_times_s"]) == 2
    assert sound["step_time_s"] > 0
    assert sound["peak_memory_bytes"] > 4 * 4 * 144  # Weights, gradients and two moments.
    started = [int(path.stem) for path in tmp_path.glob("*.pid")]
    assert len(started) >= 7
    for pid in started:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_turn_that_takes_too_long(job):
    context = planner(job.build_real_model, job.batch, job.compute_loss)("dp=1")
    assert "limit of 0.001 s" in measure_plans(job, [context], timeout_s=0.001)[0]["failed"]


def test_no_rounds(job):
    with pytest.raises(AutoparError, match="Make both positive"):
        measure_plans(job, [], rounds=0)
