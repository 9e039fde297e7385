"""A prepared model's arguments and results, in the script's own objects."""

import collections
import dataclasses
from types import SimpleNamespace

import pytest
import torch
from exactness import assert_tensors_match
from torch import nn
from torch.distributions import Categorical, Independent, Normal, TanhTransform, kl_divergence

import autopar
from autopar.runtime.ranks.launch import run_ranks
from scripts import plain, planning


def net(forward, prepare):
    torch.manual_seed(0)
    model = type("Net", (nn.Module,), {"forward": forward})()
    model.layers = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))
    return prepare(model, torch.optim.SGD(model.parameters(), 0.1))


def sharded(*given):
    return autopar.prepare(*given, mesh={"dp": 2}, strategy={"sharding.stage": 3})


def unchecked(logits):
    return Categorical(logits=logits, validate_args=False)


def nested(model, x, names, teacher):
    y, squash = model.layers(x), TanhTransform(cache_size=1)
    aux = kl_divergence(teacher, unchecked(y)).mean() + squash.inv(squash(y)).square().mean()
    spread = Independent(Normal(y, 1.0, validate_args=False), 1, validate_args=False)
    return spread, SimpleNamespace(parts=[SimpleNamespace(aux=aux)], squash=squash)


def trained(prepare):
    model, optimizer = net(nested, prepare)
    for step, x in enumerate(torch.randn(4, 6, 4)):
        spread, more = model(x, [f"{step}.{row}" for row in range(6)], unchecked(x))
        assert spread.event_shape.numel() == 4
        (more.parts[0].aux - spread.log_prob(x).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@dataclasses.dataclass
class Rows:
    x: torch.Tensor
    aux: float = 0.0


def sets_a_field(model, rows):
    rows.aux = model.layers(rows.x).sum()
    return rows.aux * 2


def sets_an_item(model, rows):
    rows["x"] = rows["x"].flip(0)
    return model.layers(rows["x"])


def returns_a_closure(model, x):
    y = model.layers(x)
    return y.sum(), lambda: y


def on_ranks():
    with planning(False):
        model = trained(sharded)
        assert_tensors_match(model.state_dict(), trained(plain).state_dict())
        captures = sum(cache.captures for cache in autopar.engine_of(model).programs.values())
        assert captures <= 2  # The names are never read.
        x = torch.ones(4, 4)
        model = net(lambda model, deep, x: model.layers(x + deep.parts[0].x), sharded)[0]
        first, second = (
            SimpleNamespace(parts=[SimpleNamespace(x=x)]) for x in torch.randn(2, 4, 4)
        )
        assert not torch.equal(model(first, x), model(second, x))
        for forward, given, cause in (
            (sets_a_field, Rows(x), "among its arguments"),
            (sets_an_item, collections.UserDict(x=x), "among its arguments"),
            (returns_a_closure, x, "within a function"),
        ):
            with pytest.raises(autopar.AutoparError, match=cause):
                net(forward, sharded)[0](given)


def test_nested_results_train_and_what_would_be_lost_is_refused():
    run_ranks(on_ranks, 2)
