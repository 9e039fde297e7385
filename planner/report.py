"""report.html: the results as one file that needs no network."""

import importlib.util
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from autopar.costmodel.cluster import Cluster
from autopar.ir.context import DistContext
from autopar.ir.errors import AutoparError
from autopar.planner import folding, phrases
from autopar.planner.rank_mapping import launch_lines
from autopar.planner.report_curves import calibration_curves
from autopar.planner.trace import spans
from autopar.planner.units import format_bytes, format_seconds

Document = Mapping[str, Any]
_MAX_TRIED = 2000  # More points than these slow the page and show nothing new.


def render_report(
    summary: Document,
    details: Document,
    pareto_contexts: Sequence[DistContext],
    cluster: Cluster,
    folder: str | Path,
) -> str:
    panels = [
        _panel(summary, point, plan, Path(folder, point["context"]))
        for point, plan in zip(summary["pareto"], pareto_contexts)
    ]
    tried = details["tried"]
    data = {
        "cap": summary["cluster"]["memory_cap_bytes"],
        "bound": summary["search"]["lower_bound_s"],
        "front": [
            _point(point) | {"stages": point["predicted"]["stages"], "spans": _spans(timeline)}
            for point, timeline in zip(summary["pareto"], details["timelines"])
        ],
        "tried": [_tried(summary, entry) for entry in tried[:: len(tried) // _MAX_TRIED + 1]],
        "records": _records(tried),
        "curves": calibration_curves(cluster),
    }
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(_beside("report.html")).render(
        summary=summary,
        phrases=phrases,
        panels=panels,
        style=_beside("report.css"),
        script=_beside("report.js"),
        plotly=_plotly(),
        # Without a "<", no text can end the element that holds the data.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _beside(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _plotly() -> str:
    """Only the bundle is needed, and importing the package is slow."""
    spec = importlib.util.find_spec("plotly")
    for folder in (spec and spec.submodule_search_locations) or ():
        if (bundle := Path(folder, "package_data", "plotly.min.js")).is_file():
            return bundle.read_text(encoding="utf-8").replace("</script", "<\\/script")
    raise AutoparError("the report needs plotly's plotly.min.js. Run pip install plotly.")


def _panel(summary: Document, point: Document, plan: DistContext, path: Path) -> dict[str, Any]:
    tables = {
        "Weights": folding.weight_rows(plan),
        "Activations": folding.module_rows(plan),
        "Collectives of the first rank": phrases.collective_rows(plan.predicted),
        "Blocks by stage": folding.stage_rows(plan),
        "Strategy": phrases.strategy_rows(point["strategy"]),
    }
    return {
        "title": phrases.plan_text(point),
        "launch": launch_lines(plan.rank_mapping, summary["model"]["arguments"], str(path)),
        "tables": {title: rows for title, rows in tables.items() if rows.body},
    }


def _point(entry: Document) -> dict[str, Any]:
    seconds, size = entry["predicted"]["step_time_s"], entry["predicted"]["peak_memory_bytes"]
    return {
        "seconds": seconds,
        "bytes": size,
        "fits": entry["predicted"]["fits"],
        "plan": phrases.plan_text(entry),
        "cost": f"{format_seconds(seconds)}, {format_bytes(size)}",
    }


def _tried(summary: Document, entry: Document) -> dict[str, Any]:
    entry = phrases.whole_entry(summary, entry)
    line = phrases.planning_line("predict", summary, entry["mesh"], entry["strategy"])
    return _point(entry) | {"at": entry["at_s"], "source": entry["source"], "line": line}


def _records(tried: Sequence[Document]) -> list[tuple[float, float]]:
    """When each plan was found that fits and beats all before it, and its step time."""
    records: list[tuple[float, float]] = []
    for entry in tried:
        seconds = entry["predicted"]["step_time_s"]
        if entry["predicted"]["fits"] and (not records or seconds < records[-1][1]):
            records.append((entry["at_s"], seconds))
    return records


def _spans(timeline: Document) -> dict[str, list[list[Any]]]:
    """By kind: stage, start, length and micro-batch."""
    kinds: dict[str, list[list[Any]]] = {}
    for span in spans(timeline):
        start_s, length_s = round(span.start_s, 7), round(span.end_s - span.start_s, 7)
        kinds.setdefault(span.kind, []).append([span.stage, start_s, length_s, span.micro_batch])
    return kinds
