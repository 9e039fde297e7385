"""The search beside every plan of a small job, and what its chain adds."""

import functools
import itertools
from types import SimpleNamespace

import pytest
from planning_jobs import mlp, wide_llama

import autopar
from autopar.costmodel.presets import preset
from autopar.planner.results.collect import pareto_front
from autopar.planner.search.run import Search
from autopar.planner.search.score import Scorer, make_scorer
from autopar.planner.search.solve import Solver
from autopar.planner.search.space import LAYERS, MODE, VIRTUAL, Candidate

# These multiply the plans, and change little.
PINS = {
    "dp_optimization": {
        "fuse_all_reduce_ops": True,
        "fuse_grad_size_in_MB": 32,
        "overlap_comm_calc": True,
    },
    "mp_optimization.allreduce_matmul_grad_overlapping": True,
}
SLOW_NODES = preset("a100-40g", 4, devices_per_node=2, network_gbps_per_node=100)
WIDE_MLP = functools.partial(mlp, 4, 2048, [8192, 8192, 2048, 8192])
ON_DEVICES = {"offload.optimizer": False, "offload.activations": False}
LLAMA = functools.partial(wide_llama, 4, 4096, 4, 1024, vocab_size=32000)
BF16 = {"amp.dtype": "bf16"}
FUSED = {"fused_passes.linear_cross_entropy": True, "compile.enable": True}
CASES = {
    "two devices": (WIDE_MLP, preset("a100-40g", 2), None, ON_DEVICES),
    "two devices and their host": (WIDE_MLP, preset("a100-40g", 2), None, {}),
    "two nodes": (lambda: mlp(4, 1024, [4096] * 3, 32000), SLOW_NODES, None, {}),
    # With every mesh and every lever at once it has 1.8 million plans, which take hours.
    "llama on every mesh": (LLAMA, SLOW_NODES, None, BF16 | ON_DEVICES | FUSED),
    "llama with every lever": (LLAMA, SLOW_NODES, "pp=1", BF16),
}


def toggle_sets(space, mesh, chosen):
    if len(chosen) == len(space.toggles):
        yield chosen
        return
    name = space.toggles[len(chosen)]
    for value in space.values(name, mesh, chosen):
        yield from toggle_sets(space, mesh, chosen | {name: value})


def every_plan(scorer):
    """All meshes, toggles, cuts and recomputed layers, with textbook and with relaxed attrs."""
    space, solver, blocks = scorer.space, Solver(scorer), len(scorer.space.example_graph.blocks)
    for mesh in space.meshes:
        for toggles in toggle_sets(space, mesh, {}):
            attrs = {scorer.textbook(mesh, toggles), mesh.tp > 1 and solver.relaxed(mesh, toggles)}
            cuts = itertools.combinations(range(1, blocks), mesh.chunks(toggles[VIRTUAL]) - 1)
            for tp, at in itertools.product(attrs - {False}, cuts):
                plan = Candidate(mesh, toggles, tp, at)
                counts = [range(most + 1) for most in scorer.layer_counts(plan)]
                some = [] if toggles[MODE] == "none" else filter(any, itertools.product(*counts))
                yield from [plan.changed({LAYERS: [*layers]}) for layers in some] or [plan]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "name", ["two devices", *(pytest.param(n, marks=pytest.mark.slow) for n in [*CASES][1:])]
)
def test_each_of_20_seeds_comes_within_1_percent_of_the_optimum(name):
    build, cluster, mesh, pins = CASES[name]
    scorer = make_scorer(build(), cluster, mesh, PINS | pins)
    plans = [scorer.score(plan, "all") for plan in every_plan(scorer)]
    front = pareto_front(plans)
    assert len(plans) > 1000 and len(front) > 3
    caps = [cluster.memory_bytes, *(int(0.99 * plan.memory_bytes) for plan in front[:-2])]
    for seed, cap in zip(range(20), itertools.cycle(caps)):
        found = Scorer(scorer.space, cap)
        Search(found, seed).run(None, None)
        optimum = min((plan for plan in plans if plan.memory_bytes <= cap), key=found.order)
        assert found.best.time_s <= 1.01 * optimum.time_s, (seed, cap, optimum.candidate)


def test_mcmc_improves_on_the_studys_best():
    """Trials nest the axes in the usual order, which here puts the pipeline on the slow link."""
    cluster = preset("a100-40g", 4, devices_per_node=2, network_gbps_per_node=25)
    job = mlp(512, 512, [512] * 8, 64)
    result = autopar.tune(job, cluster, mesh="dp=2,pp=2")
    search = result.facts["search"]
    studied = [p["predicted"] for p in result.details["tried"] if p["source"] == "optuna"]
    assert search["mcmc"]["start_s"] == min(p["step_time_s"] for p in studied if p["fits"])
    assert search["found_by"] == "mcmc"
    assert result.best.predicted["step_time_s"] < 0.9 * search["mcmc"]["start_s"]


def test_the_front_drops_small_savings_and_keeps_both_ends():
    points = [(1, 100), (2, 99), (3, 90), (3.5, 95), (4, 89), (5, 50), (9, 49.9)]
    front = pareto_front(
        [SimpleNamespace(time_s=t, memory_bytes=m, peak_bytes=m) for t, m in points]
    )
    assert [plan.time_s for plan in front] == [1, 3, 5, 9]
