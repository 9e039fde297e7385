"""What the commands that run a plan share: their arguments, and starting the ranks."""

import argparse
import os
from collections.abc import Callable
from typing import Any, TypeVar

from autopar.cli.model_file import read_job
from autopar.cli.terminal import warn
from autopar.errors import AutoparError

T = TypeVar("T")


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model file, or hf:MODEL_ID_OR_CONFIG_PATH")
    parser.add_argument(
        "--context",
        metavar="PLAN",
        help="a dist context, or the folder that autopar-tune wrote ($AUTOPAR_DIST_CONTEXT)",
    )
    parser.add_argument("--batch", type=count, metavar="N", help="rows, for an hf: model")
    parser.add_argument("--seq", type=count, metavar="N", help="tokens a row, for an hf: model")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of 1 or more, not {text!r}")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"give a number above 0, not {text!r}")
    return float(text)


def on_ranks(work: Callable[..., T], args: argparse.Namespace, *rest: Any) -> T | None:
    """Rank 0's result of `work(job, context, *rest)`. Under a launcher, None on the other ranks."""
    import torch.distributed as dist

    from autopar.runtime.ranks.faults import reporting_once
    from autopar.runtime.ranks.launch import run_ranks
    from autopar.runtime.ranks.process import (
        asked_device,
        start_process_group,
        under_launcher,
        usable_gpus,
    )

    if under_launcher():
        start_process_group()
        with reporting_once():
            job, context = read_job_and_plan(args)
            result = work(job, context, *rest)
        return result if dist.get_rank() == 0 else None
    job, context = read_job_and_plan(args)
    ranks, gpus = context.mesh.world_size, usable_gpus()
    if 0 < gpus < ranks or (not gpus and ranks > _most_cpu_ranks()):
        raise AutoparError(
            f"this plan ({context.mesh}) is for {ranks} devices, and this machine has "
            f"{gpus or 'no'} GPU(s). Launch it with torchrun on each node, try it with "
            "autopar dry-run, or tune for this machine."
        )
    if not gpus and not asked_device() and context.predicted.get("device_type") == "cuda":
        planned = context.predicted.get("cluster", "GPUs")
        warn([f"this plan is for {planned}, but there is no GPU here: it runs on CPU ranks."])
    return run_ranks(work, ranks, job, context, *rest, preload=_libraries(job.model))[0]


def read_job_and_plan(args: argparse.Namespace) -> tuple[Any, Any]:
    from autopar import DistContext

    path = args.context or os.environ.get("AUTOPAR_DIST_CONTEXT")
    if not path:
        raise AutoparError(
            f"no plan was given. Run autopar-tune {args.model}, and pass its result as --context."
        )
    context = DistContext.load(path)
    job = read_job(args)
    context.check_model({name: tuple(p.shape) for name, p in job.model.named_parameters()})
    return job, context


def _most_cpu_ranks() -> int:
    return max(16, os.cpu_count() or 1)


def _libraries(model: Any) -> list[str]:
    """Importing them once, before the ranks fork, saves each rank seconds."""
    from autopar.frontend.user_code import user_modules

    homes = {type(module).__module__ for module in model.modules()} - user_modules().keys()
    return ["autopar.engine", *sorted(homes)]
