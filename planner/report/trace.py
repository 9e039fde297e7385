"""The simulated step as labelled spans, and as a Chrome trace."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

OMITTED = "omitted micro-batches"
_PASSES = {"F": "forward", "B": "backward", "BX": "backward (inputs)", "BW": "backward (weights)"}
_OTHERS = {"collect": "first pass", "reduce": "gradient reduction", "update": "optimizer"}


class Interval(NamedTuple):
    stage: int
    kind: str
    start_s: float
    end_s: float
    chunk: int | None = None
    micro_batch: int | None = None


def spans(timeline: Mapping[str, Any]) -> list[Interval]:
    stages = defaultdict(list)
    for stage, kind, chunk, micro, start_s, end_s in timeline["events"]:
        if kind in _PASSES:
            stages[stage].append(Interval(stage, _PASSES[kind], start_s, end_s, chunk, micro))
        elif end_s > start_s:
            stages[stage].append(Interval(stage, _OTHERS.get(kind, kind), start_s, end_s))
    if not timeline["complete"]:
        for row in stages.values():
            row += list(_omitted(row, timeline["micro_batches"]))
    return sorted((s for row in stages.values() for s in row), key=lambda s: (s.stage, s.start_s))


def _omitted(row: list[Interval], micro_batches: int) -> Iterator[Interval]:
    """Gaps where a long schedule's middle was cut out, which must not pass for bubbles."""
    early: dict[Any, float] = {}
    late: dict[Any, float] = {}
    row = sorted(row, key=lambda span: span.start_s)
    for span in row:
        if span.micro_batch is not None and span.micro_batch < micro_batches / 2:
            early[span.kind, span.chunk] = span.end_s
        elif span.micro_batch is not None:
            late.setdefault((span.kind, span.chunk), span.start_s)
    for before, after in itertools.pairwise(row):
        if any(early[key] <= before.end_s < after.start_s <= late.get(key, 0) for key in early):
            yield Interval(before.stage, OMITTED, before.end_s, after.start_s)


def chrome_trace(timeline: Mapping[str, Any], title: str) -> dict[str, Any]:
    """For ui.perfetto.dev and chrome://tracing: a track for each pipeline stage."""
    found = spans(timeline)
    names = [("process_name", 0, title)]
    names += [("thread_name", at, f"stage {at}") for at in sorted({s.stage for s in found})]
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": what, "pid": 0, "tid": stage, "args": {"name": name}}
        for what, stage, name in names
    ]
    for span in found:
        numbered = span.micro_batch is not None
        events.append(
            {
                "ph": "X",
                "name": span.kind,
                "pid": 0,
                "tid": span.stage,
                # Viewers nest slices that overlap by a rounding error, so both ends are rounded.
                "ts": round(span.start_s * 1e6),
                "dur": round(span.end_s * 1e6) - round(span.start_s * 1e6),
                "args": {"micro_batch": span.micro_batch, "chunk": span.chunk} if numbered else {},
            }
        )
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"writer": "autopar"}}
