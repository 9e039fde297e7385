"""What release 0.1.0 (commit d06a85d) wrote opens whole, also once the formats have grown.

The fixture is tiny_gpt.py, tuned with 4 trials under tp=2, and then run for 2 steps.
"""

import json
import shutil
from pathlib import Path

import optuna
import pytest
import tiny_gpt
from optuna.storages.journal import JournalFileBackend, JournalStorage
from planning_commands import autopar
from source_copy import call_in, copy_source

from autopar import DistContext
from autopar.costmodel.profiles import load_cluster

RELEASE = Path(__file__).parent / "fixtures" / "release_0.1.0"
ADDITIONS = [
    ("ir/ops/cost.py", '"fp16": torch.float16', ', "fp8": torch.float8_e4m3fn'),
    ("ir/mesh.py", '_axis("sequence", depth=4)\n', '    cp: int = _axis("sequence", depth=3)\n'),
    ("ir/plan/strategy.py", 'prefix="compile"):\n', "    cuda_graphs: bool = flag(False)\n"),
]


def output(*words):
    outcome = autopar(*words)
    assert outcome.status == 0, outcome.err
    return outcome.out


def trials_in(path):
    storage = JournalStorage(JournalFileBackend(str(path)))
    studies = (
        optuna.load_study(study_name=n, storage=storage)
        for n in optuna.get_all_study_names(storage)
    )
    return {s.study_name: [(t.params, t.values) for t in s.trials] for s in studies}


def includes(ours, stored):
    if isinstance(stored, dict):
        return all(key in ours and includes(ours[key], value) for key, value in stored.items())
    if isinstance(stored, list) and len(ours) == len(stored):
        return all(map(includes, ours, stored))
    return ours == stored


def open_everything(folder):
    folder = Path(shutil.copytree(RELEASE, Path(folder) / "release"))
    results, profile = folder / "results", folder / "cluster.json"
    load_cluster(profile).save(folder / "again.json")
    assert includes(*(json.loads(f.read_text()) for f in (folder / "again.json", profile)))

    summary = json.loads((results / "summary.json").read_text())
    for number, entry in enumerate(summary["pareto"]):
        plan = DistContext.load(results / "pareto" / f"{number}.pkl")
        assert includes(plan.mesh.degrees, entry["mesh"]) and plan.mesh.world_size == 2
        assert includes(plan.strategy.to_dict(), entry["strategy"])
        assert plan.predicted["step_time_s"] == entry["predicted"]["step_time_s"]
    assert "tp=2" in output("inspect", results)
    assert "not searched" in output("inspect", results, "--why", "dp=2")
    assert "step time" in output("inspect", results, "--diff", results / "pareto" / "0.pkl")

    resume = ("--steps", 4, "--resume", folder / "checkpoint", "--json")
    resumed = output("run", tiny_gpt.__file__, "--context", results, *resume)
    assert json.loads(resumed)["loss"] == pytest.approx([2.5902111530, 2.5823912621], 1e-5)

    (name, trials), *others = trials_in(results / "study.log").items()
    assert len(trials) == 4 and not others
    pins = ("--mesh", "tp=2", "--trials", 4)
    output("tune", tiny_gpt.__file__, "--cluster", profile, *pins, "--out", results)
    assert trials_in(results / "study.log")[name] == trials


def test_it_opens_today(tmp_path):
    open_everything(tmp_path)


def test_it_opens_with_another_dtype_axis_and_strategy_field(tmp_path):
    copy_source(tmp_path)
    for path, after, addition in ADDITIONS:
        text = (tmp_path / path).read_text()
        assert text.count(after) == 1
        (tmp_path / path).write_text(text.replace(after, after + addition))
    call_in(tmp_path, open_everything, tmp_path)
