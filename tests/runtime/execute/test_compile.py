"""Compiling changes how small ops run, and nothing else."""

import contextlib
import functools
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from exactness import built, capture_here, check_contexts, planner, random_plan
from heads import Head, loss_named
from small_models import gpt2, llama, mixtral, three_steps, tokens

import autopar
from autopar.costmodel.presets import preset
from autopar.engine import Engine
from autopar.errors import PlanError
from autopar.frontend.job import Job, default_loss
from autopar.planner.predict import predict
from autopar.runtime.execute import compiled
from autopar.runtime.lower.lower import lower
from autopar.runtime.lower.partition import Call
from autopar.runtime.ranks.launch import run_ranks

COMPILE = {"compile.enable": True}
FUSE = {"fused_passes.linear_cross_entropy": True}
MICRO = "gradient_merge.micro_batches"
AXES = ("dp", "tp", "pp", "sep", "ep")


def compiling(plan):
    return lambda mesh, strategy, seed: plan(mesh, strategy | COMPILE | FUSE, seed)


def steps_of(block):
    return {
        (s.outputs, str(s), s.keep, s.overlap, isinstance(s, Call) and (s.direct, s.defer))
        for s in block.body
    }


@pytest.mark.parametrize("build", [llama, mixtral])
def test_compiling_leaves_what_every_other_toggle_does(build):
    plan, graph = planner(build, tokens()), capture_here(built(build), default_loss, tokens())
    for seed in range(6):
        context = random_plan(plan, seed, random.Random(seed).choice([2, 4, 8]), 4, AXES)
        eager = lower(graph, context)
        fused = lower(graph, replace(context, strategy=context.strategy.updated(COMPILE)))
        assert (eager.chunks, eager.before, eager.after, eager.update) == (
            fused.chunks,
            fused.before,
            fused.after,
            fused.update,
        )
        for one, other in zip(
            eager.blocks + eager.collectors, fused.blocks + fused.collectors, strict=True
        ):
            assert steps_of(one) == steps_of(other) and not one.runs
            assert replace(one, body=()).__dict__ == replace(other, body=()).__dict__


def test_an_activation_is_compiled_with_its_gate_and_priced_as_one_pass():
    job = Job(
        built(functools.partial(llama, hidden_size=1024, intermediate_size=4096)),
        tokens(rows=64, length=512, mask=False),
    )
    eager, fused = (
        predict(job, preset("h100", 1), strategy={"amp.dtype": "bf16"} | more)
        for more in ({}, COMPILE)
    )
    layer = lower(capture_here(job.model, default_loss, job.batch), fused).blocks[1]
    runs = [[layer.body[at].op.node.op_name for at in run.places] for run in layer.runs]
    assert ["silu", "mul.Tensor"] in runs and ["add.Tensor", "rms_norm"] in runs
    assert 0.6 < fused.predicted["step_time_s"] / eager.predicted["step_time_s"] < 0.99


def traced_only(graphs):
    """Dynamo and AOTAutograd, without the minutes that the C++ compiler takes."""
    from torch._dynamo.backends.debugging import aot_eager

    def backend(graph, inputs, options):
        graphs.append(graph)
        return aot_eager(graph, inputs)

    return mock.patch.object(
        torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True)
    )


def compilations():
    build, graphs, counts = functools.partial(llama, 3), [], []
    levers = {"recompute.mode": "selective", "pipeline.schedule": "zero_bubble", MICRO: 2}
    context = planner(build, tokens())("pp=2", COMPILE | levers)
    with traced_only(graphs):
        for lengths in (10, 12), (7, 9, 15):
            check_contexts(build, [tokens(n, length=n) for n in lengths], [context], None, False)
            counts.append(len(graphs))
    return counts


@pytest.mark.slow
def test_new_lengths_and_new_engines_compile_nothing_again():
    for first, later in run_ranks(compilations, 2):
        assert 0 < first == later


def in_one_piece():
    build, batches, graphs = functools.partial(Head, tied=True), [tokens(mask=False)], []
    loss = functools.partial(loss_named, "soft cap")
    with traced_only(graphs):
        check_contexts(
            build, batches, [planner(build, batches[0], loss)("dp=1", COMPILE)], loss, False
        )
    return len(graphs)


def test_a_run_matches_one_process():
    assert run_ranks(in_one_piece, 1) == [1]


def symbolic_inputs():
    graphs, batch = [], tokens(mask=False)
    with traced_only(graphs):
        Engine(built(llama), context=planner(llama, batch)("dp=1", COMPILE)).step(batch)
    given = (node for graph in graphs for node in graph.graph.find_nodes(op="placeholder"))
    return len(graphs), sum(isinstance(n.meta["example_value"], torch.SymInt) for n in given)


def test_sizes_that_never_change_are_compiled_as_constants():
    ((runs, symbols),) = run_ranks(symbolic_inputs, 1)
    assert runs > 2 and symbols == 0


class Odd(torch.nn.Module):
    """Its metric's gradient is infinite, it rounds, and it reads a buffer before changing it."""

    def __init__(self, rounds=False):
        super().__init__()
        self.up, self.down, self.rounds = torch.nn.Linear(8, 16), torch.nn.Linear(16, 4), rounds
        self.register_buffer("centre", torch.zeros(16))

    def forward(self, x):
        h = torch.tanh(self.up(x)) * (x[:, :1] > 0)
        lengths = h.square().sum(-1).sqrt()
        h = h + (h.bfloat16().float() - h).detach() if self.rounds else h
        y = self.down((h - self.centre).square())
        with torch.no_grad():
            self.centre.lerp_(h.mean(0), 0.1)
        return y.square().mean(), {"length": lengths.mean()}


def own_loss(model, x):
    return model(x)


def odd_gradients(rounds):
    build, x = functools.partial(Odd, rounds), torch.linspace(-1, 2, 48).view(6, 8)
    plain, context = built(build), planner(build, x, own_loss)("dp=1", COMPILE)
    plain(x)[0].backward()
    with contextlib.nullcontext() if rounds else traced_only([]):
        engine = Engine(built(build), own_loss, context=context)
        engine.forward_backward(x)
        script = autopar.prepare(built(build), context=context)
        script(x)[0].backward()
    for one in (engine, autopar.engine_of(script)):
        expected = {name: weight.grad for name, weight in plain.named_parameters()}
        torch.testing.assert_close(one.full_gradients(), expected, rtol=1e-4, atol=1e-7)
    torch.testing.assert_close(script.centre, plain.centre)
    return len(compiled._COMPILED)


@pytest.mark.parametrize("rounds", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_metrics_buffers_and_rounding_are_as_in_eager(rounds):
    assert run_ranks(odd_gradients, 1, rounds)[0] > 0


def without_a_compiler():
    engine = Engine(built(llama), context=planner(llama, tokens())("dp=1", COMPILE))
    with (
        mock.patch.object(compiled, "has_compiler", lambda _: False),
        pytest.raises(PlanError, match=r"finds no C\+\+ compiler"),
    ):
        engine.step(tokens())


def test_a_machine_without_a_compiler_is_told_so():
    run_ranks(without_a_compiler, 1)


def compiled_plans(build, batches, contexts):
    with torch._dynamo.config.patch(recompile_limit=256, fail_on_recompile_limit_hit=True):
        check_contexts(build, batches, contexts, None, False)  # The log would stop compiling.
    return len(compiled._COMPILED)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("build", "count"), [(llama, 16), (gpt2, 12), (mixtral, 12)])
def test_random_plans_with_a_fused_loss(build, count):
    batches = three_steps()[:2]
    plan = compiling(planner(build, batches[0]))
    contexts = [random_plan(plan, seed, 2, 4, AXES) for seed in range(count)]
    assert all(run_ranks(compiled_plans, 2, build, batches, contexts))
