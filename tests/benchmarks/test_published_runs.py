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
# The recent tables' further columns.
RECENT = ROW | {
    **dict(source="nvidia_dgxc", model_name="Some-1B", gpu="GB200", gpus_per_node=4),
    **dict(cp=1, cp_type="", ep=1, etp="", head_dim=128, experts="", top_k="", moe_ffn_hidden=""),
    **dict(shared_ffn_hidden="", dense_layers="", sliding_window=""),
    **dict(q_lora_rank="", kv_lora_rank="", qk_rope_dim="", tokens_per_s_gpu=7, tflops_per_gpu=7),
}


@pytest.fixture(scope="module")
def scripts() -> Iterator[tuple[ModuleType, ModuleType]]:
    with mock.patch.dict(os.environ):
        yield importlib.import_module("published_runs"), importlib.import_module("published_scores")


def write(path: Path, rows: list[dict]) -> Path:
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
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


def test_recent_outcomes_are_not_read(scripts, tmp_path):
    tags = "reserved_gib=7; simumax_predicts_ms=7; peak_gb=7; tflops_do_not_match_shape=7; w/ MTP"
    (layout,) = scripts[0].read_layouts(write(tmp_path / "runs.csv", [RECENT | {"note": tags}]))
    assert "7" not in layout.values() and "7" not in layout["note"] and "MTP" in layout["note"]


def test_a_model_is_in_one_half_and_a_lone_one_is_scored(scripts):
    names = [("a", "C"), ("a", "A"), ("a", "B"), ("a", "B cut short"), ("b", "A"), ("c", "")]
    halves = scripts[1].halves([{"source": s, "model_name": name} for s, name in names])
    assert halves == ["development"] * 2 + ["scored"] * 3 + [""]


def test_a_pick_is_the_fastest_beyond_doubt(scripts):
    def run(risky, predicted_s, measured_s):
        return scripts[1].Run("s", True, risky, predicted_s, 1.0, measured_s, None)

    safe = [run(False, seconds, seconds) for seconds in (2, 3, 4, 5, 6)]
    assert scripts[1].pick_scores([run(True, 1, None), *safe])["picks_out_of_memory"] == 0
    assert scripts[1].pick_scores([run(False, 1, None), *safe])["picks_out_of_memory"] == 1
    assert scripts[1].pick_scores([run(True, 1, 1), *safe])["pick_over_best"] == 2


@pytest.mark.slow
def test_recent_rows_get_their_own_precision_experts_and_mesh(scripts, tmp_path):
    wide = RECENT | dict(hidden=8192, ffn_hidden=32768, heads=64, kv_heads=8, vocab=1024)
    mixture = dict(experts=8, top_k=2, moe_ffn_hidden=16384, ep=4, etp=1)
    latent = dict(kv_heads=64, q_lora_rank=512, kv_lora_rank=256, qk_rope_dim=64)
    changes = {
        "plain": {},
        "fp8": {"precision": "fp8"},
        "context": {"cp": 2, "gpus": 16},
        "mixture": mixture | latent,
        "4-bit": {"precision": "nvfp4"},
    }
    runs = write(tmp_path / "runs.csv", [wide | c | {"id": name} for name, c in changes.items()])
    rows, scores = predict_and_score(scripts, runs, tmp_path)
    seconds = {name: float(row["step_time_s"] or "nan") for name, row in rows.items()}
    assert 0.5 < seconds["fp8"] / seconds["plain"] < 0.8
    assert 0.5 < seconds["context"] / seconds["plain"] < 0.65
    assert 0.9 < seconds["mixture"] / seconds["plain"] < 1.4  # Each token meets as many weights.
    assert [scores["nvidia_dgxc, scored"][name] for name in ("rows", "predicted")] == [5, 4]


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
