"""The search offloads where that is the fastest way to fit, and only what the host can hold."""

import functools
import json
import math
import random
import re
from pathlib import Path

import pytest
from cpu_profile import cpu_cluster
from planning_jobs import JOBS, mlp, scorer_for

import autopar
from autopar.costmodel.presets import preset
from autopar.costmodel.profile_format import decode
from autopar.costmodel.simulate.step import simulate
from autopar.errors import CheckFailed
from autopar.planner.predict import predict
from autopar.planner.search import bound
from autopar.planner.search.score import Scorer
from autopar.planner.search.solve import Solver
from autopar.planner.search.space import (
    DEGREE,
    MICRO_BATCHES,
    MODE,
    OFFLOAD_KEPT,
    OFFLOAD_LAYERS,
    OFFLOAD_STATE,
    SCHEDULE,
    STAGE,
    VIRTUAL,
    Offloading,
    random_candidate,
)
from autopar.planner.search.study import NO_CAP

LLAMA_8B = Path(__file__).parents[3] / "benchmarks" / "configs" / "llama-3-8b.json"
BF16, GIB = {"amp.dtype": "bf16", "amp.level": "O2"}, 2**30
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
ONE_GPU = preset("rtx4090", 1)


@functools.cache
def heavy():
    """Its 2.1e9 weights need 36 GiB with their gradients and AdamW's state."""
    return mlp(8, 4096, [16384] * 16)


@functools.cache
def busy():
    """In one micro-batch, even the inputs of its layers take 32 GiB."""
    return mlp(512, 2048, [2048] * 32)


def offloading_of(plan):
    return Offloading(plan.strategy.offload.optimizer, plan.strategy.offload.activations)


def test_llama_8b_is_fine_tuned_on_two_gpus_of_24_gb():
    job = autopar.Job.from_file(f"hf:{LLAMA_8B}", 16, 2048)
    assert all(weight.requires_grad for weight in job.model.parameters())
    plan = autopar.tune(job, "2xrtx4090", strategy=BF16, trials=8).best
    predicted = plan.predicted
    assert predicted["fits"] and predicted["peak_memory_bytes"] < 24 * GIB
    assert plan.strategy.offload.optimizer
    # Masters, two moments and gradients, in fp32.
    assert predicted["offloaded_bytes"]["optimizer state"] == pytest.approx(8.03e9 * 8, rel=0.01)
    with pytest.raises(CheckFailed, match="host's memory falls short: a node has 64") as error:
        autopar.tune(job, "2xrtx4090", strategy=BF16, host_memory="64GiB", trials=8)
    (enough,) = re.findall(r"--host-memory (\d+)GiB", str(error.value))
    assert int(enough) == 128


def test_the_host_memory_that_the_error_names_is_enough():
    with pytest.raises(CheckFailed, match="host's memory falls short") as error:
        autopar.tune(heavy(), ONE_GPU, strategy=BF16, host_memory="16GiB")
    (enough,) = re.findall(r"--host-memory (\S+GiB)", str(error.value))
    assert autopar.tune(heavy(), ONE_GPU, strategy=BF16, host_memory=enough).best.predicted["fits"]
    pinned = predict(heavy(), ONE_GPU.with_host_memory("16GiB"), None, BF16 | {OFFLOAD_STATE: True})
    assert pinned.predicted["peak_memory_bytes"] < ONE_GPU.memory_bytes
    assert not pinned.predicted["fits"]


def test_a_gpu_that_is_too_small_is_not_blamed_on_the_host():
    with pytest.raises(CheckFailed, match=r"(?s)The smallest needs .*optimizer on the host"):
        autopar.tune(heavy(), ONE_GPU, strategy=BF16, memory="4GiB")


def test_a_profile_without_the_hosts_memory_offloads_only_if_told_to():
    old = json.loads(json.dumps(ONE_GPU.to_dict()))
    del old["host_memory"]
    with pytest.raises(CheckFailed, match="does not give the host's memory"):
        autopar.tune(heavy(), decode(old), strategy=BF16)
    plan = autopar.tune(heavy(), decode(old), strategy=BF16 | {OFFLOAD_STATE: True}).best
    assert plan.predicted["fits"] and plan.predicted["host_cap_bytes"] is None


def test_each_job_offloads_just_what_it_must():
    pins = BF16 | {MICRO_BATCHES: 1}
    for job, cluster, expected in (
        (heavy(), "1xh100", Offloading()),
        (heavy(), ONE_GPU, Offloading(state=True)),
        (busy(), ONE_GPU, Offloading(kept=True)),
    ):
        best = autopar.tune(job, cluster, strategy=pins).best
        assert offloading_of(best) == expected
    (count,) = best.strategy.offload.layers
    assert 0 < count < 32
    for mode in ("selective", "full"):
        every = predict(busy(), ONE_GPU, None, pins | {MODE: mode, OFFLOAD_KEPT: True}).predicted
        assert best.predicted["step_time_s"] < every["step_time_s"]


def test_copies_hide_behind_compute_only_as_far_as_the_link_allows():
    def predicted(cluster, more):
        return predict(busy(), cluster, None, BF16 | {MICRO_BATCHES: 16} | more).predicted

    plain, away = predicted(ONE_GPU, {}), predicted(ONE_GPU, {OFFLOAD_KEPT: True})
    assert away["memory_bytes"]["activations"] < 0.15 * plain["memory_bytes"]["activations"]
    link_s = 2 * 16 * ONE_GPU.host_link_s(away["host_memory_bytes"])
    assert plain["step_time_s"] < link_s < away["step_time_s"] < 1.1 * link_s
    fast = decode(
        {"format": 1, "base": "rtx4090", "devices": 1, "host_memory": {"bytes_per_s": 1e12}}
    )
    assert predicted(fast, {OFFLOAD_KEPT: True})["step_time_s"] < 0.4 * away["step_time_s"]


def test_on_cpu_ranks_offload_saves_nothing():
    job, cluster = mlp(8, 256, [1024] * 6), cpu_cluster(1)
    plain = predict(job, cluster).predicted
    for toggle in (OFFLOAD_STATE, OFFLOAD_KEPT):
        away = predict(job, cluster, None, {toggle: True}).predicted
        assert away["host_memory_bytes"] > 0 and away["step_time_s"] > plain["step_time_s"]
        assert away["peak_memory_bytes"] >= plain["peak_memory_bytes"]
    assert not any(any(offloading_of(plan)) for plan in autopar.tune(job, cluster).pareto)


@pytest.mark.parametrize("name", [n if n == "uneven" else slow(n) for n in JOBS])
def test_folding_changes_no_prediction(name):
    scorer, chance = scorer_for(name), random.Random(0)
    for _ in range(8):
        more = {OFFLOAD_KEPT: True, OFFLOAD_STATE: chance.random() < 0.5}
        more |= {OFFLOAD_LAYERS: chance.choice([None, 3, 8])}
        candidate = random_candidate(scorer.space, chance).changed(more)
        programs = (scorer.program(candidate, fold) for fold in (True, False))
        ours, theirs = (simulate(p, scorer.space.cluster, scorer.space.optimizer) for p in programs)
        assert ours.step_time_s == pytest.approx(theirs.step_time_s, rel=1e-6), candidate.settings
        for mine, other in zip(ours.stages, theirs.stages, strict=True):
            assert mine.offloaded_bytes == other.offloaded_bytes
            assert mine.memory_bytes == other.memory_bytes


@pytest.mark.parametrize(
    ("name", "draws"),
    [("uneven", 12), *(slow(name, 300) for name in JOBS if name != "small layers")],
)
def test_no_plan_that_offloads_is_under_a_bound(name, draws):
    space = scorer_for(name).space  # Other tests count on what that scorer has seen.
    solver, chance, broken, plans = Solver(Scorer(space, NO_CAP)), random.Random(0), [], []
    floors = {one: bound.Floors(solver, space.first_variant, one) for one in space.offloadings}
    for _ in range(draws):
        mesh, offloading = chance.choice(space.meshes), chance.choice(space.offloadings[1:])
        shaping = chance.choice(space.shapings(mesh, space.first_variant))
        toggles = chance.choice(space.overlaps(mesh, shaping)) | offloading.toggles
        toggles[STAGE], toggles[DEGREE] = sharding = chance.choice(
            space.shardings(mesh, offloading.state)
        )
        for toggle in (SCHEDULE, VIRTUAL):
            toggles[toggle] = chance.choice(space.values(toggle, mesh, toggles))

        def solved(mode, cap, mesh=mesh, toggles=toggles):
            return solver.solve(mesh, toggles | {MODE: mode}, "test", cap)

        least, most = (solved("full", cap).memory_bytes for cap in (1, NO_CAP))
        cap = chance.choice([least, *[int(least + chance.random() * (most - least))] * 3])
        found = [solved(mode, cap) for mode in ("selective", "full")]
        plans += (fitting := [plan for plan in found if not plan.excess(cap, space.host_cap)])
        prices, own = solver.prices(mesh, toggles), floors[offloading]
        schedule = prices.stages(toggles[SCHEDULE], toggles[VIRTUAL]).schedule
        bounds = [
            own.shared_s(mesh, toggles[MICRO_BATCHES], cap),
            own.sharded_s(prices, own.with_collectives(prices), [sharding], cap),
            own.sharded_s(prices, bound.priced(prices), [sharding], cap, schedule),
            floors[Offloading()].sharded_s(prices, bound.priced(prices), [sharding], NO_CAP),
            bound.best_mode(prices, toggles, cap)[1],
        ]
        time_s = min((plan.time_s for plan in fitting), default=math.inf)
        if max(bounds) > time_s:
            shares = [round(bound_s / time_s, 3) for bound_s in bounds]
            broken.append(f"{mesh} {[*toggles.values()]} under {cap}: {shares}")
    assert not broken, "\n".join(broken)
    assert sum(plan.host_bytes > 0 for plan in plans) >= draws
    plans.sort(key=lambda plan: plan.memory_bytes)
    for largest in (plans[0], plans[len(plans) // 2]):
        cap = largest.memory_bytes
        printed_s = bound.least_bound_s([one for key, one in floors.items() if key.kept], cap)
        assert 0 < printed_s <= min(plan.time_s for plan in plans if plan.memory_bytes <= cap)


def test_pinned_offload_on_too_small_a_host_names_the_memory_that_it_needs():
    pins = BF16 | {OFFLOAD_STATE: True}
    with pytest.raises(CheckFailed, match="host's memory falls short") as error:
        autopar.tune(heavy(), ONE_GPU, strategy=pins, host_memory="16GiB")
    (enough,) = re.findall(r"--host-memory (\S+GiB)", str(error.value))
    assert autopar.tune(heavy(), ONE_GPU, strategy=pins, host_memory=enough).best.predicted["fits"]
    with pytest.raises(CheckFailed, match=r"no plan fits in 1.0+ GiB.*The smallest needs"):
        autopar.tune(heavy(), ONE_GPU, strategy=pins, host_memory="16GiB", memory="1GiB")


def test_the_search_is_no_worse_for_leaving_offload_free():
    job = autopar.Job.from_file(f"hf:{LLAMA_8B}", 512, 4096)
    free, pinned = (
        autopar.tune(job, "4xl40s", strategy=BF16 | pins).best.predicted["step_time_s"]
        for pins in ({}, {OFFLOAD_STATE: True})
    )
    assert free <= 1.01 * pinned


def test_a_cap_does_not_add_memory():
    plan = autopar.tune(heavy(), ONE_GPU, strategy=BF16, memory="200GiB", trials=8).best
    assert plan.predicted["peak_memory_bytes"] < ONE_GPU.memory_bytes
