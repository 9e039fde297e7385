"""Run a plan's step on fake tensors: at any cluster size, with no GPU and no weights.

Prints each pipeline stage's peak memory and collectives. Exit status 1 if the ranks' collectives
do not match up.

example: autopar dry-run model.py --context results/model/dist_context.pkl
"""

import argparse
from collections import Counter
from typing import Any

from rich.console import Console
from rich.table import Table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model.py, or hf:MODEL_ID_OR_CONFIG_PATH")
    parser.add_argument("--context", required=True, metavar="P", help="a plan, or its folder")
    parser.add_argument("--batch", type=int, metavar="N", help="global batch of an hf: model")
    parser.add_argument("--seq", type=int, metavar="N", help="sequence length of an hf: model")
    parser.add_argument(
        "--every-stage", action="store_true", help="also run the stages that repeat another"
    )


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:,.2f} GiB"


def _collectives(stage: dict[str, Any]) -> str:
    counts, sizes = Counter[str](), Counter[str]()
    for entry in stage["collectives"]:
        name = f"{entry['op']} on {entry['group']}"
        counts[name] += entry["count"]
        sizes[name] += entry["count"] * entry["bytes"]
    return "\n".join(f"{counts[name]:,} {name}, {_size(n)}" for name, n in sizes.most_common())


def _show(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    table = Table("stage", "rank", "peak", "at rest", "collectives in a step", box=None)
    for stage in report["stages"]:
        sizes = (_size(stage[key]) for key in ("peak_memory_bytes", "between_steps_bytes"))
        ran = stage["run_as"] == stage["stage"]
        cells = [*sizes, _collectives(stage)] if ran else ["", "", f"as stage {stage['run_as']}"]
        table.add_row(str(stage["stage"]), str(stage["rank"]), *cells)
    console.print(table)
    predicted = report["predicted_peak_memory_bytes"]
    beside = f"; the plan predicted {_size(predicted)}" if predicted else ""
    peak = _size(report["peak_memory_bytes"])
    console.print(f"Peak memory with {report['device_type']} kernels: {peak}{beside}.")
    verdicts = [f"Mismatch: {mismatch}." for mismatch in report["mismatches"]]
    for line in [*report["notes"], *(verdicts or ["The ranks' collectives match up."])]:
        console.print(line)


def execute(args: argparse.Namespace) -> dict[str, Any]:
    from autopar.ir.context import DistContext
    from autopar.ir.job import Job
    from autopar.runtime.dry_run import dry_run

    context = DistContext.load(args.context)
    report = dry_run(Job.from_file(args.model, args.batch, args.seq), context, args.every_stage)
    if not args.json:
        _show(report)
    return report
