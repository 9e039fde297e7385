import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from autopar.errors import AutoparError, PlanError
from autopar.runtime.ranks.launch import RankFailed, run_ranks
from autopar.runtime.ranks.process import group_timeout, start_process_group, under_launcher


def add_ranks(start):
    start += dist.get_rank()
    dist.all_reduce(start)
    return dist.get_rank(), start


def surroundings():
    print("hello from a rank")
    return os.environ.get("MARK"), os.getcwd(), sys.path[0], under_launcher()


def rank_one_fails(how, folder):
    (folder / str(os.getpid())).touch()
    dist.barrier()
    if dist.get_rank() == 1:
        if how == "raise":
            raise ValueError("first cause")
        if how == "refuse":
            raise PlanError("wrong plan")
        if how == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
    dist.barrier()


def rank_one_misses_a_collective():
    os.environ["AUTOPAR_TIMEOUT_S"] = "0.5"
    dist.barrier()
    group = dist.new_group(timeout=group_timeout())
    if dist.get_rank() == 1:
        time.sleep(600)
    dist.all_reduce(torch.ones(1), group=group)


def restart_as(backend):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    if backend == "fake":
        dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=64)
    devices = {start_process_group().type, start_process_group().type}
    return devices, dist.get_backend(), dist.get_world_size()


def living(folder):
    def alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    return [path.name for path in folder.iterdir() if path.name.isdigit() and alive(path.name)]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_results_come_back_by_rank_and_tensors_travel_by_value():
    start = torch.ones(2)
    results = run_ranks(add_ranks, 3, start)
    assert [(rank, total.tolist()) for rank, total in results] == [(r, [6, 6]) for r in range(3)]
    assert start.tolist() == [1, 1]


def test_ranks_see_the_parent_as_it_is_now(monkeypatch, tmp_path, capfd):
    run_ranks(surroundings, 1)
    capfd.readouterr()
    monkeypatch.setenv("MARK", "new")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert run_ranks(surroundings, 1) == [("new", str(tmp_path), str(tmp_path), True)]
    assert "hello from a rank" in capfd.readouterr().out
    assert not under_launcher()


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("raise", RankFailed, "rank 1 failed: ValueError: first cause(?s:.*)rank_one_fails"),
        ("refuse", PlanError, "^wrong plan"),
        ("die", RankFailed, "rank 1 was killed by signal 9"),
    ],
)
def test_the_first_cause_is_raised_and_no_rank_is_left(how, kind, message, tmp_path):
    with pytest.raises(kind, match=message):
        run_ranks(rank_one_fails, 3, how, tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    assert living(tmp_path) == []


def test_a_stalled_rank_is_named_with_its_stack(tmp_path):
    with pytest.raises(RankFailed, match=r"rank 1 stalled(?s:.*)rank_one_fails") as caught:
        run_ranks(rank_one_fails, 2, "stall", tmp_path, timeout_s=3)
    assert caught.value.rank == 1
    assert living(tmp_path) == []


def test_a_collective_that_times_out_blames_the_absent_rank():
    with pytest.raises(RankFailed, match="rank 1 stalled: rank 0 gave up"):
        run_ranks(rank_one_misses_a_collective, 2)


@pytest.mark.parametrize(("backend", "world_size"), [("fake", 64), ("gloo", 1)])
def test_a_running_group_is_kept_and_no_launcher_means_one_rank(backend, world_size):
    assert run_ranks(restart_as, 1, backend) == [({"cpu"}, backend, world_size)]


def test_a_function_that_travels_by_value_may_name_torchs_special_modules():
    aten = torch.ops.aten

    def work():
        is_set = torch.compiler.config.job_id is not None or not torch.backends.mkldnn.enabled
        return aten.neg(torch.ops.aten.abs(torch.ones(()))).item(), is_set

    assert run_ranks(work, 1) == [(-1, False)]


def test_bad_input_is_named(monkeypatch):
    with pytest.raises(AutoparError, match=r"cannot send the work.*lock"):
        run_ranks(id, 1, threading.Lock())
    monkeypatch.setenv("AUTOPAR_TIMEOUT_S", "soon")
    with pytest.raises(AutoparError, match="AUTOPAR_TIMEOUT_S is 'soon'"):
        run_ranks(surroundings, 1)


@pytest.mark.parametrize(
    "stop", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_ranks_end_with_a_parent_script_that_has_no_main_guard(stop, tmp_path):
    (tmp_path / "work.py").write_text(
        "import os, time\ndef idle():\n    open(str(os.getpid()), 'w')\n    time.sleep(600)\n"
    )
    (tmp_path / "script.py").write_text(
        "import signal, work\nfrom autopar.runtime.ranks.launch import run_ranks\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\nrun_ranks(work.idle, 2)\n"
    )
    parent = subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path)
    try:
        assert wait_until(lambda: len(living(tmp_path)) == 2)
        parent.send_signal(stop)
        assert wait_until(lambda: not living(tmp_path))
    finally:
        parent.kill()
        parent.wait()


def test_a_job_survives_a_torchrun_restart_and_exits_cleanly(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, torch, torch.distributed as dist\n"
        "from autopar.runtime.ranks.process import start_process_group\n"
        "total = torch.ones(1, device=start_process_group())\n"
        "dist.all_reduce(total)\n"
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n"
        "    os._exit(3)\n"
        "open(f'rank{dist.get_rank()}', 'w').write(str(total.item()))\n"
    )
    flags = "--nproc-per-node 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, "-m", "torch.distributed.run", *flags.split()]
    command += ["--local-addr", "127.0.0.1", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert [(tmp_path / f"rank{rank}").read_text() for rank in range(2)] == ["2.0", "2.0"]
