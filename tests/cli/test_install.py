"""Installs the committed tree, and runs the main job far from the checkout."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from planning_commands import write_model

CHECKOUT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("git") and (CHECKOUT / ".git").exists()), reason="needs a git checkout"
    ),
]


def call(*words, **options):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(command, *words):
    """With the build tools and dependencies that are here already."""
    call(sys.executable, "-m", "pip", command, "--no-deps", "--no-build-isolation", *words)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_tunes_and_runs_beside_a_users_runtime_module(source, tmp_path):
    clone, target, home = tmp_path / "clone", tmp_path / "site", tmp_path / "home"
    call("git", "clone", "--quiet", CHECKOUT, clone)
    if source == "wheel":
        pip("wheel", "--wheel-dir", tmp_path, clone)
        pip("install", "--target", target, *tmp_path.glob("*.whl"))
    else:
        pip("install", "--target", target, f"git+{clone.as_uri()}")
    shutil.rmtree(clone)
    assert {p.name for p in target.iterdir() if p.suffix != ".dist-info"} == {"autopar", "bin"}

    home.mkdir()
    (home / "runtime.py").write_text("SMALL = 16\n")
    neighbour = ("WIDTH, LAYERS = 4096", "from runtime import SMALL\nWIDTH, LAYERS = SMALL")
    write_model(home / "net.py", neighbour, ("8192", "8"))
    there = {"cwd": home, "env": os.environ | {"PYTHONPATH": str(target)}}
    script = "import autopar.runtime.engine as engine; print(engine.__file__)"
    assert Path(call(sys.executable, "-c", script, **there).strip()).is_relative_to(target)

    flags = ("--cluster", "2xh100", "--mesh", "dp=2", "--trials", 2)
    launch = call(target / "bin" / "autopar-tune", "net.py", *flags, **there).splitlines()[-1]
    assert "Plotly" in (home / "results" / "net" / "report.html").read_text(encoding="utf-8")
    command, *words = launch.split()
    losses = json.loads(call(target / "bin" / command, *words, "--steps=3", "--json", **there))
    first, _, last = losses["loss"]
    assert math.isfinite(first) and last < first
