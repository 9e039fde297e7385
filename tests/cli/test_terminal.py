import argparse
import shutil
import subprocess
from pathlib import Path

import pytest
from planning_commands import autopar

from autopar.cli import perf
from autopar.cli.terminal import print_rows
from autopar.rows import Rows
from autopar.units import parse_bytes


def test_names_in_a_table_are_neither_cut_nor_read_as_markup(capsys):
    name = "[red]" + "layers.0." * 12 + ":smile:"
    print_rows(Rows(["worst in"], [[name]]), [True])
    assert name in capsys.readouterr().out


def test_cluster_alone_lists_its_actions():
    assert "{import,show}" in autopar("cluster").err


@pytest.mark.parametrize("spec", ["1xh100", "16xh100"])
def test_only_several_devices_have_collectives(spec):
    out = autopar("cluster", "show", spec).out
    assert "TFLOP/s" in out and ("allreduce" in out) == (spec != "1xh100")


def test_a_megabyte_is_binary_for_perf_and_decimal_for_memory():
    limits = perf._limits(argparse.Namespace(size=["1MB,1M,1MiB"], max_time=[]))
    assert (list(limits), parse_bytes("1MB")) == ([1 << 20], 10**6)
    assert "2^20" in autopar("perf", "--help").out and "40e9" in autopar("tune", "--help").out


def test_setup_speaks_only_when_it_installs(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "scripts", tmp_path / "scripts")
    (tmp_path / ".venv" / "bin").mkdir(parents=True)
    for name in ("python", "pip"):
        (tmp_path / ".venv" / "bin" / name).symlink_to(shutil.which("true"))
    command = ["bash", tmp_path / "scripts" / "setup"]
    first, second = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert "installing into .venv" in first.stderr and not second.stderr
