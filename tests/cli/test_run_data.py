"""A model file's own dataset under `autopar run`: in workers, and with bad rows."""

import contextlib
import json
from pathlib import Path

import pytest
import tiny_gpt
from exactness import hand_plan

from autopar.cli.main import main

MODEL = """
import multiprocessing, torch, tiny_gpt
from tiny_gpt import build_model, compute_loss, example_batch
ORDER = torch.randperm(tiny_gpt.VOCABULARY)
class Rows:
    def __init__(self):
        self.rows = tiny_gpt.build_dataset()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, at):
        row = self.rows[at] | {{"ids": ORDER[self.rows[at]["ids"]]}}
        if at == 7:
            {at_row_seven}
        return row

class Stream(Rows, torch.utils.data.IterableDataset):
    def __iter__(self):
        return (self[at] for at in range(len(self)))

def build_dataset():
    {setup}
    return {kind}()
"""
START = "multiprocessing.set_start_method({!r}, force=True)"


@pytest.fixture
def run(monkeypatch, tmp_path, capfd):
    monkeypatch.chdir(tmp_path)
    model, batch = tiny_gpt.build_model(), tiny_gpt.example_batch()
    hand_plan(model, batch, "dp=2", None, tiny_gpt.compute_loss).save("plan.pkl")

    def run(workers, kind="Rows", setup="pass", at_row_seven="pass", flags=""):
        source = MODEL.format(kind=kind, setup=setup, at_row_seven=at_row_seven)
        Path("model.py").write_text(source)
        line = f"run model.py --context plan.pkl --steps 3 --no-shuffle --workers {workers} --json"
        status, said = main([*line.split(), *flags.split()]), capfd.readouterr()
        return status, json.loads(said.out), said.err

    return run


@pytest.mark.parametrize(
    ("kind", "setup"),
    [
        ("Rows", "pass"),
        ("Stream", "pass"),
        ("Rows", START.format("spawn")),
        pytest.param("Stream", START.format("forkserver"), marks=pytest.mark.slow),
    ],
)
def test_workers_read_the_files_own_class(run, kind, setup):
    status, found, said = run(1, kind, setup)
    assert status == 0, said
    assert found["loss"] == run(0, kind)[1]["loss"]


@pytest.mark.parametrize(
    ("workers", "kind", "at_row_seven", "causes"),
    [
        (0, "Rows", "row['labels'] += 999", ["step 2 failed", "a label is out of range"]),
        (0, "Rows", "open('lost.txt')", ["step 2 failed", "FileNotFound", "model.py:15"]),
        (0, "Rows", "next(iter(()))", ["step 2 failed", "StopIteration", "model.py:15"]),
        (1, "Rows", "open('lost.txt')", ["a worker failed", "FileNotFound", "model.py:15"]),
        (1, "Stream", "open('lost.txt')", ["a worker failed", "FileNotFound", "model.py:15"]),
        (1, "Rows", "row['ids'] = row['ids'][1:]", ["cannot stack", "Give a collate_fn"]),
    ],
)
def test_a_bad_row_is_named_without_a_traceback(run, workers, kind, at_row_seven, causes):
    status, found, said = run(workers, kind, at_row_seven=at_row_seven)
    assert status and all(cause in found["error"] for cause in causes), said
    assert "Traceback" not in said


def test_what_a_worker_cannot_send_is_named(run):
    status, found, _ = run(1, "Stream", at_row_seven="row['note'] = lambda: 0")
    assert status == 1 and "a worker failed" in found["error"] and "lambda" in found["error"]


def test_a_streams_state_is_tried_before_the_first_step(run):
    setup = "Stream.load_state_dict, Stream.state_dict = print, lambda self: {'at': Rows()}"
    status, found, said = run(0, "Stream", setup, flags="--checkpoint ckpt")
    assert status and "stream states" in found["error"] and "step 1/" not in said


def test_a_file_that_changes_the_folder_finds_its_data_and_moves_no_output(run):
    def command(line):
        with contextlib.chdir(Path.cwd()):
            assert main(line.split()) == 0

    Path("job").mkdir(), Path("job/rows.txt").touch()
    source = MODEL.format(kind="Rows", setup="open('rows.txt')", at_row_seven="open('rows.txt')")
    loss = "compute_loss = lambda *x: tiny_gpt.compute_loss(*x) + len(open('rows.txt').read())"
    Path("job/moving.py").write_text(f"{source}{loss}\nimport os\nos.chdir('job')\n")
    command("tune job/moving.py --cluster 1xh100")
    command("verify job/moving.py --context plan.pkl --steps 1")
    command("run job/moving.py --context plan.pkl --checkpoint ckpt --export out.pt")
    late = "import os; os.chdir(os.path.dirname(__file__))"
    Path("job/late.py").write_text(MODEL.format(kind="Rows", setup=late, at_row_seven="pass"))
    command("run job/late.py --context plan.pkl --checkpoint late")
    assert all(Path(name).exists() for name in ("results/moving", "ckpt", "out.pt", "late"))


def test_the_traceback_is_there_when_asked_for(run, monkeypatch):
    monkeypatch.setenv("AUTOPAR_TRACEBACK", "1")
    assert ", in __getitem__" in run(0, at_row_seven="open('lost.txt')")[2]
