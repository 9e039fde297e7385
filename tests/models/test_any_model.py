"""Models that do unusual things, on two ranks beside one process."""

import math
from unittest import mock

import pytest
import small_models
import torch
import torch.distributed as dist
import torch.nn.functional as F
from exactness import assert_matches_one_process, hand_plan, planner, shared_captures
from torch import nn
from torch.utils.checkpoint import checkpoint

from autopar.engine import Engine
from autopar.ir.ops.custom import register_rule
from autopar.ir.rules import RULES
from autopar.runtime.ranks.launch import run_ranks

MICRO = {"gradient_merge.micro_batches": 2}
CASES = []


def case(function):
    CASES.append(function)
    return function


def start(model, loss, batch, mesh, strategy=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    return Engine(model, loss, optimizer, hand_plan(model, batch, mesh, strategy, loss))


def stack():
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3))


def rows(count=3):
    return [torch.randn(6, 3, generator=torch.Generator().manual_seed(n)) for n in range(count)]


def assert_exact_on(plans, build, loss, batches=None):
    batches = batches or rows()
    plan = planner(build, batches[0], loss)
    return [assert_matches_one_process(build, batches, plan(*p), loss) for p in plans]


EVERY_AXIS = [("dp=2", MICRO), ("tp=2",), ("pp=2", MICRO)]
WHOLE_BATCH = [("dp=2",), ("tp=2",), ("pp=2",)]


@case
def a_contrastive_loss_keeps_all_its_negatives():
    def build():
        return nn.Embedding.from_pretrained(torch.eye(4) * math.sqrt(2), freeze=False)

    def loss(model, ids):
        return F.cross_entropy(model(ids) @ model(ids).T, torch.arange(len(ids)))

    ids = torch.arange(4)
    assert float(start(build(), loss, ids, "dp=2").step(ids)) == pytest.approx(0.340753, abs=1e-6)
    assert float(start(build(), loss, ids, "dp=2", MICRO).step(ids)) == pytest.approx(
        0.340753, abs=1e-6
    )
    assert_exact_on([("dp=2",), ("dp=2", MICRO)], build, loss, [ids])


@case
def rows_take_different_layers_and_an_unused_one_does_not_decay():
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("a", "b", "unused")})
    x = torch.tensor([[1.0, 1.0], [3.0, 3.0]])

    def loss(model, x):
        return torch.where(x[:, :1] < 2, model.a(x), model.b(x)).sum(1).mean()

    nn.init.ones_(model.unused.weight)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5)
    engine = start(model, loss, x, "dp=2", optimizer=optimizer)
    engine.forward_backward(x)
    gradients = engine.full_gradients()
    engine.update()
    state = engine.full_state_dict()
    if dist.get_rank() == 0:
        assert gradients["a.weight"].tolist() == [[0.5, 0.5]] * 2
        assert gradients["b.weight"].tolist() == [[1.5, 1.5]] * 2
        assert "unused.weight" not in gradients
        assert state["unused.weight"].tolist() == [[1, 1]] * 2


@case
def a_layer_frozen_for_one_term_learns_only_from_the_other():
    def loss(model, x):
        hidden = model[0](x)
        model[1].requires_grad_(False)
        fooling = model[1](hidden).square().mean()
        model[1].requires_grad_(True)
        return fooling + model[1](hidden.detach()).sin().mean()

    assert_exact_on(EVERY_AXIS, stack, loss)


@case
def a_layer_that_the_forward_pass_freezes_stays_as_it_is():
    def loss(model, x):
        model[1].requires_grad_(False)
        return model[1](model[0](x)).square().mean()

    assert_exact_on(EVERY_AXIS, stack, loss)


@case
def one_buffer_takes_over_what_another_held():
    def build():
        model = stack()
        model.latest, model.before = nn.Buffer(torch.ones(3)), nn.Buffer(torch.zeros(3))
        return model

    def loss(model, x):
        model.latest, model.before = x.mean(0) + model.before, model.latest
        return model(x * model.latest + model.before).square().mean()

    assert_exact_on(EVERY_AXIS, build, loss)


@case
def batch_norm_sees_the_whole_batch_once():
    def loss(model, x):
        y = model(x)
        return (y * x).sum(), {"output": y.detach()}

    x = torch.tensor([[0.0], [2.0], [4.0], [6.0]])
    model = nn.Sequential(nn.BatchNorm1d(1))
    engine = start(model, loss, x, "dp=2", {"recompute.mode": "full"})
    engine.step(x)
    expected = [-1.3416, -0.4472, 0.4472, 1.3416]
    assert engine.metrics["output"].flatten().tolist() == pytest.approx(expected, abs=1e-4)
    assert float(model[0].running_mean) == pytest.approx(0.3)
    assert int(model[0].num_batches_tracked) == 1


class ClipGradient(torch.autograd.Function):
    """Not linear in the gradient, so it is wrong on parts of a sum."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad.clamp(-0.5, 0.5))


@case
def a_custom_function_keeps_its_backward():
    def loss(model, x):
        hidden = ClipGradient.apply(model[0](x))
        return F.linear(hidden, ClipGradient.apply(model[1].weight)).square().sum()

    assert_exact_on(WHOLE_BATCH, stack, loss)


@torch.library.custom_op("autopar_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    SEEN.append((*x.shape, *weight.shape))
    return x @ weight.T


SEEN = []
project.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))
project.register_autograd(
    lambda ctx, grad: (grad @ ctx.saved_tensors[1], grad.T @ ctx.saved_tensors[0]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@case
def a_custom_op_runs_whole_until_it_has_a_rule():
    def loss(model, x):
        return project(x, model.weight).square().mean()

    def first_call(mesh):
        SEEN.clear()
        assert_exact_on([(mesh,)], lambda: nn.Linear(3, 4, bias=False), loss)
        return SEEN[0]

    assert first_call("dp=2") == (6, 3, 4, 3)
    with mock.patch.dict(RULES):
        register_rule(project, "n i, o i -> n o", sums="i")
        assert first_call("dp=2") == (3, 3, 4, 3)
        assert first_call("tp=2") == (6, 3, 2, 3)


@case
def rows_chosen_by_a_mask():
    def loss(model, x):
        labels = (x[:, 1] > 0).long() + 1
        chosen = model[1](model[0](x)[x[:, 0] > 0].abs().log())
        picked = F.cross_entropy(chosen, labels[x[:, 0] > 0] - 1)
        return (
            picked * torch.ones_like(chosen).sum() + model(x).masked_select(x < 0).square().mean()
        )

    first_half_unchosen = rows(1)[0].abs() * torch.tensor([[-1], [-1], [-1], [1], [1], [1]])
    assert_exact_on(EVERY_AXIS, stack, loss, [*rows(2), first_half_unchosen])


@case
def rows_written_back_by_their_mask():
    def loss(model, x):
        y, chosen = x * 2, x[:, 0] > 0
        y[chosen] += model(x[chosen])
        y[~chosen] = y[~chosen].tanh() * model[1].bias
        return y.square().mean()

    assert_exact_on(EVERY_AXIS, stack, loss)


@case
def a_shared_module_and_frozen_weights():
    def build():
        shared = nn.Linear(3, 3)
        frozen = nn.Linear(3, 3).requires_grad_(False)
        return nn.Sequential(frozen, shared, nn.Tanh(), nn.Linear(3, 3), shared)

    assert_exact_on(EVERY_AXIS, build, lambda model, x: model(x).square().mean())


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = stack()
        self.norm = nn.InstanceNorm1d(2, track_running_stats=True)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        self.register_buffer("centre", torch.zeros(3))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        y = self.spectral(checkpoint(self.layers, x - self.centre, use_reentrant=False))
        self.steps += 1
        self.centre = 0.5 * self.centre + 0.5 * y.detach().mean(0)
        return (self.norm(torch.stack([x, y], 1)) * y[:, None]).mean() * self.steps.clone()


@case
def buffers_that_training_updates():
    assert_exact_on(WHOLE_BATCH, Remembering, None)


def llama_with_adapters():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(small_models.llama(), config)


@case
def lora_through_peft():
    plans = [("dp=2", {"sharding.stage": 3}), ("tp=2",), ("pp=2", {"recompute.mode": "full"})]
    with shared_captures():
        assert_exact_on(plans, llama_with_adapters, None, small_models.three_steps()[:2])


@pytest.mark.parametrize("check", CASES, ids=lambda check: check.__name__)
def test_on_two_ranks(check):
    assert run_ranks(check, 2) == [None, None]
