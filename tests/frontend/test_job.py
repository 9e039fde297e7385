import json
import pickle
import sys

import pytest
import torch
import transformers as tf
from torch import nn

from autopar.errors import AutoparError
from autopar.frontend.hf.prepare import prepare
from autopar.frontend.job import Job, default_loss
from autopar.frontend.lazy.init import is_lazy
from autopar.frontend.user_code import user_line
from autopar.runtime.ranks.launch import run_ranks

MODEL = """\
import os, torch
from job_sizes import WIDTH
SCALE = float(os.environ.get("SCALE", 1))
class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).mean() * SCALE
def build_model():
    return Net(WIDTH, 2)
def example_batch():
    return torch.randn(4, WIDTH)
"""
TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 50}


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(folder, text=MODEL, width=3):
    folder.mkdir(exist_ok=True)
    (folder / "job_sizes.py").write_text(f"WIDTH = {width}\n")
    (folder / "model.py").write_text(text)
    return folder / "model.py"


def loss_and_example(job, model):
    return job.compute_loss(model, job.batch).item(), job.batch


def test_a_model_file_gives_a_lazy_model_and_defaults(tmp_path):
    job = Job.from_file(write(tmp_path))
    assert (job.name, job.source) == ("model", str(tmp_path / "model.py"))
    assert is_lazy(job.model.weight) and not is_lazy(job.batch)
    assert job.optimizer.param_groups[0]["params"][0] is job.model.weight
    assert type(job.optimizer) is torch.optim.AdamW and job.build_dataset() is None
    real = pickle.loads(pickle.dumps(job.build_real_model()))
    assert job.compute_loss(real, job.batch) == real(job.batch)


def test_a_dataset_function_matters_only_when_it_is_called(tmp_path):
    assert Job.from_file(write(tmp_path, MODEL + "def build_dataset(split): ...\n")).name == "model"


def test_optional_functions_are_used(tmp_path):
    text = MODEL + (
        "def compute_loss(model, batch): return model(batch) * 0 + 7\n"
        "def build_optimizer(model): return torch.optim.SGD(model.parameters(), lr=0.25)\n"
        "def build_dataset(): return [1, 2]\n"
    )
    job = Job.from_file(write(tmp_path, text))
    real = job.build_real_model()
    assert job.compute_loss(real, job.batch) == 7
    assert job.build_optimizer(real).defaults["lr"] == 0.25
    assert job.build_dataset() == [1, 2]


def test_a_job_and_its_classes_reach_other_ranks(tmp_path):
    job = Job.from_file(write(tmp_path))
    real = job.build_real_model()
    [(loss, batch)] = run_ranks(loss_and_example, 1, job, real)
    assert loss == pytest.approx(real(job.batch).item()) and torch.equal(batch, job.batch)


def test_a_job_made_of_objects_copies_its_optimizer():
    model = nn.Linear(2, 2)
    groups = [{"params": [model.weight], "lr": 0.5}, {"params": [model.bias]}]
    job = Job(model, torch.ones(2), optimizer=torch.optim.SGD(groups, lr=0.1))
    other = job.build_real_model()
    first, second = job.build_optimizer(other).param_groups
    assert other.weight is not model.weight and torch.equal(other.weight, model.weight)
    assert first["params"][0] is other.weight and (first["lr"], second["lr"]) == (0.5, 0.1)
    assert job.fingerprint_sources() is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import os,", "import absent,", r"No module named 'absent'\n  at .*model.py:1: import"),
        ("def build_model():", "def build_model(:", r"SyntaxError(?s:.*)model.py:7"),
        ("def build_model", "def build_net", r"no build_model\(\).*'build_net'"),
        ("return Net(WIDTH, 2)", "Net(WIDTH, 2)", r"model.py:7: .*Module, not None"),
        ("Net(WIDTH, 2)", "Net(WIDTH, -2)", r"model.py:8: return Net\(WIDTH, -2\)"),
        ("return torch.randn(4, WIDTH)", "raise SystemExit(3)", r"exit\(3\)\n  at .*model.py:10"),
        ("torch.randn(4, WIDTH)", "[1, 2]", "no tensor in it"),
        ("Net(WIDTH, 2)", "torch.nn.ReLU()", "no parameter that requires a gradient"),
    ],
)
def test_faults_in_a_model_file_name_their_place(old, new, message, tmp_path):
    with pytest.raises(AutoparError, match=message):
        Job.from_file(write(tmp_path, MODEL.replace(old, new)))


def test_the_default_loss_wants_a_scalar():
    assert default_loss(lambda a, b: {"loss": a + b}, (torch.tensor(1), torch.tensor(2))) == 3
    with pytest.raises(AutoparError, match=r"shape \(2,\).*compute_loss"):
        default_loss(nn.Linear(2, 2), torch.ones(2))


def test_user_line_gives_the_library_line_and_the_users():
    with pytest.raises(ValueError) as caught:
        tf.LlamaModel(tf.LlamaConfig(**TEXT))(None)
    inner, outer = user_line(caught.value).split("\n  called from ")
    assert "modeling_llama.py" in inner
    assert outer.startswith(__file__) and outer.endswith("(**TEXT))(None)")


def test_the_fingerprint_follows_what_a_capture_depends_on(tmp_path, monkeypatch):
    path = write(tmp_path / "a")
    job = Job.from_file(path)
    seen = [job.fingerprint_sources()]
    assert Job.from_file(path).fingerprint_sources() == seen[0]
    job.model.eval()
    seen.append(job.fingerprint_sources())
    monkeypatch.setenv("SCALE", "2")
    seen.append(Job.from_file(path).fingerprint_sources())
    seen.append(
        Job.from_file(write(path.parent, MODEL.replace("mean", "sum"))).fingerprint_sources()
    )
    assert len(set(seen)) == 4


OWN_BATCH = """
import dataclasses, torch
@dataclasses.dataclass
class Rows:
    x: torch.Tensor
def build_model(): return torch.nn.Linear(2, 2)
def example_batch(): return Rows(torch.ones(2, 2))
"""


def test_files_of_one_name_both_still_pickle(tmp_path):
    jobs = []
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        (folder / "twin.py").write_text(OWN_BATCH)
        jobs.append(Job.from_file(folder / "twin.py"))
    assert type(jobs[1].batch).__module__ == "twin"
    assert all(type(pickle.loads(pickle.dumps(job.batch))) is type(job.batch) for job in jobs)


def test_a_package_keeps_its_name_beside_a_model_file(tmp_path):
    (tmp_path / "namesake").mkdir()
    for name in ("__init__.py", "layers.py"):
        (tmp_path / "namesake" / name).write_text(OWN_BATCH)
    (tmp_path / "namesake.py").write_text("from namesake.layers import *")
    assert Job.from_file(tmp_path / "namesake.py").model.in_features == 2


def test_each_model_file_gets_its_own_neighbours(tmp_path):
    jobs = [Job.from_file(write(tmp_path / str(width), width=width)) for width in (3, 5)]
    assert [job.model.in_features for job in jobs] == [3, 5]


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (TEXT | {"model_type": "llama"}, "LlamaForCausalLM"),
        (TEXT | {"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "BertForMaskedLM"),
        (
            {"model_type": "t5", "d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 50}
            | {"decoder_start_token_id": 0},
            "T5ForConditionalGeneration",
        ),
        (TEXT | {"model_type": "vit", "image_size": 32}, "ViTForImageClassification"),
    ],
)
def test_a_config_alone_makes_a_job_that_trains(config, name, tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(config))
    seq = None if "image_size" in config else 6
    job = Job.from_file(f"hf:{tmp_path / 'tiny.json'}", batch=3, seq=seq)
    assert (job.name, type(job.model).__name__, len(job.batch["labels"])) == ("tiny", name, 3)
    assert all(map(is_lazy, job.model.parameters()))
    assert job.compute_loss(job.build_real_model(), job.batch) > 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "lama"}, "Did you mean 'llama'"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "Write a model.py"),
        ({"model_type": "gpt2", "n_positions": 8}, "only 8 positions"),
        (None, "cannot read .*config.json"),
    ],
)
def test_bad_configs_are_named(config, message, tmp_path):
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(AutoparError, match=message):
        Job.from_file(f"hf:{tmp_path}", seq=16)


def test_prepare_changes_a_wrapped_model_and_restores_it():
    config = tf.MixtralConfig(**TEXT, experts_implementation="eager")
    wrapper = nn.Sequential(tf.MixtralForCausalLM(config))
    with prepare(wrapper):
        assert (config.use_cache, config._experts_implementation) == (False, "grouped_mm")
    assert (config.use_cache, config._experts_implementation) == (True, "eager")


@pytest.mark.parametrize(
    ("typed", "right"),
    [
        ("build_optimizer()", "build_optimizer(model)"),
        ("compute_loss(batch)", "compute_loss(model, batch)"),
        ("build_dataset(split)", "build_dataset()"),
    ],
)
def test_a_function_with_other_arguments_is_shown_its_own(tmp_path, typed, right):
    with pytest.raises(AutoparError) as refusal:
        Job.from_file(write(tmp_path, f"{MODEL}def {typed}: ...\n")).build_dataset()
    assert f"Define it as {right}." in str(refusal.value)
