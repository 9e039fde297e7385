"""Checks every architecture that transformers lists, and writes the table in the docs.

python benchmarks/architectures.py [CLASS ...]

Results for classes that are not named are kept.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT / "tests/support")  # This folder has a file of the same name.

import torch  # noqa: E402
import transformers  # noqa: E402
from architecture_checks import sweep  # noqa: E402
from architectures import TASKS, listed  # noqa: E402

RESULTS, PAGE = ROOT / "results" / "architectures.json", ROOT / "docs" / "models.md"
START, END = "<!-- table: benchmarks/architectures.py -->\n", "<!-- end of table -->\n"


def table(models):
    lines = [
        "| task | listed | train when shrunk | exact | refused | wrong or crashed |",
        "|---" * 6 + "|",
    ]
    tasks = listed()
    for task in (*TASKS, "all"):
        count = Counter(m["outcome"] for n, m in models.items() if task in (tasks[n][0], "all"))
        trains = count.total() - count["does not train"]
        cells = [count.total(), trains, count["exact"], count["refused"]]
        cells.append(count["wrong"] + count["crash"])
        lines.append(f"| {task} | {' | '.join(map(str, cells))} |")
    return "\n".join(lines) + "\n"


def without_paths(reason):
    return re.sub(r"\S*/site-packages/", "", reason.partition("\n  called from")[0])


def record(found):
    models = json.loads(RESULTS.read_text())["models"] if RESULTS.exists() else {}
    for name, result in found.items():
        models[name] = {key: value for key, value in result.items() if key != "seconds"}
        models[name] |= {"reason": without_paths(result["reason"])} if "reason" in result else {}
    models = {name: models[name] for name in sorted(listed()) if name in models}
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(m)}" for name, m in models.items())
    RESULTS.write_text(
        f'{{\n "versions": {json.dumps(versions)},\n "models": {{\n{rows}\n }}\n}}\n'
    )
    before, _, rest = PAGE.read_text().partition(START)
    PAGE.write_text(before + START + table(models) + END + rest.partition(END)[2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CLASS")
    names = parser.parse_args().names or list(listed())
    if unknown := [name for name in names if name not in listed()]:
        parser.error(f"transformers lists no {unknown[0]} for these tasks")
    with tempfile.TemporaryDirectory() as folder:
        found = sweep(names, Path(folder, "log"))
    record(found)
    return int(any(result["outcome"] in ("wrong", "crash") for result in found.values()))


if __name__ == "__main__":
    sys.exit(main())
