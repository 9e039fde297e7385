"""What crosses stages and outlives a block: skips, integers, tied and viewed weights."""

import pytest
import torch
import torch.distributed as dist
from exactness import (
    assert_exact,
    assert_tensors_match,
    built,
    planner,
    random_plan,
    shared_captures,
)
from torch import nn

from autopar.engine import Engine
from autopar.runtime.ranks.launch import run_ranks

MICRO = "gradient_merge.micro_batches"


class Tangle(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(6))
        self.layers[5].weight = self.layers[0].weight
        self.layers[2].requires_grad_(False)
        self.table, self.unused = nn.Embedding(6, 6), nn.Linear(2, 2)
        self.offsets = nn.Parameter(torch.randn(2, 6))

    def forward(self, x):
        offset = self.offsets[1]  # A view of a weight, which only a later block reads.
        x = first = self.layers[0](x)
        choice, positive = first.argmax(-1), first > 0
        for layer in self.layers[1:]:
            x = x + layer(x).tanh()
        x = torch.where(positive, x + offset, first) * self.table(choice)
        return x.square().mean() + 0.1 * self.layers[1].weight.square().sum()


def batches(rows=(5, 5, 1)):
    chance = torch.Generator().manual_seed(0)
    return [torch.randn(count, 3, 6, generator=chance) for count in rows]


@pytest.fixture(scope="module")
def plan():
    return planner(Tangle, batches()[0])


def test_values_and_weights_that_skip_stages(plan):
    plans = [plan("dp=2", {"sharding.stage": 3})]
    for schedule in ("1f1b", "gpipe", "interleaved", "zero_bubble"):
        pipeline = {"schedule": schedule, "virtual_stages": 1 + (schedule == "interleaved")}
        plans.append(plan("pp=4", {"pipeline": pipeline, MICRO: 3}))
    plans += [random_plan(plan, seed, 4, 8) for seed in range(8)]
    assert_exact(Tangle, batches(), plans)


@pytest.mark.slow
def test_more_random_plans(plan):
    assert_exact(Tangle, batches(), [random_plan(plan, seed, 4, 8) for seed in range(8, 24)])


def accumulate(contexts):
    with shared_captures():
        for context in contexts:
            model, serial = built(Tangle), built(Tangle)
            engine = Engine(model, None, torch.optim.SGD(model.parameters(), lr=0.1), context)
            for _ in range(2):
                for batch in batches((5, 4, 5)):
                    engine.forward_backward(batch)
                    loss = serial(batch)
                    loss.backward()
                    assert float(engine.evaluate(batch)) == pytest.approx(loss.item(), rel=1e-4)
                gradients = engine.full_gradients()
                engine.update()
                if dist.get_rank() == 0:
                    expected = {
                        n: p.grad for n, p in serial.named_parameters() if p.grad is not None
                    }
                    assert_tensors_match(
                        gradients, expected, what=f"{context.mesh} {context.strategy}"
                    )
                torch.optim.SGD(serial.parameters(), lr=0.1).step()
                serial.zero_grad()
    return len(contexts)


def test_gradients_add_up_between_updates(plan):
    plans = [plan("dp=4", {"sharding": {"stage": stage, "degree": 2}}) for stage in range(4)]
    plans += [random_plan(plan, seed, 4, 8) for seed in range(30, 42)]
    assert run_ranks(accumulate, 4, plans) == [16] * 4
