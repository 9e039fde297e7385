"""Shows how training goes."""

import statistics
import sys
import time

from autopar.runtime.data.batch import Batch, count_rows, count_tokens
from autopar.runtime.state.training import Training

History = dict[str, list[float]]
_RECENT_STEPS = 20
_LOG_EVERY_S = 10.0


def steady_step_time_s(history: History) -> float:
    """The first step includes the capture, so it counts only while it is alone."""
    times = history["step_time_s"]
    return statistics.median(times[max(1, len(times) - _RECENT_STEPS) :] or times)


class Display:
    """A bar on a terminal. In a log, a line for the first step, the last, and now and then."""

    def __init__(self, engine: Training, total: int | None, enabled: bool) -> None:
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

    def __enter__(self) -> "Display":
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
