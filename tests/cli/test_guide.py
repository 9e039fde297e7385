import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from autopar.cli.main import _parse

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "guide.md").read_text()
FINE_TUNING, _, THE_REST = GUIDE.partition("## `autopar run`")


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(text):
    return [line for block in blocks(text, "bash") for line in block.splitlines()]


def follow(text, folder):
    """Do as the reader would: save the scripts, and type the commands. Returns what they print."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    for script in blocks(text, "python"):
        (folder / script.splitlines()[0].removeprefix("# ")).write_text(script)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {
        "PATH": path,
        "AUTOPAR_TIMEOUT_S": "600",
    }
    printed = ""
    for command in commands(text):
        done = subprocess.run(
            shlex.split(command), cwd=folder, env=environment, capture_output=True, text=True
        )
        print("$", command, "\n", done.stdout[-1500:], flush=True)
        assert done.returncode == 0, done.stderr
        printed += done.stdout
    return printed


def test_the_guides_commands_parse():
    found = re.findall(r"(?:^|-m )autopar[ -](\w+ [^\"`\n]*--[^\"`\n]*)", GUIDE, re.MULTILINE)
    assert {_parse(shlex.split(line))[1].command for line in found} == {"tune", "run", "verify"}


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_guide_fine_tunes_resumes_exports_and_generates(tmp_path):
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained("openai-community/gpt2")
    except OSError:
        pytest.skip("needs openai-community/gpt2")
    printed = follow(FINE_TUNING, tmp_path)
    assert "Trained steps 1 to 3" in printed and "Trained steps 4 to 6" in printed
    assert re.search(r"A Python function( \w+){3}", printed)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_rest_of_the_guide_runs(tmp_path):
    printed = follow(THE_REST, tmp_path)
    for text in ("The plan matches one device", "step 4: loss", "accuracy: [0.", "[256, 512]"):
        assert text in printed
