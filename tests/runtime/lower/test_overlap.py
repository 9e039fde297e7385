"""dX's all-reduce runs while dW is computed, and changes no bit of the result."""

import torch
import torch.distributed as dist
from exactness import built, planner, shared_captures
from small_models import gpt2, three_steps, tokens
from torch.utils._python_dispatch import TorchDispatchMode

from autopar.engine import Engine
from autopar.runtime.ranks.launch import run_ranks


class Trace(TorchDispatchMode):
    """`(` when an all-reduce starts, `)` when it is awaited, `W` for a weight's gradient."""

    def __init__(self):
        super().__init__()
        self.events = ""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        names = {"c10d::allreduce_": "(", "aten::mm.out": "W", "aten::addmm_": "W"}
        self.events += names.get(func.name(), "")
        return func(*args, **(kwargs or {}))


def train(contexts):
    results, wait = [], dist.Work.wait

    def traced_wait(work):
        trace.events += ")"
        return wait(work)

    with shared_captures():
        for context in contexts:
            model = built(lambda: gpt2(dropout=0.1))
            engine = Engine(model, None, torch.optim.AdamW(model.parameters()), context, 0.2)
            losses = [engine.step(batch).item() for batch in three_steps()]
            dist.Work.wait = traced_wait
            with Trace() as trace:
                losses.append(engine.step(tokens()).item())
            dist.Work.wait = wait
            results.append((losses, trace.events))
    return results


def test_the_overlap_changes_the_order_and_no_bit():
    plan, name = planner(lambda: gpt2(dropout=0.1), tokens()), "allreduce_matmul_grad_overlapping"
    contexts = [plan("tp=2", {"mp_optimization": {name: on}}) for on in (False, True)]
    for (plain, before), (overlapped, after) in run_ranks(train, 2, contexts):
        assert plain == overlapped
        assert "(W" not in before
        assert after.count("(W)") == 5  # Two in each layer, and the head.
        assert sorted(before) == sorted(after)
