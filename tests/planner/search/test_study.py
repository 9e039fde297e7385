import json

import optuna
import pytest
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage
from planning_commands import autopar as command
from planning_commands import write_model
from planning_jobs import mlp

import autopar
from autopar.planner.search.score import Scorer
from autopar.runtime.ranks.launch import run_ranks


def small_job():
    return mlp(16, 1024, [4096] * 6)


def trials_in(path):
    storage = JournalStorage(JournalFileBackend(str(path)))
    (name,) = optuna.get_all_study_names(storage)
    return optuna.load_study(study_name=name, storage=storage).trials


def test_each_mesh_and_set_of_toggles_that_is_scored_is_a_trial(tmp_path):
    result = autopar.tune(small_job(), "4xh100", memory="5GiB", study=tmp_path / "study.log")
    trials = trials_in(tmp_path / "study.log")
    for plan in result.details["tried"]:
        given = plan["mesh"] | plan["strategy"]
        replicas = given["dp"] * given["sep"] if given["sharding.stage"] else 1
        given["sharding.degree"] = given["sharding.degree"] or replicas
        assert any(all(given.get(k, v) == v for k, v in t.params.items()) for t in trials), given
    assert all(trial.distributions == trials[0].distributions for trial in trials)
    assert trials[0].distributions["tp"] == optuna.distributions.IntDistribution(1, 4, log=True)
    own = [t for t in trials if t.user_attrs["proposed_by"] == "best first"]
    assert len(own) == result.facts["search"]["trials"] > 3
    quickest_s = min(t.values[0] for t in own if t.values[1] <= 5 << 30)
    found_by = "optuna" if quickest_s == result.best.predicted["step_time_s"] else "mcmc"
    assert result.facts["search"]["found_by"] == found_by


def test_the_same_inputs_give_the_same_plans_with_and_without_a_file(tmp_path):
    paths = [None, tmp_path / "study.log", tmp_path / "study.log"]
    results = [autopar.tune(small_job(), "4xh100", trials=40, study=path) for path in paths]
    assert len({tuple(plan.fingerprint for plan in r.pareto) for r in results}) == 1
    assert [r.facts["search"]["resumed_trials"] for r in results] == [0, 0, 40]
    proposers = [trial.user_attrs["proposed_by"] for trial in trials_in(paths[1])]
    assert proposers.count("best first") + proposers.count("tpe") == 40 > proposers.count("tpe") > 0


def test_a_study_resumes_only_with_the_same_inputs(tmp_path):
    job, path = small_job(), tmp_path / "study.log"
    first = autopar.tune(job, "2xh100", trials=10, study=path)
    resumed = autopar.tune(job, "2xh100", trials=20, study=path)
    other = autopar.tune(job, "2xh100", trials=4, study=path, memory="20GiB")
    searches = [result.facts["search"] for result in (first, resumed, other)]
    assert [(s["resumed_trials"], s["trials"]) for s in searches] == [(0, 10), (10, 20), (0, 4)]
    assert resumed.best.fingerprint == autopar.tune(job, "2xh100", trials=20).best.fingerprint
    path.write_text("not a study\nat all\n")
    with pytest.raises(autopar.AutoparError, match="Delete it"):
        autopar.tune(job, "2xh100", trials=4, study=path)


def test_a_study_outlives_a_run_that_was_killed_as_it_wrote(tmp_path):
    job, path = small_job(), tmp_path / "study.log"
    autopar.tune(job, "2xh100", trials=10, study=path)
    path.write_bytes(path.read_bytes()[:-30])
    (tmp_path / "study.log.lock").symlink_to(path)
    assert autopar.tune(job, "2xh100", trials=10, study=path).facts["search"]["resumed_trials"] > 8
    path.write_bytes(path.read_bytes() + b'{"op_code":99,"worker_id":""}\n')
    with pytest.raises(autopar.AutoparError, match="Delete it"):
        autopar.tune(job, "2xh100", trials=10, study=path)


def test_earlier_runs_into_a_study_do_not_change_a_search(tmp_path):
    job, path = small_job(), tmp_path / "study.log"
    autopar.tune(job, "4xh100", trials=30, study=path)
    fresh, again = (autopar.tune(job, "4xh100", trials=45, study=one) for one in (None, path))
    tried = [[(p["mesh"], p["strategy"]) for p in one.details["tried"]] for one in (fresh, again)]
    assert tried[0] == tried[1]


def tune_into(path):
    torch.distributed.barrier()
    return autopar.tune(small_job(), "4xh100", trials=30, study=path).best.fingerprint


def test_processes_share_a_study(tmp_path):
    assert len(set(run_ranks(tune_into, 2, tmp_path / "study.log"))) == 1
    autopar.tune(small_job(), "4xh100", trials=30, study=tmp_path / "alone.log")
    shared, alone = (
        {str(trial.params) for trial in trials_in(tmp_path / name)}
        for name in ("study.log", "alone.log")
    )
    assert shared == alone


@pytest.mark.parametrize("phase", ["optuna", "mcmc"])
def test_ctrl_c_keeps_the_best_so_far_and_the_study_resumes(tmp_path, phase):
    job, path, seen = small_job(), tmp_path / "study.log", []

    def interrupt(now, best_s):
        seen.append((now, best_s))
        if sum(name == phase for name, _ in seen) == 3:
            raise KeyboardInterrupt

    stopped = autopar.tune(job, "2xh100", trials=30, study=path, progress=interrupt)
    assert stopped.facts["search"]["interrupted"]
    assert stopped.best.predicted["step_time_s"] == seen[-1][1]
    resumed = autopar.tune(job, "2xh100", trials=30, study=path)
    assert 0 < resumed.facts["search"]["resumed_trials"] <= resumed.facts["search"]["trials"] == 30
    assert resumed.best.fingerprint == autopar.tune(job, "2xh100", trials=30).best.fingerprint


def test_an_interrupted_command_writes_its_results(tmp_path, monkeypatch):
    score = Scorer.score

    def interrupted(scorer, *arguments):
        if len(scorer.scored) == 3:
            raise KeyboardInterrupt
        return score(scorer, *arguments)

    monkeypatch.setattr(Scorer, "score", interrupted)
    model, out = write_model(tmp_path / "net.py"), tmp_path / "out"
    outcome = command("tune", model, "--cluster", "4xh100", "--out", out)
    assert outcome.status == 130 and "until it was interrupted" in " ".join(outcome.out.split())
    assert json.loads((out / "summary.json").read_text())["search"]["evaluations"] == 3
    assert command("inspect", out).status == 0
