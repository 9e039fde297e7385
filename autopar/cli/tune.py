"""Search for the fastest plan that fits, and write it with the Pareto front and a report.

example: autopar-tune examples/gpt.py --devices 2
         autopar-tune hf:config.json --batch 64 --seq 4096 --cluster 64xh100 --precision bf16
"""

import argparse
import atexit
import contextlib
import gc
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from autopar.cli import planning
from autopar.errors import AutoparError, CheckFailed

if TYPE_CHECKING:
    from autopar.costmodel.hardware.cluster import Cluster
    from autopar.frontend.job import Job
    from autopar.planner.results.result import Result


def configure(parser: argparse.ArgumentParser) -> None:
    planning.add_flags(parser)
    add = parser.add_argument
    add("--trials", type=int, metavar="N", help="Optuna trials, or random draws (default 48)")
    add(
        "--time-limit",
        type=float,
        metavar="S",
        help="return the best plan so far after about S seconds",
    )
    add("--seed", type=int, default=0, metavar="N", help="the same inputs give the same plan")
    add(
        "--sampler",
        choices=("tpe", "random"),
        default="tpe",
        help="random draws valid plans, unrefined",
    )
    add("--no-textbook", action="store_true", help="leave out the column-then-row layouts")
    add(
        "--measure",
        type=int,
        metavar="K",
        help="run the K best plans for real, and keep the fastest",
    )
    add("--out", metavar="DIR", help="default: results/<model file's stem>")


def execute(args: argparse.Namespace) -> dict[str, Any]:
    from autopar.cli.tables import show_summary
    from autopar.costmodel.profiles import load_cluster
    from autopar.frontend.job import Job
    from autopar.ir.mesh import parse_degrees
    from autopar.planner.results.result import check_folder
    from autopar.planner.tune import tune
    from autopar.units import parse_bytes

    strategy, degrees, cap = (
        planning.strategy_of(args),
        parse_degrees(args.mesh),
        None if args.memory is None else parse_bytes(args.memory),
    )
    if args.measure is not None and not 1 <= args.measure <= 32:
        raise AutoparError(f"--measure takes 1 to 32 plans, not {args.measure}.")
    atexit.register(gc.freeze)  # Freeing a large search object by object takes seconds.
    job = Job.from_file(args.model, args.batch, args.seq)
    folder = Path(args.out or Path("results", job.name))
    if folder.exists() and not folder.is_dir():
        raise AutoparError(f"--out {folder} is a file. Name a folder.")
    check_folder(folder)
    cluster = load_cluster(args.cluster, args.devices)
    if args.measure:
        _check_at_hand(cluster)
    with _progress() as progress:
        result = tune(
            job,
            cluster,
            mesh=degrees,
            strategy=strategy,
            memory=cap,
            trials=args.trials,
            time_limit=args.time_limit,
            seed=args.seed,
            sampler=args.sampler,
            textbook=not args.no_textbook,
            study=folder / "study.log",
            progress=progress,
        )
    where = {"--cluster": args.cluster, "--devices": args.devices}
    result.facts["cluster"]["arguments"] = [str(w) for f in where.items() if f[1] for w in f]
    if args.measure:
        _keep_fastest(job, result, args.measure)
    summary = result.save(folder)
    if not args.json:
        show_summary(summary, folder)
    return summary


@contextlib.contextmanager
def _progress() -> Iterator[Any]:
    from autopar.units import format_seconds

    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("capturing", total=None)

        def show(phase: str, best_s: float | None) -> None:
            bar.update(
                task, description=f"{phase}: best {format_seconds(best_s) if best_s else 'none'}"
            )

        yield show


def _check_at_hand(cluster: "Cluster") -> None:
    from autopar.runtime.ranks.process import usable_gpus

    gpus = usable_gpus()
    if cluster.nodes > 1 or (cluster.device_type == "cuda" and gpus < cluster.devices):
        raise AutoparError(
            f"--measure runs plans on this machine, which is not {cluster.name}. "
            "Leave out --measure, or plan for this machine with --devices."
        )


def _keep_fastest(job: "Job", result: "Result", count: int) -> None:
    from autopar.planner.measure import measure_plans
    from autopar.planner.results.result import entry

    plans = result.finalists(count)
    measured = measure_plans(job, plans)
    result.facts["measured"] = [
        entry(plan) | {"measured": found} for plan, found in zip(plans, measured)
    ]
    ran = [
        (found["step_time_s"], at) for at, found in enumerate(measured) if not found.get("failed")
    ]
    if not ran:
        raise CheckFailed(
            f"none of the {len(plans)} plans ran. The first failed with:\n{measured[0]['failed']}"
        )
    at = min(ran)[1]
    result.best = replace(plans[at], predicted=plans[at].predicted | {"measured": measured[at]})
