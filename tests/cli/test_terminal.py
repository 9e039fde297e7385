import argparse
import shutil
import subprocess
from pathlib import Path

import pytest
import tiny_gpt
from planning_commands import autopar

from autopar.cli import perf
from autopar.cli.terminal import print_rows
from autopar.rows import Rows


def test_names_in_a_table_are_neither_cut_nor_read_as_markup(capsys):
    name = "[red]" + "layers.0." * 12 + ":smile:"
    print_rows(Rows(["worst in"], [[name]]), [True])
    assert name in capsys.readouterr().out


@pytest.mark.parametrize("spec", ["1xh100", "16xh100"])
def test_only_several_devices_have_collectives(spec):
    out = autopar("cluster", "show", spec).out
    assert "TFLOP/s" in out and ("allreduce" in out) == (spec != "1xh100")


def test_a_megabyte_is_a_million_bytes_everywhere(tmp_path):
    limits = perf._limits(argparse.Namespace(size=["1MB,1M,1MiB"], max_time=["64K=0.5"]))
    assert limits == {10**6: None, 1 << 20: None, 1 << 16: 0.5}
    flags = ("--cluster", "1xh100", "--memory", "1MB", "--json")
    assert "976.6 KiB" in autopar("tune", tiny_gpt.__file__, *flags, "--out", tmp_path).err


def test_setup_speaks_only_when_it_installs(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "scripts", tmp_path / "scripts")
    (tmp_path / ".venv" / "bin").mkdir(parents=True)
    for name in ("python", "pip"):
        (tmp_path / ".venv" / "bin" / name).symlink_to(shutil.which("true"))
    command = ["bash", tmp_path / "scripts" / "setup"]
    first, second = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert "installing into .venv" in first.stderr and not second.stderr
