import copy
import json
import pickle
from pathlib import Path

import pytest
import torch

from autopar.errors import AutoparError, PlanError
from autopar.ir.plan.fields import SplitPoint
from autopar.ir.plan.strategy import Strategy


def test_unset_fields_read_as_defaults_and_are_not_pinned():
    strategy = Strategy()
    strategy.sharding.stage = 1
    strategy.amp.level = "O1"
    assert strategy.pinned() == {"amp.level": "O1", "sharding.stage": 1}
    assert (strategy["sharding.stage"], strategy.sharding.degree) == (1, None)
    assert strategy.dp_optimization.fuse_grad_size_in_MB == 32
    assert Strategy(json.loads(json.dumps(strategy.to_dict()))) == strategy


def test_copies_are_independent():
    strategy = Strategy({"recompute": {"layers": (1, 2)}})
    others = [Strategy(strategy), strategy.updated({}), copy.copy(strategy)]
    for other in [*others, pickle.loads(pickle.dumps(strategy))]:
        assert other == strategy
        other.sharding.stage = 3
        other.recompute.layers.append(9)
        assert other != strategy
    assert repr(strategy) == "Strategy({'recompute.layers': [1, 2]})"


def test_other_spellings_become_plain_data():
    strategy = Strategy({"amp.dtype": torch.bfloat16})
    strategy.dp_optimization.overlap_comm_cacl = False
    strategy.pipeline.split_spec = {"layers.3": SplitPoint.END}
    assert repr(strategy.pinned()) == (
        "{'amp.dtype': 'bf16', 'pipeline.split_spec': {'layers.3': 'END'}, "
        "'dp_optimization.overlap_comm_calc': False}"
    )


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("sharding.stage = 2", 2),
        ("sharding.degree=all", None),
        ("recompute.mode=none", "none"),
        ("recompute.layers=[1,0]", [1, 0]),
        ("recompute.layers=1,0", [1, 0]),
        ("amp.level=o2", "O2"),
        ("sharding.stage=p_g_os", 3),
        ("amp.init_loss_scaling=1e4", 10000),
        ("compile.enable=True", True),
        ("pipeline.schedule=1F1B", "1f1b"),
        ("pipeline.split_spec={h.1:end}", {"h.1": "END"}),
    ],
)
def test_assignments(text, value):
    assert list(Strategy.from_assignments([text]).pinned().values()) == [value]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shardng.stage=1", "Did you mean 'sharding.stage'"),
        ("sharding.stag=1", "Did you mean 'stage'"),
        ("sharding=1", "There are sharding.stage"),
        ("pipeline.schedule=gpip", "Did you mean 'gpipe'"),
        ("sharding.stage=true", "one of 0, 1, 2, 3"),
        ("gradient_merge.micro_batches=1.5", "whole number"),
        ("amp.init_loss_scaling=nan", "positive number"),
        ("pipeline.split_spec={h.1: middle}", "BEGINNING or END"),
        ("sharding.stage", "like sharding.stage=1"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(PlanError, match=message):
        Strategy.from_assignments([text])


def test_misspelt_attributes_are_refused():
    strategy = Strategy()
    with pytest.raises(PlanError, match="'stage'"):
        strategy.sharding.stag = 1
    with pytest.raises(PlanError, match="'sharding'"):
        strategy.shardng.stage = 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("json", '{"sharding.stage": 2, "amp": {"master_grad": false}}'),
        ("JSON", '// René\n{\n\t"sharding": {"stage": 2,}, /* x */ "amp.master_grad": "false",\n}'),
        ("yml", "{'sharding.stage': 2, 'amp.master_grad': False}"),
        ("yaml", "---\n# René\nsharding:\n  stage: 02\namp:\n  master_grad: no\nrecompute:\n"),
        ("toml", "# “mine”\n[sharding]\nstage = 2\n[amp]\nmaster_grad = false\n"),
    ],
)
def test_files_as_people_save_them(suffix, text, encoding, tmp_path):
    (tmp_path / f"strategy.{suffix}").write_text(text, encoding=encoding, newline="\r\n")
    pinned = Strategy.from_file(tmp_path / f"strategy.{suffix}").pinned()
    assert pinned == {"sharding.stage": 2, "amp.master_grad": False}


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("yaml", "", "is empty"),
        ("txt", "sharding.stage: 1", "End it in .json, .yaml or .toml"),
        ("json", '{"sharding.stage": 2', "not valid JSON.*line 1"),
        ("json", "{\n“sharding.stage”: 2}", "not valid JSON: line 2, '“sharding"),
        ("json", '{"sharding.stage": 1, "sharding.stage": 2}', "given twice"),
        ("json", '{"sharding.stage": 1, "sharding": {"stage": 2}}', "given twice"),
        ("toml", "```toml\nsharding.stage=2\n```\n", "not valid TOML.*line 1"),
        ("toml", "amp.dtype=bf16", "Invalid value.*line 1, column 11"),
        ("yaml", "sharding:\n  stage: 1\n  stage: 2", 'duplicate key "stage"'),
        ("yaml", "- 1\n- 2", "must hold a mapping"),
        ("yaml", "recompute:\n  mode:\n", "recompute.mode has no value"),
        ("yaml", "sharding:\n  stage:1", "Write stage: 1"),
        ("yaml", "sharding.stage:1", "a colon and a space"),
        ("yaml", "amp:\n\tdtype: bf16\n  level: O2", r"character '\\t'.* line 2"),
    ],
)
def test_bad_files_are_named(suffix, text, message, tmp_path):
    (tmp_path / f"plan.{suffix}").write_text(text, encoding="utf-8")
    with pytest.raises(AutoparError, match=f"plan.{suffix}.*{message}"):
        Strategy.from_file(tmp_path / f"plan.{suffix}")


def test_toml_layer_names_need_no_quotes(tmp_path):
    (tmp_path / "s.toml").write_text('[pipeline.split_spec]\nnet.layers.3 = "END"\nhead = "end"')
    spec = Strategy.from_file(tmp_path / "s.toml").pipeline.split_spec
    assert spec == {"net.layers.3": "END", "head": "END"}


def test_a_file_may_hold_every_default(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(Strategy().to_dict()))
    assert Strategy.from_file(tmp_path / "s.json") == Strategy()


def test_the_manuals_file_is_read(tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "commands.md").read_text()
    (tmp_path / "s.yaml").write_text(manual.split("```yaml")[1].split("```")[0])
    assert len(Strategy.from_file(tmp_path / "s.yaml").pinned()) == 3
