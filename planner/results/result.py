"""What a search hands back, and the folder that it is written to."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autopar.costmodel.hardware.cluster import Cluster
from autopar.files import check_replaceable, write_atomically
from autopar.ir.plan.context import DistContext
from autopar.planner.report.phrases import launch_lines

FORMAT = 1
WINNER = "dist_context.pkl"
_MARKS = {
    "summary.json": (b'"best"', b'"pareto"', b'"launch"'),
    "details.json": (b'"timelines"', b'"tried"'),
    "rank_mapping.json": (b'"hostname"', b'"addr"', b'"ranks"'),
    "report.html": (" · autopar</title>".encode(),),
    "study.log": (b'{"op_code":',),
}


def check_folder(folder: Path) -> None:
    """Refuse a folder in which results would take the place of other files."""
    for name, marks in _MARKS.items():
        check_replaceable(folder / name, *marks)
    for path in (folder / WINNER, *_front_files(folder)):
        DistContext.check_replaceable(path)


def _front_files(folder: Path) -> list[Path]:
    return [path for path in (folder / "pareto").glob("*.pkl") if path.stem.isdecimal()]


@dataclass
class Result:
    pareto: list[DistContext]  # Fastest first; each fits. A risky one may come before the winner.
    best: DistContext
    facts: dict[str, Any]
    details: dict[str, Any]
    cluster: Cluster
    # The k best plans of distinct mesh, sharding stage or sequence parallelism, with own facts.
    finalists: Callable[[int], list[tuple[DistContext, dict[str, Any]]]]

    def summary(self, folder: str | Path = ".") -> dict[str, Any]:
        model = self.facts["model"]["arguments"]
        return {
            "format": FORMAT,
            "best": entry(self.best, WINNER),
            "pareto": [entry(plan, f"pareto/{k}.pkl") for k, plan in enumerate(self.pareto)],
            "launch": launch_lines(self.best.rank_mapping, model, str(Path(folder, WINNER))),
            **self.facts,
        }

    def save(self, folder: str | Path) -> dict[str, Any]:
        """Write the results, and return the summary. The summary goes last."""
        from autopar.planner.report.page import render_report

        folder, summary = Path(folder), self.summary(folder)
        check_folder(folder)
        report = render_report(summary, self.details, self.pareto, self.cluster, folder)
        for plan, point in zip(self.pareto, summary["pareto"]):
            plan.save(folder / point["context"])
        self.best.save(folder / WINNER)
        write_atomically(folder / "rank_mapping.json", json.dumps(self.best.rank_mapping, indent=1))
        write_atomically(folder / "details.json", json.dumps(self.details))
        write_atomically(folder / "report.html", report)
        write_atomically(folder / "summary.json", json.dumps(summary, indent=1))
        for old in _front_files(folder):
            if int(old.stem) >= len(self.pareto):
                old.unlink(missing_ok=True)
        return summary


def entry(plan: DistContext, path: str | None = None) -> dict[str, Any]:
    described = {
        "mesh": plan.mesh.degrees,
        "strategy": plan.strategy.to_dict(),
        "predicted": plan.predicted,
    }
    return described if path is None else {"context": path, **described}
