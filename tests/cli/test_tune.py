import json
import shlex
import shutil

import pytest
from planning_commands import RESULTS_V1, assert_refused, autopar, contents, write_model

from autopar import __version__
from autopar.cli.main import COMMANDS, tune_main
from autopar.ir.plan.context import DistContext
from autopar.ir.plan.strategy import FIELDS

QUICK = ("--cluster", "2xh100", "--trials", 2)
DRAWN = (*QUICK, "--sampler", "random")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    home = tmp_path_factory.mktemp("tune")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        outcome = autopar("tune", write_model(home / "net.py"), *QUICK, "--json")
    assert outcome.status == 0, outcome.err
    return home / "results" / "net", outcome


def test_the_default_folder_holds_the_results(tuned):
    folder, outcome = tuned
    points = {f"pareto/{k}.pkl" for k in range(len(outcome.document["pareto"]))}
    assert {str(path.relative_to(folder)) for path in contents(folder)} == points | {
        "dist_context.pkl",
        "summary.json",
        "details.json",
        "rank_mapping.json",
        "report.html",
        "study.log",
    }


def test_json_is_the_summary_and_nothing_else(tuned):
    folder, outcome = tuned
    assert outcome.document == json.loads((folder / "summary.json").read_text())
    assert "the model file talks" in outcome.err
    assert autopar("inspect", folder, "--json").out == outcome.out


def test_the_summary_describes_the_saved_plans(tuned):
    folder, outcome = tuned
    summary = outcome.document
    assert summary["format"] == 1 and summary["best"]["context"] == "dist_context.pkl"
    for entry in (summary["best"], *summary["pareto"]):
        plan = DistContext.load(folder / entry["context"])
        assert list(entry["mesh"]) == ["dp", "tp", "pp", "sep", "ep"]
        assert entry["mesh"] == plan.mesh.degrees and plan.mesh.world_size == 2
        assert entry["strategy"] == plan.strategy.to_dict()
        assert entry["strategy"].keys() == FIELDS.keys()
        assert entry["predicted"]["fits"] is True
    times = [entry["predicted"]["step_time_s"] for entry in summary["pareto"]]
    sizes = [entry["predicted"]["peak_memory_bytes"] for entry in summary["pareto"]]
    assert times == sorted(times) and sizes == sorted(sizes, reverse=True)
    assert summary["best"]["predicted"]["step_time_s"] == times[0]
    assert 0 < summary["search"]["lower_bound_s"] <= times[0]
    assert summary["search"]["trials"] == 2 and "seconds" in summary["search"]


def test_why_gives_a_line_that_scores_the_layout(tuned):
    last = json.loads((tuned[0] / "details.json").read_text())["tried"][-1]["mesh"]
    mesh = ",".join(f"{axis}={degree}" for axis, degree in last.items())
    why = autopar("inspect", tuned[0], "--why", mesh, "--json").document
    scored = autopar(*shlex.split(why["predict"])[1:], "--json").document
    assert scored["mesh"] == why["tried"][0]["mesh"]
    assert scored["strategy"] == why["tried"][0]["strategy"]


def test_people_see_the_winner_the_costly_ops_and_the_launch_line(tmp_path):
    model = write_model(tmp_path / "net.py", ("x.square()", "torch.linalg.inv(x.view(-1, 4, 4))"))
    folder = tmp_path / "[red]my results"
    out = autopar("tune", model, *DRAWN, "--mesh", "dp=2", "--out", folder).out
    for phrase in ("Winner: dp=2", "plain data parallel", "one device", "not a measurement"):
        assert phrase in out
    assert "without a sharding rule" in out and "linalg_inv" in out and "lower bound" in out
    launch = ["autopar", "run", str(model), "--context", str(folder / "dist_context.pkl")]
    assert shlex.split(out.splitlines()[-1]) == launch


def test_flags_override_the_strategy_file_and_pin_the_winner(tmp_path):
    (tmp_path / "pins.yaml").write_text("sharding: {stage: 1}\nrecompute: {mode: full}\n")
    pins = ("--strategy", tmp_path / "pins.yaml", "--set", "sharding.stage=2", "--mesh", "dp=2")
    model = write_model(tmp_path / "net.py")
    outcome = autopar("tune", model, *DRAWN, *pins, "--precision=bf16", "--out", tmp_path, "--json")
    wanted = {"sharding.stage": 2, "recompute.mode": "full", "amp.dtype": "bf16"}
    assert wanted.items() <= outcome.document["best"]["strategy"].items()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    outcome = autopar(command, "--help")
    assert outcome.status == 0
    assert "example: autopar" in outcome.out and "--json" in outcome.out


def test_the_short_command_is_tune(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["autopar-tune", "--help"])
    with pytest.raises(SystemExit):
        tune_main()
    assert capsys.readouterr().out == autopar("tune", "--help").out


BRANCH = (
    "        return x.square()",
    "        if x.sum() > 0:\n            x = -x\n        return x",
)
BAD_INPUTS = {
    "import": ([("import torch\n", "import absent_module\n")], [], ["absent_module", "net.py:1"]),
    "syntax": ([("def build_model():", "def build_model()")], [], ["SyntaxError", "net.py"]),
    "function": ([("def example_batch", "def batch")], [], ["has no example_batch()"]),
    "capture": ([BRANCH], [], ["cannot capture", "net.py:26: if x.sum() > 0:"]),
    "mesh": ([], ["--mesh", "dp=3"], ["dp=3", "impossible on 2 devices"]),
    "axis": ([], ["--mesh", "tpp=2"], ["unknown mesh axis 'tpp'", "Did you mean"]),
    "field": ([], ["--set", "sharding.stag=1"], ["sharding.stag", "Did you mean 'stage'"]),
    "value": ([], ["--set", "sharding.stage=7"], ["sharding.stage cannot be '7'"]),
    "memory": ([], ["--memory", "lots"], ["'lots'", "40GiB"]),
    "cluster": ([], ["--cluster", "2xh1000"], ["h1000"]),
}


@pytest.fixture
def earlier(tmp_path):
    """Results of an earlier run, which the test must leave as they are."""
    folder = shutil.copytree(RESULTS_V1, tmp_path / "earlier")
    before = contents(folder)
    yield folder
    assert contents(folder) == before


@pytest.mark.parametrize("case", BAD_INPUTS)
@pytest.mark.parametrize("command", ["tune", "predict"])
def test_bad_input_is_named_and_harms_nothing(command, case, earlier, tmp_path):
    edits, flags, phrases = BAD_INPUTS[case]
    model = write_model(tmp_path / "net.py", *edits)
    out = earlier if command == "tune" else earlier / "dist_context.pkl"
    outcome = autopar(command, model, "--cluster", "2xh100", "--mesh", "dp=2", *flags, "--out", out)
    assert_refused(outcome, *phrases)


def test_nothing_fits_is_status_1_and_still_one_document(earlier, tmp_path):
    model = write_model(tmp_path / "net.py")
    flags = ("--mesh", "dp=2", "--memory", "2GiB", "--out", earlier, "--json")
    outcome = autopar("tune", model, *QUICK, *flags)
    assert_refused(outcome, "no plan fits in 2.0 GiB", "The smallest needs", "Try", status=1)
    assert outcome.document["ok"] is False and "no plan fits" in outcome.document["error"]


def test_measuring_another_cluster_is_refused_before_the_search(earlier, tmp_path):
    model = write_model(tmp_path / "net.py")
    outcome = autopar("tune", model, "--cluster", "16xh100", "--measure", 2, "--out", earlier)
    assert_refused(outcome, "--measure runs plans on this machine")


def test_a_missing_model_file_is_named(earlier, tmp_path):
    assert_refused(autopar("tune", tmp_path / "gone.py", *QUICK, "--out", earlier), "gone.py")


def test_a_cap_without_a_unit_is_pointed_out(tmp_path):
    model = write_model(tmp_path / "net.py")
    outcome = autopar("tune", model, "--cluster", "2xh100", "--memory", 40, "--out", tmp_path)
    assert_refused(outcome, "--memory 40GiB", status=1)


def test_version():
    assert autopar("--version")[:2] == (0, f"autopar {__version__}\n")
