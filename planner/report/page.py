"""report.html: the results as one file that needs no network."""

import importlib.util
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.hardware.device import DTYPE_BYTES
from autopar.costmodel.hardware.links import bus_factor
from autopar.errors import AutoparError
from autopar.ir.plan.context import DistContext
from autopar.planner.report import answers, folding, phrases
from autopar.planner.report.phrases import launch_lines
from autopar.planner.report.trace import spans
from autopar.units import format_bytes, format_seconds

Document = Mapping[str, Any]
_MAX_TRIED = 2000  # More points than these slow the page and show nothing new.
_OPS = ("allreduce", "allgather", "reduce_scatter", "alltoall")
RateCurve = dict[str, Any]  # A name, and the (x, y) pairs of its line and of its measured points.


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
        "winner": (winner := _place_of_winner(summary)),
        "bound": summary["search"]["lower_bound_s"],
        "front": [
            _point(point) | {"stages": point["predicted"]["stages"], "spans": _spans(timeline)}
            for point, timeline in zip(summary["pareto"], details["timelines"])
        ],
        "tried": [_tried(summary, entry) for entry in tried[:: len(tried) // _MAX_TRIED + 1]],
        "records": _records(tried, summary["pareto"][winner]["predicted"]["step_time_s"]),
        "curves": calibration_curves(cluster),
    }
    return render_page("report", data, summary=summary, panels=panels, winner=winner)


def _place_of_winner(summary: Document) -> int:
    """On the front. If --measure chose one that is not there, the first safe one stands in."""
    best, front = summary["best"], summary["pareto"]
    same = [(p["mesh"], p["strategy"]) == (best["mesh"], best["strategy"]) for p in front]
    risky = [p["predicted"].get("risky", False) for p in front]
    return min(range(len(front)), key=lambda at: (not same[at], risky[at]))


def render_page(name: str, data: Document, **fields: Any) -> str:
    """From the template and the script of that name. The script reads `data`."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_beside), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(f"{name}.html").render(
        **fields,
        phrases=phrases,
        answers=answers,
        style=_beside("report.css"),
        script=_beside("plots.js") + _beside(f"{name}.js"),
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
    own = launch_lines(plan.rank_mapping, summary["model"]["arguments"], str(path))
    return {
        "title": phrases.plan_text(point),
        "rates": answers.rates(point["predicted"]),
        "launch": phrases.launch_texts(summary, point.get("launch", own)),
        "tables": {title: rows for title, rows in tables.items() if rows.body},
    }


def _point(entry: Document) -> dict[str, Any]:
    seconds, size = entry["predicted"]["step_time_s"], entry["predicted"]["peak_memory_bytes"]
    return {
        "seconds": seconds,
        "bytes": size,
        "fits": entry["predicted"]["fits"],
        "plan": phrases.plan_text(entry),
        "cost": f"{format_seconds(seconds)}, {format_bytes(size)}"
        + ", risky" * entry["predicted"].get("risky", False),
    }


def _tried(summary: Document, entry: Document) -> dict[str, Any]:
    entry = phrases.whole_entry(summary, entry)
    line = phrases.planning_line("predict", summary, entry["mesh"], entry["strategy"])
    return _point(entry) | {"at": entry["at_s"], "source": entry["source"], "line": line}


def _records(tried: Sequence[Document], least_s: float) -> list[tuple[float, float]]:
    """When each plan was found that fits and beats all before it, up to the winner's time."""
    records: list[tuple[float, float]] = []
    for entry in tried:
        seconds = entry["predicted"]["step_time_s"]
        counts = entry["predicted"]["fits"] and seconds >= least_s
        if counts and (not records or seconds < records[-1][1]):
            records.append((entry["at_s"], seconds))
    return records


def _spans(timeline: Document) -> dict[str, list[list[Any]]]:
    """By kind: stage, start, length and micro-batch."""
    kinds: dict[str, list[list[Any]]] = {}
    for span in spans(timeline):
        start_s, length_s = round(span.start_s, 7), round(span.end_s - span.start_s, 7)
        kinds.setdefault(span.kind, []).append([span.stage, start_s, length_s, span.micro_batch])
    return kinds


def calibration_curves(cluster: Cluster) -> dict[str, list[RateCurve]]:
    return {"matmul": list(_matmuls(cluster)), "collectives": list(_collectives(cluster))}


def _matmuls(cluster: Cluster) -> Iterator[RateCurve]:
    """TFLOP/s against size. An oblong product counts as the square one with as many FLOPs."""
    largest = 14 if cluster.device_type == "cuda" else 11
    sizes = [size for power in range(4, largest) for size in (2 << power, 3 << power)][:-1]
    alike = defaultdict(list)  # One curve would hide another.
    for dtype in DTYPE_BYTES:
        line = tuple((n, 2 * n**3 / cluster.matmul_s(n, n, n, dtype) / 1e12) for n in sizes)
        alike[line].append(dtype)
    for line, dtypes in alike.items():
        points = [p for p in cluster.kernels if p.kind == "matmul" and p.dtype in dtypes]
        yield {
            "name": ", ".join(dtypes),
            "line": line,
            "points": [
                (math.prod(p.shape) ** (1 / 3), 2 * math.prod(p.shape) / p.seconds / 1e12)
                for p in points
            ],
        }


def _collectives(cluster: Cluster) -> Iterator[RateCurve]:
    """Bus GB/s against bytes, within a node and across all of them."""

    def rate(op: str, size: int, ranks: int, seconds: float) -> tuple[int, float]:
        return size, size * bus_factor(op, ranks) / seconds / 1e9

    levels = {False: max((host.ranks for host in cluster.hosts), key=len)}
    if cluster.nodes > 1:
        levels[True] = tuple(range(cluster.devices))
    for across, ranks in levels.items():
        for op in _OPS if len(ranks) > 1 else ():
            points = [p for p in cluster.collectives if (p.op, p.nodes > 1) == (op, across)]
            yield {
                "name": op,
                "across": across,
                "line": [
                    rate(op, 1 << power, len(ranks), cluster.collective_s(op, 1 << power, ranks))
                    for power in range(10, 31)
                ],
                "points": [rate(op, p.bytes, p.ranks, p.seconds) for p in points],
            }
