"""Saves that let training go on, and exports that hold one shard at a time."""

import json
import subprocess
import sys
import threading
from unittest import mock

import pytest
import small_models
import tiny_gpt
import torch
import torch.distributed as dist
from exactness import assert_tensors_match, built, hand_plan
from safetensors.torch import load_file
from torch import nn

import autopar
from autopar.runtime.checkpoint import export, storage
from autopar.runtime.ranks.launch import run_ranks

BATCH, SHARDED = tiny_gpt.example_batch(), {"sharding.stage": 3}


def saving(folder):
    model = built(tiny_gpt.build_model)
    context = hand_plan(model, BATCH, {"dp": 2}, SHARDED, tiny_gpt.compute_loss)
    engine = autopar.Engine(model, tiny_gpt.compute_loss, tiny_gpt.build_optimizer(model), context)
    engine.step(BATCH)
    gate, write = threading.Event(), storage.write_boxes
    with mock.patch.object(storage, "write_boxes", lambda *a: (gate.wait(), write(*a))[1]):
        future = engine.save(folder, extra={"note": 1}, wait=False)
        later = [engine.step(BATCH).item() for _ in range(2)]
        assert not future.done() and not autopar.has_checkpoint(folder)
        engine.agree("looked")
        gate.set()
        assert engine.load(folder) == {"note": 1} and future.done()
    assert engine.steps == 1 and [engine.step(BATCH).item() for _ in range(2)] == later
    with mock.patch("os.fsync", side_effect=OSError(28, "No space") if dist.get_rank() else None):
        assert "No space" in str(engine.save(folder, wait=False).exception())
    with pytest.raises(autopar.AutoparError, match="last checkpoint there is intact"):
        engine.save(folder)
    engine.load(folder)
    assert engine.steps == 1 and len([*folder.glob("step-*")]) == 1


def test_a_save_holds_the_state_of_its_call_and_reports_its_failure(tmp_path):
    run_ranks(saving, 2, tmp_path)


LEAVES_AT_ONCE = """
import os, sys, time, torch, autopar
engine = autopar.Engine(torch.nn.Linear(2, 2), lambda model, x: model(x).sum())
engine.step(torch.ones(1, 2))
os.fsync = lambda _: time.sleep(0.1)
engine.save(sys.argv[1], wait=False).result()
engine.step(torch.ones(1, 2))
engine.save(sys.argv[1], wait=False)
"""
FAILS = "def full(_): time.sleep(0.1); raise OSError(28, 'No space')\nos.fsync = full\n"


@pytest.mark.parametrize("fails", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_exit_waits_for_a_save(tmp_path, fails):
    first, last = LEAVES_AT_ONCE.strip().rsplit("\n", 1)
    script = f"{first}\n{FAILS * fails}{last}"
    ended = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (ended.returncode, "No space" in ended.stderr) == (fails, fails), ended.stderr
    assert storage.Reader(tmp_path).state["steps"] == 2 - fails


class SavesItself(nn.Sequential):
    """As a model of diffusers does, it asks for its own state."""

    def save_pretrained(self, folder, **_):
        torch.save(self.state_dict(), folder / "weights.bin")


def exporting(folder):
    def exported(serial, batch, loss):
        context, place = (
            hand_plan(serial, batch, {"dp": 2}, SHARDED, loss),
            folder / type(serial).__name__,
        )
        expected = {name: held.clone() for name, held in serial.state_dict().items()}
        with mock.patch.object(export, "_LEAST_SHARD_BYTES", 1000):
            autopar.Engine(serial, loss, context=context).export(place)
        return place, expected

    for build in (small_models.llama, small_models.mixtral):
        model = built(build)
        place, expected = exported(model, small_models.tokens(), None)
        assert len([*place.glob("model-*.safetensors")]) > 2
        assert_tensors_match(type(model).from_pretrained(place).state_dict(), expected, 0)
    place, expected = exported(built(tiny_gpt.build_model), BATCH, tiny_gpt.compute_loss)
    files = json.loads((place / "model.safetensors.index.json").read_text())["weight_map"]
    assert_tensors_match({k: load_file(place / file)[k] for k, file in files.items()}, expected, 0)
    model = built(lambda: SavesItself(nn.Linear(4, 4)))
    place, expected = exported(model, torch.ones(2, 4), lambda model, x: model(x).sum())
    assert_tensors_match(torch.load(place / "weights.bin"), expected, 0)


def test_an_export_in_shards_loads_whole(tmp_path):
    run_ranks(exporting, 2, tmp_path)
