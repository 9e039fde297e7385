"""What keeping one's own script costs, on two CPU ranks.

    python benchmarks/kept_scripts.py [prepare] [trainer] [save] [export] [stream] [--out FILE]

prepare: a loop with loss.backward(), beside engine.step under the same plan.
trainer: an attached Trainer, beside the same Trainer under DDP.
save:    how long a save in the background holds training, beside one that blocks.
export:  what exporting 1 GB adds to a rank's memory.
stream:  the first batch after resuming at step 10, and at step 10,000.
"""

import argparse
import json
import statistics
import tempfile
import threading
import time
from pathlib import Path

import jobs
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import autopar
from autopar.files import write_atomically
from autopar.ir.mesh import ProcessMesh
from autopar.planner.hand_plan import hand_plan
from autopar.runtime.checks.memory_meter import TensorMemory, engine_tensors

ROUNDS = 30
PLANS = {
    "dp=2": ({"dp": 2}, {}),
    "dp=2, sharding 3": ({"dp": 2}, {"sharding.stage": 3}),
    "tp=2": ({"tp": 2}, {}),
    "pp=2, 4 micro-batches": ({"pp": 2}, {"gradient_merge.micro_batches": 4}),
}


def llama(hidden=384, layers=4, vocabulary=4096):
    torch.manual_seed(0)
    widths = dict(hidden_size=hidden, intermediate_size=hidden * 8 // 3, vocab_size=vocabulary)
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, num_attention_heads=4, **widths))


def tokens(rows=8, length=64):
    ids = torch.randint(4096, (rows, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


def planned(model, mesh, strategy):
    job = autopar.Job(model, tokens())
    return hand_plan(job, ProcessMesh(**mesh), autopar.Strategy(strategy), "cpu")


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def timed(work):
    dist.barrier()
    started = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - started


def in_turns(ours, theirs, rounds):
    """The order alternates, so that neither side always follows the other."""
    pairs = [
        (timed(ours), timed(theirs)) if turn % 2 else (timed(theirs), timed(ours))[::-1]
        for turn in range(rounds)
    ]
    ratios = [own / other for own, other in pairs]
    return {
        "ms": [round(1e3 * statistics.median(side), 1) for side in zip(*pairs)],
        "ratio": round(statistics.median(ratios), 3),
        "quartiles": [round(ratio, 3) for ratio in statistics.quantiles(ratios)[::2]],
    }


def prepare_under(mesh, strategy):
    batch, (model, other) = tokens(), (llama(), llama())
    context = planned(model, mesh, strategy)
    engine = autopar.Engine(other, None, adamw(other), context)
    model, optimizer = autopar.prepare(model, adamw(model), context=context)

    def own_step():
        outputs = model(**batch)
        outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    sides = {autopar.engine_of(model): own_step, engine: lambda: engine.step(batch)}
    for step in [*sides.values()] * 4:
        step()
    peaks = []
    for one, step in sides.items():
        with TensorMemory(engine_tensors(one)) as meter:
            step()
        peaks.append(meter.peak_bytes)
    return in_turns(*sides.values(), ROUNDS) | {"peak_bytes": peaks}


def prepare():
    figures = {}
    for name, plan in PLANS.items():
        ranks = jobs.launch(prepare_under, *plan)
        ours, theirs = map(max, zip(*(rank.pop("peak_bytes") for rank in ranks)))
        figures[name] = ranks[0] | {"peak_memory_ratio": round(ours / theirs, 4)}
    return figures


def trainers():
    """Both train at once, in threads that hand over after each step."""
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    class Turns(TrainerCallback):
        def __init__(self):
            self.go, self.done = threading.Semaphore(0), threading.Semaphore(0)

        def on_step_end(self, *args, **kwargs):
            self.done.release()
            self.go.acquire()

        def step(self):
            self.go.release()
            self.done.acquire()

    rows, sides = [{"input_ids": ids, "labels": ids} for ids in tokens(512)["input_ids"]], {}
    for attached in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            arguments = TrainingArguments(
                folder, per_device_train_batch_size=4, max_steps=1000, use_cpu=True, report_to=[],
                save_strategy="no", disable_tqdm=True, ddp_find_unused_parameters=False,
            )  # fmt: skip
            torch.set_num_threads(1)
            trainer = Trainer(llama(), arguments, train_dataset=rows, callbacks=[turns := Turns()])
        trainer.remove_callback(PrinterCallback)
        trainer = autopar.attach(trainer) if attached else trainer
        threading.Thread(target=trainer.train, daemon=True).start()
        turns.done.acquire()
        for _ in range(8):
            turns.step()
        sides[trainer] = turns.step
    ours, theirs = sides
    assert isinstance(theirs.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    plan = str(autopar.engine_of(ours.model).context.mesh)
    return {"plan": plan} | in_turns(*sides.values(), ROUNDS)


def saves(folder):
    model = llama(768, 8)
    engine = autopar.Engine(model, None, adamw(model), planned(model, *PLANS["dp=2, sharding 3"]))
    engine.step(tokens(2, 8))
    engine.save(folder)
    futures, pairs = [], []
    for _ in range(5):
        held_s = timed(lambda: futures.append(engine.save(folder, wait=False)))
        futures.pop().result()
        pairs.append((held_s, timed(lambda: engine.save(folder))))
    return {
        "bytes": sum(file.stat().st_size for file in Path(folder).rglob("*.distcp")),
        "ms": [round(1e3 * statistics.median(side)) for side in zip(*pairs)],
        "ratio": round(statistics.median(own / other for own, other in pairs), 3),
    }


def resident_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def exports(folder):
    with autopar.lazy_init():
        model = llama(1536, 8, 8192)
    engine = autopar.Engine(model, context=planned(model, *PLANS["dp=2, sharding 3"]))
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    before = resident_bytes("VmRSS")
    engine.export(folder)
    size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
    return {"bytes": size, "added_bytes": resident_bytes("VmHWM") - before}


def streams(folder):
    import datasets

    rows = datasets.Dataset.from_dict({"x": torch.ones(81_000, 2).numpy()})

    def start():
        engine = autopar.Engine(torch.nn.Linear(2, 2), lambda model, batch: model(batch["x"]).sum(),
                                mesh={"dp": 2}, example_batch={"x": torch.ones(8, 2)})  # fmt: skip
        return engine, engine.dataloader(rows.to_iterable_dataset(4).with_format("torch"), 8)

    def resumed(step):
        engine, loader = start()
        engine.load(f"{folder}/{step}")
        return timed(lambda: next(iter(loader)))

    engine, loader = start()
    for step, batch in zip(range(1, 10_001), loader):
        if step in (10, 10_000):  # Training on a batch marks all before it as done.
            engine.step(batch)
            engine.save(f"{folder}/{step}")
    pairs = [(resumed(10), resumed(10_000)) for _ in range(5)]
    return {"ms": [round(1e3 * statistics.median(side), 1) for side in zip(*pairs)]}


def in_a_folder(function):
    with tempfile.TemporaryDirectory() as folder:
        return jobs.launch(function, folder)


def main():
    parts = {
        "prepare": prepare,
        "trainer": lambda: jobs.launch(trainers)[0],
        "save": lambda: in_a_folder(saves)[0],
        "export": lambda: in_a_folder(exports),
        "stream": lambda: in_a_folder(streams)[0],
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--out", type=Path, help="parts that were not run keep their figures")
    args = parser.parse_args()
    for part in args.parts:
        figures = parts[part]()
        print(part, json.dumps(figures), flush=True)
        if args.out:
            results = json.loads(args.out.read_text()) if args.out.exists() else {}
            results |= {"machine": jobs.machine(), part: figures}
            write_atomically(args.out, json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
