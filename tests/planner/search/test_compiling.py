"""When the search compiles, and what it says of that."""

import functools
import socket
from dataclasses import replace
from unittest import mock

import pytest
import torch
from cpu_profile import cpu_cluster
from exactness import built
from small_models import llama, tokens

import autopar
from autopar.costmodel.calibration import bench_compiled
from autopar.costmodel.calibration.calibrate import calibrate
from autopar.costmodel.hardware.compiler import Compiler
from autopar.costmodel.presets import preset
from autopar.costmodel.profile_format import decode
from autopar.costmodel.simulate import compiled
from autopar.planner import measure

COMPILE = "compile.enable"
QUICK, SLOW = Compiler(1, 0.5, 3.0), Compiler(200, 4.0, 3.0)


@functools.cache
def job():
    wide = functools.partial(llama, hidden_size=512, intermediate_size=2048)
    return autopar.Job(built(wide), tokens(rows=64, length=512, mask=False))


def test_a_gpus_preset_compiles_and_gives_the_time_for_that():
    free, eager = (
        autopar.tune(job(), preset("h100", 1), strategy={"amp.dtype": "bf16"} | pins)
        for pins in ({}, {COMPILE: False})
    )
    assert free.best.strategy[COMPILE] and not eager.best.strategy[COMPILE]
    assert free.best.predicted["step_time_s"] < 0.97 * eager.best.predicted["step_time_s"]
    assert free.best.predicted["compile_s"] > 0 == eager.best.predicted["compile_s"]
    assert any("to compile" in note for note in free.facts["notes"])


@pytest.mark.parametrize(("compiler", "wins"), [(None, False), (QUICK, True), (SLOW, False)])
def test_a_profile_compiles_where_it_has_measured_a_gain(compiler, wins):
    cluster = decode(replace(cpu_cluster(2), compiler=compiler).to_dict())
    assert cluster.compiler == compiler
    assert autopar.tune(job(), cluster).best.strategy[COMPILE] == wins


def test_the_notes_are_of_the_plan_that_was_measured_fastest():
    result = autopar.tune(job(), replace(cpu_cluster(2), compiler=QUICK))
    plans, remarks = zip(*result.finalists(2))
    assert remarks[0] == {key: result.facts[key] for key in ("notes", "replicated_ops")}
    result.finalists = lambda _: [(plans[0], remarks[0]), (plans[1], {"notes": ["of the second"]})]
    times = [{"step_time_s": 2.0}, {"step_time_s": 1.0}]
    with mock.patch.object(measure, "measure_plans", lambda *_: times):
        measure.keep_fastest(job(), result, 2)
    assert result.best.fingerprint == plans[1].fingerprint
    assert result.facts["notes"] == ["of the second"]


def test_a_machine_that_has_lost_its_compiler_does_not_compile():
    cluster = replace(cpu_cluster(2), compiler=QUICK)
    here = replace(cluster, hosts=(replace(cluster.hosts[0], hostname=socket.gethostname()),))
    with mock.patch.object(compiled, "has_compiler", lambda _: False):
        assert compiled.may_compile(cluster) and not compiled.may_compile(here)
        assert not autopar.tune(job(), here).best.strategy[COMPILE]


def test_a_model_with_nothing_to_compile_is_left_alone():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    plain = autopar.Job(model, torch.randn(32, 64), lambda model, x: model(x).sum())
    assert not autopar.tune(plain, preset("h100", 1)).best.strategy[COMPILE]


@pytest.mark.slow
def test_calibration_times_the_real_compiler():
    cluster = calibrate(1, progress=False)
    assert cluster.compiler.calls > 1 and 0.05 < cluster.compiler.slowdown < 20
    assert compiled.may_compile(cluster)


def test_a_stalled_small_call_does_not_make_kernels_free(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(bench_compiled, "_wall_s", lambda calls, *_: [60.0] * len(calls))
    monkeypatch.setattr(bench_compiled, "Timer", lambda device: lambda *_: (1e-3,))
    assert bench_compiled._timed(torch.device("cpu"), 1e-6).slowdown == 0.88
