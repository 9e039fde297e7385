"""Find the fewest GPUs that a job fits on, and its days and cost on more of them.

example: autopar size hf:config.json --batch 1024 --seq 4096 --precision bf16 --gpu h100 \\
             --tokens 1T --days 30 --price 2.50
"""

import argparse
import atexit
import gc
import math
import shlex
from pathlib import Path
from typing import Any

from autopar.cli import planning
from autopar.cli.model_file import read_job
from autopar.errors import AutoparError
from autopar.files import check_replaceable, write_atomically
from autopar.progress import progress_bar
from autopar.units import parse_count

_PAGE = "size.html"
_LARGEST = 1e12  # Of days or of a price.


def configure(parser: argparse.ArgumentParser) -> None:
    planning.add_flags(parser, with_cluster=False)
    add = parser.add_argument
    add("--gpu", required=True, metavar="NAME", help="a preset's GPU, such as h100")
    add("--tokens", metavar="N", help="the run's length, such as 300B (default: 1T)")
    add("--steps", metavar="N", help="the run's length, in place of --tokens")
    add("--days", metavar="D", help="also find the fewest GPUs that end within D days")
    add("--price", metavar="P", help="of one GPU-hour, in any currency")
    add("--out", metavar="DIR", help=f"for {_PAGE}; default: results/<model file's stem>")


def _amount(flag: str, text: str | None, meaning: str) -> float | None:
    if text is None:
        return None
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 1 / _LARGEST < number < _LARGEST:
        raise AutoparError(f"cannot read {flag} {text!r}. Give {meaning}: a plain number above 0.")
    return number


def _budget(args: argparse.Namespace) -> dict[str, Any]:
    if args.tokens is not None and args.steps is not None:
        raise AutoparError("--tokens and --steps both give the run's length. Keep one.")
    return {
        "tokens": None if args.tokens is None else parse_count(args.tokens, "tokens"),
        "steps": None if args.steps is None else parse_count(args.steps, "steps"),
        "days": _amount("--days", args.days, "the days that the run may take, as in 30"),
        "price": _amount("--price", args.price, "the price of one GPU-hour, as in 2.50"),
    }


def _tune_line(args: argparse.Namespace, answer: dict[str, Any], devices: int) -> str:
    words = ["--cluster", f"{devices}x{answer['gpu']}"]
    for flag in ("memory", "host_memory", "mesh", "strategy", "precision"):
        words += [f"--{flag.replace('_', '-')}", getattr(args, flag)] if getattr(args, flag) else []
    words += [word for assignment in args.set or () for word in ("--set", assignment)]
    return f"autopar tune {answer['model']['arguments']} {shlex.join(words)}"


def execute(args: argparse.Namespace) -> dict[str, Any]:
    from autopar.costmodel.presets import gpu_name

    budget, gpu, pins = _budget(args), gpu_name(args.gpu), planning.pins_of(args)

    from autopar.cli.tables import show_sizes
    from autopar.planner.report import size
    from autopar.planner.report.page import render_page
    from autopar.planner.sizing import Budget, Sizing

    atexit.register(gc.freeze)  # Freeing large searches object by object takes seconds.
    job = read_job(args)
    page = Path(planning.folder_of(args, job.name), _PAGE)
    check_replaceable(page, size.PAGE_MARK)
    with progress_bar("capturing") as show:
        answer = Sizing(job, gpu, Budget(**budget), pins, lambda n: show(f"{n:,} GPUs")).answer()
    answer |= {"tune": _tune_line(args, answer, size.advised_devices(answer)), "plot": str(page)}
    write_atomically(page, render_page("size", size.plot_data(answer), answer=answer, size=size))
    if not args.json:
        show_sizes(answer)
    return answer
