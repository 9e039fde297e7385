import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_gpt
import torch
from exactness import hand_plan
from routed_models import Routed, routed_to

import autopar
from autopar.cli.main import main

MODEL = tiny_gpt.__file__
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def save_plan(mesh, name="plan.pkl"):
    model, batch = tiny_gpt.build_model(), tiny_gpt.example_batch()
    hand_plan(model, batch, mesh, None, tiny_gpt.compute_loss).save(name)


def command(capfd, line, status=0):
    assert main([*line.split(), "--json"]) == status
    return json.loads(capfd.readouterr().out)


def test_run_trains_resumes_under_another_plan_and_exports(capfd, monkeypatch):
    save_plan("dp=2"), save_plan("tp=2", "other.json")
    unbroken = command(capfd, f"run {MODEL} --context plan.pkl --epochs 3")["loss"]
    assert len(unbroken) == 12 and unbroken[-1] < 0.8 * unbroken[0]
    command(capfd, f"run {MODEL} --context plan.pkl --steps 5 --checkpoint first")
    monkeypatch.setenv("AUTOPAR_DIST_CONTEXT", "other.json")
    flags = "--epochs 3 --resume first --checkpoint second --export weights.pt"
    resumed = command(capfd, f"run {MODEL} {flags}")
    assert resumed["resumed_at"] == 5 and resumed["loss"] == pytest.approx(unbroken[5:], 1e-4)
    torch.testing.assert_close(torch.load("weights.pt"), autopar.load_state_dict("second"))


def test_without_a_dataset_it_repeats_the_example(capfd):
    Path("model.py").write_text(
        "import torch\n"
        "from tiny_gpt import build_model, compute_loss, example_batch\n"
        "def build_scheduler(optimizer):\n"
        "    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step < 2))\n"
    )
    save_plan("")
    losses = command(capfd, "run model.py --context plan.pkl")["loss"]
    assert len(losses) == 10 and losses[0] > losses[1] > losses[2] == losses[-1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"run {MODEL}", "no plan was given"),
        (f"run {MODEL} --context missing.pkl", "cannot read missing.pkl"),
        (f"run {ROOT}/examples/gpt.py --context plan.pkl", "made for another model"),
        (f"verify {ROOT}/examples/gpt.py --context plan.pkl", "made for another model"),
        (f"run {MODEL} --context plan.pkl", "is for 4096 devices"),
        (f"run {MODEL} --context plan.pkl --save-every 2", "Give --checkpoint"),
        (f"run {MODEL} --context plan.pkl --resume nowhere", "no checkpoint in nowhere"),
    ],
)
def test_bad_input_is_refused_before_ranks_start(capfd, line, message):
    save_plan("dp=4096")
    assert message in command(capfd, line, status=2)["error"]


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("def build_scheduler(optimizer, steps): ...", "Define it as build_scheduler(optimizer)"),
        ("build_scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau", "autopar run has none"),
        ("def build_dataset(): return torch.utils.data.DataLoader([1])", "Return its dataset"),
    ],
)
def test_mistakes_in_the_model_file_are_told_in_its_terms(capfd, definition, message):
    imports = "import torch\nfrom tiny_gpt import build_model, compute_loss, example_batch\n"
    Path("model.py").write_text(imports + definition)
    save_plan("")
    assert message in command(capfd, "run model.py --context plan.pkl", status=2)["error"]


def test_it_says_when_it_has_no_gpu_or_no_dataset(capfd):
    Path("model.py").write_text("from tiny_gpt import build_model, compute_loss, example_batch")
    command(capfd, "predict model.py --cluster 1xh100 --out plan.pkl")
    assert main(["run", "model.py", "--context", "plan.pkl", "--steps", "1"]) == 0
    out, err = capfd.readouterr()
    assert "this plan is for 1xh100, but there is no GPU here" in err
    assert "has no build_dataset()" in err and "Trained step 1: loss" in out


def test_launching_imports_no_search_library():
    code = (
        "import sys, autopar, autopar.cli.run, autopar.cli.verify\n"
        "import autopar.runtime.checkpoint.state\n"
        "autopar.Engine, autopar.parallelize, autopar.DistContext\n"
        "assert not {'optuna', 'scipy', 'plotly', 'pydantic'} & sys.modules.keys()\n"
        "assert all(getattr(autopar, name) for name in autopar.__all__)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


EXACT_UNDER_TORCHRUN = """
import sys
import small_models
from exactness import check_plans
from autopar.runtime.ranks.process import start_process_group

start_process_group()
along_sequence = {"mp_optimization.sequence_parallel": True}
two = [("dp=2", None, None), ("tp=2", None, None), ("tp=2", along_sequence, None)]
for build in (small_models.llama, small_models.gpt2):
    plans = two if sys.argv[1] == "2" else [("dp=2,tp=2", None, None)]
    check_plans(build, small_models.three_steps(), plans)
print("all match")
"""


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["2", "4"])
def test_llama_and_gpt2_match_one_process_under_torchrun(ranks):
    Path("job.py").write_text(EXACT_UNDER_TORCHRUN)
    flags = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {ranks} job.py {ranks}"
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *flags.split()],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests/support")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and done.stdout.count("all match") == int(ranks), done.stderr


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_pretrained_distilgpt2_is_tuned_and_learns_real_text(capfd, monkeypatch):
    from transformers import AutoModelForCausalLM

    try:
        plain = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("needs distilbert/distilgpt2")
    monkeypatch.setenv("GPT2_MODEL", "distilbert/distilgpt2")
    model = ROOT / "examples" / "finetune_gpt2.py"
    command(capfd, f"tune {model} --devices 2 --out plan")
    run = command(capfd, f"run {model} --context plan --steps 24 --export weights.pt")
    unseen = torch.utils.data.default_collate(autopar.Job.from_file(model).build_dataset()[40::200])
    with torch.no_grad():
        before = float(plain(**unseen).loss)
        plain.load_state_dict(torch.load("weights.pt"))
        after = float(plain(**unseen).loss)
    print(f"{run['mesh']}: losses {run['loss']}; on unseen text {before:.3f}, then {after:.3f}")
    assert after < before - 0.1 and sum(run["loss"][-3:]) < sum(run["loss"][:3])


def test_a_loss_that_is_not_finite_gives_status_1_and_keeps_the_checkpoint(capfd):
    Path("model.py").write_text(
        "from tiny_gpt import *\nimport tiny_gpt\n"
        "def compute_loss(model, batch):\n"
        "    return tiny_gpt.compute_loss(model, batch) / (batch['ids'][0, 0] != 12)\n"
    )
    save_plan("dp=2")
    line = "run model.py --context plan.pkl --checkpoint ckpt --save-every 1 --no-shuffle"
    assert "is inf" in command(capfd, line, status=1)["error"]
    assert all(weight.isfinite().all() for weight in autopar.load_state_dict("ckpt").values())


@pytest.mark.parametrize(
    ("launcher", "to_all"),
    [
        ((), True),
        pytest.param((), False, marks=pytest.mark.slow),
        pytest.param(
            ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"),
            False,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_sigterm_saves_and_then_ends(launcher, to_all):
    save_plan("dp=2")
    flags = ["--context=plan.pkl", "--checkpoint=ckpt", "--steps=1000000", "--workers=1"]
    words = [sys.executable, *launcher, "-m", "autopar", "run", MODEL, *flags]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as job:
        assert any(line.startswith("step 1/") for line in job.stderr)
        (os.killpg if to_all else os.kill)(job.pid, signal.SIGTERM)
        rest = job.stderr.read()
    assert "SIGTERM: saved step" in rest and autopar.has_checkpoint("ckpt"), rest
    assert launcher or (job.returncode == 143 and "Traceback" not in rest), rest


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("tune MODEL --cluster 2xh100 --out .", "summary.json"),
        ("tune MODEL --cluster 2xh100 --out .", "report.html"),
        ("tune MODEL --cluster 2xh100 --out .", "pareto/11.pkl"),
        ("predict MODEL --cluster 1xh100 --out mine.pkl", "mine.pkl"),
        ("inspect plan.pkl --export mine.json", "mine.json"),
        ("calibrate --out mine.json", "mine.json"),
        ("run MODEL --context plan.pkl --export mine.pt", "mine.pt"),
    ],
)
def test_no_command_overwrites_a_users_file(line, name, capfd):
    save_plan("dp=1")
    Path("pareto").mkdir()
    Path(name).write_text(mine := '{"format": 1, "base": "h100"}')
    assert name in command(capfd, line.replace("MODEL", MODEL), status=2)["error"]
    assert Path(name).read_text() == mine


def test_run_reports_the_imbalance_of_experts(capfd):
    Path("model.py").write_text(
        "from routed_models import Routed, routed_to\n"
        "build_model = Routed\n"
        "def example_batch(): return routed_to([(0, 1), (0, 1), (0, 1), (2, 3)])\n"
    )
    hand_plan(Routed(), routed_to([(0, 1)]), "ep=2").save("plan.pkl")
    assert main(["run", "model.py", "--context", "plan.pkl", "--steps", "2"]) == 0
    assert "the busiest rank had 1.50× an even load" in capfd.readouterr().out
