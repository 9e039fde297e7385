"""Good checkpoints, users' files and unbroken runs survive what can happen to a job."""

import itertools
import math
import os
import shutil
import signal

import pytest
import small_models
import torch
import torch.distributed as dist
import torch.nn.functional as F
from exactness import built, hand_plan
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau
from torch.utils.data import TensorDataset

from autopar.engine import Engine
from autopar.errors import AutoparError, CheckFailed
from autopar.runtime.checkpoint.export import load_state_dict, rehearse_export, write_export
from autopar.runtime.checkpoint.folder import begin_save
from autopar.runtime.ranks.agreement import MAX_SAMPLES, checksum
from autopar.runtime.ranks.launch import run_ranks
from autopar.runtime.ranks.termination import Terminated


def build():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def loss_of(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def rows(count=16, seed=0, bad=None):
    x, y = torch.randn(2, count, 4, generator=torch.Generator().manual_seed(seed))
    if bad is not None:
        x[bad] = math.nan
    return TensorDataset(x, y)


def plan(mesh="dp=2", strategy=None):
    return hand_plan(built(build), rows()[:4], mesh, strategy, loss_of)


def started(context, lr=0.1):
    model = built(build)
    return Engine(model, loss_of, torch.optim.SGD(model.parameters(), lr), context)


def fit(engine, dataset, **options):
    return engine.fit(dataset, 4, progress=False, **options)


def assert_same_weights(ours, theirs):
    ours, theirs = ours.full_state_dict(), theirs.full_state_dict()
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def diverges(context, folder):
    engine = started(context)
    with pytest.raises(CheckFailed, match="step 4's loss is nan"):
        fit(engine, rows(32, bad=13), checkpoint=folder, save_every=2)
    with pytest.raises(CheckFailed, match=r"is not finite after step [45].*is intact"):
        engine.save(folder)
    with pytest.raises(CheckFailed, match="is not finite after step 1"):
        fit(started(context, lr=math.inf), rows(), steps=1)
    engine = started(context)
    engine.load(folder)
    assert engine.steps == 2


@pytest.mark.parametrize(
    ("mesh", "stage"), [("dp=2", 0), ("dp=2", 1), ("dp=2", 3), ("tp=2", 0), ("pp=2", 0)]
)
def test_what_is_not_finite_stops_fit_and_replaces_no_checkpoint(mesh, stage, tmp_path):
    run_ranks(diverges, 2, plan(mesh, {"sharding.stage": stage}), tmp_path)
    assert all(weight.isfinite().all() for weight in load_state_dict(tmp_path).values())


def skips(context):
    assert len(fit(started(context), rows(bad=5))["loss"]) == 4
    with pytest.raises(CheckFailed, match="step 65's loss is nan"):
        fit(started(context), rows(bad=slice(None)), steps=99)


def test_fp16_skips_steps_but_not_for_ever():
    run_ranks(skips, 1, plan("dp=1", {"amp.dtype": "fp16"}))


def saves_among_other_files(context, folder):
    engine = started(context)
    engine.save(folder)
    (ours,) = (path for path in folder.glob("step-0-*"))
    shutil.copytree(ours, folder / "step-0-00000000")
    (ours / "notes.txt").write_text("mine")
    engine.save(folder)
    engine.save(folder)
    assert [path.name for path in ours.iterdir()] == ["notes.txt"]


def test_a_save_deletes_only_what_saves_wrote(tmp_path):
    (theirs := tmp_path / "step-5000-20260131").mkdir()
    (theirs / "state.pt").write_text("mine")
    run_ranks(saves_among_other_files, 1, plan("dp=1"), tmp_path)
    assert (theirs / "state.pt").read_text() == "mine" and len(list(tmp_path.glob("step-*"))) == 4
    assert (tmp_path / "step-0-00000000" / "manifest.json").exists()


def test_a_save_clears_the_empty_folders_that_a_kill_left(tmp_path):
    for step in (1, 2):
        (tmp_path / f"step-{step}-0123abcd").mkdir()
    (tmp_path / "step-2-0123abcd" / ".autopar").touch()
    (tmp_path / "step-5000-20260131").mkdir()
    name = begin_save(tmp_path, 3)
    assert {entry.name for entry in tmp_path.iterdir()} == {name, "step-5000-20260131"}


def test_an_export_replaces_only_exports(tmp_path):
    model = built(small_models.llama)
    (tmp_path / "model_best.safetensors").write_text("mine")
    for _ in range(2):
        rehearse_export(model, tmp_path)
        write_export(model, model.state_dict(), tmp_path)
        nn.init.normal_(model.lm_head.weight)
    assert (tmp_path / "model_best.safetensors").read_text() == "mine"
    for name, place in {
        "model.safetensors": "",
        "config.json": "",
        "model-00001-of-00002.safetensors": "",
        "weights.pt": "weights.pt",
    }.items():
        (tmp_path / name).write_text("mine")
        with pytest.raises(AutoparError, match=f"would displace .*{name}"):
            rehearse_export(model, tmp_path / place)
        with pytest.raises(AutoparError, match=f"{name}.*The new export is in") as refusal:
            write_export(model, model.state_dict(), tmp_path / place)
        assert (tmp_path / name).read_text() == "mine"
        assert os.listdir(str(refusal.value).split()[-1].removesuffix("."))
        (tmp_path / name).unlink()


class Unsaveable:
    def step(self):
        pass

    def state_dict(self):
        return {"schedule": self.step}


def fails_early(context, folder):
    (folder / "theirs").mkdir(exist_ok=True)
    (folder / "theirs" / ".metadata").write_text("mine")
    ragged = [rows()[0]] * 4 + [(torch.ones(5), torch.ones(4))]
    for options, message in (
        ({"checkpoint": folder / "new", "scheduler": Unsaveable()}, "would run code"),
        ({"checkpoint": folder / "theirs"}, "damaged"),
        ({"checkpoint": folder / "theirs" / ".metadata" / "x"}, "not a writable folder"),
        ({"eval_dataset": []}, "give no batch"),
        ({"eval_dataset": ragged}, "same reduction dim"),
    ):
        engine = started(context)
        with pytest.raises(AutoparError, match=message):
            fit(engine, rows(), **options)
        assert engine.steps == 0


def test_what_would_fail_later_fails_before_the_first_step(tmp_path):
    run_ranks(fails_early, 2, plan(), tmp_path)


class Signals(TensorDataset):
    def __getitem__(self, index):
        if index == 10 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().__getitem__(index)


def is_told_to_end(context, folder):
    engine, unbroken = started(context), started(context)
    with pytest.raises(Terminated) as stop:
        fit(engine, Signals(*rows().tensors), epochs=2, checkpoint=folder)
    assert (stop.value.code, engine.steps) == (143, 3)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    engine = started(context)
    assert len(fit(engine, rows(), epochs=2, checkpoint=folder)["loss"]) == 5
    fit(unbroken, rows(), epochs=2)
    assert_same_weights(engine, unbroken)


@pytest.mark.parametrize(
    "where", ["cpu", pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.slow])]
)
def test_sigterm_on_one_rank_saves_and_ends_all(where, tmp_path):
    run_ranks(is_told_to_end, 2, plan(), tmp_path, share_gpus=True)


def reads_ahead(engine, stop, evaluates):
    loader = engine.dataloader(rows(), 4, shuffle=True)
    batches = itertools.chain.from_iterable(loader for _ in itertools.count())
    for batch, _ in itertools.pairwise(batches):
        if evaluates:
            engine.evaluate(rows()[:4])
        engine.step(batch)
        if engine.steps == stop:
            return engine


def with_plateau(context, **options):
    engine = started(context, lr=1.5)
    scheduler = ReduceLROnPlateau(engine.optimizer, patience=0, threshold=0.5)
    fit(engine, rows(), scheduler=scheduler, eval_dataset=rows(8, 1), **options)
    return engine


def resumes(context, folder):
    for stop, evaluates in ((2, False), (2, True), (4, False)):
        reads_ahead(started(context), stop, evaluates).save(folder / "ahead")
        engine = started(context)
        engine.load(folder / "ahead")
        assert_same_weights(reads_ahead(engine, 7, evaluates), reads_ahead(started(context), 7, 0))
    reads_ahead(started(context), 3, False).save(folder / "ahead")
    engine = started(context)
    engine.load(folder / "ahead")
    with pytest.raises(AutoparError, match="same rows twice"):
        reads_ahead(engine, 7, False)
    unbroken = with_plateau(context, steps=14)
    assert unbroken.optimizer.param_groups[0]["lr"] < 1.5
    for stop in (2, 6, 8):
        options = {"checkpoint": folder / f"plateau {stop}", "save_every": 2}
        with_plateau(context, steps=stop, **options)
        assert_same_weights(with_plateau(context, steps=14, **options), unbroken)


def test_a_resumed_run_equals_the_unbroken_one(tmp_path):
    run_ranks(resumes, 2, plan(strategy={"sharding.stage": 1}), tmp_path)


def resumes_otherwise(context, folder):
    def go_on(dataset, longest, steps, **options):
        engine = started(context)
        options["scheduler"] = CosineAnnealingLR(engine.optimizer, longest)
        return fit(engine, dataset, steps=steps, checkpoint=folder, **options)["step"]

    go_on(rows(), 4, 2)
    with pytest.raises(AutoparError, match="T_max is 8 here, and 4 in the checkpoint"):
        go_on(rows(), 8, 4)
    with pytest.raises(AutoparError, match=r"other data \(16 rows.*this loader \(17 rows"):
        go_on(rows(17), 4, 4)
    assert go_on(rows(17), 4, 3, new_data=True) + go_on(rows(17), 4, 4) == [3, 4]


def test_a_run_that_cannot_go_on_as_it_was_is_refused(tmp_path):
    run_ranks(resumes_otherwise, 1, plan("dp=1"), tmp_path)


def drifts(context):
    engine, rank = started(context), dist.get_rank()
    x, y = rows()[:4]
    for _ in range(5):
        engine.step((x, y))
    with pytest.raises(AutoparError, match="checksum"):
        engine.step((x.roll(rank, 0), y.roll(rank, 0)))
    with pytest.raises(AutoparError, match="checksum"):
        fit(engine, rows(seed=rank))
    with pytest.raises(AutoparError, match=r"data /16/True/0.*\n.*data /16/True/1"):
        fit(engine, rows(), shuffle=True, seed=rank)
    engine.step((x * (1 + 1e-7 * rank), y))
    assert engine.steps == 6


@pytest.mark.parametrize("mesh", ["dp=2", "tp=2", "pp=2"])
def test_ranks_compare_every_batch_and_their_datasets(mesh):
    run_ranks(drifts, 2, plan(mesh))


@pytest.mark.parametrize("shape", [(4, 6), (64, 1000), (16, MAX_SAMPLES // 4)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32, torch.bfloat16])
def test_a_checksum_sees_another_row_and_not_a_last_bit(shape, dtype):
    def gap(a, b):
        return (checksum([a], a.device) - checksum([b], a.device)).abs().max()

    torch.manual_seed(0)
    x = (200 * torch.rand(shape)).to(dtype)
    other = torch.cat([x[:-1], x[:1]])
    assert gap(x, x.T.contiguous().T) == 0 and gap(x, other) > 1 and gap(x, x.flip(0)) > 1
    if dtype == torch.float32:
        assert gap(x, x.nextafter(torch.randn(shape) * 1e3)) <= 1 < gap(x, 1.01 * x)
