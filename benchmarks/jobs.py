"""The training jobs that the benchmarks on this machine share, and how one is timed."""

import os
import statistics
import time
from dataclasses import dataclass

import by_hand
import torch
import torch.distributed as dist
import torch.nn.functional as F

import autopar
from autopar.runtime.checks.memory_meter import TensorMemory, measure_peak_bytes
from autopar.runtime.ranks.launch import preload_in_ranks, run_ranks

RANKS = 2
WARM_UP, TIMED = 4, 3  # The Engine checks its capture anew at steps 2, 4, 8, …
preload_in_ranks(["transformers.models.llama.modeling_llama", "torch.distributed.fsdp", "networkx"])


@dataclass(frozen=True)
class Shape:
    hidden: int
    layers: int
    heads: int
    vocab: int
    batch: int
    seq: int
    memory_share: float | None = None  # A cap, as a share of DDP's peak.
    experts: int = 0
    top: int = 2
    ffn: int = 0
    kv_heads: int = 0
    prompt: int = 0  # Tokens of each row whose labels are ignored.
    flags: tuple[str, ...] = ()  # For by_hand.py.

    def arguments(self, *more):
        sizes = {
            "hidden": self.hidden,
            "layers": self.layers,
            "heads": self.heads,
            "vocab": self.vocab,
            "experts": self.experts,
            "top": self.top,
            "ffn": self.ffn,
            "kv-heads": self.kv_heads,
            "prompt": self.prompt,
        }
        sizes |= {
            "global-batch": self.batch,
            "seq": self.seq,
            "warmup": WARM_UP,
            "steps": WARM_UP + TIMED,
        }
        given = (f"--{name}={size}" for name, size in sizes.items())
        return by_hand.parse([*given, *self.flags, *more])


SHAPES = {
    "wide": Shape(1024, 2, 8, 4096, 2, 32),
    "small": Shape(128, 2, 4, 512, 64, 128),
    "deep": Shape(384, 16, 6, 1024, 8, 32),
    "vocabulary": Shape(512, 2, 8, 32000, 4, 64),
    "long": Shape(256, 4, 4, 1024, 2, 1024),
    "capped": Shape(384, 16, 6, 1024, 8, 32, memory_share=0.7),
    "experts": Shape(512, 2, 8, 1024, 4, 128, experts=64, top=8, ffn=192),
    "busy-experts": Shape(256, 2, 4, 1024, 16, 128, experts=64, top=4, ffn=192),
    "sft": Shape(256, 2, 4, 32000, 4, 256, prompt=128),
}
# Llama 3.2 1B, with a row for each GPU.
LLAMA_1B = Shape(2048, 16, 32, 128256, 1, 4096, ffn=8192, kv_heads=8, flags=("--tie", "--bf16"))


def shape_of(name):
    """A name from SHAPES, or hidden,layers,heads,vocabulary,batch,sequence."""
    return SHAPES.get(name) or Shape(*map(int, name.split(",")))


def compute_loss(model, batch):
    ids, labels = batch
    return F.cross_entropy(model(input_ids=ids).logits.flatten(0, 1), labels.flatten())


def optimizer_for(model, arguments):
    return by_hand.adamw(model.parameters(), arguments)


def job_of(shape):
    arguments = shape.arguments("--mode=serial")
    with autopar.lazy_init():
        model = by_hand.build_model(arguments)
    return autopar.Job(
        model, by_hand.make_batch(arguments, 0), compute_loss, optimizer_for(model, arguments)
    )


def engine_for(arguments, context):
    """The same weights, optimizer and clip as by_hand.train."""
    model = by_hand.build_model(arguments)
    optimizer = optimizer_for(model, arguments)
    return autopar.Engine(model, compute_loss, optimizer, context, max_grad_norm=1.0)


def timed_step(engine, batch):
    """The seconds, by the same clock as by_hand.train, and the loss."""
    dist.barrier()
    started = time.perf_counter()
    loss = float(engine.step(batch))
    dist.barrier()  # The clock waits for the slowest rank.
    return time.perf_counter() - started, loss


def run_plan(shape, context, meter=False):
    arguments = shape.arguments("--mode=serial")
    engine = engine_for(arguments, context)
    batches = [by_hand.make_batch(arguments, step) for step in range(arguments.steps)]
    times, losses = zip(*[timed_step(engine, batch) for batch in batches])
    peak = measure_peak_bytes(engine, batches[-1]) if meter else None
    return {"step_s": statistics.median(times[WARM_UP:]), "losses": losses, "peak_bytes": peak}


def hand_arguments(shape, flags):
    by_hand.RANK, by_hand.WORLD = dist.get_rank(), dist.get_world_size()
    return shape.arguments(*flags)


def run_by_hand(shape, flags, meter=False):
    arguments = hand_arguments(shape, flags)
    if not meter:
        result = by_hand.train(arguments)
        quickest_s = min(result["step_s"][arguments.warmup :])
        return {"step_s": result["median_step_s"], "quickest_s": quickest_s}
    arguments.steps, adamw = 3, torch.optim.AdamW.step
    with TensorMemory() as memory:

        def step_and_forget_start_up(optimizer, *args):
            first = not optimizer.state
            adamw(optimizer, *args)
            if first:  # Until now a rank may have held the whole model.
                memory.reset_peak()

        torch.optim.AdamW.step = step_and_forget_start_up
        by_hand.train(arguments)
    return {"peak_bytes": memory.peak_bytes}


def on_one_thread(function, *args):
    torch.set_num_threads(1)
    return function(*args)


def launch(function, *args, ranks=RANKS):
    return run_ranks(on_one_thread, ranks, function, *args)


def peak_bytes(shape, flags, ranks=RANKS):
    return max(rank["peak_bytes"] for rank in launch(run_by_hand, shape, flags, True, ranks=ranks))


def cap_bytes(shape, ranks=RANKS):
    share = shape.memory_share
    return share and int(share * peak_bytes(shape, ["--mode=ddp"], ranks))


def host_share():
    """A function for the share of the cores' time, from now on, that a hypervisor gave others."""

    def ticks():
        with open("/proc/stat") as file:
            counts = [int(count) for count in file.readline().split()[1:9]]
        return counts[7], sum(counts)

    stolen, total = ticks()
    return lambda: round((ticks()[0] - stolen) / max(ticks()[1] - total, 1), 3)


def machine():
    with open("/proc/cpuinfo") as file:
        model = next((line.partition(":")[2].strip() for line in file if "model name" in line), "")
    return f"{os.cpu_count()} cores of {model}, torch {torch.__version__}, gloo"
