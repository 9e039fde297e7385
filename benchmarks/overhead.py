"""What the Engine costs on one rank: its step, its start-up, and a stream of changing lengths.

python benchmarks/overhead.py [--out results/overhead.json]
"""

import argparse
import json
import random
import statistics
import time

import by_hand
import jobs
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import autopar
from autopar.costmodel.presets import preset
from autopar.files import write_atomically
from autopar.planner.predict import predict

ROUNDS = 9


def seconds(function, *args):
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def engine_for(model, compute_loss, batch):
    plan = predict(autopar.Job(model, batch, compute_loss), preset("h100", 1))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return lambda: autopar.Engine(model, compute_loss, optimizer, plan, max_grad_norm=1.0)


def plain_step(model, compute_loss):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(batch):
        compute_loss(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def speedup(shape):
    arguments = shape.arguments("--mode=serial")
    batch = by_hand.make_batch(arguments, 0)
    engine = engine_for(by_hand.build_model(arguments), jobs.compute_loss, batch)()
    plain = plain_step(by_hand.build_model(arguments), jobs.compute_loss)
    ratios = [seconds(plain, batch) / seconds(engine.step, batch) for _ in range(1 + ROUNDS)]
    return round(statistics.median(ratios[1:]), 3)


def gpt2_start_up_s():
    """Making the Engine and its first step, less the plain model's first step."""
    ids = torch.randint(50257, (2, 64))
    batch, loss = {"input_ids": ids, "labels": ids}, lambda model, batch: model(**batch).loss
    plain_s = seconds(plain_step(GPT2LMHeadModel(GPT2Config()), loss), batch)
    start = engine_for(GPT2LMHeadModel(GPT2Config()), loss, batch)
    return round(seconds(lambda: start().step(batch)) - plain_s, 2)


def ragged_over_fixed():
    """Each round's lengths are random, and average to the fixed one."""
    arguments = jobs.Shape(256, 4, 4, 1024, 4, 96).arguments("--mode=serial")
    ids, labels = by_hand.make_batch(arguments, 0)
    engine = engine_for(by_hand.build_model(arguments), jobs.compute_loss, (ids, labels))()

    def stream(lengths):
        for length in lengths:
            engine.step((ids[:, :length].contiguous(), labels[:, :length].contiguous()))

    chance, ratios = random.Random(0), []
    for _ in range(1 + ROUNDS):
        ragged = [64 + sign * step for step in chance.sample(range(1, 33), 2) for sign in (-1, 1)]
        ratios.append(seconds(stream, ragged) / seconds(stream, [64] * 4))
    return {
        "time_ratio": round(statistics.median(ratios[1:]), 3),
        "captures": engine.programs["train"].captures,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out")
    args = parser.parse_args()

    def on_one_rank(function, *arguments):
        return jobs.launch(function, *arguments, ranks=1)[0]

    figures = {
        "machine": jobs.machine(),
        "speedup": {
            name: on_one_rank(speedup, jobs.SHAPES[name]) for name in ("wide", "small", "deep")
        },
        "gpt2_start_up_s": on_one_rank(gpt2_start_up_s),
        "random_lengths": on_one_rank(ragged_over_fixed),
    }
    print(json.dumps(figures))
    if args.out:
        write_atomically(args.out, json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
