"""The default winner fits even if all that is in doubt comes about."""

import functools
import json
from dataclasses import replace

import pytest
from planning_jobs import mlp

import autopar
from autopar.costmodel.presets import preset
from autopar.errors import CheckFailed
from autopar.planner.predict import predict
from autopar.planner.report.explain import explain
from autopar.planner.report.phrases import front_rows

JOB = mlp(16, 1024, [4096] * 8)
PINS = {"gradient_merge.micro_batches": 1, "offload.optimizer": False, "offload.activations": False}


def gpu_with(memory_bytes):
    cluster = preset("h100", 1)
    return replace(cluster, device=replace(cluster.device, memory_bytes=memory_bytes))


@functools.cache
def plain():
    return predict(JOB, preset("h100", 1), strategy=PINS).predicted


def just_enough():
    return plain()["peak_memory_bytes"] + plain()["doubt_bytes"] // 2


def test_the_riskier_plan_is_marked_and_does_not_win(tmp_path):
    summary = autopar.tune(JOB, gpu_with(just_enough()), strategy=PINS).save(tmp_path)
    first, best = summary["pareto"][0]["predicted"], summary["best"]["predicted"]
    assert best["peak_memory_bytes"] + best["doubt_bytes"] <= just_enough()
    assert first["step_time_s"] == plain()["step_time_s"] < best["step_time_s"]
    marks = [point["predicted"]["risky"] for point in summary["pareto"]]
    assert marks == [True] + [False] * (len(marks) - 1) and first["fits"]
    assert summary["pareto"][1]["predicted"] == best
    assert [row[-1].startswith("risky") for row in front_rows(summary).body] == marks
    assert any("may run out of memory" in note for note in summary["notes"])
    details = json.loads((tmp_path / "details.json").read_text())
    assert explain(summary, details, {}, {"recompute.mode": "none"})["verdict"] == "risky"
    report = (tmp_path / "report.html").read_text()
    assert "risky: " in report and '"winner":1' in report
    assert (
        json.loads((tmp_path / "summary.json").read_text())["best"]["predicted"]["risky"] is False
    )


def test_a_cap_of_the_users_own_is_taken_at_its_word():
    cap = plain()["peak_memory_bytes"]
    best = autopar.tune(JOB, gpu_with(just_enough()), strategy=PINS, memory=cap).best.predicted
    assert best["step_time_s"] == plain()["step_time_s"] and best["risky"]


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_a_risky_plan_wins_where_no_other_fits(sampler):
    pins = PINS | {"recompute.mode": "none"}
    result = autopar.tune(JOB, gpu_with(just_enough()), strategy=pins, sampler=sampler)
    assert result.best.predicted["risky"] and result.best.predicted["fits"]
    assert any("the winner may run out" in note for note in result.facts["notes"])
    with pytest.raises(CheckFailed, match="no plan fits"):
        autopar.tune(JOB, gpu_with(plain()["peak_memory_bytes"] - 1), strategy=pins)


def test_a_large_temporary_adds_to_the_doubt():
    def share(classes):
        predicted = predict(mlp(16, 1024, [1024] * 8, classes), preset("h100", 1)).predicted
        tensors = predicted["peak_memory_bytes"] - predicted["memory_bytes"]["reserve"]
        return predicted["doubt_bytes"] / tensors

    assert 0.03 < share(1024) < 0.115 and share(1 << 16) == pytest.approx(0.13, abs=1e-3)
