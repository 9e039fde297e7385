"""Checks each architecture of the zoo against one process, and writes the table in the docs.

    python benchmarks/zoo.py [NAME ...]

Each model trains for two steps under its searched plan and five random ones, on 2 and on 4 ranks.
Results for models that are not named are kept.
"""

import argparse
import json
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT / "tests/support")  # This folder has a file of the same name.

import torch  # noqa: E402
import transformers  # noqa: E402
from zoo import ZOO  # noqa: E402
from zoo_checks import Subject  # noqa: E402

from autopar.errors import CaptureError  # noqa: E402
from autopar.runtime.ranks.launch import preload_in_ranks  # noqa: E402

RESULTS, PAGE = ROOT / "results" / "zoo.json", ROOT / "docs" / "models.md"
START, END = "<!-- table: benchmarks/zoo.py -->\n", "<!-- end of table -->\n"
RANDOM_PLANS = 5
ONE_AT_A_TIME = threading.Lock()  # Capture patches torch for the whole process.
WRITING = threading.Lock()


def prepare(name: str) -> tuple[Subject, list, dict]:
    """The captured model, its plans, and what can be said without running them."""
    subject, searched, plans = Subject(ZOO[name]), {}, []
    for ranks in (2, 4):
        first = zlib.crc32(f"{name} {ranks}".encode())
        searched[ranks] = subject.searched_plan(ranks)
        plans += [searched[ranks], *subject.random_plans(ranks, range(first, first + RANDOM_PLANS))]
    facts = {
        "meshes": [str(plan.mesh) for plan in plans],
        "searched": {ranks: str(plan.mesh) for ranks, plan in searched.items()},
        "block_weight_share": subject.block_weight_share() if ZOO[name].is_transformer else None,
        "fixed_sizes": subject.fixed_sizes(),
        "couples_rows": subject.couples_rows(),
        "ops_that_gather_rows": subject.ops_that_gather_rows(),
    }
    return subject, plans, facts


def check(name: str) -> bool:
    try:
        with ONE_AT_A_TIME:
            subject, plans, facts = prepare(name)
        subject.assert_exact(plans)
        found = {"outcome": "exact", **facts}
    except CaptureError as error:
        found = {"outcome": "refused", "reason": str(error).partition("\n")[0]}
    except Exception as error:
        found = {"outcome": "failed", "reason": f"{type(error).__name__}: {error}"}
    with WRITING:
        record(name, found)
        print(f"{name}: {found['outcome']} {found.get('reason', '')}", flush=True)
    return found["outcome"] == "exact"


def table(models: dict) -> str:
    exact = sum(found["outcome"] == "exact" for found in models.values())
    lines = [
        f"{exact} of {len(models)} are exact under all their plans.\n",
        "| model | block weights on a rank at tp=2 | micro-batches | new capture for "
        "| ops that gather the rows under dp |",
        "|---|---|---|---|---|",
    ]
    for name, found in models.items():
        cells = [f"**{found['outcome']}**", "", "", ""]
        if found["outcome"] == "exact":
            share = found["block_weight_share"]
            cells = [
                f"{share:.0%}" if share else "",
                "no" if found["couples_rows"] else "yes",
                ", ".join(f"other {size}" for size in found["fixed_sizes"]),
                ", ".join(f"`{op}`" for op in found["ops_that_gather_rows"]),
            ]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def record(name: str, found: dict) -> None:
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {"models": {}}
    models = results["models"] | {name: found}
    results["models"] = {name: models[name] for name in ZOO if name in models}
    results["versions"] = {"torch": torch.__version__, "transformers": transformers.__version__}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    before, _, rest = PAGE.read_text().partition(START)
    PAGE.write_text(before + START + table(results["models"]) + END + rest.partition(END)[2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(ZOO)}")
    parser.add_argument("--jobs", type=int, default=1, help="models whose ranks run at once")
    options = parser.parse_args()
    names = options.names or list(ZOO)
    if unknown := [name for name in names if name not in ZOO]:
        parser.error(f"the zoo has no {unknown[0]}")
    built = [ZOO[name].build() for name in names]
    modules = {type(module).__module__ for model in built for module in model.modules()}
    preload_in_ranks(["autopar.runtime.engine", "autopar.planner.tune", *sorted(modules)])
    with ThreadPoolExecutor(options.jobs) as pool:
        return int(not all(list(pool.map(check, names))))


if __name__ == "__main__":
    sys.exit(main())
