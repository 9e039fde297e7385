import csv
import importlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

PUBLISHED = Path(__file__).resolve().parents[3] / "shared" / "data" / "runs"
ROW = {
    **dict(id="plain", sweep="s", source="new", layers=4, hidden=1024, ffn_hidden=2816, heads=8),
    **dict(kv_heads=2, vocab=32000, seq_len=2048, tied_embeddings="false", gated_mlp="true"),
    **dict(gpu="A100-SXM-80GB", gpus=8, gpus_per_node=8, interconnect="", dp=2, tp=2, pp=2),
    **dict(virtual_stages=1, zero=1, sequence_parallel="true", recompute="none"),
    **dict(flash_attention="true", precision="bf16", micro_batch=8, global_batch=64),
    **dict(status="ok", step_time_s=0.25, peak_memory_gib=9, note="tok_s=524288; eager"),
}


@pytest.fixture(scope="module")
def scripts() -> Iterator[tuple[ModuleType, ModuleType]]:
    with mock.patch.dict(os.environ):
        yield importlib.import_module("published_runs"), importlib.import_module("published_scores")


def write(path: Path, rows: list[dict]) -> Path:
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(ROW))
        writer.writeheader()
        writer.writerows(rows)
    return path


def predict_and_score(scripts, runs: Path, folder: Path) -> tuple[dict, dict]:
    predictions, report, plot = (folder / name for name in ("p.csv", "s.json", "p.svg"))
    commands = [runs, "--out", predictions], [predictions, runs, "--out", report, "--plot", plot]
    for script, command in zip(scripts, commands):
        with mock.patch.object(sys, "argv", ["script", *map(str, command)]):
            script.main()
    rows = {row["id"]: row for row in scripts[1].read(predictions)}
    return rows, json.loads(report.read_text())["sources"]


def test_outcomes_are_not_read(scripts, tmp_path):
    (layout,) = scripts[0].read_layouts(write(tmp_path / "runs.csv", [ROW]))
    assert not {"status", "step_time_s", "peak_memory_gib"} & layout.keys()
    assert "524288" not in layout["note"] and "eager" in layout["note"]


def test_each_row_gets_its_own_layout_or_no_prediction(scripts, tmp_path):
    changes = {
        "plain": {},
        "recomputed": {"recompute": "full"},
        "longer": {"global_batch": 640},
        "huge": {"global_batch": 4096, "micro_batch": 1024, "status": "oom"},
        "too deep": {"pp": 32, "gpus": 128},
        "unknown": {"gpu": "abacus"},
    }
    runs = write(tmp_path / "runs.csv", [ROW | c | {"id": name} for name, c in changes.items()])
    rows, scores = predict_and_score(scripts, runs, tmp_path)
    seconds = {name: float(row["step_time_s"] or "nan") for name, row in rows.items()}
    assert seconds["plain"] < seconds["recomputed"] < 1.4 * seconds["plain"]
    assert 7 < seconds["longer"] / seconds["plain"] < 10
    assert [rows[name]["fits"] for name in changes] == ["true"] * 3 + ["false", "", ""]
    assert scores["new"]["predicted"] == 4 and scores["new"]["fit_predicted_right"] == 1


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published runs are not in the repository")
def test_megatron_on_a100(scripts, tmp_path):
    runs = PUBLISHED / "megatron_a100.csv"
    assert predict_and_score(scripts, runs, tmp_path)[1]["megatron_a100"]["mean_error"] < 0.06


def test_two_published_step_times(scripts, tmp_path):
    """The 22B model of Korthikanti et al., arXiv 2205.05198, tables 3 and 5."""
    model = dict(layers=48, hidden=6144, ffn_hidden=24576, heads=64, kv_heads=64, vocab=51200)
    model |= dict(tied_embeddings="true", gated_mlp="false", flash_attention="false", note="")
    run = ROW | model | dict(dp=1, tp=8, pp=1, zero=0, precision="fp16", micro_batch=4)
    run |= dict(source="megatron_a100", global_batch=4, peak_memory_gib="")
    rows = [
        run | dict(id="full", recompute="full", sequence_parallel="false", step_time_s=1.42),
        run | dict(id="selective", recompute="selective", step_time_s=1.10),
    ]
    predicted = predict_and_score(scripts, write(tmp_path / "runs.csv", rows), tmp_path)[0]
    for row in rows:
        assert float(predicted[row["id"]]["step_time_s"]) == pytest.approx(row["step_time_s"], 0.1)
