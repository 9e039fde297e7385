"""What a result means: how fast the winner is, why it wins, and how far to trust that."""

from collections.abc import Mapping
from typing import Any

from autopar.planner.report.phrases import plan_text
from autopar.rows import Rows
from autopar.units import format_bytes, format_seconds

Document = Mapping[str, Any]
# Of step time and of memory, by device type: the medians in docs/accuracy.md.
EXPECTED_ERROR = {
    "cuda": {"step_time": 0.1, "memory": 0.1},
    "cpu": {"step_time": 0.12, "memory": 0.03},
}
_ERROR_SOURCES = {
    "cuda": "That is the median over sets of published runs by other trainers; four of the "
    "sixteen are off by over 20% in time.",
    "cpu": "That is how small jobs on two CPU ranks fared; timing their own ops just before "
    "halved the error in time.",
}
_TIED = 1.005
_SAVINGS = {
    "compute": "computes {} less",
    "communication": "waits {} less for communication",
    "bubble": "loses {} less to pipeline bubbles",
    "optimizer": "takes {} less for the update",
}


def error_text(device_type: str) -> str:
    error = EXPECTED_ERROR[device_type]
    return (
        f"Expect an error of about {error['step_time']:.0%} in time and {error['memory']:.0%} in "
        f"memory. {_ERROR_SOURCES[device_type]}"
    )


def rates(predicted: Document) -> dict[str, str]:
    """By column. Folders of earlier releases have neither."""
    tokens, mfu = predicted.get("tokens_per_s_per_device"), predicted.get("mfu")
    shown = {"tokens/s a device": tokens and f"{tokens:,.0f}", "MFU": mfu and f"{mfu:.1%}"}
    return {name: text for name, text in shown.items() if text}


def rates_text(predicted: Document) -> str:
    forms = {"tokens/s a device": "{} tokens a second on each device", "MFU": "an MFU of {}"}
    parts = [forms[name].format(text) for name, text in rates(predicted).items()]
    return f"That is {', and '.join(parts)}." if parts else ""


def rival_rows(summary: Document) -> Rows:
    """Where an expert's layouts were looked for, plain ones that do not fit are left out."""
    best, plain = summary["best"]["predicted"], summary["baselines"]
    layouts, columns = summary.get("expert_layouts"), [*rates(best)]

    def row(name: str, predicted: Document, remark: str = "") -> list[str]:
        step_s = predicted["step_time_s"]
        return [
            name,
            format_seconds(step_s),
            format_bytes(predicted["peak_memory_bytes"]),
            *(rates(predicted).get(column, "") for column in columns),
            "" if predicted is best else f"{step_s / best['step_time_s']:.2f}×",
            "risky" if predicted.get("risky") else remark if predicted["fits"] else "does not fit",
        ]

    body = [row("winner", best)]
    body += [row(f"best {one['name']}", one["predicted"], plan_text(one)) for one in layouts or ()]
    others = {"plain data parallel": plain["data_parallel"], "one device": plain["one_device"]}
    for name, other in list(others.items())[summary["cluster"]["devices"] == 1 :]:
        if other["fits"] or layouts is None:
            body.append(row(name, other))
    header = ["", "step", "memory", *columns, "vs winner", ""]
    return Rows(header, body, range(1, len(header) - 1))


def why_it_wins(best: Document, layouts: list[Document], unfit: list[str]) -> str:
    """`unfit` are the kinds of layout of which none was found that fits."""
    step_s, clauses = best["predicted"]["step_time_s"], []
    for layout in sorted(layouts, key=lambda layout: layout["predicted"]["step_time_s"]):
        ratio, name = layout["predicted"]["step_time_s"] / step_s, layout["name"]
        if ratio >= _TIED:
            clauses.append(
                f"is {ratio:.2f}× as fast as the best {name}, mostly as it {_saving(best, layout)}"
            )
            break
        if ratio < 1 / _TIED:
            clauses.append(f"takes {1 / ratio - 1:.1%} longer than the best {name}")
        elif plan_text(layout) == plan_text(best):
            clauses.append(f"is the best {name} layout")
        else:
            clauses.append(f"ties with the best {name}")
    if unfit:
        clauses.append(f"fits, where no {' or '.join(unfit)} layout was found that safely does")
    return f"The winner {', and '.join(clauses)}." if clauses else ""


def _saving(best: Document, other: Document) -> str:
    mine, theirs = best["predicted"]["time_s"], other["predicted"]["time_s"]
    saved = {kind: theirs.get(kind, 0) - mine.get(kind, 0) for kind in _SAVINGS}
    kind = max(saved, key=saved.__getitem__)
    text = _SAVINGS[kind].format(format_seconds(saved[kind])) + " in a step"
    if kind != "compute":
        return text
    ours, others = best["strategy"], other["strategy"]
    modes = ["none", "selective", "full"].index
    if modes(ours["recompute.mode"]) < modes(others["recompute.mode"]):
        return f"{text}, with less recompute"
    if ours["gradient_merge.micro_batches"] < others["gradient_merge.micro_batches"]:
        return f"{text}, in fewer micro-batches"
    return text
