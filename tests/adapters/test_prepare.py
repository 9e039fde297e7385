"""A script for one device, with `autopar.prepare`, gives that device's results."""

import copy
import functools
import io
import warnings

import pytest
import small_models
import tiny_gpt
import torch
import torch.distributed as dist
import torch.nn.functional as F
from exactness import assert_tensors_match, built, planner
from torch import nn

import autopar
import scripts
from autopar.runtime.checks.collective_log import CollectiveLog
from autopar.runtime.ranks.launch import run_ranks
from scripts import WithLoss, plain, planning

MICRO = "gradient_merge.micro_batches"
SHARDED = {"mesh": {"dp": 2}, "strategy": {"sharding.stage": 3}}
PIPELINE = {"mesh": {"pp": 2}, "strategy": {MICRO: 2}}
PLANS = [SHARDED, {"mesh": {"tp": 2}}, PIPELINE]
X, Y = tiny_gpt.example_batch().values()


def compare(script, plans):
    losses, weights = script(plain)
    for plan in plans:
        with planning(searches=not plan), warnings.catch_warnings(action="ignore"):
            ours = script(functools.partial(autopar.prepare, **plan))
        assert ours[0] == pytest.approx(losses, rel=1e-4), plan
        assert_tensors_match(ours[1], weights, what=str(plan))


@pytest.mark.parametrize(
    "script",
    [
        scripts.language_model,
        scripts.image_classifier,
        pytest.param(scripts.diffusion, marks=pytest.mark.slow),
    ],
)
def test_a_script_matches_its_plain_run(script):
    run_ranks(compare, 2, script, [*PLANS, {}])


def habits(prepare):
    """What scripts do between a forward and an update."""
    model = built(WithLoss)
    average, seen = copy.deepcopy(model).requires_grad_(False), []
    model, optimizer = prepare(model, tiny_gpt.build_optimizer(model))

    def two_forwards():
        (model(X, Y)[1] - 0.3 * model(X.flip(0)[:4], Y[:4])[1]).backward()

    def loss_read_first_and_backward_twice():
        loss = model(X, Y)[1]
        seen.append(float(f"{loss:.6f}"))
        loss.exp().backward(retain_graph=True)
        loss.backward()

    def own_loss_and_a_term_on_unread_logits():
        logits, loss = model(X, Y)
        loss *= 3
        (loss + logits.flatten(1).matmul(logits.flatten(1).T).logsumexp(0).mean()).backward()

    def inputs_reused_before_backward():
        ids = X.clone()
        with torch.no_grad():
            target = model(ids)[0]
        F.mse_loss(model(ids.flip(0))[0], target).backward()

    for habit in (
        two_forwards,
        own_loss_and_a_term_on_unread_logits,
        loss_read_first_and_backward_twice,
        inputs_reused_before_backward,
    ):
        kept = [p.grad for p in model.parameters() if p.grad is not None]
        before = [g.clone() for g in kept]
        optimizer.zero_grad()
        habit()
        assert all(map(torch.equal, kept, before))
        seen.append(model.tokens.weight.grad.norm().item())
        optimizer.step()
        with torch.no_grad():
            for mean, parameter in zip(average.parameters(), model.parameters()):
                mean.lerp_(parameter, 0.5)
    model.state_dict()["gain"].mul_(2)
    optimizer.zero_grad()
    seen.append(optimizer.step(lambda: model(X, Y)[1]).item())
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict(), model], file)
    file.seek(0)
    weights, moments, pickled = torch.load(file, weights_only=False)
    optimizer.load_state_dict(moments)
    seen += [one(X, Y)[1].item() for one in (pickled, copy.deepcopy(model), average)]
    model(X, Y)[1].backward()
    optimizer.step()
    return seen, model.state_dict() | {f"saved {k}": v for k, v in weights.items()}


def test_the_habits_of_scripts():
    split = {MICRO: 3, "pipeline.schedule": "zero_bubble", "recompute.mode": "selective"}
    run_ranks(compare, 2, habits, [*PLANS, {"mesh": {"pp": 2}, "strategy": split}])


@pytest.mark.slow
def test_the_habits_of_scripts_on_several_axes():
    sequence = {"mp_optimization.sequence_parallel": True}
    interleaved = {"pipeline.schedule": "interleaved", "pipeline.virtual_stages": 2}
    plans = [
        {"mesh": {"dp": 2, "tp": 2}, "strategy": {MICRO: 2, "sharding.stage": 2} | sequence},
        {"mesh": {"dp": 2, "pp": 2}, "strategy": {"sharding.stage": 1, "recompute.mode": "full"}},
        {"mesh": {"sep": 2, "pp": 2}, "strategy": {MICRO: 2}},
        {"mesh": {"tp": 2, "pp": 2}, "strategy": {MICRO: 2} | interleaved},
    ]
    run_ranks(compare, 4, habits, plans)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        self.used, self.spare = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x):
        hidden = self.body(x)
        return {"used": self.used(hidden), "spare": self.spare(hidden), "rows": len(x)}


def one_head_of_two(prepare):
    model = built(TwoHeads)
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.5))
    with torch.autocast("cpu", torch.bfloat16):
        assert model.eval()(torch.ones(2, 4))["used"].dtype == torch.bfloat16
    for x in torch.randn(2, 6, 4):
        outputs = model.train()(x)
        loss = outputs["used"].square().sum() / outputs["rows"]
        loss.backward(retain_graph=True)
        loss.backward()  # A replay leaves batch norm's statistics alone.
        assert model.spare.weight.grad is None
        optimizer.step()
        optimizer.zero_grad()
    return outputs["spare"].detach().numpy().flatten().tolist(), model.state_dict()


def test_an_unused_head_gets_no_gradient():
    run_ranks(compare, 2, one_head_of_two, [SHARDED, {"mesh": {"pp": 2}}])


class WithEffects(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.aux = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), 0.0
        self.register_buffer("factor", torch.ones(()))

    def forward(self, x, memory=None):
        y = self.layers(x.clamp_(min=-0.5)) * self.factor
        self.aux = y.abs().mean()
        if memory is not None:
            memory.append(y)
        return y.square().mean()

    def generate(self, x):
        return self.layers[0](x)


def side_effects(prepare):
    model = built(WithEffects)
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    compiled, seen, live = torch.compile(model, backend="eager"), [], None
    for x in torch.randn(3, 6, 4):
        loss = compiled(x) + model.aux
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        live = live or model.state_dict()
        seen += [
            *torch.tensor([loss.detach(), x.min()]).tolist(),
            live["layers.0.weight"].sum().item(),
        ]
    first = model.state_dict()
    for key in model.state_dict():
        first[key].data.mul_(0.5)
    return [*seen, model(x).item(), model.generate(x).sum().item()], model.state_dict()


def test_what_a_pass_leaves_behind_and_state_dicts_that_are_kept():
    run_ranks(compare, 2, side_effects, [SHARDED, PIPELINE])


def changes_while_a_forward_waits():
    model = built(WithEffects)
    model.forward = lambda x, memory=None: WithEffects.forward(model, x + 0, memory)
    with planning(False):
        autopar.prepare(model, **PIPELINE)
        for change in (lambda: model.factor.add_(1), lambda: model.layers[0].bias.data.add_(1)):
            loss = model(torch.ones(4, 4))
            change()
            with pytest.raises(autopar.AutoparError, match="changed since"):
                loss.backward()
    with pytest.raises(autopar.AutoparError, match="among its arguments"):
        model(torch.ones(4, 4), [])


def test_changes_that_a_pass_would_miss_are_refused():
    run_ranks(changes_while_a_forward_waits, 2)


def overflowing(prepare):
    model = built(WithLoss)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    model, optimizer = prepare(model, optimizer)
    scaler, scales = torch.amp.GradScaler("cpu"), []
    for step in range(3):
        scaler.scale(model(X, Y)[1]).backward()
        if step == 1:  # In one rank's piece only.
            spike = torch.zeros(model.tokens.weight.shape)
            spike[-1, -1] = torch.inf
            model.tokens.weight.grad.add_(spike)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == [65536, 32768, 32768]
    return scales, model.state_dict()


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    run_ranks(compare, 2, overflowing, [SHARDED, PIPELINE])


def with_dropout():
    """A replay with other random numbers would give other gradients than the single run."""
    gradients = []
    for reads_first in (False, True):
        model = built(functools.partial(WithLoss, dropout=0.3))
        with planning(False):
            autopar.prepare(model, **PIPELINE)
            loss = model(X, Y)[1]
        assert not reads_first or loss.item() > 0
        loss.backward()
        gradients.append(autopar.engine_of(model).full_gradients())
        assert model(X, Y)[1].item() != loss.item()
    assert all(torch.equal(held, gradients[1][name]) for name, held in gradients[0].items())
    torch.rand(dist.get_rank())
    with pytest.raises(autopar.AutoparError, match="Seed torch alike"):
        model(X, Y)


def test_a_replay_draws_the_same_numbers():
    run_ranks(with_dropout, 2)


def traffic():
    batch, sizes = small_models.tokens(), {}
    for name, plan in {"tp": {"mesh": {"tp": 2}}, "pp": PIPELINE}.items():
        for prepared in (False, True):
            model = built(small_models.llama)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            with planning(False):
                if prepared:
                    autopar.prepare(model, optimizer, **plan)
                else:
                    engine = autopar.Engine(model, None, optimizer, **plan)
                for _ in range(2):
                    with CollectiveLog() as log:
                        if prepared:
                            (model(**batch).loss / 2).backward()
                            optimizer.step()
                        else:
                            engine.step(batch)
            sizes[name, prepared] = sorted(c.bytes for c in log.entries if c.bytes > 64)
        assert sizes[name, True] == sizes[name, False] != []


def test_logits_beside_a_loss_are_not_gathered_and_a_pipeline_runs_once():
    run_ranks(traffic, 2)


def refusals():
    model = built(WithLoss)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with planning(False):
        autopar.prepare(model, optimizer, **SHARDED)
        model(X, Y)[1].backward()
    optimizer.step()

    def after_the_update():
        logits, loss = model(X, Y)
        loss.backward()
        optimizer.step()
        logits.argmax()

    def stale():
        loss = model(X, Y)[1]
        with torch.no_grad():
            model.gain.add_(1)
        loss.backward()

    rows = torch.utils.data.DistributedSampler(range(8))
    for cause, work in {
        "read a large output before": after_the_update,
        "changed since": stale,
        "no autograd.grad": lambda: torch.autograd.grad(model(X, Y)[1], [model.gain]),
        "create_graph": lambda: model(X, Y)[1].backward(create_graph=True),
        "needs a gradient": lambda: model(X, Y.float().requires_grad_()),
        "outside the model": lambda: model.head.weight.norm().backward(),
        "call the whole model": lambda: model.tokens(X),
        "a view needs": lambda: model.head.weight[0],
        "has a plan already": lambda: autopar.prepare(model),
        "DistributedSampler": lambda: autopar.prepare(
            WithLoss(), None, torch.utils.data.DataLoader(range(8), sampler=rows)
        ),
        "all ranks must make": lambda: model(X, Y) if dist.get_rank() else model.state_dict(),
    }.items():
        with (
            pytest.raises(autopar.AutoparError, match=cause),
            warnings.catch_warnings(action="ignore"),
        ):
            work()


def test_what_cannot_be_exact_is_refused():
    run_ranks(refusals, 2)


def advice():
    model = built(WithLoss)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with planning(False), warnings.catch_warnings(record=True, action="always") as said:
        autopar.prepare(model, optimizer, **PIPELINE)
        for _ in range(5):
            model(X)[0].square().mean().backward()
            optimizer.step()
    return sum("compute_loss" in str(warning.message) for warning in said)


def test_a_second_forward_is_pointed_out_once():
    assert run_ranks(advice, 2) == [1, 0]


def generating(folder):
    batch, serial = small_models.tokens(), built(small_models.llama)
    model = copy.deepcopy(serial)
    with planning(False):
        engine = autopar.Engine(model, mesh={"tp": 2}, example_batch=batch)
    with engine.gathered():
        prompt = batch["input_ids"][:1, :3]
        assert torch.equal(*(one.generate(prompt, max_new_tokens=4) for one in (model, serial)))
        with torch.no_grad():
            serial.lm_head.weight[3] = 1
            model.lm_head.weight[3] = 1 + dist.get_rank()
        if dist.get_rank() == 0:
            model.save_pretrained(folder)
        with pytest.raises(autopar.AutoparError, match="Leave the block"):
            engine.step(batch)
    assert engine.step(batch).item() == pytest.approx(serial(**batch).loss.item(), rel=1e-5)
    assert_tensors_match(type(serial).from_pretrained(folder).state_dict(), serial.state_dict())
    with pytest.raises(autopar.AutoparError, match="another shape"), engine.gathered():
        model.model.norm.weight.data = torch.ones(3)
    assert engine.step(batch).isfinite()


def test_a_gathered_model_is_plain_and_keeps_rank_zeros_writes(tmp_path):
    run_ranks(generating, 2, tmp_path)


class Measuring(nn.Linear):
    def forward(self, x, keep):
        h = torch.tanh(super().forward(x)) * keep
        return h, h.square().sum(-1).sqrt()


class Measured(nn.Module):
    """Each layer also gives a metric, whose gradient is infinite in the rows that are masked."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Measuring(8, 8) for _ in range(4))

    def forward(self, x):
        keep, lengths = x[:, :1] > 0, []
        for layer in self.layers:
            x, length = layer(x, keep)
            lengths.append(length)
        return x.square().mean(), {"length": torch.stack(lengths).mean()}


def gradients_beside_an_unused_metric(strategies):
    x, alone = torch.linspace(-1, 2, 48).view(6, 8), built(Measured)
    alone(x)[0].backward()
    plan = planner(Measured, x, lambda model, x: model(x))
    for strategy in strategies:
        model = autopar.prepare(built(Measured), context=plan("pp=2", strategy))
        model(x)[0].backward()
        if found := autopar.engine_of(model).full_gradients():
            assert_tensors_match(found, {name: p.grad for name, p in alone.named_parameters()})


def test_an_unused_metric_sends_no_gradient_between_stages():
    in_a_v = {MICRO: 2, "pipeline.schedule": "zbv", "pipeline.virtual_stages": 2}
    run_ranks(gradients_beside_an_unused_metric, 2, [{}, {MICRO: 2}, in_a_v])
