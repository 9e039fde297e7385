"""Behind the guards: capturing again finds a graph that has changed unseen."""

import csv
import gc
import random
import weakref

import pytest
import torch
from exactness import built, hand_plan
from torch import nn
from zoo import ZOO

from autopar.engine import Engine
from autopar.errors import CaptureError
from autopar.frontend.capture import capture
from autopar.frontend.guards.graph_difference import first_difference
from autopar.frontend.job import default_loss
from autopar.runtime.ranks.launch import run_ranks

X = torch.linspace(-1, 1, 18).view(6, 3)


def started(loss):
    model = built(lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    engine = Engine(model, loss, optimizer, hand_plan(model, X, "dp=2", None, loss))
    return engine, engine.programs["train"]


def hidden_changes_stop_the_run(folder):
    csv.field_size_limit(1)  # A number that lives in compiled code.
    engine, cache = started(lambda model, x: model(x).square().mean() * csv.field_size_limit())
    engine.step(X), engine.step(X)
    csv.field_size_limit(2)
    engine.step(X)
    for check in (cache.recheck, lambda: engine.save(folder), *[lambda: engine.step(X)] * 2):
        with pytest.raises(CaptureError, match=r"mul.*, 1\) has become .*, 2\)"):
            check()
    assert engine.steps == 3 and not any(folder.iterdir())


def checks_leave_no_trace(folder):
    gain = [1.0]
    engine, cache = started(lambda model, x: model(x).square().mean() * gain[0])
    cache.recheck()
    counts = []
    for step in range(9):
        batch = X[: 6 - step % 3].clone()
        engine.step(batch)
        counts.append(cache.rechecks)
        seen, batch = weakref.ref(batch), None
    gc.collect()
    assert counts == [0, 1, 1, 2, 2, 2, 2, 3, 3] and seen() is None
    before = torch.get_rng_state(), random.getstate(), engine.model[1].running_mean.clone()
    cache.recheck(), cache.recheck()
    assert (cache.captures, cache.rechecks) == (1, 4)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert torch.equal(before[2], engine.model[1].running_mean)
    assert engine.model[1].num_batches_tracked == 9
    engine.step(X)
    gain[0] = 2.0  # A guard explains this one.
    cache.recheck()
    assert cache.rechecks == 4


@pytest.mark.parametrize("check", [hidden_changes_stop_the_run, checks_leave_no_trace])
def test_on_two_ranks(check, tmp_path):
    run_ranks(check, 2, tmp_path)


LOSSES = {
    "a number": lambda m, x, n: m(x).sum() * n,
    "an op": lambda m, x, n: m(x).sum() if n == 1 else m(x).mean(),
    "a literal": lambda m, x, n: (m(x) * torch.tensor([1.0, float("nan"), n])).sum(),
    "a value that needs no weight": lambda m, x, n: m(x + n).sum(),
    "the order of operands": lambda m, x, n: torch.sub(*[m(x), x][:: 3 - 2 * n]).sum(),
    "a metric": lambda m, x, n: (m(x).sum(), {"n": n}),
}


@pytest.mark.parametrize("name", LOSSES)
def test_graphs_differ_in(name):
    model = nn.Linear(3, 3)
    graphs = [capture(model, lambda m, x, n=n: LOSSES[name](m, x, n), X) for n in (1, 1, 2)]
    assert first_difference(graphs[0], graphs[1]) is None
    assert first_difference(graphs[0], graphs[2])


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_a_model_of_the_zoo_is_captured_alike_each_time(name):
    model, batch = built(ZOO[name].build), ZOO[name].batch(0)
    assert first_difference(*(capture(model, default_loss, batch) for _ in range(2))) is None
