import json
import os
import subprocess
import sys

import pytest
from planning_commands import autopar

from autopar.selftest.collectives import TRIALS

BREAK_ALL_REDUCE = """
import torch.distributed as dist

def all_reduce(tensor, *args, real=dist.all_reduce, **kwargs):
    if dist.get_rank() == 1 and tensor.numel() > 1000:
        {fault}
    return real(tensor, *args, **kwargs)

dist.all_reduce = all_reduce
"""
FEW_LIBRARIES = """
import sys

for name in "optuna scipy transformers rich safetensors ruamel rapidjson plotly".split():
    sys.modules[name] = None
"""
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")


def selftest(*flags, launcher=(), cwd=None, **variables):
    """Its status, its lines for people, and its document."""
    command = [sys.executable, *launcher, "-m", "autopar", "selftest", "--json", *flags]
    env = os.environ | variables
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done.returncode, done.stderr, json.loads(done.stdout)


def at_start_up(source, folder):
    """The variables under which every process first runs `source`."""
    (folder / "sitecustomize.py").write_text(source)
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths), "AUTOPAR_DEVICE": "cpu"}


def failed(document):
    """But for the time, which depends on what else the machine is doing."""
    wrong = [c["name"] for c in document["checks"] if not c["ok"] and not c.get("skipped")]
    return [name for name in wrong if name != "predicted time"]


@pytest.mark.slow
def test_two_cpu_ranks_pass_without_the_planners_libraries(tmp_path):
    status, lines, document = selftest(**at_start_up(FEW_LIBRARIES, tmp_path))
    assert not failed(document), lines
    assert status == (not document["ok"])
    assert (document["device"], document["backend"], document["ranks"]) == ("cpu", "gloo", 2)
    checks = {check["name"]: check for check in document["checks"]}
    assert {"sharding 3", "pipeline zero_bubble", "experts", "fp16 O2", "checkpoint"} < set(checks)
    assert {"offloaded activations", "offloaded optimizer", "packed rows", "ring"} < set(checks)
    assert all(checks[name]["ok"] for name in ("fused loss", "compiled", "fp8", "fp8 experts"))
    assert checks["predicted time"]["measured_s"] > 0 < checks["predicted time"]["predicted_s"]
    assert all(name in lines for name in checks)


@pytest.mark.parametrize(
    ("fault", "launcher", "cause"),
    [
        ("tensor.view(-1)[7] += 1", (), "1 wrong numbers"),
        pytest.param("tensor.view(-1)[7] += 1", TORCHRUN, "1 wrong", marks=pytest.mark.slow),
        pytest.param("__import__('os').abort()", (), "rank 1 was killed", marks=pytest.mark.slow),
        pytest.param("__import__('time').sleep(99)", (), "rank 1 stalled", marks=pytest.mark.slow),
    ],
    ids=["wrong", "wrong under torchrun", "crash", "hang"],
)
def test_a_broken_collective_fails_by_name(fault, launcher, cause, tmp_path):
    variables = at_start_up(BREAK_ALL_REDUCE.format(fault=fault), tmp_path)
    status, lines, document = selftest(launcher=launcher, AUTOPAR_TIMEOUT_S="15", **variables)
    assert (status, document["ok"], failed(document)) == (1, False, ["collective all_reduce"])
    assert "FAILED: collective all_reduce." in lines
    assert cause in next(check["detail"] for check in document["checks"] if not check["ok"])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_other_numbers_of_ranks(ranks):
    _, lines, document = selftest(f"--devices={ranks}")
    assert document["ranks"] == ranks and not failed(document), lines


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    _, lines, document = selftest(launcher=TORCHRUN, cwd=tmp_path, AUTOPAR_DEVICE="cpu")
    assert not failed(document), lines
    assert lines.count("sharding 3") == 1 and not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.pretend_gpu
@pytest.mark.parametrize("gpus", ["0", "0,1"])
def test_on_gpus(gpus):
    _, lines, document = selftest(CUDA_VISIBLE_DEVICES=gpus)
    assert not failed(document), lines
    assert (document["device"], document["backend"]) == ("cuda", "nccl")
    names, shared = [check["name"] for check in document["checks"]], "shared GPU: " * (gpus == "0")
    assert {f"{shared}collective {name}" for name in TRIALS} | {"calibration"} < set(names)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--devices=0", "1 or more"),
        ("--devices=1000", "run it under torchrun"),
        ("--scratch=no/such/folder", "not a folder"),
    ],
)
def test_bad_requests(flag, message):
    outcome = autopar("selftest", flag)
    assert outcome.status == 2 and message in outcome.err
