"""Train a model under a plan. It starts its own ranks, unless torchrun did.

It trains on the file's build_dataset(), shuffled, in batches as large as example_batch().
Without a dataset it repeats the example batch.

example: autopar run examples/gpt.py --context results/gpt --steps 100 --checkpoint ckpt
"""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autopar.cli.launching import add_job_arguments, count, on_ranks, positive
from autopar.cli.terminal import warn
from autopar.errors import AutoparError, CheckFailed

if TYPE_CHECKING:
    from autopar.engine import Engine
    from autopar.frontend.job import Job
    from autopar.ir.plan.context import DistContext

_STEPS_WITHOUT_DATASET = 10


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    add = parser.add_argument
    add("--steps", type=count, metavar="N", help="stop at this step, counting those resumed")
    add("--epochs", type=count, metavar="N", help="stop after these (1, without --steps)")
    add("--checkpoint", metavar="DIR", help="save here at the end; resume if it holds a checkpoint")
    add("--save-every", type=count, metavar="N", help="also save every N steps")
    add("--resume", metavar="DIR", help="start from this checkpoint while --checkpoint has none")
    add("--export", metavar="PATH", help="a from_pretrained folder, or a .pt or .safetensors file")
    add("--max-grad-norm", type=positive, metavar="X", help="clip the gradients' global norm")
    add("--seed", type=int, default=0, help="of the initial weights, data order and dropout (0)")
    add("--no-shuffle", action="store_true", help="read the dataset in its own order")
    add("--new-data", action="store_true", help="resume on other data, from its first row")
    add("--workers", type=int, default=0, metavar="N", help="processes that read for each rank (0)")


def execute(args: argparse.Namespace) -> dict[str, Any] | None:
    from autopar.runtime.checkpoint.folder import has_checkpoint

    if args.save_every and not args.checkpoint:
        raise AutoparError("--save-every needs a folder to save to. Give --checkpoint DIR too.")
    if args.workers < 0:
        raise AutoparError(f"--workers must be 0 or more, not {args.workers}.")
    if args.resume and not has_checkpoint(args.resume):
        raise AutoparError(
            f"there is no checkpoint in {args.resume}. Give a folder that --checkpoint wrote."
        )
    # The model file's code may change the working directory at any time.
    typed = {flag: getattr(args, flag) for flag in ("checkpoint", "resume", "export")}
    vars(args).update({flag: Path(path).absolute() for flag, path in typed.items() if path})
    if (document := on_ranks(train, args, args)) is None:
        return None
    document |= {flag: typed[flag] for flag in ("checkpoint", "export")}
    if not args.json:
        _show(document)
    return document


def train(job: "Job", context: "DistContext", args: argparse.Namespace) -> dict[str, Any]:
    import torch

    from autopar.engine import Engine
    from autopar.runtime.checkpoint.export import rehearse_export
    from autopar.runtime.checkpoint.folder import has_checkpoint
    from autopar.runtime.loop.progress import steady_step_time_s
    from autopar.runtime.ranks.agreement import from_rank_zero

    torch.manual_seed(args.seed)
    scheduler, data = _scheduler(job), _data(job, args)
    engine = Engine(job.model, job.compute_loss, job.optimizer, context, args.max_grad_norm)
    if data["collate_fn"] is _only and engine.rank == 0:
        warn([f"{args.model} has no build_dataset(), so every step trains on the example batch."])
    if args.export:
        from_rank_zero(lambda: rehearse_export(job.model, Path(args.export)))
    if args.resume and not from_rank_zero(
        lambda: args.checkpoint and has_checkpoint(args.checkpoint)
    ):
        engine.load(args.resume, scheduler=scheduler)
    with _naming_failures(engine):
        history = engine.fit(
            epochs=args.epochs,
            scheduler=scheduler,
            checkpoint=args.checkpoint,
            save_every=args.save_every,
            new_data=args.new_data,
            **data,
        )
    if args.export:
        engine.export(args.export)
    assert engine.context is not None
    return {
        "format": 1,
        "mesh": context.mesh.degrees,
        "steps": engine.steps,
        "resumed_at": engine.steps - len(history["loss"]),
        "loss": history["loss"],
        "step_time_s": steady_step_time_s(history) if history["loss"] else None,
        "predicted": engine.context.predicted,
        "expert_imbalance": engine.expert_imbalance(),
        "history": history,
    }


@contextlib.contextmanager
def _naming_failures(engine: "Engine") -> Iterator[None]:
    import torch

    from autopar.frontend.user_code import described
    from autopar.runtime.ranks.faults import watching_peers
    from autopar.runtime.ranks.termination import Stopped, Terminated

    try:
        with watching_peers("training"):
            yield
    except Terminated:
        raise Stopped("stopped by SIGTERM. Run the same command again to go on.") from None
    except AutoparError:
        raise
    except Exception as error:
        advice = "Check that the model trains on this data in plain PyTorch."
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            advice = "Tune again with a lower --memory, and the largest batch as the example."
        raise CheckFailed(
            f"step {engine.steps + 1} failed on rank {engine.rank}: {described(error)}\n"
            f"{advice} AUTOPAR_TRACEBACK=1 shows the whole traceback."
        ) from error


def _scheduler(job: "Job") -> Any:
    from torch.optim.lr_scheduler import ReduceLROnPlateau

    from autopar.frontend.user_code import blaming_user
    from autopar.runtime.loop.fit import listed

    if not (build_scheduler := job.definition("build_scheduler")):
        return None
    with blaming_user(f"build_scheduler() of {job.source}"):
        scheduler = build_scheduler(job.optimizer)
    if any(isinstance(one, ReduceLROnPlateau) for one in listed(scheduler)):
        raise AutoparError(
            f"{job.source}: ReduceLROnPlateau follows an evaluation loss, and autopar run has "
            "none. Use another scheduler, or engine.fit(…, eval_dataset=…) in your own script."
        )
    return scheduler


def _data(job: "Job", args: argparse.Namespace) -> dict[str, Any]:
    """The arguments that tell `fit` what to read."""
    from torch.utils.data import DataLoader

    from autopar.runtime.data.batch import count_rows
    from autopar.runtime.data.streams import is_stream

    dataset = job.build_dataset()
    if isinstance(dataset, DataLoader):
        raise AutoparError(
            f"{job.source}: build_dataset() returned a DataLoader. Return its dataset: autopar run "
            "makes the batches, with the file's collate_fn(rows) if there is one."
        )
    if dataset is None:
        steps = args.steps or args.epochs or _STEPS_WITHOUT_DATASET
        return {"dataset": [job.batch], "batch_size": 1, "collate_fn": _only, "steps": steps}
    return {
        "dataset": dataset,
        "batch_size": count_rows(job.batch),
        "collate_fn": job.definition("collate_fn"),
        "steps": args.steps,
        "shuffle": not is_stream(dataset) and not args.no_shuffle,
        "seed": args.seed,
        "num_workers": args.workers,
    }


def _only(batches: list[Any]) -> Any:
    return batches[0]


def _show(document: dict[str, Any]) -> None:
    losses, first, last = document["loss"], document["resumed_at"] + 1, document["steps"]
    if len(losses) == 1:
        print(f"Trained step {last}: loss {losses[0]:.4f}.")
    elif losses:
        print(
            f"Trained steps {first} to {last}: loss {losses[0]:.4f} to {losses[-1]:.4f}, "
            f"{document['step_time_s']:.3g} s a step."
        )
    else:
        print(f"The checkpoint is already at step {last}. Raise --steps or --epochs to go on.")
    if imbalance := document["expert_imbalance"]:
        print(
            f"Experts: the busiest rank had {imbalance['seen']:.2f}× an even load, and the plan "
            f"was priced for {imbalance['priced']:.2f}×. To price what was seen, tune with "
            f"--set ep_optimization.load_spread={imbalance['load_spread']:.2f}."
        )
    for label in ("checkpoint", "export"):
        if document[label]:
            print(f"{label.capitalize()}: {document[label]}")
