"""A copy of the source, for tests of what happens once something is added to it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = ("autopar", "ir", "frontend", "runtime", "costmodel", "planner")


def copy_source(folder):
    for layer in LAYERS:
        shutil.copytree(ROOT / layer, folder / layer, symlinks=True)


def call_in(folder, function, *arguments):
    """Runs a test module's function in a new process, on the source in `folder`."""
    code = (
        f"import autopar, sys; assert autopar.__file__.startswith({str(folder)!r})\n"
        f"from {function.__module__} import {function.__name__} as run; run(*sys.argv[1:])"
    )
    path = os.pathsep.join(map(str, (folder, ROOT / "tests" / "support", ROOT)))
    command = [sys.executable, "-P", "-c", code, *arguments]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
