"""Half precision is as close to fp32 as one process under the same precision is."""

import functools

import pytest
import torch
import torch.distributed as dist
from exactness import built, planner, shared_captures
from small_models import gpt2, llama, tokens

from autopar.engine import Engine
from autopar.ir.plan.precision import Precision
from autopar.runtime.ranks.launch import run_ranks

SCALE = 256.0
MICRO = "gradient_merge.micro_batches"


def with_a_large_channel(build):
    """300 squared overflows fp16, unless the norms keep their casts to fp32."""
    model = build(layers=1)
    model.get_input_embeddings().weight.data[:, 0] = 300
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) * 0.1)
    return model


def one_process(build, batch, precision, device):
    model = built(build).to(device)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(precision.weight_dtype(parameter.dtype))
    with precision.autocast(device.type):
        loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
    (loss * SCALE).backward()
    return loss.item(), {n: p.grad.double().cpu() / SCALE for n, p in model.named_parameters()}


def distance(gradients, exact):
    return float(torch.cat([(gradients[name] - exact[name]).flatten() for name in exact]).norm())


def errors(build, contexts):
    """For each plan: how far from fp32 its losses and gradients are, and one process's."""
    found, batches = [], [tokens(seed) for seed in range(4)]
    serial = functools.cache(lambda at, p, device: one_process(build, batches[at], p, device))
    with shared_captures():
        for context in contexts:
            model, rows = built(build), []
            engine = Engine(model, None, torch.optim.SGD(model.parameters(), lr=0), context)
            for at, batch in enumerate(batches):
                loss, gradients = engine.forward_backward(batch), engine.full_gradients()
                engine.update()
                assert not engine.step_skipped
                if dist.get_rank() == 0:
                    exact_loss, exact = serial(at, Precision(), engine.device)
                    its_loss, its = serial(at, Precision.of(context.strategy.amp), engine.device)
                    losses = [float(loss) - exact_loss, its_loss - exact_loss]
                    rows.append([*losses, distance(gradients, exact), distance(its, exact)])
            found.append(torch.tensor(rows).norm(dim=0).tolist())
    return found


def assert_as_close(build, precisions, layouts):
    plan, contexts = planner(build, tokens()), []
    for dtype, level in precisions:
        amp = {"amp.dtype": dtype, "amp.level": level, "amp.init_loss_scaling": SCALE}
        contexts += [plan(mesh, amp | strategy) for mesh, strategy in layouts]
    found = run_ranks(errors, contexts[0].mesh.world_size, build, contexts)[0]
    ratios = {
        f"{context.mesh} {context.strategy}": (loss / its_loss, gradient / its_gradient)
        for context, (loss, its_loss, gradient, its_gradient) in zip(contexts, found)
    }
    print(*(f"{a:.2f} {b:.2f} {plan}" for plan, (a, b) in ratios.items()), sep="\n")
    assert not {plan: pair for plan, pair in ratios.items() if not all(r <= 2 for r in pair)}


PRECISIONS = [("bf16", "O1"), ("fp16", "O2"), ("bf16", "O2"), ("fp16", "O1")]
LAYOUTS = [
    ("dp=2", {"sharding.stage": 3, MICRO: 2}),
    ("dp=2", {"sharding.stage": 1, "amp.master_grad": False}),
    ("tp=2", {"mp_optimization.sequence_parallel": True, "recompute.mode": "selective"}),
    ("pp=2", {"pipeline.schedule": "zero_bubble", MICRO: 3}),
]
LARGE_LLAMA, LARGE_GPT2 = (functools.partial(with_a_large_channel, b) for b in (llama, gpt2))


@pytest.mark.parametrize(
    ("build", "precisions"),
    [
        pytest.param(LARGE_LLAMA, PRECISIONS[:2], id="large_llama"),
        pytest.param(gpt2, PRECISIONS[2:], id="gpt2"),
        pytest.param(LARGE_LLAMA, PRECISIONS[2:], id="large_llama_rest", marks=pytest.mark.slow),
        pytest.param(gpt2, PRECISIONS[:2], id="gpt2_rest", marks=pytest.mark.slow),
        pytest.param(llama, PRECISIONS, id="llama", marks=pytest.mark.slow),
        pytest.param(LARGE_GPT2, PRECISIONS, id="large_gpt2", marks=pytest.mark.slow),
    ],
)
def test_half_precision(build, precisions):
    assert_as_close(build, precisions, LAYOUTS)


@pytest.mark.gpu
@pytest.mark.slow
def test_half_precision_on_a_gpu():
    assert_as_close(LARGE_LLAMA, PRECISIONS, [("dp=1", {MICRO: 2, "recompute.mode": "full"})])
