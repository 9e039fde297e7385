"""The memory meter, and dry runs beside real ones."""

import dataclasses
import json

import pytest
import torch
import torch.distributed as dist
from cpu_profile import cpu_cluster
from exactness import built, planner, shared_captures
from planning_jobs import mlp
from routed_models import Routed, routed_to
from small_models import gpt2, llama, mixtral, tokens
from torch._subclasses.fake_tensor import FakeTensorMode

from autopar.cli.main import main
from autopar.engine import Engine
from autopar.frontend.job import Job
from autopar.planner.predict import predict
from autopar.runtime.checks import dry_run as dry_run_module
from autopar.runtime.checks.collective_log import Logged
from autopar.runtime.checks.dry_run import disagreements, dry_run
from autopar.runtime.checks.memory_meter import TensorMemory, measure_peak_bytes
from autopar.runtime.ranks.launch import run_ranks

MICRO = "gradient_merge.micro_batches"


@pytest.mark.parametrize("mode", [torch.no_grad, FakeTensorMode])
def test_the_meter_counts_storages(mode):
    with mode():
        old, unknown = torch.empty(100), torch.empty(1000)
        with TensorMemory({"old": [old, old[2:]]}) as meter:
            new = torch.empty(50)
            views = new[1:], unknown[1:]
            assert meter.live_bytes == 600
            del new
            assert meter.live_bytes == 600
            del views
            old.untyped_storage().resize_(0)
            assert (meter.live_bytes, meter.peak_bytes) == (0, 600)
            meter.reset_peak()
            old.untyped_storage().resize_(40)
            assert meter.peak_bytes == 40


def test_the_meter_sees_backward_and_the_optimizer():
    weight = torch.ones(1000, requires_grad=True)
    optimizer = torch.optim.SGD([weight], momentum=0.9)
    with TensorMemory(weight) as meter:
        weight.exp().sum().backward()
        optimizer.step()
    assert meter.live_bytes == 3 * 4000


def real_peaks(build, batch, contexts):
    with shared_captures():
        engines = (Engine(built(build), None, None, context) for context in contexts)
        return [measure_peak_bytes(engine, batch) for engine in engines]


def peaks_with_and_without_a_capture(batch, context):
    engine = Engine(built(llama), None, None, context)
    steady = measure_peak_bytes(engine, batch)
    engine.model.model.norm.variance_epsilon = 1e-3
    peak = measure_peak_bytes(engine, batch)
    return steady, peak, sum(cache.captures for cache in engine.programs.values())


def test_a_capture_within_the_metered_step_is_not_counted():
    batch = tokens(rows=24, length=32, mask=False)
    context = planner(llama, batch)("dp=1", {MICRO: 4})
    ((steady, peak, captures),) = run_ranks(peaks_with_and_without_a_capture, 1, batch, context)
    assert captures == 2 and peak == pytest.approx(steady, rel=0.02)


def peaks(report):
    assert report["ok"] and not report["mismatches"]
    return [stage["peak_memory_bytes"] for stage in report["stages"]]


def test_dry_runs_match_real_ranks():
    batch = tokens(rows=24, length=32, mask=False)
    plan = planner(llama, batch)
    contexts = [
        plan("dp=2", {"sharding.stage": 3, "recompute.mode": "full", MICRO: 6}),
        plan("tp=2", {"mp_optimization.sequence_parallel": True}),
        plan("pp=2", {"pipeline.schedule": "zero_bubble", MICRO: 12}),
    ]
    for context, real in zip(contexts, zip(*run_ranks(real_peaks, 2, llama, batch, contexts))):
        dry = peaks(dry_run(Job(llama(), batch), context))
        print(dry, real)
        assert dry == pytest.approx(real[: context.mesh.pp], rel=0.03)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "interleaved", "zero_bubble"])
@pytest.mark.parametrize("parts", [19, pytest.param(31, marks=pytest.mark.slow)])
def test_fewer_micro_batches_reach_the_same_peak(schedule, parts, monkeypatch):
    def build():
        return torch.nn.Sequential(
            *(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()) for _ in range(6))
        )

    job = Job(build(), torch.ones(parts * 64, 8), mean_output)
    pipeline = {"schedule": schedule, "virtual_stages": 1 + (schedule == "interleaved")}
    strategy = {"pipeline": pipeline, MICRO: parts, "sharding.stage": 2}
    context = planner(build, job.batch, mean_output)("dp=2,pp=3", strategy)
    short = dry_run(job, context)
    assert (short["micro_batches_run"] < parts) == (schedule != "gpipe")
    monkeypatch.setattr(dry_run_module, "enough_micro_batches", lambda program: parts)
    whole = dry_run(job, context)
    assert peaks(short) == pytest.approx(peaks(whole), abs=8 * parts)  # Each leaves its loss.
    assert [s["collectives"] for s in short["stages"]] == [
        s["collectives"] for s in whole["stages"]
    ]


def test_a_stage_that_is_not_run_is_bounded_by_one_that_is():
    def build():
        return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(6)))

    job = Job(build(), torch.ones(512, 8), mean_output)
    context = planner(build, job.batch, mean_output)("pp=6", {MICRO: 8})
    quick, whole = dry_run(job, context), dry_run(job, context, every_stage=True)
    assert len({stage["run_as"] for stage in quick["stages"]}) < 6
    assert quick["peak_memory_bytes"] == whole["peak_memory_bytes"]
    assert all(bound >= peak for bound, peak in zip(peaks(quick), peaks(whole)))


def mean_output(model, x):
    return model(x).mean()


def on_gpu(context):
    return dataclasses.replace(context, predicted={"device_type": "cuda"})


def test_a_gpu_target_holds_no_attention_scores():
    def build():
        model = gpt2(layers=1, dropout=0.1)
        model.transformer.wpe = torch.nn.Embedding(1024, 32)
        return model

    batch, padded = (tokens(rows=2, length=1024, mask=mask) for mask in (False, True))
    context, scores_bytes = planner(build, batch)("dp=1"), 2 * 4 * 1024 * 1024 * 4
    assert peaks(dry_run(Job(build(), batch), context))[0] > 3 * scores_bytes
    assert peaks(dry_run(Job(build(), padded), context))[0] < scores_bytes  # It runs in strips.
    assert peaks(dry_run(Job(build(), batch), on_gpu(context)))[0] < scores_bytes


def test_experts_in_half_precision_on_many_ranks():
    batch = tokens(rows=512)
    context = planner(mixtral, batch)("dp=64,ep=4,tp=2,pp=2", {"amp.dtype": "fp16"})
    report = dry_run(Job(mixtral(), batch), on_gpu(context))
    assert len(peaks(report)) == 2
    assert {"op": "alltoall", "group": "ep"}.items() <= next(
        c for c in report["stages"][0]["collectives"] if c["op"] == "alltoall"
    ).items()


@pytest.mark.parametrize("length", [15, 17])
def test_one_choice_and_tokens_that_do_not_divide(length):
    batch = routed_to([(0,), (3,)], rows=2, length=length)
    assert dry_run(Job(Routed(hidden=3), batch), planner(lambda: Routed(hidden=3), batch)("ep=2"))[
        "ok"
    ]


def test_ranks_that_would_hang_are_reported():
    ours = [
        Logged("allreduce", (0, 1), 8),
        Logged("sendrecv", (0, 1), 4, 1),
        Logged("allreduce", (0, 2), 8),
    ]
    theirs = [Logged("receive", (0, 1), 4, 0), Logged("allreduce", (0, 1), 8)]
    assert not list(disagreements(0, ours, 1, theirs))
    assert list(disagreements(0, ours, 1, [Logged("allreduce", (0, 1), 16)])) == [
        "collectives among 2 ranks from 0 to 1: number 1 is allreduce of 8 bytes on rank 0, "
        "but allreduce of 16 bytes on rank 1",
        "messages from 0 to 1: number 1 is 4 bytes on rank 0, but nothing on rank 1",
    ]


def test_the_command(tmp_path, capfd):
    llama().config.save_pretrained(tmp_path)
    job = Job.from_file(f"hf:{tmp_path}", 16, 12)
    planner(job.build_real_model, job.batch)("dp=4,tp=2", {"sharding.stage": 1}).save(
        tmp_path / "plan.pkl"
    )
    command = ["dry-run", f"hf:{tmp_path}", "--context", str(tmp_path / "plan.pkl")]
    assert main([*command, "--batch", "16", "--seq", "12", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["peak_memory_bytes"] > 0
    assert main([*command, "--seq", "12"]) == 0
    assert "The ranks' collectives match up." in capfd.readouterr().out
    llama(layers=1).config.save_pretrained(tmp_path)
    assert main(command) == 2
    assert "made for another model" in capfd.readouterr().err


def inside_a_job(job, context):
    return dry_run(job, context)["ok"], dist.get_backend()


def test_a_running_process_group_is_left_alone():
    job = Job(torch.nn.Linear(2, 2), torch.ones(4, 2), mean_output)
    context = planner(lambda: job.model, job.batch, mean_output)("dp=4")
    ((ok, backend),) = run_ranks(inside_a_job, 1, job, context)
    assert ok and backend != "fake"


@pytest.mark.gpu
def test_a_dry_run_matches_a_gpu():
    batch = tokens(rows=64, length=256, mask=False)
    context = on_gpu(planner(llama, batch)("dp=1", {"amp.dtype": "bf16"}))
    (real,) = run_ranks(real_peaks, 1, llama, batch, [context])
    assert peaks(dry_run(Job(llama(), batch), context)) == pytest.approx(real, rel=0.1)


def test_a_long_gpipe_is_predicted_though_a_short_one_peaks_in_its_last_backward():
    job = mlp(16, 256, [1024] * 41)
    pins = {MICRO: 16, "pipeline.schedule": "gpipe", "recompute.mode": "full", "sharding.stage": 1}
    plan = predict(job, cpu_cluster(4), "pp=2,sep=2", pins)
    predicted = [stage["peak_memory_bytes"] for stage in plan.predicted["stages"]]
    assert predicted == pytest.approx(peaks(dry_run(job, plan, False)), rel=0.03)
