"""State in odd places, and code around a step: each is exact, or refused by name."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from exactness import assert_tensors_match, built, planner, shared_captures
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

import autopar
from autopar.errors import AutoparError
from autopar.runtime.lower import turns
from autopar.runtime.ranks.launch import run_ranks

ROWS = [torch.arange(32.0).view(4, 8).add(step).sin() for step in range(4)]


def network():
    return nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Linear(16, 8, bias=False))


def loss(model, x):
    return (model(x) - 1).square().mean()


class Base(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.begin(self.param_groups[0]["params"])

    def begin(self, parameters):
        pass

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.sub_(self.direction(p, self.state[p]), alpha=0.1)

    def direction(self, p, state):
        return p.grad


class Nested(Base):
    def direction(self, p, state):
        return state.setdefault("means", {0.9: torch.zeros_like(p)})[0.9].mul_(0.9).add_(p.grad)


class Mean:
    value = 0


class WithHelper(Base):
    def direction(self, p, state):
        mean = state.setdefault("mean", Mean())
        mean.value = 0.9 * mean.value + p.grad
        return mean.value


class OnParameter(Base):
    def direction(self, p, state):
        p.mean_gradient = 0.9 * getattr(p, "mean_gradient", 0) + p.grad
        return p.mean_gradient


class Outside(Base):
    def begin(self, parameters):
        self.first = {p: p.detach().clone() for p in parameters}

    def direction(self, p, state):
        return self.first[p].mul_(0.5).add_(p.grad)


class Anchored(Base):
    def __init__(self, parameters):
        super().__init__(parameters)
        for p in self.param_groups[0]["params"]:
            self.state[p]["first"] = p.detach().clone()

    def direction(self, p, state):
        return p.grad + p - state["first"]


class WithEval(Anchored):
    def eval(self):
        for p, state in self.state.items():
            p.data.lerp_(state["first"], 0.1)


class KeepsGradient(Base):
    def direction(self, p, state):
        last, state["last"] = state.get("last", 0), p.grad
        return 2 * p.grad - last


class ByIdentity(Base):
    def begin(self, parameters):
        self.ids = {id(parameters[0])}

    def direction(self, p, state):
        return p.grad / p.grad.norm() if id(p) in self.ids else p.grad


class Late(Base):
    def direction(self, p, state):
        return p.grad / p.grad.norm() if self.param_groups[0]["lr"] < 1e-9 else p.grad


def clip(optimizer, *_):
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)


def renormalise(optimizer, *_):
    for p in optimizer.param_groups[0]["params"]:
        p.data.div_(p.data.norm())


def decay(optimizer, *_):
    for p in optimizer.param_groups[0]["params"]:
        p.data.mul_(0.9)


def hooked(kind, before=None, after=None):
    def build(parameters):
        optimizer = kind(parameters)
        if before:
            optimizer.register_step_pre_hook(before)
        if after:
            optimizer.register_step_post_hook(after)
        return optimizer

    return build


def sgd(parameters):
    return optim.SGD(parameters, lr=0.5)


def replaced(kind, before=lambda _: None, after=lambda _: None):
    def build(parameters):
        optimizer = kind(parameters)
        inner = optimizer.step
        optimizer.step = lambda: (before(optimizer), inner(), after(optimizer))
        return optimizer

    return build


def declared(kind):
    return autopar.elementwise_optimizer(type(kind.__name__, (kind,), {}))


def engine_for(optimize, context):
    torch.manual_seed(dist.get_rank())
    model = network()
    return autopar.Engine(model, loss, optimize(model.parameters()), context)


def assert_exact(optimize, context, folder=None):
    torch.manual_seed(0)
    model, engine = network(), engine_for(optimize, context)
    optimizer = optimize(model.parameters())
    for step, rows in enumerate(ROWS):
        if folder and step == 2:
            engine.save(folder)
            engine = engine_for(optimize, context)
            engine.load(folder)
        engine.step(rows)
        optimizer.zero_grad()
        loss(model, rows).backward()
        optimizer.step()
    if state := engine.full_state_dict():
        assert_tensors_match(state, model.state_dict(), what=f"{optimize} under {context.mesh}")
    return engine


def unusual(dp, tp, pp, sharded, offloaded, folder):
    with shared_captures(), mock.patch.object(turns, "TURN_ELEMENTS", 32):
        assert_exact(Nested, tp, folder / "nested")
        for optimize, context in [
            (Nested, offloaded),
            (KeepsGradient, dp),
            (KeepsGradient, sharded),
            (Anchored, tp),
            (ByIdentity, tp),
            *((hooked(sgd, clip, decay), plan) for plan in (tp, pp, sharded)),
            *((replaced(sgd, clip, decay), plan) for plan in (tp, pp, sharded)),
            (hooked(sgd, after=decay), offloaded),
        ]:
            assert_exact(optimize, context)
        assert engine_for(Late, tp).weights.speakers
        for optimize in (Outside, OnParameter):
            with pytest.raises(AutoparError, match="which a checkpoint would lose"):
                assert_exact(optimize, dp).save(folder / "lost")
        for optimize, context, why in [
            (WithHelper, offloaded, "outside the lists and dicts"),
            (OnParameter, tp, "outside its `state`"),
            (WithEval, tp, "its method eval"),
            (hooked(Base, clip), tp, "hooks around its step"),
            (hooked(optim.Adafactor, after=renormalise), tp, "cannot run norm"),
            (hooked(sgd, after=renormalise), sharded, "cannot run norm"),
            (replaced(sgd), offloaded, "replaced on the instance"),
            (replaced(sgd, after=renormalise), tp, "cannot run norm"),
            (declared(Nested), tp, "within a list, a dict"),
            (declared(OnParameter), offloaded, "as an attribute of"),
        ]:
            with pytest.raises(AutoparError, match=why):
                engine_for(optimize, context).step(ROWS[0])

        calls = []
        with register_optimizer_step_post_hook(lambda *_: calls.append(1)):
            engine_for(Base, offloaded).step(ROWS[0])
        assert calls == [1]

        assert_exact(lambda held: optim.AdamW(held, fused=True), dp).save(folder / "fused")
        engine = engine_for(optim.AdamW, dp)
        engine.load(folder / "fused")
        assert not hasattr(engine.optimizer, "_step_supports_amp_scaling")

        model = built(network)
        model, optimizer = autopar.prepare(model, sgd(model.parameters()), context=offloaded)
        inner = optimizer.step
        optimizer.step = lambda: (calls.append(2), inner())
        loss(model, ROWS[0]).backward()
        optimizer.step()
        assert calls == [1, 2]


def test_each_is_exact_or_refused_by_name(tmp_path):
    plan = planner(network, ROWS[0], loss)
    more = plan("dp=2", {"sharding.stage": 2}), plan("dp=2", {"offload.optimizer": True})
    run_ranks(unusual, 2, plan("dp=2"), plan("tp=2"), plan("pp=2"), *more, tmp_path)
