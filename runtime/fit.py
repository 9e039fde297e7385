"""A ready-made training loop, with progress, checkpoints and resuming."""

import itertools
import statistics
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autopar.ir.errors import AutoparError
from autopar.runtime.agreement import from_rank_zero, settle
from autopar.runtime.batch import Batch, count_rows, count_tokens
from autopar.runtime.checkpoint_folder import check_writable, has_checkpoint
from autopar.runtime.dataloader import Collate, DataLoader
from autopar.runtime.transfers import Readback

if TYPE_CHECKING:
    from autopar.runtime.engine import Engine

History = dict[str, list[float]]
_RECENT_STEPS = 20
_LOG_EVERY_S = 10.0


def fit(
    engine: "Engine",
    dataset: Any,
    batch_size: int,
    epochs: int | None = None,
    *,
    steps: int | None = None,
    collate_fn: Collate | None = None,
    scheduler: Any = None,
    eval_dataset: Any = None,
    checkpoint: str | Path | None = None,
    save_every: int | None = None,
    progress: bool = True,
    **loader_options: Any,
) -> History:
    """Train for `epochs` (default 1) or `steps`, whichever ends first. Returns each step's figures.

    If `checkpoint` holds one, training resumes from it, and what it has done counts towards both.
    """
    for name, count in {"epochs": epochs, "steps": steps, "save_every": save_every}.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise AutoparError(f"{name} must be a whole number of 1 or more, not {count!r}.")
    if save_every and checkpoint is None:
        raise AutoparError("save_every needs a folder to save to. Give checkpoint= too.")
    if isinstance(scheduler, ReduceLROnPlateau) and eval_dataset is None:
        raise AutoparError("ReduceLROnPlateau follows the evaluation loss. Give eval_dataset=.")
    loader = engine.dataloader(dataset, batch_size, collate_fn, **loader_options)
    if checkpoint is not None:
        from_rank_zero(lambda: check_writable(checkpoint))
        if from_rank_zero(lambda: has_checkpoint(checkpoint)):
            engine.load(checkpoint, scheduler=scheduler)
    past_epochs, past_steps = (0, 0) if engine.bookmarks.resumed else (loader.epoch, engine.steps)
    last_epoch = None if epochs is None and steps else past_epochs + (epochs or 1)
    last_step = None if steps is None else past_steps + steps
    history: History = {"loss": []}
    saved_at = engine.steps
    engine.model.train()
    total = _final_step(engine, loader, last_epoch, last_step)
    with _Display(engine, total, progress and engine.rank == 0) as display:
        while _below(loader.epoch, last_epoch) and _below(engine.steps, last_step):
            remaining = None if last_step is None else last_step - engine.steps
            empty, log = loader.position[1] == 0, _Log(engine, history, display)
            for batch in itertools.islice(loader, remaining):
                empty = False
                log.add(batch, engine.step(batch))
                if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step()
                if checkpoint is not None and save_every and engine.steps % save_every == 0:
                    log.catch_up()
                    engine.save(checkpoint, scheduler=scheduler)
                    saved_at, log = engine.steps, _Log(engine, history, display)
            log.catch_up()
            if empty:
                raise AutoparError(
                    "the dataset gave no batch. "
                    "An iterable one must start over each time it is read."
                )
            if eval_dataset is not None:
                held_out = engine.dataloader(eval_dataset, batch_size, collate_fn, name="eval")
                figures = {"loss": float(engine.evaluate(held_out)), **numbers(engine.metrics)}
                for key, value in figures.items():
                    history.setdefault(f"eval_{key}", []).append(value)
                if isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step(figures["loss"])
    if checkpoint is not None and saved_at != engine.steps:
        engine.save(checkpoint, scheduler=scheduler)
    return history


def _below(count: int, limit: int | None) -> bool:
    return limit is None or count < limit


class _Log:
    """Records steps that follow one another. A GPU's are read a step late, so it never runs dry."""

    def __init__(self, engine: "Engine", history: History, display: "_Display") -> None:
        self.engine, self.history, self.display = engine, history, display
        self._unread: deque[tuple[Batch, dict[str, Any], list[str], Readback]] = deque()
        self._last = Readback(torch.empty(0, device=engine.device))

    def add(self, batch: Batch, loss: torch.Tensor) -> None:
        engine = self.engine
        figures = numbers(engine.metrics) | {"loss": loss, "grad_norm": engine.grad_norm}
        names = [name for name, value in figures.items() if torch.is_tensor(value)]
        values = Readback(torch.stack([figures[name].double() for name in names]))
        self._unread.append((batch, figures | {"step": engine.steps}, names, values))
        self._read(keep=engine.device.type == "cuda")

    def catch_up(self) -> None:
        settle()
        self._read(keep=0)

    def _read(self, keep: int) -> None:
        while len(self._unread) > keep:
            batch, figures, names, values = self._unread.popleft()
            figures |= zip(names, values.get().tolist())
            figures["step_time_s"], self._last = values.seconds_since(self._last), values
            if tokens := count_tokens(batch):
                figures["tokens_per_s"] = tokens / figures["step_time_s"]
            for key, value in figures.items():
                self.history.setdefault(key, []).append(value)
            self.display.show(batch, self.history)


def _final_step(
    engine: "Engine", loader: DataLoader, last_epoch: int | None, last_step: int | None
) -> int | None:
    if last_epoch is None or not hasattr(loader.dataset, "__len__"):
        return last_step
    epoch, row = loader.position
    by_epochs = engine.steps + max(0, (last_epoch - epoch) * len(loader) - row // loader.batch_size)
    return min(by_epochs, last_step or by_epochs)


def evaluate_all(engine: "Engine", batches: Iterable[Any]) -> torch.Tensor:
    """The loss, and in `engine.metrics` each single number, as means over all rows."""
    losses, totals, rows = [], defaultdict[str, Any](float), 0
    for batch in batches:
        weight = count_rows(batch)
        losses.append(engine.evaluate(batch).double() * weight)
        rows += weight
        for key, value in numbers(engine.metrics).items():
            totals[key] += value * weight
    if not losses:
        raise AutoparError("the loader gave no batch to evaluate. Check its dataset.")
    engine.metrics = {key: float(total) / rows for key, total in totals.items()}
    return (torch.stack(losses).sum() / rows).float()


def numbers(metrics: dict[str, Any]) -> dict[str, Any]:
    """The metrics that are single numbers. Tensors stay on their device."""
    return {
        key: value.double().reshape(()) if torch.is_tensor(value) else float(value)
        for key, value in metrics.items()
        if isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1)
    }


def steady_step_time_s(history: History) -> float:
    """The first step includes the capture, so it counts only while it is alone."""
    times = history["step_time_s"]
    return statistics.median(times[max(1, len(times) - _RECENT_STEPS) :] or times)


class _Display:
    """A bar on a terminal. In a log, a line for the first step, the last, and now and then."""

    def __init__(self, engine: "Engine", total: int | None, enabled: bool) -> None:
        from rich import progress
        from rich.console import Console

        self.engine, self.total, self.enabled = engine, total, enabled
        console = Console(stderr=True)
        self.bar = progress.Progress(
            progress.BarColumn(bar_width=12),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}"),
            console=console,
            disable=not (enabled and console.is_terminal),
        )
        self.task = self.bar.add_task("capturing", total=total, completed=engine.steps)
        self.logged_s = -_LOG_EVERY_S

    def __enter__(self) -> "_Display":
        if not self.bar.disable:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def show(self, batch: Batch, history: History) -> None:
        if not self.enabled:
            return
        steps, step_s, tokens = (
            history["step"][-1],
            steady_step_time_s(history),
            count_tokens(batch),
        )
        rate = f"{(tokens or count_rows(batch)) / step_s:,.0f} {'tokens' if tokens else 'rows'}/s"
        text = f"loss {history['loss'][-1]:.4f}, {rate}, {step_s:.3g} s a step"
        predicted = self.engine.context.predicted if self.engine.context else {}
        if predicted.get("step_time_s"):
            stale = ", for another graph" if predicted.get("stale") else ""
            text += f" (predicted {predicted['step_time_s']:.3g}{stale})"
        if not self.bar.disable:
            self.bar.update(self.task, completed=steps, description=text)
        elif steps == self.total or time.monotonic() - self.logged_s >= _LOG_EVERY_S:
            self.logged_s = time.monotonic()
            print(f"step {steps}/{self.total or '?'}: {text}", file=sys.stderr, flush=True)
