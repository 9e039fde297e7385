import json
import math
from dataclasses import replace

import numpy as np
import pytest
import tiny_gpt
import torch
from cpu_profile import cpu_cluster
from planning_commands import autopar as command

import autopar
from autopar.costmodel.calibration import own_ops
from autopar.costmodel.calibration.bench_blocks import time_blocks
from autopar.costmodel.calibration.bench_waiting import waiting_of
from autopar.costmodel.calibration.calibrate import remember
from autopar.costmodel.calibration.own_ops import Timed, time_ops, untimed, with_points
from autopar.costmodel.hardware.measurements import OpPoint, OpTable, Paging, Waiting, quickest_ops
from autopar.costmodel.presets import preset
from autopar.costmodel.profiles import load_cluster
from autopar.frontend.capture_cache import UnchangingJob
from autopar.ir.mesh import AXES, parse_degrees
from autopar.planner import timed_ops
from autopar.planner.predict import hand_layout, predict
from autopar.planner.search.score import make_scorer

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="starts CPU ranks")
MICRO = "gradient_merge.micro_batches"
CPUS = cpu_cluster(2)


@pytest.fixture(scope="module")
def job():
    return UnchangingJob(autopar.Job.from_file(tiny_gpt.__file__))


def samples_of(job, cluster, mesh, strategy=None):
    strategy = autopar.Strategy(strategy)
    scorer = make_scorer(job, cluster, dict.fromkeys(AXES, 1) | parse_degrees(mesh), strategy)
    program = timed_ops.as_timed(scorer, hand_layout(scorer, scorer.space.meshes[0], strategy))
    return untimed([program], cluster, math.inf)


def points_of(samples, factor):
    """As if each op had taken `factor(op)` times its formula."""
    return [
        OpPoint(u.op, u.operands, tuple(factor(u) * s for s in u.formula_s), u.formula_s)
        for sample in samples
        for u in sample.units
    ]


def times_s(job, cluster, mesh, strategy=None):
    return predict(job, cluster, mesh, strategy).predicted["time_s"]


def assert_all_are_timed(samples, device):
    loads = [lambda s=s: own_ops._unpacked(own_ops._packed(s.case), 0, 1) for s in samples]
    for sample, times in zip(samples, time_blocks(loads, torch.device(device), 0), strict=True):
        assert not isinstance(times, str), times
        for at, unit in enumerate(sample.units):
            assert times[at, 0] > 0, unit
            if unit.op.startswith(("linear ", "experts_")):
                assert times[at, 1] > 0, unit
            assert ((at, 2) in times) == (unit.formula_s[2] > 0), unit


@pytest.mark.parametrize(
    ("mesh", "strategy"),
    [
        ("tp=2", {"mp_optimization.sequence_parallel": True, "recompute.mode": "selective"}),
        ("tp=2", {"fused_passes.linear_cross_entropy": True}),
        ("sep=2", {"sep_optimization.method": "ring"}),
        ("sep=2", {"sep_optimization.method": "all_to_all"}),
        ("pp=2", {MICRO: 2, "amp.dtype": "bf16"}),
    ],
)
def test_every_step_of_a_plan_is_timed_without_its_peers(job, mesh, strategy):
    assert_all_are_timed(samples_of(job, CPUS, mesh, strategy), "cpu")


def mixture():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_local_experts": 4, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    with autopar.lazy_init():
        model = MixtralForCausalLM(MixtralConfig(**sizes, **heads, use_cache=False))
    ids = torch.randint(64, (4, 16))
    return autopar.Job(model, {"input_ids": ids, "labels": ids})


def test_routed_experts_are_timed_without_the_models_weights():
    samples = samples_of(mixture(), CPUS, "ep=2", {"ep_optimization.overlap": True})
    assert {"dispatch float32", "experts_up float32"} <= {u.op for s in samples for u in s.units}
    assert_all_are_timed(samples, "cpu")


def gated():
    def loss(model, x):
        y = model(x)
        return (y.tanh() * y.sigmoid()).sum()

    return autopar.Job(torch.nn.Linear(8, 4096), torch.randn(64, 8), loss)


def test_a_compiled_run_follows_its_calls_until_it_is_timed():
    job, plain = gated(), replace(CPUS, device=replace(CPUS.device, launch_s=0.0))
    layout = ("dp=2", {"compile.enable": True})
    samples = samples_of(job, plain, *layout)
    (run,) = (unit for sample in samples for unit in sample.units if unit.op == "compiled")
    calls = [OpPoint(*u[1:3], tuple(3 * s for s in u.formula_s), u.formula_s) for u in run.parts]
    whole = OpPoint(*run[1:3], tuple(2 * s for s in run.formula_s), run.formula_s)
    untimed_s, followed_s, timed_s = (
        times_s(job, with_points(plain, points), *layout)["compute"]
        for points in ([], calls, [*calls, whole])
    )
    assert followed_s - untimed_s == pytest.approx(2 * sum(run.formula_s))
    assert timed_s - untimed_s == pytest.approx(sum(run.formula_s))


@pytest.mark.slow
def test_a_compiled_run_is_timed_as_one():
    samples = samples_of(gated(), CPUS, "dp=2", {"compile.enable": True})
    runs = [unit for sample in samples for unit in sample.units if unit.op == "compiled"]
    assert runs and all(len(run.places) == len(run.parts) for run in runs)
    assert_all_are_timed(samples, "cpu")


@pytest.mark.gpu
@pytest.mark.slow
def test_ops_are_timed_on_a_gpu_for_a_cluster_of_them():
    job, cluster = autopar.Job.from_file(tiny_gpt.__file__), preset("h100", 4)
    samples = samples_of(job, cluster, "dp=2,tp=2", {"amp.dtype": "bf16"})
    points, left_out = time_ops(samples, cluster, 0)
    assert not left_out
    assert {(p.op, p.operands) for p in points} == {u[1:3] for s in samples for u in s.units}
    assert all(min(p.seconds) > 0 for p in points if p.op == "linear bfloat16")


@on_cpu
def test_a_block_that_would_not_fit_is_never_allocated(job):
    first, *others = samples_of(job, CPUS, "dp=2")
    points, left_out = time_ops([first._replace(peak_bytes=1 << 50), *others], CPUS, 0)
    assert left_out == ["MemoryError: it needs 1048576.0 GiB"]
    assert {(p.op, p.operands) for p in points} == {u[1:3] for s in others for u in s.units}


def test_the_simulator_uses_the_times_and_untimed_plans_follow_them(job):
    plain = replace(CPUS, device=replace(CPUS.device, launch_s=0.0))
    slower = with_points(plain, points_of(samples_of(job, plain, "dp=2"), lambda unit: 3))
    assert not samples_of(job, slower, "dp=2") and samples_of(job, slower, "sep=2")

    def ratio(*layout):
        return times_s(job, slower, *layout)["compute"] / times_s(job, plain, *layout)["compute"]

    assert 2.5 < ratio("dp=2") < 3  # Sums of gradients are priced apart.
    assert 2.4 < ratio("dp=2", {MICRO: 3}) < 3


def test_a_fixed_cost_is_not_carried_over_to_far_larger_shapes():
    point = OpPoint("add", "small", (5e-5, 1e-6, 0), (1e-5, 2e-6, 0))
    table, least = OpTable([point]), OpTable(quickest_ops([point]))
    assert table.factors("add", "small", (1, 1, 1)) == pytest.approx([5, 0.5, 1])
    assert table.factors("add", "near", (2e-5, 4e-6, 0)) == pytest.approx([5, 0.5, 1])
    assert table.factors("add", "huge", (1, 0.2, 0)) == pytest.approx([1, 0.5, 1], 1e-3)
    assert table.factors("mul", "small", (1, 1, 1)) is None
    assert least.factors("add", "huge", (1e3, 1, 0)) == [0.5] * 3


@pytest.mark.parametrize("seed", range(2))
def test_bounds_hold_when_ops_are_quicker_than_their_formulas(job, seed):
    cluster = replace(CPUS, device=replace(CPUS.device.with_memory_rate(1e6), launch_s=0.0))
    chance, samples = np.random.default_rng(seed), samples_of(job, cluster, "dp=2")
    points = points_of(samples, lambda unit: chance.uniform(0.05, 0.2))
    cluster = replace(with_points(cluster, points), waiting=Waiting(2, 1e-5, ((1e-3, 0.05),)))
    result = autopar.tune(job, cluster, trials=6)
    best_s = min(one["predicted"]["step_time_s"] for one in result.details["tried"])
    assert 0.1 * best_s < result.facts["search"]["lower_bound_s"] <= best_s


def test_tune_ranks_again_only_on_this_machine_and_times_once(job, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPAR_CACHE", str(tmp_path))
    here, calls = replace(CPUS, basis="measured"), []
    by_formula = autopar.tune(job, here, trials=6)
    winners = {u[1:3] for s in samples_of(job, here, by_formula.best.mesh.degrees) for u in s.units}

    def winner_is_slow(samples, cluster, *limits):
        calls.append(samples)
        return Timed(points_of(samples, lambda unit: 50 if unit[1:3] in winners else 1), [])

    monkeypatch.setattr(timed_ops, "time_ops", winner_is_slow)
    monkeypatch.setattr(timed_ops, "_TUNE_REACH", 100)
    remember(here)
    first, second = (autopar.tune(job, 2, trials=6) for _ in range(2))
    assert len(calls) == 1 and first.facts["search"]["timed_ops"] > 0
    assert first.best.fingerprint == second.best.fingerprint != by_formula.best.fingerprint
    assert first.facts["search"]["lower_bound_s"] <= first.best.predicted["step_time_s"]
    whole = autopar.tune(job, 2).facts  # Only a whole search looks for an expert's layouts.
    assert whole["search"]["timed_ops"] > 0 and len(whole["expert_layouts"]) == 2
    assert "timed_ops" not in autopar.tune(job, CPUS, trials=2).facts["search"]


@on_cpu
def test_the_command_adds_a_jobs_ops_to_a_profile(job, tmp_path):
    given, out = tmp_path / "given.json", tmp_path / "out.json"
    cpu_cluster(64).save(given)
    flags = ("--cluster", given, "--mesh", "dp=4,tp=4,sep=4", "--effort", 0.05, "--out", out)
    outcome = command("calibrate", tiny_gpt.__file__, *flags)
    assert outcome.status == 0 and "timed ops" in outcome.out, outcome.err
    timed = load_cluster(out)
    assert replace(timed, ops=()) == load_cluster(given)
    assert any(min(p.seconds) > 0 for p in timed.ops if p.op == "linear float32")
    document = json.loads(out.read_text())
    document["ops"][0]["seconds"] = [-1, 0, 0]
    out.write_text(json.dumps(document))
    with pytest.raises(autopar.AutoparError, match=r"ops\[0\].seconds"):
        load_cluster(out)


@on_cpu
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--mesh", "tp=2"), "--mesh says how to plan a model, but none is given"),
        ((tiny_gpt.__file__, "--cluster", "8xh100"), "Add --out"),
        ((tiny_gpt.__file__, "--cluster", "8xh100", "--json"), "timed on this machine's CPU"),
        (("missing.py",), "missing.py"),
    ],
)
def test_bad_requests(words, message):
    outcome = command("calibrate", *words)
    assert outcome.status == 2 and message in outcome.err


def test_short_delays_even_out_and_a_lasting_one_does_not():
    turns = np.array([[3.0, 1.0] * 32, [1.0, 3.0] * 32])
    assert waiting_of([turns], [1e-4]) == Waiting(2, 1e-4, ((2, 0.5), (8, 0), (32, 0), (128, 0)))
    lasting = waiting_of([np.array([[3.0] * 8, [1.0] * 8])], [-1e-6])
    assert lasting == Waiting(2, 0, ((2, 0.5), (8, 0.5)))
    assert lasting.share(4, 1) == 0 and lasting.share(4, 1024) > 4 * lasting.share(4, 2)


def test_waiting_is_priced_where_ranks_meet(job):
    def added_s(waiting, mesh, strategy=None):
        after, before = (
            times_s(job, c, mesh, strategy) for c in (replace(CPUS, waiting=waiting), CPUS)
        )
        assert after["compute"] == pytest.approx(before["compute"])
        return after["communication"] - before["communication"], before["compute"]

    lasting, waking = Waiting(2, 0, ((1, 0.1),)), Waiting(2, 1.0, ())
    for mesh in ("dp=2", "tp=2"):
        waited_s, compute_s = added_s(lasting, mesh)
        assert waited_s == pytest.approx(0.1 * compute_s, 0.02)
    waited_s, compute_s = added_s(lasting, "pp=2", {MICRO: 2})
    assert waited_s == pytest.approx(0.1 * compute_s / 3, 0.02)
    listed = predict(job, CPUS, "tp=2").predicted["collectives"]
    assert added_s(waking, "tp=2")[0] == pytest.approx(
        sum(one["count"] for one in listed if one["group"] == "tp")
    )


def test_stage_3_pages_in_its_weights_twice_and_its_gradients_twice(job):
    def added_s(stage):
        paged, strategy = replace(CPUS, paging=Paging(1, 1e3)), {"sharding.stage": stage}
        after, before = (predict(job, c, "dp=2", strategy).predicted for c in (paged, CPUS))
        return after["step_time_s"] - before["step_time_s"]

    weights_s = sum(p.numel() for p in job.model.parameters()) * 4 / 1e3
    assert added_s(3) - added_s(0) == pytest.approx(4 * weights_s, 0.15)


def test_a_pipelines_messages_are_late_by_the_wake_up(job):
    def bubble_s(wake_s):
        cluster = replace(CPUS, waiting=Waiting(2, wake_s, ()))
        return times_s(job, cluster, "pp=2", {"gradient_merge.micro_batches": 1})["bubble"]

    assert bubble_s(1e-3) - bubble_s(0.0) == pytest.approx(2e-3)  # One each way.
