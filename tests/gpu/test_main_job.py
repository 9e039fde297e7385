"""Tunes for H100s where there is no GPU, then trains and verifies that plan on GPU ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pretend_gpu
import pytest
import torch

pytestmark = pytest.mark.gpu
EXAMPLES = Path(__file__).parents[2] / "examples"


def autopar(*words, env=None):
    command = [sys.executable, "-m", "autopar", *map(str, words), "--json"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for warning in ("another graph", "CPU", "attention kernel"):
        assert warning not in done.stderr
    return json.loads(done.stdout)


def tune_run_and_verify(model, folder, *pins):
    cluster = f"{min(torch.cuda.device_count(), 2)}xh100"
    laptop = pretend_gpu.without(os.environ) | {"CUDA_VISIBLE_DEVICES": ""}
    flags = ("--cluster", cluster, "--precision=bf16", "--out", folder, *pins)
    if pretend_gpu.is_installed():  # It has no Triton.
        flags += ("--set=compile.enable=false",)
    assert autopar("tune", model, *flags, env=laptop)["best"]["predicted"]["device_type"] == "cuda"
    losses = autopar("run", model, "--context", folder, "--steps=3")["loss"]
    assert len(losses) == 3 and all(0 < loss < 10 for loss in losses)
    assert autopar("verify", model, "--context", folder, "--steps=2")["ok"]


@pytest.mark.slow
def test_a_small_model(tmp_path):
    tune_run_and_verify(EXAMPLES / "gpt.py", tmp_path, "--trials=4")


@pytest.fixture
def pretrained():
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained("openai-community/gpt2")
    except OSError:
        pytest.skip("needs openai-community/gpt2")
    return EXAMPLES / "finetune_gpt2.py"


@pytest.mark.slow
def test_pretrained_gpt2(pretrained, tmp_path):
    tune_run_and_verify(pretrained, tmp_path)
