"""`--for`: what is scored is what the settings say. Neither trainer is needed."""

import json
import shlex
import subprocess

import pytest
import torch
from planning_commands import assert_refused, write_model
from planning_commands import autopar as command
from trainer_plans import layout_facts, small_job, write_config

import autopar
from autopar.costmodel.profiles import load_cluster
from autopar.costmodel.simulate.step import pricer_for
from autopar.errors import AutoparError
from autopar.ir.mesh import ProcessMesh
from autopar.ir.ops.attention import attention
from autopar.planner.report import phrases
from autopar.planner.search.score import make_scorer
from autopar.planner.search.space import Candidate
from autopar.planner.trainers.planning import layout_of, trainer_scorer
from autopar.runtime.lower.partition import Call

QWEN3_0_6B = {
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
MIXTURE = {
    "model_type": "qwen3_moe",
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 512,
    "output_router_logits": True,
}
MICRO, STAGE, MODE = "gradient_merge.micro_batches", "sharding.stage", "recompute.mode"
SEQUENCE = "mp_optimization.sequence_parallel"
SIZES = ("--batch", 16, "--seq", 1024, "--cluster", "8xh100")


def value(settings, flag):
    return settings[settings.index(flag) + 1]


def candidate(scorer, degrees, wanted=(), cuts=()):
    mesh = ProcessMesh(**degrees)
    settings = scorer.space.settle(mesh, dict(wanted)) | dict(wanted)
    return Candidate(mesh, settings, scorer.textbook(mesh, settings), cuts)


def settings_of(scorer, *layout):
    plan, trainer = (
        scorer.context(scorer.score(candidate(scorer, *layout), "")),
        scorer.space.trainer,
    )
    return trainer.settings(layout_of(trainer, plan))


def layer_of(scorer, *layout):
    """The first layer's cost and memory."""
    program = scorer.program(candidate(scorer, *layout))
    pricer, block = pricer_for(program, scorer.space.cluster), program.blocks[1]
    pattern = program.graph.blocks[1].pattern
    return pricer.block(pattern, block, False), pricer.memory(pattern, block, False)


def scorers(folder, name, changes):
    """The trainer's, and autopar's own for the same model."""
    cluster = load_cluster("8xh100")
    theirs = trainer_scorer(name, small_job(folder, **changes), cluster, None, None)
    return theirs, make_scorer(theirs.space.job, cluster, None, theirs.space.strategy)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return scorers(tmp_path_factory.mktemp("dense"), "megatron", {})


@pytest.fixture(scope="module")
def titan(tmp_path_factory):
    return scorers(tmp_path_factory.mktemp("titan"), "torchtitan", QWEN3_0_6B)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searched")
    words = ("tune", write_config(folder), *SIZES, "--for", "megatron", "--mesh", "pp=2")
    outcome = command(*words, "--trials", 6, "--out", folder / "out")
    assert outcome.status == 0, outcome
    return outcome.out, folder / "out", json.loads((folder / "out" / "summary.json").read_text())


def test_each_plan_of_the_front_has_the_settings_that_it_was_scored_with(searched):
    _, folder, summary = searched
    assert summary["trainer"] == {"name": "megatron", "title": "Megatron-LM", "version": "0.19.2"}
    for entry in (summary["best"], *summary["pareto"]):
        plan, settings = autopar.DistContext.load(folder / entry["context"]), entry["settings"]
        facts, chunks = layout_facts(plan), value(settings, "--pipeline-model-parallel-layout")
        assert [int(part.strip("Et*L") or 0) for part in chunks.split("|")] == facts["layers"]
        assert plan.stages[-1][-2:] == ("model.norm", "lm_head")
        rows = int(value(settings, "--micro-batch-size"))
        assert rows * facts["micro_batches"] * facts["row_parts"] == 16
        assert value(settings, "--tensor-model-parallel-size") == str(facts["tp"])
        assert ("--sequence-parallel" in settings) == facts["sequence_parallel"]
        assert ("--use-distributed-optimizer" in settings) == (facts["shards"] > 1)
        assert ("--recompute-method" in settings) == (facts["recompute"] == "full")
        assert plan.mesh.order == ProcessMesh().order
    tried = json.loads((folder / "details.json").read_text())["tried"]
    assert {entry["strategy"][STAGE] for entry in tried} <= {0, 1}
    assert {entry["strategy"]["pipeline.schedule"] for entry in tried} <= {"1f1b", "interleaved"}


def test_a_shell_reads_the_printed_command_as_the_settings(searched):
    out, folder, summary = searched
    printed = out.partition("Launch Megatron-LM 0.19.2:\n")[2]
    shell = subprocess.run(
        ["sh", "-c", f"printf '%s\\n' {printed}"], capture_output=True, text=True
    )
    words = shell.stdout.splitlines()
    assert words[words.index("pretrain_gpt.py") + 1 :] == summary["best"]["settings"]
    assert words == shlex.split(summary["launch"][0])
    assert printed in command("inspect", folder).out
    assert "kernels of Megatron-LM 0.19.2" in command("inspect", folder, "--plan", 0).out
    assert "--use-distributed-optimizer" in (folder / "report.html").read_text()


def test_the_line_for_another_plan_is_one_that_the_trainer_runs(searched, tmp_path):
    _, folder, summary = searched
    last = json.loads((folder / "details.json").read_text())["tried"][-1]
    entry = phrases.whole_entry(summary, last)
    line = phrases.planning_line("predict", summary, entry["mesh"], entry["strategy"])
    best = command(*shlex.split(line)[1:], "--trials", 1, "--json", "--out", tmp_path).document[
        "best"
    ]
    assert best["mesh"] == entry["mesh"] and best["strategy"][MICRO] == entry["strategy"][MICRO]
    assert "--swiglu" in best["settings"]


def test_megatron_recomputes_as_many_layers_on_each_stage(dense):
    scorer, wanted = dense[0], {MODE: "full", "recompute.layers": [1, 0], MICRO: 4}
    scored = scorer.score(candidate(scorer, {"dp": 4, "pp": 2}, wanted, (3,)), "")
    assert scored.candidate.settings["recompute.layers"] == [1, 1]
    settings = settings_of(scorer, {"dp": 4, "pp": 2}, wanted, (3,))
    assert settings[-3:] == ["block", "--recompute-num-layers", "1"]
    wanted |= {"pipeline.schedule": "interleaved", "pipeline.virtual_stages": 2}
    settings = settings_of(scorer, {"dp": 4, "pp": 2}, wanted, (1, 3, 6))
    assert value(settings, "--recompute-method") == "uniform"
    assert value(settings, "--pipeline-model-parallel-layout") == "E|t*2|t*2|L"


def test_megatrons_kernels_keep_less_than_autopars(dense):
    tokens, degrees = 4 * 1024, {"dp": 4, "tp": 2}
    theirs, ours = (layer_of(scorer, degrees) for scorer in dense)
    assert ours[1].kept - theirs[1].kept == tokens * 4096 // 2 * 2  # SiLU's result.
    assert theirs[0].total_s < ours[0].total_s
    theirs, ours = (layer_of(scorer, degrees, {SEQUENCE: True})[1].kept for scorer in dense)
    assert ours - theirs == tokens * 4096 // 2 * 2 + 2 * (tokens // 2 * 1024 * 2)  # Two gathers.


def test_experts_are_priced_with_a_row_for_each_choice_and_no_first_pass(tmp_path):
    theirs, ours = scorers(tmp_path, "megatron", MIXTURE)
    degrees, wanted = {"dp": 4, "ep": 2}, {MICRO: 2}
    sent = [layer_of(scorer, degrees, wanted)[0].forward_exposed_s for scorer in (theirs, ours)]
    assert sent[0] > 1.5 * sent[1]  # Four choices, on one or both of two ranks.
    assert theirs.predict(candidate(theirs, degrees, wanted)).first_pass_s == 0
    settings = settings_of(theirs, {"dp": 2, "ep": 2, "tp": 2})
    assert value(settings, "--expert-model-parallel-size") == "4"
    assert {"--sequence-parallel", "--moe-router-pre-softmax", "--qk-layernorm"} <= {*settings}
    assert value(settings, "--moe-aux-loss-coeff") == "0.001"


def test_torchtitans_settings_name_its_config_and_end_with_its_recompute(titan):
    wanted = {MICRO: 2, MODE: "full"}
    settings = settings_of(titan[0], {"dp": 2, "sep": 2, "tp": 2}, wanted)
    assert settings[:4] == ["--module", "qwen3", "--config", "qwen3_0_6b"]
    assert settings[-2:] == ["--compile.enable", "activation-checkpoint:full"]
    assert value(settings, "--training.local_batch_size") == "4"
    assert value(settings, "--parallelism.data_parallel_shard_degree") == "2"
    assert value(settings, "--parallelism.context_parallel_degree") == "2"
    assert value(settings, "--parallelism.fsdp_reshard_after_forward") == "default"
    assert "rope_theta 1000000.0 (not 10000.0)" in " ".join(titan[0].space.trainer.notes())


def test_torchtitan_keeps_attention_and_every_second_matmul(titan):
    theirs, ours = (layer_of(scorer, {"dp": 8}, {MODE: "selective"}) for scorer in titan)
    dropped, added = 1024 + 3072, 16 * 128
    assert ours[1].kept - theirs[1].kept == 2 * 1024 * (dropped - added) * 2


def test_torchtitans_attention_is_slower_than_flash_attention_2(titan):
    def attention_s(scorer):
        program = scorer.program(candidate(scorer, {"dp": 8}))
        calls = (step for step in program.blocks[1].body if isinstance(step, Call))
        (call,) = (call for call in calls if call.op.node.op is attention)
        pricer = pricer_for(program, scorer.space.cluster)
        return pricer.op(program.graph.blocks[1].pattern, call.op, False).forward.device_s

    flash = titan[1].space.cluster.device.flash_slowdown
    assert attention_s(titan[0]) == pytest.approx(attention_s(titan[1]) * flash / 0.9)


@pytest.mark.parametrize(
    ("degrees", "wanted", "why"),
    [
        ({"dp": 8}, {STAGE: 1}, "shards gradients too"),
        ({"dp": 8}, {STAGE: 2, MICRO: 2}, "for each micro-batch"),
        ({"dp": 4, "tp": 2}, {MICRO: 3}, "micro-batches are equal"),
        ({"dp": 4, "pp": 2}, {}, "tied embeddings"),
        ({"dp": 4, "sep": 2}, {"sep_optimization.method": "all_to_all"}, "never trades heads"),
    ],
)
def test_torchtitan_scores_nothing_that_it_cannot_run(titan, degrees, wanted, why):
    with pytest.raises(AutoparError, match=f"torchtitan 0.3.0 cannot run .*{why}"):
        titan[0].score(candidate(titan[0], degrees, wanted), "")


@pytest.mark.parametrize(
    ("trainer", "changes", "words", "phrases"),
    [
        ("megatron", {}, "--set sharding.stage=3", ["sharding.stage=3", "Use 0 or 1"]),
        ("megatron", {}, "--set compile.enable=true", ["compile.enable=true"]),
        ("megatron", {}, "--set offload.optimizer=true", ["offload.optimizer=true"]),
        ("megatron", {}, "--mesh tp=8", ["tp=8", "4 key-value heads"]),
        ("megatron", {}, f"--set {MICRO}=3", [f"{MICRO}=3", "equal"]),
        ("megatron", {}, "--measure 2", ["leave out --measure"]),
        ("megatron", {"hidden_act": "gelu"}, "", ["some model", "hidden_act='gelu'"]),
        ("megatron", {"model_type": "mistral", "sliding_window": 64}, "", ["sliding_window=64"]),
        ("megatron", {"model_type": "gemma"}, "", ["GemmaForCausalLM", "LlamaForCausalLM"]),
        ("torchtitan", {}, "--precision fp16", ["amp.dtype=fp16", "Use bf16"]),
        ("torchtitan", {}, "--set pipeline.schedule=zbv", ["pipeline.schedule=zbv"]),
        ("torchtitan", QWEN3_0_6B | {"num_hidden_layers": 2}, "", ["qwen3_0_6b, has layers 28."]),
    ],
)
def test_what_a_trainer_lacks_is_refused_by_name(tmp_path, trainer, changes, words, phrases):
    model, out = write_config(tmp_path, **changes), tmp_path / "out"
    outcome = command("tune", model, *SIZES, "--for", trainer, *words.split(), "--out", out)
    assert_refused(outcome, *phrases)
    assert not out.exists()


def test_a_model_is_known_by_its_structure(tmp_path):
    def refusal(job, trainer="megatron"):
        with pytest.raises(AutoparError) as error:
            autopar.tune(job, "8xh100", trainer=trainer)
        return str(error.value)

    plain = autopar.Job.from_file(write_model(tmp_path / "llama-3-8b.py"))
    assert "cannot train llama-3-8b: autopar cannot express the model, a Net" in refusal(plain)
    job = small_job(tmp_path)
    assert "Did you mean 'megatron'" in refusal(job, "megatorn")
    own_loss = autopar.Job(job.model, job.batch, lambda model, batch: model(**batch).loss)
    assert "compute_loss" in refusal(own_loss)
    job.model.model.layers[2].mlp.act_fn = torch.nn.ReLU()
    assert "model.layers.2.mlp.act_fn differs" in refusal(job)
    job.model.lm_head.weight.requires_grad_(False)
    assert "lm_head.weight is frozen" in refusal(job)
