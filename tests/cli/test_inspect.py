"""On a format 1 results folder, whose list of tried plans is cut to a few for each mesh."""

import itertools
import json
import pickle
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from planning_commands import RESULTS_V1, assert_refused, autopar, contents

from autopar.costmodel.simulate.schedule import run_schedule
from autopar.costmodel.simulate.tasks import Stretch
from autopar.ir.plan.context import DistContext
from autopar.ir.plan.schedules import Schedule
from autopar.planner.report.folding import fold
from autopar.planner.report.trace import OMITTED, spans


def inspect(*flags):
    return autopar("inspect", RESULTS_V1, *flags)


def lines(outcome):
    assert outcome.status == 0, outcome.err
    return [" ".join(line.split()) for line in outcome.out.splitlines()]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RESULTS_V1, tmp_path / "results")


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_json_is_the_summary_exactly():
    assert inspect("--json").out == (RESULTS_V1 / "summary.json").read_text() + "\n"


def test_the_front_stands_beside_the_baselines():
    shown = lines(inspect())
    assert "Winner: tp=2,pp=2, 4 micro-batches, zero_bubble" in shown
    assert "plain data parallel 6.11 s 10.1 GiB 6.95× does not fit" in shown
    assert "2 2.02 s 3.3 GiB tp=4, 4 micro-batches" in shown
    assert shown[-2:] == json.loads((RESULTS_V1 / "summary.json").read_text())["launch"]


def test_points_of_the_front_that_read_alike_are_told_apart(folder):
    def repeat(summary):
        first = summary["pareto"][0]
        unfused = first["strategy"] | {"dp_optimization.fuse_all_reduce_ops": False}
        summary["pareto"] = [first, first | {"strategy": unfused}, first]

    edit(folder / "summary.json", repeat)
    shown = autopar("inspect", folder).out
    assert "as 0, with fuse_all_reduce_ops=false" in shown
    assert "as 0, with other dist attrs" in shown


def test_a_loose_lower_bound_gives_no_ratio(folder):
    assert "× the lower bound of" in inspect().out
    edit(folder / "summary.json", lambda summary: summary["search"].update(lower_bound_s=1e-9))
    assert "The lower bound is too loose" in autopar("inspect", folder).out


def test_a_near_miss_names_the_results_folder(folder):
    assert_refused(autopar("inspect", folder.parent), f"Give a folder in it: {folder}.")
    assert_refused(autopar("inspect", __file__), "is a model file", "results/test_inspect")


def test_measured_stands_beside_predicted(folder):
    def measure(summary):
        found = [{"failed": "rank 1 died\nTraceback"}, {"step_time_s": 0.5}, {"step_time_s": 4.04}]
        summary["measured"] = [p | {"measured": m} for p, m in zip(summary["pareto"], found)]
        summary["best"] = json.loads(json.dumps(summary["pareto"][1]))
        summary["best"]["predicted"]["measured"] = found[1]

    edit(folder / "summary.json", measure)
    shown = lines(autopar("inspect", folder))
    assert "879 ms failed tp=2,pp=2, 4 micro-batches, zero_bubble: rank 1 died" in shown
    assert "988 ms 500 ms +98% tp=2,pp=2, 4 micro-batches, 1f1b (kept)" in shown
    assert "2.02 s 4.04 s -50% tp=4, 4 micro-batches" in shown
    why = autopar("inspect", folder, "--why=pp=2", "--set=pipeline.schedule=zero_bubble", "--json")
    assert why.document["verdict"] == "not_kept"


def test_a_plan_is_folded_over_its_blocks():
    shown = lines(inspect("--plan", 0))
    assert shown == lines(autopar("inspect", RESULTS_V1 / "dist_context.pkl"))
    assert "layers.[0-3].up.weight 16384×4096 tp=Shard(0:16384)" in shown
    assert "layers.[0-3].down tp=Shard(1:16384) tp=Partial" in shown
    assert "1 layers.[2-3]" in shown
    assert "reduce_scatter tp 12 384.0 MiB" in shown
    assert "layers.[0-3] relu tp=Shard(1:16384) tp=Shard(1:16384)" in lines(inspect("--ops"))


def test_folding_keeps_apart_what_differs():
    named = [(f"h.{i}.experts.{j}.w", i == 2) for i in range(5) for j in range(2)]
    assert fold([*named, ("head", False)]) == [
        ("h.[0-1,3-4].experts.[0-1].w", False),
        ("h.2.experts.[0-1].w", True),
        ("head", False),
    ]


def test_names_are_not_read_as_markup(tmp_path):
    plan = DistContext.load(RESULTS_V1)
    weights = {f"[/bold]:smile:{name}": weight for name, weight in plan.weights.items()}
    replace(plan, weights=weights, predicted={}).save(tmp_path / "plan.pkl")
    assert "[/bold]:smile:layers.[0-3].up.weight" in autopar("inspect", tmp_path / "plan.pkl").out


def test_a_diff_lists_only_what_differs():
    found = inspect("--diff", 1, "--json").document["differences"]
    assert found.pop("settings") == [{"name": "pipeline.schedule", "a": "zero_bubble", "b": "1f1b"}]
    assert not any(found.values())
    shown = lines(inspect("--diff", 1, RESULTS_V1 / "pareto" / "2.pkl"))
    assert {"step time 988 ms 2.02 s +1.03 s", "mesh.tp 2 4", "layers.[2-3] 1 0"} <= set(shown)
    assert lines(inspect("--diff", 0))[-1] == "The plans are the same."


@pytest.mark.parametrize(
    ("flags", "verdict", "reason"),
    [
        ("tp=2,pp=2", "winner", "did not lose"),
        ("tp=4", "slower", "largest loss is in communication"),
        ("tp=2,pp=2 --set pipeline.schedule=1f1b", "slower", "109 ms (12.4%) longer"),
        ("dp=4", "does_not_fit", "the largest part is optimizer state, at 4.0 GiB"),
        ("pp=4 --set pipeline.schedule=gpipe", "screened_out", "never simulated"),
        ("dp=4 --set sharding.stage=3", "not_searched", "pinned to sharding.stage=0"),
        ("dp=4 --set amp.dtype=bf16", "not_searched", "never changes amp.dtype"),
        ("dp=3", "invalid", "all 4 devices"),
        ("ep=2", "invalid", "0 experts"),
    ],
)
def test_why(flags, verdict, reason):
    why = inspect("--why", *flags.split(), "--json").document
    assert why["verdict"] == verdict and reason in why["reason"]
    shown = lines(inspect("--why", *flags.split()))
    assert why["reason"] in shown
    assert (why["predict"] in shown) == (verdict not in ("winner", "invalid"))


def test_a_mesh_that_was_never_simulated_gets_its_predict_line(folder):
    edit(folder / "details.json", lambda details: details.update(tried=[]))
    why = autopar("inspect", folder, "--why", "pp=4", "--json").document
    assert why["verdict"] == "screened_out"
    assert why["predict"] == (
        "autopar predict net.py --cluster cluster_v1.json --memory 5GiB --mesh pp=4 "
        "--set gradient_merge.micro_batches=4"
    )


def test_the_trace_is_the_simulated_step(tmp_path):
    path = RESULTS_V1 / "pareto" / "1.pkl"
    assert autopar("inspect", path, "--trace", tmp_path / "step.json").status == 0
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    counts = Counter((event["tid"], event["name"]) for event in slices)
    assert [counts[stage, name] for stage in (0, 1) for name in ("forward", "backward")] == [4] * 4
    end_s = max(event["ts"] + event["dur"] for event in slices) / 1e6
    assert end_s == pytest.approx(DistContext.load(path).predicted["step_time_s"], rel=1e-4)
    for first, second in itertools.pairwise(slices):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"]


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_omitted_micro_batches_do_not_pass_for_bubbles(schedule):
    events, stretches = [], np.zeros((2, 4, 2, 5)) + Stretch(1, 0, 0, 0, 0)
    run_schedule(Schedule(schedule, 2, 1), 20, stretches, [0, 0], [0, 0], events)
    kept = [event for event in events if not 4 <= event[3] < 16]
    found = spans({"micro_batches": 20, "complete": False, "events": kept})
    gaps = [gap for gap in found if gap.kind == OMITTED]
    for stage, _, _, micro, start, end in events:
        covered = any(g.stage == stage and g.start_s <= start < end <= g.end_s for g in gaps)
        assert covered == (4 <= micro < 16)


def test_the_export_loads_as_the_same_plan(tmp_path):
    assert inspect("--plan", 2, "--export", tmp_path / "plan.json").status == 0
    exported = json.loads((tmp_path / "plan.json").read_text())
    assert exported == DistContext.load(RESULTS_V1 / "pareto" / "2.pkl").to_dict()
    assert autopar("inspect", tmp_path / "plan.json", "--json").document["dist_context"] == exported


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--plan 3", "Choose from 0 to 2"),
        ("--plan -1", "Choose from 0 to 2"),
        ("--diff 0 1 2", "two plans"),
        ("--diff absent.pkl", "cannot read absent.pkl"),
        ("--why tp=2 --plan 0", "do not go together"),
        ("--why zz=2", "unknown mesh axis"),
        ("--why tp=2 --set shardng.stage=1", "Did you mean"),
        ("--set sharding.stage=1", "Give --why MESH too"),
        ("--export dist_context.pkl", "ends in .json"),
        ("--trace summary.json", "would overwrite results"),
    ],
)
def test_bad_flags(flags, phrase, folder, monkeypatch):
    monkeypatch.chdir(folder)
    before = contents(folder)
    assert_refused(autopar("inspect", ".", *flags.split()), phrase)
    assert contents(folder) == before


def swap(old, new):
    return lambda content: content.replace(old, new)


@pytest.mark.parametrize(
    ("name", "damage", "flags", "phrase"),
    [
        ("summary.json", lambda content: content[:200], [], "is damaged"),
        ("summary.json", lambda _: b'{"accuracy": 0.9}', [], "not written by autopar-tune"),
        ("summary.json", swap(b'"format": 1', b'"format": 2'), [], "Upgrade autopar"),
        (
            "summary.json",
            swap(b'"fits"', b'"fit"'),
            [],
            "best.predicted: object missing required field fits",
        ),
        ("details.json", lambda _: b'{"format": 1}', ["--why", "tp=4"], "is damaged"),
        ("pareto/1.pkl", lambda content: content[:200], ["--plan", 1], "is damaged"),
        ("pareto/1.pkl", swap(b"step_time_s", b"step_time_x"), ["--plan", 1], "is damaged"),
        ("pareto/1.pkl", lambda _: pickle.dumps({"a": 1}), ["--diff", 1], "not a dist context"),
        ("pareto/1.pkl", lambda _: pickle.dumps(Path()), ["--plan", 1], "holds no code"),
    ],
)
def test_damaged_and_foreign_files(name, damage, flags, phrase, folder):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    assert_refused(autopar("inspect", folder, *flags), name, phrase)


def test_paths_that_hold_no_search(tmp_path):
    assert_refused(autopar("inspect", tmp_path), "holds no summary.json")
    assert_refused(autopar("inspect", tmp_path / "absent"), "does not exist")
    outcome = autopar("inspect", RESULTS_V1 / "dist_context.pkl", "--why", "tp=4")
    assert_refused(outcome, "Give the results folder")
