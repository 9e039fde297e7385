"""Plans in fp8 on real ranks, beside one device in fp8."""

import functools
import warnings
from collections import Counter
from unittest import mock

import fp8 as benchmark
import pytest
import torch
import torch.distributed as dist
from cpu_profile import cpu_cluster
from exactness import built, capture_here, planner, random_plan, shared_captures
from pretend_gpu.rules import CALLS, wait_budget
from routed_models import Routed, evenly, gpt_oss, routed_to
from small_models import gpt2, llama, mixtral, tokens
from torch import nn

import autopar
from autopar.costmodel.presets import preset
from autopar.errors import PlanError
from autopar.frontend.job import default_loss
from autopar.ir.plan.precision import Precision
from autopar.planner.predict import predict
from autopar.runtime.checks.dry_run import dry_run
from autopar.runtime.checks.fp8_reference import fp8_weights
from autopar.runtime.checks.memory_meter import measure_peak_bytes
from autopar.runtime.checks.verify import verify
from autopar.runtime.ranks.launch import run_ranks

MICRO, FP8 = "gradient_merge.micro_batches", {"amp.dtype": "fp8", "amp.level": "O2"}
ROUTED = functools.partial(Routed, 4, 32, 32)


@pytest.mark.slow
def test_plans_follow_one_device_as_in_bf16():
    for name, found in benchmark.agreement().items():
        half, low = found["bf16"], found["fp8"]
        assert low["one_device_from_fp32"] > 4 * half["one_device_from_fp32"]  # It is fp8.
        assert low["plan_from_fp32"] < 1.1 * low["one_device_from_fp32"], name
        # tp's sums change activations by a bf16 rounding, which can tip one of fp8's.
        scale = low["one_device_from_fp32"] / half["one_device_from_fp32"] if name == "tp" else 1.25
        assert low["plan_from_one_device"] <= scale * half["plan_from_one_device"], name


def gradients_under(build, batch, plans):
    """On every rank. Rank 0 gets each plan's gradients, as one vector."""
    found = []
    for plan in plans:
        with shared_captures():
            engine = autopar.Engine(built(build), context=plan)
            engine.forward_backward(batch)
        whole = engine.full_gradients()
        if dist.get_rank() == 0:
            found.append(torch.cat([whole[name].flatten().cpu() for name in sorted(whole)]))
    return found


def distance(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def test_splitting_rows_or_layers_changes_no_rounding_of_fp8():
    batch = routed_to([(0,), (1,), (1,), (3,)])
    plan = planner(ROUTED, batch)
    graph = capture_here(
        built(ROUTED), default_loss, batch, Precision.of(autopar.Strategy(FP8).amp)
    )
    assert {"layers.0.up", "layers.1.down"} < fp8_weights(graph)
    alone = [plan("dp=1", FP8), plan("dp=1")]
    one, exact = run_ranks(gradients_under, 1, ROUTED, batch, alone)[0]
    plans = [
        plan("dp=2", FP8 | {"sharding.stage": 3, MICRO: 2, "recompute.mode": "selective"}),
        plan("pp=2", FP8 | {"pipeline.schedule": "zero_bubble", MICRO: 4}),
        plan("ep=2", FP8 | {"ep_optimization.overlap": True, "offload.activations": True}),
        plan("tp=2", FP8),
    ]
    *others, tp = (distance(x, one) for x in run_ranks(gradients_under, 2, ROUTED, batch, plans)[0])
    assert distance(one, exact) > 2**-6  # It is fp8.
    assert max(others) < 2**-8 and tp < distance(one, exact) / 2


@pytest.mark.slow
def test_recompute_and_offload_change_no_bit_and_compiling_little():
    plan = planner(mixtral, tokens())
    levers = [{}, *({"recompute.mode": mode} for mode in ("selective", "full"))]
    levers += [{"offload": {"activations": True, "optimizer": True}}, {"compile.enable": True}]
    plans = [plan("dp=1", FP8 | lever) for lever in levers] + [plan("dp=1")]
    plain, *same, compiled, exact = run_ranks(gradients_under, 1, mixtral, tokens(), plans)[0]
    assert all(torch.equal(one, plain) for one in same)
    assert distance(compiled, exact) < 1.25 * distance(plain, exact)


def failed_checks(build, batch, plans, tolerance=None, loss=None):
    with warnings.catch_warnings(action="ignore"):
        jobs = (autopar.Job(built(build), batch, *[loss] * bool(loss)) for _ in plans)
        found = [verify(job, plan, 1, tolerance)["checks"] for job, plan in zip(jobs, plans)]
    assert all(found) or dist.get_rank()
    return [
        (str(p.mesh), str(p.strategy), c) for p, cs in zip(plans, found) for c in cs if not c.ok
    ]


class Spellings(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.frozen = nn.Linear(32, 32), nn.Linear(32, 32).requires_grad_(False)
        self.a, self.b = (nn.Parameter(torch.randn(32, 32) / 6) for _ in range(2))

    def forward(self, x):
        x = torch.utils.checkpoint.checkpoint(self.plain, x, use_reentrant=False).tanh()
        x = torch.addmm(self.plain.bias, x, self.a).relu_() @ self.b.t()
        return x.matmul(self.frozen.weight.to(x.dtype).T)


def spellings():
    return nn.Sequential(Spellings(), Spellings())


def squared(model, x):
    return model(x).float().square().mean()


def test_verify_rounds_the_same_products_on_one_device():
    """The limit is a few of bf16's roundings, and far below one of fp8's."""
    x = torch.randn(24, 32, generator=torch.Generator().manual_seed(0))
    for build, batch, loss in [(spellings, x, squared), (ROUTED, routed_to([(0,), (2,)]), None)]:
        plans = [planner(build, batch, loss)("dp=2", FP8)]
        assert not run_ranks(failed_checks, 2, build, batch, plans, 0.015, loss)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("build", "ranks"), [(llama, 2), (gpt2, 3), (mixtral, 4), (gpt_oss, 2)])
def test_random_plans_pass_verify(build, ranks):
    plan, routed = planner(build, tokens()), build in (mixtral, gpt_oss)
    axes = ("dp", "tp", "pp", "sep", *["ep"] * 3 * routed)

    def in_fp8(mesh, strategy, seed):
        return plan(mesh, strategy | FP8 | {"amp.level": "O2" if seed and seed % 2 else "O1"}, seed)

    plans = [random_plan(in_fp8, seed, ranks, 4, axes) for seed in range(5)]
    assert not run_ranks(failed_checks, ranks, build, tokens(), plans)[0]


def prepared_and_engine():
    batch, strategy = tokens(), FP8 | {"fused_passes.linear_cross_entropy": False}
    losses = []
    for settings in (strategy, {"amp.dtype": "bf16"}):
        plan = predict(autopar.Job(built(llama), batch), cpu_cluster(2), "dp=2", settings)
        model = built(llama)
        engine = autopar.Engine(model, None, torch.optim.SGD(model.parameters(), 0.1), plan)
        losses.append([float(engine.step(batch)) for _ in range(3)])
        if settings is strategy:
            model = built(llama)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            model, optimizer = autopar.prepare(model, optimizer, context=plan)
            losses.append([])
            for _ in range(3):
                (loss := model(**batch).loss).backward()
                optimizer.step(), optimizer.zero_grad()
                losses[-1].append(loss.item())
    return losses


@pytest.mark.slow
def test_prepare_trains_as_the_engine_does():
    engine, prepared, half = run_ranks(prepared_and_engine, 2)[0]
    assert prepared == pytest.approx(engine, rel=1e-5) and half != pytest.approx(engine, rel=1e-4)


def peaks_of(build, batch, plans):
    return [measure_peak_bytes(autopar.Engine(built(build), context=p), batch) for p in plans]


class Wide(nn.Sequential):
    """Its peak is within a product, so the copies in fp8 show."""

    def __init__(self):
        super().__init__(*(nn.Linear(256, 256) for _ in range(3)))

    def forward(self, x):
        return super().forward(x).sum()


MEASURED = {
    "dp=2": (Wide, {"x": torch.ones(4096, 256, dtype=torch.bfloat16)}),
    "tp=2": (
        functools.partial(llama, hidden_size=128, intermediate_size=384),
        tokens(0, 16, 48, mask=False),
    ),
    "ep=2": (functools.partial(Routed, 8, 64, 96, 2), evenly(8, 2, length=224)),
}


@pytest.mark.slow
@pytest.mark.parametrize("mesh", MEASURED)
def test_memory_is_predicted(mesh):
    build, batch = MEASURED[mesh]
    job, settings = autopar.Job(build(), batch), FP8 | {"ep_optimization.load_spread": 0}
    levers = [settings, settings | {"amp.level": "O1", "recompute.mode": "full"}]
    plans = [predict(job, cpu_cluster(2), mesh, lever) for lever in levers]
    for plan, *peaks in zip(plans, *run_ranks(peaks_of, 2, build, batch, plans)):
        assert plan.predicted["peak_memory_bytes"] == pytest.approx(max(peaks), rel=0.1)
    for plan in (predict(job, preset("h100", 2), mesh, lever) for lever in levers):
        stage = plan.predicted["stages"][0]
        tensors = stage["peak_memory_bytes"] - stage["memory_bytes"]["reserve"]
        assert tensors == pytest.approx(dry_run(job, plan)["peak_memory_bytes"], rel=0.1)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["routed", "gpt2"])
def test_on_gpus(name):
    """Three ranks of tp leave widths that are no multiples of 16, and one expert gets no row."""
    routed = ROUTED, routed_to([(0, 1), (1, 3), (0, 1)], length=5), 2, ["ep=2", "dp=2"]
    build, batch, ranks, meshes = routed if name == "routed" else (gpt2, tokens(), 3, ["tp=3"])
    plans = [planner(build, batch)(mesh, FP8) for mesh in meshes]
    assert not run_ranks(failed_checks, ranks, build, batch, plans, share_gpus=True)[0]


def on_generations(batch, plan):
    found = []
    for capability, waits in [((9, 0), 0), ((10, 0), 2)]:
        with mock.patch.object(torch.cuda, "get_device_capability", return_value=capability):
            engine = autopar.Engine(built(ROUTED), context=plan)
            for _ in range(3):
                engine.forward_backward(batch)
            before = Counter(CALLS)
            with wait_budget(waits):
                engine.forward_backward(batch)
        gradients = torch.cat([g.flatten().cpu() for g in engine.full_gradients().values()])
        found.append(((Counter(CALLS) - before)["grouped scaled matmuls"], gradients))
    with (
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(8, 0)),
        pytest.raises(PlanError, match=r"has none\. Use --precision bf16"),
    ):
        autopar.Engine(built(ROUTED), context=plan)
    return found


@pytest.mark.pretend_gpu
def test_hopper_groups_experts_with_no_wait_others_loop_and_ampere_refuses():
    batch = routed_to([(0, 1), (1, 3), (0, 1)], length=6)
    plan = planner(ROUTED, batch)("dp=1", FP8)
    (grouped, ours), (none, theirs) = run_ranks(on_generations, 1, batch, plan)[0]
    assert (grouped, none) == (2 * 2 * 3, 0) and distance(ours, theirs) < 1e-3
