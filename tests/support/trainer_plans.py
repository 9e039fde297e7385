"""Jobs for other trainers, and what a plan's settings must come to."""

import json
from pathlib import Path

import autopar

CONFIGS = Path(__file__).parents[2] / "benchmarks" / "configs"
SMALL = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 32001,
    "tie_word_embeddings": False,
}


def write_config(folder, **changes):
    """Under a name that says nothing of the model."""
    path = Path(folder, "some model.json")
    path.write_text(json.dumps(SMALL | changes))
    return f"hf:{path}"


def small_job(folder, **changes):
    return autopar.Job.from_file(write_config(folder, **changes), 16, 1024)


def named_job(name, rows=128, length=4096):
    return autopar.Job.from_file(f"hf:{CONFIGS / name}.json", rows, length)


def layout_facts(plan):
    """In the terms of trainer_parsers.py."""
    mesh, strategy = plan.mesh, plan.strategy
    return {
        "row_parts": mesh.dp * mesh.ep,
        "tp": mesh.tp,
        "pp": mesh.pp,
        "sep": mesh.sep,
        "expert_ranks": mesh.ep * (mesh.tp if strategy.ep_optimization.fold_tp else 1),
        "sequence_parallel": strategy.mp_optimization.sequence_parallel,
        "micro_batches": strategy.gradient_merge.micro_batches,
        "layers": [sum(".layers." in name for name in chunk) for chunk in plan.stages],
        "recompute": strategy.recompute.mode,
        "shards": (strategy.sharding.degree or mesh.replicas) if strategy.sharding.stage else 1,
    }
