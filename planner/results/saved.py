"""Reads a results folder back, and refuses one that is damaged or foreign."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autopar.errors import AutoparError
from autopar.files import read_text
from autopar.ir.mesh import AXES
from autopar.ir.plan.context import DistContext
from autopar.planner.results.result import FORMAT, WINNER

_AGAIN = "Give what autopar-tune wrote, or run it again."
# Shapes: a dict lists required keys, or with the key `...` all values; a list gives its items.
_NUMBER = int | float
_PREDICTED = {
    "step_time_s": _NUMBER,
    "peak_memory_bytes": _NUMBER,
    "fits": bool,
    "time_s": {...: _NUMBER},
    "memory_bytes": {...: _NUMBER},
}
_ENTRY = {"mesh": dict.fromkeys(AXES, int), "strategy": dict, "predicted": _PREDICTED}
_SUMMARY = {
    "best": _ENTRY,
    "pareto": [_ENTRY],
    "launch": [str],
    "search": {
        "seconds": _NUMBER,
        "evaluations": int,
        "lower_bound_s": _NUMBER | None,
        "pinned": {"mesh": {...: int}, "strategy": dict},
    },
    "model": {"name": str, "arguments": str, "parameters": int},
    "cluster": {"name": str, "devices": int, "nodes": int, "basis": str, "memory_cap_bytes": int},
    "baselines": {"data_parallel": _PREDICTED, "one_device": _PREDICTED},
    "replicated_ops": [{"op": str, "module": str, "seconds": _NUMBER}],
    "notes": [str],
}
_STAGE = {"time_s": {...: _NUMBER}, "memory_bytes": {...: _NUMBER}, "peak_memory_bytes": _NUMBER}
_PLAN_PREDICTED = _PREDICTED | {"stages": [_STAGE], "basis": str, "device_type": str}
_DETAILS = {
    "timelines": [
        {"micro_batches": int, "complete": bool, "events": [(int, str, int, int, _NUMBER, _NUMBER)]}
    ],
    "limits": {...: {"at_most": int, "why": str}},
    "meshes": [str],
    "tried": [_ENTRY],
}


def _fault(value: Any, shape: Any, where: str) -> str | None:
    """The first place where `value` departs from `shape`."""
    parts: list[tuple[Any, Any, Any]]
    if isinstance(shape, dict) and isinstance(value, dict):
        wanted = dict.fromkeys(value, shape[...]) if ... in shape else shape
        parts = [(key, value.get(key, ...), inner) for key, inner in wanted.items()]
    elif isinstance(shape, list) and isinstance(value, list):
        parts = [(at, item, shape[0]) for at, item in enumerate(value)]
    elif isinstance(shape, tuple) and isinstance(value, list) and len(value) == len(shape):
        parts = list(zip(range(len(shape)), value, shape))
    else:
        leaf = not isinstance(shape, dict | list | tuple)
        return None if leaf and isinstance(value, shape) else where
    faults = (_fault(item, inner, f"{where}.{key}") for key, item, inner in parts)
    return next(filter(None, faults), None)


def _read(path: Path, shape: dict[str, Any]) -> dict[str, Any]:
    if not path.is_file():
        raise AutoparError(f"{path.parent} holds no {path.name}. {_AGAIN}")
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise AutoparError(f"{path} is damaged ({error}). {_AGAIN}") from None
    if not isinstance(document, dict) or "format" not in document:
        raise AutoparError(f"{path} was not written by autopar-tune. {_AGAIN}")
    if document["format"] != FORMAT:
        raise AutoparError(
            f"{path} has format {document['format']!r}, and this autopar reads format {FORMAT}. "
            "Upgrade autopar."
        )
    if fault := _fault(document, shape, ""):
        raise AutoparError(f"{path} is damaged ({fault[1:]} is missing or wrong). {_AGAIN}")
    return document


def load_plan(path: Path) -> DistContext:
    """A plan's fingerprint leaves out its prediction, so that is checked here."""
    plan = DistContext.load(path)
    if plan.predicted and (fault := _fault(plan.predicted, _PLAN_PREDICTED, "predicted")):
        raise AutoparError(f"{path} is damaged ({fault} is missing or wrong). {_AGAIN}")
    return plan


@dataclass(frozen=True)
class SavedResults:
    folder: Path

    @classmethod
    def around(cls, plan_path: Path) -> "SavedResults | None":
        """The results that a plan's file lies among."""
        folders = plan_path.absolute().parents[:2]
        return next((cls(f) for f in folders if (f / "details.json").is_file()), None)

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        return _read(self.folder / "summary.json", _SUMMARY)

    @functools.cached_property
    def details(self) -> dict[str, Any]:
        return _read(self.folder / "details.json", _DETAILS)

    def plan_path(self, number: int | None = None) -> Path:
        """Of a point of the front, or of the winner."""
        count = len(self.summary["pareto"])
        if number is None:
            return self.folder / WINNER
        if not 0 <= number < count:
            raise AutoparError(
                f"the front in {self.folder} has no plan {number}. Choose from 0 to {count - 1}."
            )
        return self.folder / "pareto" / f"{number}.pkl"

    def timeline(self, plan: DistContext) -> dict[str, Any] | None:
        """Only the plans of the front have one."""
        for number, timeline in enumerate(self.details["timelines"]):
            if DistContext.load(self.plan_path(number)).fingerprint == plan.fingerprint:
                return timeline
        return None
