"""Reads a results folder back, and refuses one that is damaged or foreign."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import msgspec

from autopar import DistContext
from autopar.errors import AutoparError
from autopar.files import read_bytes
from autopar.ir.mesh import AXES
from autopar.planner.results.result import FORMAT, WINNER
from autopar.records import checked

_AGAIN = "Give what autopar-tune wrote, or run it again."


class _Figures(TypedDict):
    peak_memory_bytes: float
    time_s: dict[str, float]
    memory_bytes: dict[str, float]


class _Predicted(_Figures):
    step_time_s: float
    tokens_per_s_per_device: NotRequired[float | None]
    mfu: NotRequired[float]
    fits: bool


class _Trainer(TypedDict):
    name: str
    title: str
    version: str


class _OfPlan(_Predicted):
    trainer: NotRequired[_Trainer]
    stages: list[_Figures]
    basis: str
    device_type: Literal["cpu", "cuda"]


def _record(**fields: Any) -> Any:
    """A field that a later release added comes with a default, so that older folders open."""
    listed: Any = [(name, *(it if type(it) is tuple else [it])) for name, it in fields.items()]
    return msgspec.defstruct("Record", listed, kw_only=True)


_ENTRY = _record(mesh=dict[str, int], strategy=dict, predicted=_Predicted)
_LAYOUT = _record(name=str, mesh=dict[str, int], strategy=dict, predicted=_Predicted)
_PINS = _record(mesh=dict[str, int], strategy=dict)
_EVENT = tuple[int, str, int, int, float, float]
_SUMMARY = _record(
    best=_record(mesh=dict[str, int], strategy=dict, predicted=_OfPlan),
    pareto=list[_ENTRY],  # type: ignore[valid-type]
    launch=list[str],
    search=_record(seconds=float, evaluations=int, lower_bound_s=float | None, pinned=_PINS),
    model=_record(name=str, arguments=str, parameters=int),
    cluster=_record(name=str, devices=int, nodes=int, basis=str, memory_cap_bytes=int),
    baselines=_record(data_parallel=_Predicted, one_device=_Predicted),
    replicated_ops=list[_record(op=str, module=str, seconds=float)],  # type: ignore[misc]
    notes=list[str],
    expert_layouts=(list[_LAYOUT], []),  # type: ignore[valid-type]
    why=(str, ""),
    trainer=(_Trainer | None, None),
)
_DETAILS = _record(
    timelines=list[_record(micro_batches=int, complete=bool, events=list[_EVENT])],  # type: ignore[misc]
    limits=dict[str, _record(at_most=int, why=str)],  # type: ignore[misc]
    meshes=list[str],
    tried=list[_ENTRY],  # type: ignore[valid-type]
)


def _read(path: Path, shape: Any) -> dict[str, Any]:
    if not path.is_file():
        raise AutoparError(f"{path.parent} holds no {path.name}. {_AGAIN}")
    try:
        document = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise AutoparError(f"{path} is damaged ({error}). {_AGAIN}") from None
    if not isinstance(document, dict) or "format" not in document:
        raise AutoparError(f"{path} was not written by autopar-tune. {_AGAIN}")
    if document["format"] != FORMAT:
        raise AutoparError(
            f"{path} has format {document['format']!r}, and this autopar reads format {FORMAT}. "
            "Upgrade autopar."
        )
    checked(shape, document, f"{path} is damaged: ", _AGAIN, strict=True)
    entries = [document["best"], *document["pareto"]] if shape is _SUMMARY else document["tried"]
    for entry in entries:
        entry["mesh"] = dict.fromkeys(AXES, 1) | entry["mesh"]
    return document


def load_plan(path: Path) -> DistContext:
    """A plan's fingerprint leaves out its prediction, so that is checked here."""
    plan = DistContext.load(path)
    if plan.predicted:
        checked(_OfPlan, plan.predicted, f"{path} is damaged: predicted", _AGAIN, strict=True)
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
