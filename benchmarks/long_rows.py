"""Long packed rows: speed and memory on this machine, and plans for clusters.

    python benchmarks/long_rows.py [speed] [memory] [plans] [--out results/long_rows.json]

speed:  rows of eight documents on two CPU ranks, beside plain transformers under DDP.
memory: a step's peak from 4K to 40K tokens in a row.
plans:  Llama-3-8B at 128K and 1M tokens, under each method of sep, with their dry runs.
"""

import argparse
import json
import time
from pathlib import Path

import jobs
import torch
import torch.distributed as dist
from kept_scripts import adamw, in_turns, llama
from torch.nn.parallel import DistributedDataParallel

import autopar
from autopar.costmodel.calibration.calibrate import calibrate
from autopar.costmodel.presets import preset
from autopar.files import write_atomically
from autopar.planner.predict import predict
from autopar.planner.report.phrases import describe
from autopar.runtime.checks.dry_run import dry_run
from autopar.runtime.checks.memory_meter import measure_peak_bytes

DOCUMENTS, ROUNDS = 8, 7
LLAMA_8B = f"hf:{Path(__file__).parent / 'configs' / 'llama-3-8b.json'}"


def small_llama():
    return llama(hidden=192, layers=2, vocabulary=512)


def packed(rows, length, seed=0):
    """The documents' ends are drawn evenly, and anew for each seed."""
    chance = torch.Generator().manual_seed(seed)
    ids, starts = (
        torch.randint(512, (rows, length), generator=chance),
        torch.zeros(rows, length).long(),
    )
    for row in starts:
        chosen = torch.randperm(length - 1, generator=chance)[: DOCUMENTS - 1] + 1
        row[chosen] = chosen
    return {"input_ids": ids, "position_ids": torch.arange(length) - starts.cummax(1).values}


def compute_loss(model, batch):
    """With a cache, transformers would let the documents see each other."""
    return model(**batch, labels=batch["input_ids"], use_cache=False).loss


def engine_for(context):
    model = small_llama()
    return autopar.Engine(model, compute_loss, adamw(model), context)


def _beside_ddp(context, length):
    engine, plain = engine_for(context), DistributedDataParallel(small_llama())
    optimizer, losses = adamw(plain), ([], [])

    def ours():
        losses[0].append(engine.step(packed(2, length, len(losses[0]))).item())

    def theirs():
        batch = packed(2, length, len(losses[1]))
        loss = compute_loss(plain, {k: v[dist.get_rank(), None] for k, v in batch.items()})
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach() / 2)
        losses[1].append(total.item())

    for _ in range(8):  # The Engine checks its capture anew at steps 2, 4, 8 and 16.
        ours(), theirs()
    figures = in_turns(theirs, ours, ROUNDS)
    torch.testing.assert_close(*map(torch.tensor, losses), rtol=1e-4, atol=0)
    return figures | {"captures": engine.programs["train"].captures}


def speed():
    cluster, found = calibrate(jobs.RANKS, compiles=False), {}
    for length in 4096, 8192:
        plan = autopar.tune(
            autopar.Job(small_llama(), packed(2, length), compute_loss), cluster
        ).best
        figures = jobs.launch(_beside_ddp, plan, length)[0]
        predicted = {"predicted_ms": round(1e3 * plan.predicted["step_time_s"], 1)}
        found[length] = {"plan": describe(plan.mesh, plan.strategy), **figures, **predicted}
    return found


def _peak_bytes(context, batch):
    engine = engine_for(context)
    engine.step(batch)
    return measure_peak_bytes(engine, batch)


def memory():
    cluster, found = calibrate(1, compiles=False), {}
    for length in 4096, 8192, 20480, 40960:
        batch = packed(1, length)
        plan = predict(autopar.Job(small_llama(), batch, compute_loss), cluster)
        (measured,) = jobs.launch(_peak_bytes, plan, batch, ranks=1)
        found[length] = {"bytes": measured, "predicted": plan.predicted["peak_memory_bytes"]}
    return found


def plans():
    found = {}
    for length, rows, devices in (1 << 17, 8, 32), (1 << 20, 4, 256):
        job = autopar.Job.from_file(LLAMA_8B, batch=rows, seq=length)
        for method in None, "all_to_all", "ring":
            pins = {"amp.dtype": "bf16"} | ({"sep_optimization.method": method} if method else {})
            started = time.perf_counter()
            plan = autopar.tune(job, preset("h100", devices), strategy=pins).best
            search_s, predicted = time.perf_counter() - started, plan.predicted
            report = dry_run(job, plan, False)
            found[f"{rows} x {length} on {devices}, {method or 'searched'}"] = {
                "plan": describe(plan.mesh, plan.strategy),
                "search_s": round(search_s, 1),
                "step_s": round(predicted["step_time_s"], 2),
                "fits": predicted["fits"],
                "tensor_bytes": predicted["peak_memory_bytes"]
                - predicted["memory_bytes"]["reserve"],
                "dry_run_bytes": report["peak_memory_bytes"],
                "collectives_match": report["ok"],
            }
    return found


def main():
    parts = {part.__name__: part for part in (speed, memory, plans)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--out", type=Path, help="parts that were not run keep their figures")
    args = parser.parse_args()
    results = json.loads(args.out.read_text()) if args.out and args.out.exists() else {}
    for name in args.parts:
        results |= {"machine": jobs.machine(), name: parts[name]()}
        print(name, json.dumps(results[name], indent=1), flush=True)
        if args.out:
            write_atomically(args.out, json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
