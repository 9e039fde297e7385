"""Starting GPU ranks, at any scale, and what is said when they disagree or stall."""

import os
import subprocess
import sys
import time
from collections import Counter
from unittest import mock

import pretend_gpu
import pytest
import tiny_gpt
import torch
import torch.distributed as dist
from exactness import built, hand_plan, planner
from pretend_gpu import nccl
from pretend_gpu.rules import CALLS
from small_models import llama

from autopar.costmodel.calibration.bench_collectives import joined
from autopar.costmodel.presets import preset
from autopar.engine import Engine
from autopar.errors import AutoparError
from autopar.frontend.job import Job
from autopar.ir.mesh import ProcessMesh
from autopar.planner.predict import predict
from autopar.runtime.checks.collective_log import CollectiveLog
from autopar.runtime.execute import executor
from autopar.runtime.lower.collectives import communicators, step_collectives
from autopar.runtime.ranks import process
from autopar.runtime.ranks.agreement import from_rank_zero
from autopar.runtime.ranks.launch import run_ranks
from autopar.runtime.ranks.process import start_process_group

BATCH = tiny_gpt.example_batch()
MICRO = "gradient_merge.micro_batches"


def tiny_plan(mesh, strategy=None):
    return planner(tiny_gpt.build_model, BATCH, tiny_gpt.compute_loss)(mesh, strategy)


def tiny_engine(context):
    return Engine(built(tiny_gpt.build_model), tiny_gpt.compute_loss, context=context)


def one_of_thousands(context, batch, rank):
    """On a fake group that is bound to a device, and says that it is NCCL's when asked to split."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from autopar.runtime.ranks import process_groups

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=8192)
    splits = []

    def split_group(split_ranks, timeout):
        assert sorted(r for ranks in split_ranks for r in ranks) == list(range(8192))
        splits.append(mine := next(ranks for ranks in split_ranks if rank in ranks))
        return dist.new_group(mine)

    nccls = mock.Mock(wraps=dist, get_backend=lambda: "nccl", split_group=split_group)
    nccls.group = dist.group
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    with mock.patch.object(process_groups, "dist", nccls):
        engine = Engine(llama(4), context=context)
        with CollectiveLog() as log:
            engine.step(batch)
    assert not nccls.new_group.called
    program = engine.programs["train"].executors[0].program
    listed = step_collectives(program, program.graph.example, rank, "cpu")
    members = {g: tuple(sorted(g.members(context.mesh, rank))) for g in {c.group for c in listed}}
    ran = Counter(entry[:3] for entry in log.entries if entry.op != "receive")
    assert ran == Counter((c.op, members[c.group], c.bytes) for c in listed)
    assert len(splits) + 1 == communicators(program)  # The world needs none.
    return sorted(map(len, splits))


def test_8192_ranks_split_once_for_each_set_of_axes_and_run_only_listed_collectives():
    batch = {"input_ids": torch.zeros(1024, 4, dtype=torch.long)}
    batch["labels"] = batch["input_ids"]
    plan = planner(lambda: llama(4), batch)("dp=512,tp=4,pp=4", {MICRO: 2, "sharding.stage": 1})
    # The stages that share the embedding, tp, pp in each direction, and dp.
    assert run_ranks(one_of_thousands, 1, plan, batch, 0) == [[2, 4, 4, 4, 512]]


def connections(context):
    engine = tiny_engine(context)
    at_start = len(nccl.CONNECTED), CALLS["splits"]
    engine.step(BATCH)
    assert (len(nccl.CONNECTED), CALLS["splits"]) == at_start
    assert all(state.link._by_rank is None for state in engine.weights.states.values())
    return at_start, communicators(engine.programs["train"].executors[0].program)


@pytest.mark.pretend_gpu
@pytest.mark.parametrize(
    ("mesh", "count"),
    [
        (ProcessMesh(dp=2, pp=2), 4),
        (ProcessMesh(dp=2, sep=2, order=("pp", "sep", "ep", "dp", "tp")), 3),
    ],
    ids=str,
)
def test_each_communicator_is_priced_and_connected_before_the_first_step(mesh, count):
    context = tiny_plan(mesh, {"sharding.stage": 1})
    assert run_ranks(connections, 4, context) == [((count, count - 1), count)] * 4


def test_the_reserve_grows_with_the_communicators():
    job = Job(built(tiny_gpt.build_model), BATCH, tiny_gpt.compute_loss)
    device = preset("h100", 8).device
    for mesh, devices, count in (("dp=1", 1, 0), ("dp=8", 8, 1), ("dp=2,tp=2,pp=2", 8, 5)):
        context = predict(job, preset("h100", devices), mesh)
        expected = device.reserve_bytes + count * device.communicator_bytes
        assert context.predicted["memory_bytes"]["reserve"] == pytest.approx(expected, rel=1e-3)


def drifts_apart(context, how):
    engine, rank = tiny_engine(context), dist.get_rank()
    for _ in range(4):
        engine.step(BATCH)
    with pytest.raises(
        AutoparError, match=r"disagree.*\n  rank 0: .*\[6, 6\].*\n  rank 1: .*\[5, "
    ):
        engine.step(tiny_gpt.example_batch(rows=6 - rank))
        how(engine)
    with pytest.raises(AutoparError, match="disagree"):  # Its weights are spoilt.
        engine.full_state_dict()


def another_step(engine):
    engine.step(BATCH)


@pytest.mark.pretend_gpu
@pytest.mark.parametrize("how", ["another_step", "export"])
def test_a_difference_that_is_found_late_stops_every_later_call(how):
    call = another_step if how == "another_step" else Engine.full_state_dict
    run_ranks(drifts_apart, 2, tiny_plan("dp=2"), call)


def hangs_on_another_call(context):
    engine = tiny_engine(context)
    for _ in range(4):
        engine.evaluate(BATCH)
    (engine.evaluate if dist.get_rank() else engine.step)(BATCH)
    time.sleep(600)


def stalls(context, within):
    engine = tiny_engine(context)
    engine.step(BATCH)
    os.environ["AUTOPAR_TIMEOUT_S"] = "4"
    if dist.get_rank() == 1 and within:
        mock.patch.object(executor.Run, "_backward", lambda *_: time.sleep(600)).start()
    elif dist.get_rank() == 1:
        time.sleep(600)
    engine.step(BATCH)


@pytest.mark.pretend_gpu
def test_a_difference_that_hangs_the_step_is_named():
    with pytest.raises(AutoparError, match=r"disagree.*\n  rank 0: train.*\n  rank 1: evaluate"):
        run_ranks(hangs_on_another_call, 2, tiny_plan("pp=2"), timeout_s=100)


@pytest.mark.pretend_gpu
@pytest.mark.parametrize("within", [False, True])
def test_a_stalled_rank_is_named_before_nccl_gives_up(within):
    with pytest.raises(AutoparError, match=r"rank 0 timed out in step: .* No word from rank 1\."):
        run_ranks(stalls, 2, tiny_plan("dp=2"), within, timeout_s=100)


def slow_on_rank_zero():
    from_rank_zero(int)
    os.environ["AUTOPAR_TIMEOUT_S"] = "1"
    with CollectiveLog() as log:
        return from_rank_zero(lambda: time.sleep(3) or len(log.entries)), len(log.entries)


def test_slow_work_on_rank_zero_outlasts_the_timeout_in_no_collective():
    assert run_ranks(slow_on_rank_zero, 2) == [(0, 2)] * 2  # The result's size and content.


def launched(folder, *environments):
    """`autopar run` as ranks of a launcher's, each with its own variables."""
    import socket

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "model.py").write_text(
        "from tiny_gpt import build_model, compute_loss, example_batch"
    )
    ranks = len(environments)
    job = Job(built(tiny_gpt.build_model), BATCH, tiny_gpt.compute_loss)
    predict(job, preset("h100", ranks), f"dp={ranks}").save(folder / "plan.pkl")
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= process.loopback_environment() | {"PYTHONPATH": str(pretend_gpu.HERE.parent)}
    shared |= {"AUTOPAR_DEVICE": "", "CUDA_VISIBLE_DEVICES": ""}
    line = [sys.executable, "-m", "autopar", "run", "model.py", "--context=plan.pkl", "--steps=1"]
    started = [
        subprocess.Popen(line, cwd=folder, env=os.environ | shared | own | {"RANK": str(rank)},
                         stderr=subprocess.PIPE, text=True)
        for rank, own in enumerate(environments)
    ]  # fmt: skip
    return [(rank.communicate()[1], rank.returncode) for rank in started]


@pytest.mark.slow
def test_a_gpu_plan_runs_on_cpus_under_a_launcher_only_when_asked(tmp_path):
    ((said, status),) = launched(tmp_path, {})
    assert status == 2 and "plan is for GPUs, but" in said and "AUTOPAR_DEVICE=cpu" in said
    ((said, status),) = launched(tmp_path, {"AUTOPAR_DEVICE": "cpu"})
    assert status == 0 and "another graph" not in said


@pytest.mark.pretend_gpu
def test_one_node_without_a_gpu_stops_all_at_once(tmp_path):
    has_gpu = {"CUDA_VISIBLE_DEVICES": "0", "PYTHONPATH": os.environ["PYTHONPATH"]}
    for said, status in launched(tmp_path, has_gpu, {}):
        assert status == 2 and "ranks [1] have no GPU" in said and "Traceback" not in said


def test_bad_devices_are_named(monkeypatch):
    monkeypatch.setenv("AUTOPAR_DEVICE", "tpu")
    with pytest.raises(AutoparError, match="AUTOPAR_DEVICE is 'tpu'"):
        run_ranks(int, 1)


def test_too_few_cores_are_named_and_the_allocator_is_set(monkeypatch):
    monkeypatch.setattr(process, "available_cores", lambda: 1)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", settings := mock.Mock())
    with pytest.warns(UserWarning, match="8 ranks share 1 CPU core.*--cpus-per-task"):
        process._prepare_gpu(8)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:False")
    process._prepare_gpu(1)
    settings.assert_called_once_with("expandable_segments:True")


def groups_after_leaving_a_rank_out():
    device = start_process_group()
    for groups in ([(0, 1)], [(0, 1, 2)]):
        with joined(groups, device) as member:
            assert (member.group is None) == (dist.get_rank() not in groups[0])
    return len(dist.distributed_c10d._world.pg_names)


@pytest.mark.pretend_gpu
def test_calibration_leaves_no_group_behind_on_a_rank_that_sat_out():
    assert run_ranks(groups_after_leaving_a_rank_out, 3, timeout_s=60) == [1, 1, 1]


def fit_with_the_gpu_as_default(context):
    rows = tiny_gpt.build_dataset(12)
    torch.set_default_device("cuda")
    engine = Engine(tiny_gpt.build_model(), tiny_gpt.compute_loss, context=context)
    return engine.fit(rows, 6, shuffle=True, progress=False)["loss"]


@pytest.mark.gpu
def test_the_default_device_may_be_the_gpu():
    job = (tiny_gpt.build_model(), tiny_gpt.example_batch())
    context = hand_plan(*job, "dp=2", {"amp.dtype": "fp16"}, tiny_gpt.compute_loss)
    first, second = run_ranks(fit_with_the_gpu_as_default, 2, context, share_gpus=True)
    assert first == second and len(first) == 2 and all(0 < loss < 10 for loss in first)
