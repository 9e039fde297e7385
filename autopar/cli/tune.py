"""Search for the fastest plan that fits, and write it with the Pareto front and a report.

example: autopar-tune examples/gpt.py --devices 2
         autopar-tune hf:config.json --batch 64 --seq 4096 --cluster 64xh100 --precision bf16
         autopar-tune hf:config.json --batch 64 --seq 4096 --cluster 64xh100 --for megatron
"""

import argparse
import atexit
import gc
from typing import Any

from autopar.cli import planning
from autopar.cli.model_file import read_job
from autopar.progress import progress_bar
from autopar.units import format_seconds


def configure(parser: argparse.ArgumentParser) -> None:
    planning.add_flags(parser)
    add = parser.add_argument
    add(
        "--for",
        dest="trainer",
        choices=("torchtitan", "megatron"),
        help="search only what that trainer can run, and print its settings",
    )
    add(
        "--trials",
        type=int,
        metavar="N",
        help="Optuna trials (default: until the bounds leave none), or random draws (48)",
    )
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
    from autopar.planner.results.result import check_folder
    from autopar.planner.tune import tune

    pins = planning.pins_of(args)
    atexit.register(gc.freeze)  # Freeing a large search object by object takes seconds.
    job = read_job(args)
    folder = planning.folder_of(args, job.name)
    check_folder(folder)
    cluster = load_cluster(args.cluster, args.devices)
    with progress_bar("capturing") as show:
        result = tune(
            job,
            cluster,
            **pins,
            trainer=args.trainer,
            trials=args.trials,
            time_limit=args.time_limit,
            seed=args.seed,
            sampler=args.sampler,
            textbook=not args.no_textbook,
            measure=args.measure,
            study=folder / "study.log",
            progress=lambda phase, s: show(f"{phase}: best {format_seconds(s) if s else 'none'}"),
        )
    where = {
        "--cluster": args.cluster,
        "--devices": args.devices,
        "--host-memory": args.host_memory,
    }
    result.facts["cluster"]["arguments"] = [str(w) for f in where.items() if f[1] for w in f]
    summary = result.save(folder)
    if not args.json:
        show_summary(summary, folder)
    if summary["search"].get("interrupted"):
        raise KeyboardInterrupt
    return summary
