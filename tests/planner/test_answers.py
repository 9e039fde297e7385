"""Tokens a second, MFU, an expert's layouts beside the winner, and the error to expect."""

import json
import statistics
from pathlib import Path

import pytest
import torch
from planning_jobs import experts, mean_output, mlp, wide_llama
from torch import nn

import autopar
from autopar.costmodel.profiles import load_cluster
from autopar.costmodel.throughput import batch_tokens, model_flops
from autopar.frontend.capture import capture
from autopar.planner.predict import predict
from autopar.planner.report.answers import EXPECTED_ERROR, rival_rows, why_it_wins

RESULTS = Path(__file__).parents[2] / "results"
BF16 = {"amp.dtype": "bf16"}


def decoder_flops(job, tokens, length):
    """Six for each weight that a token meets in a product, and attention over half the pairs."""
    config, weights = job.model.config, 0
    for name, weight in job.model.named_parameters(remove_duplicate=False):
        share = config.num_experts_per_tok / len(weight) if weight.ndim == 3 else 1
        weights += share * weight.numel() * (weight.ndim > 1 and "embed" not in name)
    return 6 * tokens * (weights + config.num_hidden_layers * config.hidden_size * length)


@pytest.mark.parametrize("build", [lambda: wide_llama(4, 256, 2, 64), lambda: experts(4, 256, 2)])
def test_mfu_counts_half_of_causal_attention_and_no_recompute(build):
    job, cluster = build(), load_cluster("2xh100")
    pins = BF16 | {"recompute.mode": "full", "ep_optimization.load_spread": 0}
    predicted = predict(job, cluster, "dp=2", pins).predicted
    device_s = 2 * predicted["step_time_s"]
    assert predicted["tokens_per_s_per_device"] == pytest.approx(1024 / device_s)
    flops = predicted["mfu"] * device_s * 989e12
    assert flops == pytest.approx(decoder_flops(job, 1024, 256), rel=1e-3)


def test_other_products_count_as_they_run_and_images_are_no_tokens():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.Conv2d(8, 4, 1, bias=False))
    model[1].requires_grad_(False)
    graph = capture(model, lambda model, x: model(x).mean(), torch.ones(2, 3, 7, 7))
    assert batch_tokens(graph) is None
    assert model_flops(graph) == {torch.float32: 2 * 2 * 50 * (8 * 27 + 4 * 8)}


def test_the_winner_stands_beside_an_experts_layouts_that_fit():
    job = mlp(16, 2048, [8192] * 4)
    result = autopar.tune(job, "4xh100", strategy=BF16, memory="4GiB", trials=4)
    summary = result.summary()
    fsdp, by_hand = summary["expert_layouts"]
    assert fsdp["mesh"]["dp"] == 4 and fsdp["strategy"]["sharding.stage"] >= 2
    assert by_hand["mesh"]["dp"] < 4 and by_hand["strategy"]["sharding.stage"] <= 1
    for layout, plain in ((fsdp, {"sharding.stage": 3}), (by_hand, {})):
        assert layout["predicted"]["fits"]
        unsearched = predict(job, result.cluster, layout["mesh"], BF16 | plain).predicted
        assert layout["predicted"]["step_time_s"] <= unsearched["step_time_s"]
    every = [summary["best"], *summary["pareto"], fsdp, *result.details["tried"]]
    for predicted in [*(one["predicted"] for one in every), *summary["baselines"].values()]:
        assert predicted["tokens_per_s_per_device"] is None and 0 < predicted["mfu"] < 1
    assert not summary["baselines"]["one_device"]["fits"]
    names = [row[0] for row in rival_rows(summary).body]
    assert names == ["winner", "best FSDP", "best dp × tp × pp"]
    assert summary["why"].startswith("The winner ")


@pytest.mark.parametrize(("stage", "said"), [(0, "on every replica"), (1, "has one owner")])
def test_a_note_says_where_weights_are_stepped_whole(stage, said):
    model = nn.Linear(8, 8, bias=False)
    job = autopar.Job(model, torch.ones(4, 8), mean_output, torch.optim.Muon(model.parameters()))
    pins = {"mesh": {"dp": 2}, "strategy": {"sharding.stage": stage}}
    assert said in " ".join(autopar.tune(job, "2xh100", **pins, trials=1).facts["notes"])


def layout(name, mesh, mode="none", **seconds):
    strategy = autopar.Strategy({"recompute.mode": mode}).to_dict()
    predicted = {"step_time_s": sum(seconds.values()), "time_s": seconds}
    return {"name": name, "mesh": mesh, "strategy": strategy, "predicted": predicted}


WINNER = layout("FSDP", {"dp": 2}, compute=4, communication=1)


@pytest.mark.parametrize(
    ("layouts", "unfit", "said"),
    [
        (
            [layout("pp", {"pp": 2}, compute=4.5, bubble=1.5), WINNER],
            [],
            "is the best FSDP layout, and is 1.20× as fast as the best pp, mostly as it loses "
            "1.50 s less to pipeline bubbles in a step",
        ),
        (
            [layout("tp", {"tp": 2}, "full", compute=6, communication=1.5)],
            [],
            "is 1.50× as fast as the best tp, mostly as it computes 2.00 s less in a step, with "
            "less recompute",
        ),
        ([layout("tp", {"tp": 2}, compute=4)], [], "takes 25.0% longer than the best tp"),
        ([], ["FSDP", "tp"], "fits, where no FSDP or tp layout was found that safely does"),
    ],
)
def test_why_it_wins(layouts, unfit, said):
    assert why_it_wins(WINNER, layouts, unfit) == f"The winner {said}."


def test_the_error_to_expect_is_the_one_that_was_measured():
    sources = json.loads((RESULTS / "published_runs.json").read_text())["sources"].values()
    local = json.loads((RESULTS / "local_accuracy.json").read_text())
    on_gpus = {
        kind: statistics.median(source[key] for source in sources if key in source)
        for kind, key in (("step_time", "median_error"), ("memory", "memory_median_error"))
    }
    untimed = local["median_error_without_timed_ops"]
    on_cpus = {"step_time": untimed, "memory": local["worst_memory_error"]}
    assert EXPECTED_ERROR["cuda"] == pytest.approx(on_gpus, abs=0.02)
    assert EXPECTED_ERROR["cpu"] == pytest.approx(on_cpus, abs=0.02)
