import html
import json
import re
import shlex
from pathlib import Path

import pytest
from browser import BROWSER, browse
from planning_commands import assert_refused, autopar, write_model

from autopar.planner.report.size import advised_devices
from autopar.units import format_days, parse_count

TOKENS = (
    ("x = layer(x)", "x = layer(self.words(x) if x.shape[1:] == (64,) and x.ndim == 2 else x)"),
    (
        "        self.add_module(",
        "        self.words = nn.Embedding(50, WIDTH)\n        self.add_module(",
    ),
    ("torch.randn(8192, WIDTH)", "torch.ones(4, 64, dtype=torch.long)"),
)
# Its state takes 8 GiB. The pins keep each search short.
PINS = ("--memory", "6GiB", "--mesh", "tp=1,pp=1,sep=1", "--set", "sharding.stage=3")
FLAGS = ("--gpu", "H100", *PINS, "--set", "offload.optimizer=false")


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    home = tmp_path_factory.mktemp("size")
    model = write_model(home / "<img src=x>.py", *TOKENS, ("ones(4,", "ones(2048,"))
    flags = ("--tokens", "1.5B", "--price", 2.5, "--days", 0.03, "--out", home, "--json")
    outcome = autopar("size", model, *FLAGS, *flags)
    assert outcome.status == 0, outcome.err
    return outcome.document


def test_days_and_cost_follow_from_each_plan(sized):
    counts = [option["devices"] for option in sized["options"]]
    assert counts == sorted({*counts}) and counts[0] == sized["fewest"] and len(counts) > 3
    for option in sized["options"]:
        predicted = option["predicted"]
        assert predicted["fits"] and option["mesh"]["dp"] == option["devices"]
        hours = 1.5e9 / predicted["tokens_per_s_per_device"] / 3600
        assert option["gpu_hours"] == pytest.approx(hours, rel=1e-4)
        assert option["days"] == pytest.approx(option["gpu_hours"] / 24 / option["devices"])
        assert option["cost"] == pytest.approx(2.5 * option["gpu_hours"])
        assert (option["days"] <= 0.03) == (option["devices"] >= sized["fewest_in_time"])
    assert sized["fewest_in_time"] > sized["fewest"]


def test_tune_agrees_on_the_fewest(sized, tmp_path):
    _, *line = shlex.split(sized["tune"])
    assert f"{sized['fewest_in_time']}xh100" in line
    for devices, status in ((sized["fewest"], 0), (sized["fewest"] - 1, 1)):
        flags = ("--cluster", f"{devices}xh100", "--out", tmp_path)
        assert autopar(*line, *flags).status == status


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_the_page_plots_each_count_and_keeps_names_as_text(sized):
    dom = browse(Path(sized["plot"]), "--dump-dom")
    page = re.sub(r"<script.*?</script>", "", dom, flags=re.DOTALL)
    assert page.count('class="point"') == 2 * len(sized["options"])
    assert "<img" not in page and html.escape("<img src=x>") in page


def test_a_missed_deadline_fails_after_the_table(tmp_path):
    model = write_model(tmp_path / "net.py", ("8192", "4"))
    outcome = autopar("size", model, *FLAGS, "--steps", "1B", "--days", 1, "--out", tmp_path)
    assert outcome.status == 1
    assert "None ends within 1 day." in outcome.out and "GPU-hours" in outcome.out


def test_a_batch_without_tokens_needs_steps_for_a_cost(tmp_path):
    model = write_model(tmp_path / "net.py")
    assert_refused(autopar("size", model, *FLAGS, "--price", 2, "--out", tmp_path), "--steps N")


def test_where_nothing_fits_more_gpus_are_not_suggested(tmp_path):
    model, flags = write_model(tmp_path / "net.py"), ("--mesh", "dp=8192", "--memory", "1GiB")
    outcome = autopar("size", model, "--gpu", "h100", *flags, "--out", tmp_path)
    assert_refused(outcome, "no plan fits in 1.0 GiB", "a larger GPU", status=1)


def test_a_page_of_the_users_is_not_overwritten(tmp_path):
    (tmp_path / "size.html").write_text("mine")
    outcome = autopar("size", write_model(tmp_path / "net.py"), *FLAGS, "--out", tmp_path)
    assert_refused(outcome, "would be overwritten")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        *((f"--price={bad}", "one GPU-hour") for bad in ("-1", "0", "nan", "inf", "2$/h", "")),
        *((f"--days={bad}", "--days") for bad in ("0", "-3", "3d", "1e400")),
        *((f"--tokens={bad}", "number of tokens") for bad in ("1TB", "0", "-5B", "1,5T", "1e30")),
        ("--steps=0.5", "number of steps"),
        ("--steps=5 --tokens=5", "Keep one"),
        ("--gpu=h1000", "Did you mean 'h100'"),
    ],
)
def test_bad_amounts_are_named_before_the_model_is_read(flags, said):
    outcome = autopar("size", "absent.py", "--gpu", "h100", *flags.split(), "--json")
    assert_refused(outcome, said)
    assert json.loads(outcome.out)["ok"] is False


def test_counts_are_in_powers_of_a_thousand():
    counts = [parse_count(text, "tokens") for text in ("1T", "1.5b", "20 M", "10,000", "2e9")]
    assert counts == [10**12, 15 * 10**8, 2 * 10**7, 10**4, 2 * 10**9]


def test_without_a_deadline_the_advice_is_the_quickest_of_the_cheapest():
    steps_s = {1: 16.2, 2: 8.0, 4: 4.05, 8: 2.2}
    options = [{"devices": n, "predicted": {"step_time_s": s}} for n, s in steps_s.items()]
    assert advised_devices({"options": options, "deadline_days": None}) == 4
    assert advised_devices({"options": options, "deadline_days": 1, "fewest_in_time": None}) == 8


def test_what_was_left_out_is_named(tmp_path):
    config = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 1}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    flags = ("--gpu", "h100", "--out", tmp_path, "--json")
    notes = " ".join(autopar("size", f"hf:{path}", "--batch", 2, *flags).document["notes"])
    assert "assumes --seq 1024." in notes and "planned in fp32" in notes
    assert_refused(autopar("size", f"hf:{path}", "--gpu", "8xh100"), "only the GPU's name")


def test_a_short_run_is_told_in_units_that_suit_it():
    days = (1234.5, 0.9999, 0.25, 0.001, 1.64e-5, 1e-10)
    said = ["1,234 days", "1 day", "6 hours", "1.44 minutes", "1.42 seconds", "0.00000864 seconds"]
    assert [*map(format_days, days)] == said
