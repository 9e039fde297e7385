"""What the user changes between steps must reach the next one, as it does on one device."""

import argparse
import copy
import enum

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from exactness import hand_plan
from torch import nn

import autopar
from autopar.runtime.ranks.launch import run_ranks

BATCH = torch.linspace(-1, 1, 32).reshape(8, 4)


class Phase(enum.Enum):
    WARM_UP, MAIN = 1, 2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.between, self.last = nn.Linear(4, 4), nn.Identity(), nn.Linear(4, 1)
        self.activate, self.phase, self.args = F.gelu, Phase.WARM_UP, argparse.Namespace(gain=1.0)
        self.features = torch.randn(4)
        self.register_buffer("temperature", torch.tensor(2.0))
        self.register_buffer("shift", None)
        self.register_buffer("queue", torch.ones(3))
        self.table = torch.ones(3)

    def forward(self, x):
        x = (x if self.shift is None else x + self.shift) * self.queue.mean() * self.table.mean()
        hidden = self.between(self.activate(self.first(x * self.features))) * (1 / self.temperature)
        return (self.last(hidden) * self.args.gain + (self.phase is Phase.MAIN)).square().mean()


CHANGES = [
    lambda net: setattr(net, "activate", torch.cos),
    lambda net: setattr(net, "phase", Phase.MAIN),
    lambda net: setattr(net.args, "gain", 3.0),
    lambda net: setattr(net, "between", nn.Sigmoid()),
    lambda net: net.between.register_forward_hook(lambda module, args, output: output * 2),
    lambda net: net.temperature.data.mul_(0.25),
    lambda net: net.last.weight.data.mul_(-2),
    lambda net: setattr(net, "shift", torch.ones(4)),
    lambda net: setattr(net, "queue", torch.full((5,), 2.0)),
    lambda net: setattr(net.table, "data", torch.full((5,), -0.5)),
]


def losses_beside_one_device():
    torch.manual_seed(dist.get_rank())  # Rank 0's random features count, like its weights.
    model = Net()
    plain = copy.deepcopy(model)
    engine = autopar.Engine(model, context=hand_plan(plain, BATCH, "dp=2", {"sharding.stage": 1}))
    pairs = [(engine.evaluate(BATCH), plain(BATCH))]
    for change in CHANGES:
        change(model), change(plain)
        pairs.append((engine.evaluate(BATCH), plain(BATCH)))
    return torch.tensor([[float(loss.detach()) for loss in pair] for pair in pairs])


def test_changed_settings_buffers_and_weights_are_seen():
    ours, theirs = run_ranks(losses_beside_one_device, 2)[0].unbind(1)
    assert theirs.diff().abs().min() > 1e-3
    torch.testing.assert_close(ours, theirs)


def zeroed(net):
    net.last.weight.data = net.last.weight.data * 0


REFUSED = [
    (zeroed, r"last.weight (has left|cannot leave) .* p.data.copy_"),
    (lambda net: net.double(), "first.weight (has left|cannot leave)"),
    (lambda net: setattr(net, "last", nn.Linear(4, 1)), "last.weight was .* replaced"),
    (lambda net: setattr(net.last, "bias", nn.Parameter(torch.ones(1))), "last.bias was"),
    (lambda net: setattr(net, "between", nn.PReLU()), "between.weight was added"),
    (lambda net: net.last.weight.register_hook(torch.neg), "hook on last.weight"),
    (lambda net: net.last.register_full_backward_hook(print), "backward hook on last"),
]


def refusals_after_a_step():
    for mesh in ("dp=2", "pp=2"):
        context = hand_plan(Net(), BATCH, mesh, {"sharding.stage": 1})
        for change, message in REFUSED:
            engine = autopar.Engine(Net(), context=context)
            engine.step(BATCH)
            with pytest.raises(autopar.AutoparError, match=message):
                change(engine.model)  # A piece refuses at once.
                engine.step(BATCH)
    hooked = Net()
    hooked.last.weight.register_hook(torch.neg)
    with pytest.raises(autopar.AutoparError, match=r"gradient hook on last\.weight"):
        autopar.Engine(hooked, context=context).step(BATCH)


def test_changes_that_a_step_would_ignore_are_refused_on_every_rank():
    run_ranks(refusals_after_a_step, 2)


def losses_after_a_call_under_autocast():
    model = Net()
    plain = copy.deepcopy(model)
    engine = autopar.Engine(model, context=hand_plan(plain, BATCH, "dp=1"))
    with torch.autocast("cpu"):
        engine.evaluate(BATCH)
    return engine.evaluate(BATCH), plain(BATCH).detach()


def test_a_callers_autocast_ends_with_its_block():
    torch.testing.assert_close(*run_ranks(losses_after_a_call_under_autocast, 1)[0])


def start_with_shared_memory():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data = model[0].weight.data
    loss = lambda model, x: model(x).mean()  # noqa: E731
    autopar.Engine(model, loss, context=hand_plan(model, BATCH, "dp=1", compute_loss=loss))


def test_two_parameters_over_one_memory_are_refused():
    with pytest.raises(autopar.AutoparError, match="same memory"):
        run_ranks(start_with_shared_memory, 1)


def test_a_detached_metric_leaves_micro_batches_possible():
    def with_metric(model, x):
        loss = model(x)
        return loss, {"loss": loss.detach()}

    job = autopar.Job(Net(), BATCH, with_metric)
    plan = autopar.tune(job, "1xh100", strategy={"gradient_merge.micro_batches": 2}, trials=1).best
    assert plan.strategy.gradient_merge.micro_batches == 2
