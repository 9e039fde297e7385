"""Numbers that change at every step cost no capture, and all ranks must have the same ones."""

import copy
import dataclasses
import logging
import math
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from exactness import assert_tensors_match, built, hand_plan
from torch import nn

from autopar.engine import Engine
from autopar.errors import AutoparError
from autopar.runtime.ranks.launch import run_ranks

BATCH = {"x": torch.linspace(-1, 1, 24).view(6, 4), "y": torch.arange(6) % 3}
weight = 0.0


@dataclasses.dataclass(slots=True)
class Slotted:
    step: int = 0


class Settings:
    temperature = 1.0


SLOTTED, TABLE = Slotted(), {"weights": [0.0, 1.0]}


def mlp():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    model.beta = 0.0
    return model


def advance(step, *models):
    global weight
    weight, SLOTTED.step, Settings.temperature = 0.01 * step, step, 1 + 0.9**step
    TABLE["weights"][1] = np.float64(1) / (step + 1)
    for model in models:
        model.beta = step / 300
    return BATCH | {"share": step / 500}


def everywhere(model, batch):
    out = model(batch["x"]) / Settings.temperature
    warm = min(1, SLOTTED.step / 100) * (1 + math.cos(SLOTTED.step / 64)) * np.exp(-weight)
    penalty = out.clamp(min=-weight).square().mean() * model.beta + batch["share"] * out.mean()
    loss = (1 - weight / 4) * F.cross_entropy(out, batch["y"]) + warm * penalty
    if isinstance(weight, float):
        loss = torch.add(loss, out.abs().mean(), alpha=TABLE["weights"][1]) + SLOTTED.step
    return loss, {"warm": warm}


def switches_on(model, batch):
    out = model(batch["x"])
    return F.cross_entropy(out, batch["y"]) + (weight * out.mean() if weight > 0.055 else 0), {}


def needs_the_number(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], label_smoothing=weight), {}


def asks_for_its_type(model, batch):
    factor = 2 if type(weight) is float else 1
    return model(batch["x"]).square().mean() * (weight + factor), {}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha):
        ctx.alpha = getattr(alpha, "alpha", alpha)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.alpha * grad, None


def reverses(model, batch):
    hidden = Reverse.apply(model[0](batch["x"]), copy.deepcopy({"alpha": weight})["alpha"])
    return F.cross_entropy(model[2](hidden), batch["y"]), {}


def reverses_by_an_object(model, batch):
    hidden = Reverse.apply(model[0](batch["x"]), SimpleNamespace(alpha=weight))
    return F.cross_entropy(model[2](hidden), batch["y"]), {}


def warms_up_a_mask(model, batch):
    mask = (batch["y"] > 0).long() * min(1, SLOTTED.step / 3)
    return (model(batch["x"])[:, 0] * mask).mean(), {}


def keeps_the_batchs_number(model, batch):
    model.share = batch["share"]
    return model(batch["x"]).square().mean(), {}


def logs_on_one_rank(model, batch):
    if dist.get_rank() == 0:
        logging.getLogger("quiet").debug(f"the weight is {weight:.2f}")
    return model(batch["x"]).square().mean() * weight, {}


def anneals(loss, steps, mesh, strategy):
    model, serial = built(mlp), built(mlp)
    ours, theirs = (torch.optim.SGD(m.parameters(), lr=0.05) for m in (model, serial))
    engine = Engine(model, loss, ours, hand_plan(model, advance(0), mesh, strategy, loss))
    warnings.filterwarnings("ignore", "the model was captured")
    for step in range(steps):
        batch = advance(step, model, serial)
        expected, metrics = loss(serial, batch)
        assert float(engine.step(batch)) == pytest.approx(expected.item(), 1e-5)
        assert engine.metrics == pytest.approx(metrics)
        expected.backward(), theirs.step(), theirs.zero_grad()
    if state := engine.full_state_dict():
        assert_tensors_match(state, serial.state_dict())
    assert type(weight) is float and type(SLOTTED.step) is int and type(model.beta) is float
    return engine.programs["train"].captures, engine.programs["train"].rechecks


@pytest.mark.parametrize(
    ("mesh", "strategy"),
    [
        ("pp=2", {"gradient_merge.micro_batches": 2}),
        pytest.param("dp=2", {"sharding.stage": 3}, marks=pytest.mark.slow),
        pytest.param("tp=2", {}, marks=pytest.mark.slow),
    ],
)
def test_two_hundred_annealed_steps_take_two_captures(mesh, strategy):
    assert run_ranks(anneals, 2, everywhere, 200, mesh, strategy) == [(2, 7)] * 2


def test_a_branch_on_the_number_takes_one_more():
    assert run_ranks(anneals, 1, switches_on, 20, "dp=1", {})[0][0] == 3


@pytest.mark.parametrize("loss", [needs_the_number, asks_for_its_type])
def test_a_number_that_cannot_be_an_input_is_captured_for_each_value(loss):
    assert run_ranks(anneals, 1, loss, 6, "dp=1", {}) == [(6, 2)]


def other_habits():
    losses = (reverses, reverses_by_an_object, warms_up_a_mask, keeps_the_batchs_number)
    return [anneals(loss, 9, "dp=2", {})[0] for loss in (*losses, logs_on_one_rank)]


def test_other_habits_with_a_changing_number():
    assert run_ranks(other_habits, 2) == [[2, 9, 3, 9, 9], [2, 9, 3, 9, 2]]


CLASS_WEIGHTS = torch.ones(3)


def weighted(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], CLASS_WEIGHTS) * (1 + weight)


def drifts_apart():
    global weight
    engine = Engine(built(mlp), weighted, context=hand_plan(mlp(), BATCH, "dp=2", None, weighted))
    CLASS_WEIGHTS[0] += engine.rank
    with pytest.raises(AutoparError, match=r"ranks disagree(.|\n)*checksum"):
        engine.step(BATCH)
    CLASS_WEIGHTS[0] = 1
    for step in range(5):
        weight = 0.1 * step + (engine.rank if step else 0)
        if step:
            with pytest.raises(AutoparError, match=r"ranks disagree.*what the model reads"):
                engine.step(BATCH)
        weight = 0.1 * step
        engine.step(BATCH)
    assert engine.steps == 5


def test_ranks_with_other_settings_are_told_so():
    run_ranks(drifts_apart, 2)
