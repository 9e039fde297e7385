"""What the checks before each step cost: guards, the checksum, and the parameters' change of class.

python benchmarks/guards.py [--out FILE]
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import by_hand
import jobs
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from autopar.engine import Engine
from autopar.frontend.job import Job
from autopar.ir.mesh import ProcessMesh
from autopar.ir.plan.strategy import Strategy
from autopar.planner.hand_plan import hand_plan
from autopar.runtime.data.batch import describe_batch
from autopar.runtime.ranks.agreement import checksum

ROUNDS = 15


def checks_s(engine, batch):
    """This rank's own work. The all-reduce that carries the checksum is one that steps had."""
    started = time.perf_counter()
    with engine.guard.lifted():
        checksum(describe_batch(batch)[1], engine.device)
        engine.programs["train"].find(batch)
    return time.perf_counter() - started


def in_turns(engine, batch):
    """After a step the CPU's caches are cold, as they are in training."""
    pairs = [(jobs.timed_step(engine, batch)[0], checks_s(engine, batch)) for _ in range(ROUNDS)]
    step_s, check_s = map(statistics.median, zip(*pairs))
    again_s = statistics.median(checks_s(engine, batch) for _ in range(ROUNDS))
    figures = {"step_ms": step_s, "checks_ms": check_s, "checks_back_to_back_ms": again_s}
    return {name: round(1e3 * seconds, 2) for name, seconds in figures.items()}


def of_job(shape):
    arguments = shape.arguments("--mode=serial")
    context = hand_plan(jobs.job_of(shape), ProcessMesh(dp=2), Strategy(), "cpu")
    found = in_turns(jobs.engine_for(arguments, context), by_hand.make_batch(arguments, 0))
    return found | {"share": round(found["checks_ms"] / found["step_ms"], 4)}


def of_a_deep_llama():
    widths = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, vocab_size=64)
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=80, **widths))
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(64, (4, 16)))
    context = hand_plan(Job(model, batch), ProcessMesh(), Strategy(), "cpu")
    return in_turns(Engine(model, context=context), batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    out = parser.parse_args().out
    figures = {"machine": jobs.machine(), "80 layers": jobs.launch(of_a_deep_llama, ranks=1)[0]}
    for name, shape in jobs.SHAPES.items():
        if not shape.memory_share:
            figures[name] = jobs.launch(of_job, shape)[0]
    print(text := json.dumps(figures, indent=1))
    if out:
        out.write_text(text + "\n")


if __name__ == "__main__":
    main()
