"""Python state that changes between steps, on two ranks beside one process."""

import dataclasses
import itertools
import os
import pathlib
import tempfile
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from exactness import assert_tensors_match, built, hand_plan
from torch import nn

from autopar.engine import Engine
from autopar.runtime.ranks.launch import run_ranks

PLANS = [
    ("dp=2", None),
    ("dp=2", {"sharding.stage": 1}),
    ("dp=2", {"sharding.stage": 3}),
    ("tp=2", None),
    ("pp=2", None),
]
CLASSES = 300
X, LABELS = torch.linspace(-2, 2, 24).view(6, 4).sin(), torch.tensor([0, 299, 3, 299, 1, 7])
GAIN = 1.0
CASES = []


def case(function):
    """It takes a run, and returns the loss, and what to change before a given step."""
    CASES.append(function)
    return function


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, CLASSES))


def scaled(gain):
    return lambda model, x: model(x).square().mean() * gain()


@case
def label_smoothing(run):
    criterion = nn.CrossEntropyLoss()
    return (
        lambda model, x: criterion(model(x), LABELS),
        lambda step: setattr(criterion, "label_smoothing", 0.2 * step),
    )


@case
def a_teacher_put_into_eval(run):
    teacher = built(lambda: nn.Sequential(nn.Linear(4, CLASSES), nn.BatchNorm1d(CLASSES)))
    teacher.requires_grad_(False)
    return lambda model, x: F.mse_loss(model(x), teacher(x)), lambda step: teacher.train(step < 2)


@case
def a_global_in_a_hook(run):
    run.model[1].register_forward_hook(lambda module, args, output: output * GAIN)
    return scaled(lambda: 1), lambda step: globals().update(GAIN=1.0 + step)


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


@case
def a_slot(run):
    settings = Slotted()
    return scaled(lambda: settings.gain), lambda step: setattr(settings, "gain", 1.0 + step)


@case
def a_scheduler(run):
    scheduler = torch.optim.lr_scheduler.StepLR(run.optimizer, 2)
    return scaled(lambda: 1 + scheduler.last_epoch), lambda step: step and scheduler.step()


@case
def the_engines_steps(run):
    return scaled(lambda: 1 + run.engine.steps), lambda step: None


@case
def many_class_weights(run):
    weights = [1.0] * CLASSES
    return (
        lambda model, x: F.cross_entropy(model(x), LABELS, torch.tensor(weights)),
        lambda step: weights.__setitem__(299, 1.0 + step),
    )


@case
def an_environment_variable(run):
    return (
        scaled(lambda: float(os.environ.get("LOSS_GAIN", 1))),
        lambda step: os.environ.update(LOSS_GAIN=str(1 + step)),
    )


@case
def a_file(run):
    path = run.folder / "gain"
    return scaled(lambda: float(path.read_text())), lambda step: path.write_text(str(1 + step))


@case
def a_penalty_where_there_is_a_gradient(run):
    def loss(model, x):
        hidden = model[0](x)
        penalty = hidden.abs().mean() if hidden.grad_fn is not None else 0
        return model[2](hidden).square().mean() + penalty

    return loss, lambda step: None


def trained(prepare, plan, folder):
    """The losses of four steps, and the last weights. Without a plan, in plain PyTorch."""
    model = built(mlp)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    run = types.SimpleNamespace(model=model, optimizer=optimizer, folder=folder)
    run.engine = types.SimpleNamespace(steps=0)
    loss, change = prepare(run)
    change(0)
    if plan:
        run.engine = Engine(model, loss, optimizer, hand_plan(model, X, *plan, loss))
    losses = []
    for step in range(4):
        change(step)
        if plan:
            losses.append(run.engine.step(X))
            continue
        losses.append(loss(model, X))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        run.engine.steps += 1
    state = run.engine.full_state_dict() if plan else model.state_dict()
    return state | {"losses": torch.stack(losses).detach()}


def check(pairs):
    for prepare, plan in pairs:
        with tempfile.TemporaryDirectory() as folder:
            expected, ours = (trained(prepare, p, pathlib.Path(folder)) for p in (None, plan))
        if dist.get_rank() == 0:
            assert_tensors_match(ours, expected, what=f"{prepare.__name__} {plan}")


def test_the_next_step_uses_the_new_value():
    run_ranks(check, 2, list(zip(CASES, itertools.cycle(PLANS))))


@pytest.mark.slow
@pytest.mark.parametrize("prepare", CASES, ids=lambda prepare: prepare.__name__)
def test_so_it_does_under_every_plan(prepare):
    run_ranks(check, 2, [(prepare, plan) for plan in PLANS])
