"""Calls commands in this process, on a small model file."""

import contextlib
import io
import json
from pathlib import Path
from typing import Any, NamedTuple

from autopar.cli.main import main

RESULTS_V1 = Path(__file__).parents[1] / "fixtures" / "results_v1"

# Planning allocates no weight, so the model is wide enough for its plans to differ.
MODEL = """\
import torch
from torch import nn

WIDTH, LAYERS = 4096, "layers"
print("the model file talks")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module(LAYERS, nn.ModuleList(Block() for _ in range(4)))

    def forward(self, x):
        for layer in getattr(self, LAYERS):
            x = layer(x)
        return x.square().mean()


def build_model():
    return Net()


def example_batch():
    return torch.randn(8192, WIDTH)
"""


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def document(self) -> Any:
        return json.loads(self.out)


def autopar(*words: Any) -> Outcome:
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, out.getvalue(), err.getvalue())


def write_model(path: Path, *edits: tuple[str, str]) -> Path:
    text = MODEL
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)
    return path


def contents(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(outcome: Outcome, *phrases: str, status: int = 2) -> None:
    assert outcome.status == status, outcome
    assert "error: " in outcome.err and "Traceback" not in outcome.err
    for phrase in phrases:
        assert phrase in outcome.err
