"""Score predictions against the published measurements, and plot one against the other.

python benchmarks/published_scores.py PREDICTIONS.csv RUNS.csv...
"""

import argparse
import csv
import json
import math
from collections import defaultdict
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
NOT_PLOTTED = {"aleph_alpha"}  # Its licence, CC BY-NC-SA, would pass to the picture.
COUNT_ALLOCATED = {"simumax_b200"}  # Its memory is the tensors alone.
HALVES = ("development", "scored")
_SMALLEST_SWEEP = 5
_PANEL, _MARGIN, _COLUMNS = 200, 50, 4
_DECADES = range(-2, 4)


class Run(NamedTuple):
    sweep: str
    fits: bool
    risky: bool
    predicted_s: float
    predicted_gib: float
    measured_s: float | None  # None if it ran out of memory.
    measured_gib: float | None


def halves(rows: list[dict[str, str]]) -> list[str]:
    """Each row's half. A source's models take turns in alphabetical order; a lone one is scored.

    The older tables name no models, and are not split.
    """
    models = [(row["source"], row.get("model_name", "").partition(" ")[0]) for row in rows]
    names = {source: sorted({n for s, n in models if s == source}) for source, _ in set(models)}
    return [
        HALVES[len(names[source]) == 1 or names[source].index(name) % 2] if name else ""
        for source, name in models
    ]


def read(path: Path) -> list[dict[str, str]]:
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def paired(row: dict[str, str], prediction: dict[str, str]) -> Run:
    figures = ("step_time_s", "peak_memory_gib")
    seconds, gib = (float(prediction[name]) for name in figures)
    gib = float(prediction["allocated_gib"]) if row["source"] in COUNT_ALLOCATED else gib
    measured = [float(row[n]) if row[n] and row["status"] == "ok" else None for n in figures]
    fits, risky = (prediction[name] == "true" for name in ("fits", "risky"))
    return Run(row["sweep"], fits, risky, seconds, gib, *measured)


def pick_scores(runs: list[Run]) -> dict[str, float]:
    """The pick is the fastest predicted to fit beyond doubt. If it did not, the next counts."""
    sweeps = defaultdict(list)
    for run in sorted(runs, key=lambda run: (not run.fits, run.risky, run.predicted_s)):
        sweeps[run.sweep].append(run.measured_s)
    ratios, failed = [], 0
    for ranked in sweeps.values():
        times = [seconds for seconds in ranked if seconds]
        if len(times) >= _SMALLEST_SWEEP:
            ratios.append(times[0] / min(times))
        failed += bool(times) and ranked[0] is None
    if not ratios:
        return {}
    return {
        "sweeps": len(ratios),
        "pick_over_best": median(ratios),
        "pick_over_best_worst": max(ratios),
        "picks_out_of_memory": failed,
    }


def scores(runs: list[Run], rows: int) -> dict[str, float]:
    figures: dict[str, float] = {"rows": rows, "predicted": len(runs)}
    if ratios := [run.predicted_s / run.measured_s for run in runs if run.measured_s]:
        figures["median_ratio"] = median(ratios)
        figures["median_error"] = median(abs(ratio - 1) for ratio in ratios)
        figures["mean_error"] = mean(abs(ratio - 1) for ratio in ratios)
        figures["fit_predicted_right"] = mean(run.fits == bool(run.measured_s) for run in runs)
        figures["ran"] = len(ratios)
        figures["called_impossible"] = sum(not run.fits for run in runs if run.measured_s)
    if failures := [run for run in runs if not run.measured_s]:
        figures["out_of_memory"] = len(failures)
        figures["called_safe"] = sum(run.fits and not run.risky for run in failures)
    if memory := [run.predicted_gib / run.measured_gib for run in runs if run.measured_gib]:
        figures["memory_median_ratio"] = median(memory)
        figures["memory_median_error"] = median(abs(ratio - 1) for ratio in memory)
    return {name: round(value, 3) for name, value in (figures | pick_scores(runs)).items()}


def panel(source: str, runs: list[Run]) -> str:
    """Logarithmic axes, which span the same times."""
    points = [(run.measured_s, run.predicted_s) for run in runs if run.measured_s]
    low, high = min(map(min, points)) / 1.3, max(map(max, points)) * 1.3

    def at(seconds: float) -> int:
        return round(_PANEL * math.log(seconds / low) / math.log(high / low))

    steps = (1,) if high / low > 100 else (1, 2, 5)
    ticks = [t for power in _DECADES for step in steps if low < (t := step * 10.0**power) < high]
    dots = "".join(f"M{x} {y}h0" for x, y in sorted({(at(m), _PANEL - at(p)) for m, p in points}))
    return "\n".join(
        [
            f'<text y="-8" font-weight="bold">{source} ({len(points)} runs)</text>',
            f'<path d="M0 {_PANEL}H{_PANEL}V0H0V{_PANEL}L{_PANEL} 0" fill="none" stroke="#aaa"/>',
            *(
                f'<text x="{at(t)}" y="{_PANEL + 14}" text-anchor="middle">{t:g}</text>'
                f'<text x="-5" y="{_PANEL + 4 - at(t)}" text-anchor="end">{t:g}</text>'
                for t in ticks
            ),
            f'<path d="{dots}" stroke="#2563ab" stroke-width="{2 if len(points) > 500 else 4}" '
            'stroke-linecap="round"/>',
        ]
    )


def plot(sources: dict[str, list[Run]]) -> str:
    shown = [s for s in sources if s not in NOT_PLOTTED and any(r.measured_s for r in sources[s])]
    pitch = _PANEL + _MARGIN
    width, height = _COLUMNS * pitch + 20, math.ceil(len(shown) / _COLUMNS) * pitch + 30
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            'font-family="sans-serif" font-size="11" fill="#222">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<text x="{_MARGIN}" y="18" font-size="13">Step time in seconds: predicted (up) '
            "against measured (across). On the diagonal they agree.</text>",
            *(
                f'<g transform="translate({_MARGIN + at % _COLUMNS * pitch} '
                f'{_MARGIN + at // _COLUMNS * pitch})">\n{panel(source, sources[source])}\n</g>'
                for at, source in enumerate(shown)
            ),
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictions", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "published_runs.json")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "accuracy.svg")
    args = parser.parse_args()
    predictions = {row["id"]: row for row in read(args.predictions) if row["step_time_s"]}
    tables = defaultdict(list)
    every = [row for path in args.runs for row in read(path)]
    for row, half in zip(every, halves(every)):
        tables[f"{row['source']}, {half}" if half else row["source"]].append(row)
    sources = {
        source: [paired(row, predictions[row["id"]]) for row in rows if row["id"] in predictions]
        for source, rows in tables.items()
    }
    report = {source: scores(runs, len(tables[source])) for source, runs in sources.items()}
    args.out.write_text(json.dumps({"format": 1, "sources": report}, indent=1) + "\n")
    args.plot.write_text(plot(sources))
    for source, figures in report.items():
        print(source, ", ".join(f"{name} {value}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
