"""The answer of `autopar size`, as the terminal and its page show it."""

from collections.abc import Mapping
from typing import Any

from autopar.planner.report.answers import rates
from autopar.planner.report.phrases import model_text, plan_text, plural
from autopar.rows import Rows
from autopar.units import format_amount, format_bytes, format_count, format_days, format_seconds

Document = Mapping[str, Any]
PAGE_MARK = b" \xc2\xb7 sizes \xc2\xb7 autopar</title>"
_AS_CHEAP = 1.02
_TOTALS = {"days": "days", "gpu_hours": "GPU-hours", "cost": "cost"}


def headline(answer: Document) -> str:
    text = f"{model_text(answer['model'])} on {answer['gpu']}"
    text += f", {format_bytes(answer['memory_cap_bytes'])} each"
    if answer["tokens"]:
        return (
            f"{text}: {format_count(answer['tokens'])} tokens in {plural(answer['steps'], 'step')}"
        )
    return f"{text}: {plural(answer['steps'], 'step')}" if answer["steps"] else text


def verdicts(answer: Document) -> list[str]:
    options, deadline = answer["options"], answer["deadline_days"]
    said = [f"It fits on {plural(answer['fewest'], 'GPU')}, and no plan was found for fewer."]
    if answer["fewest"] == 1:
        said = ["It fits on one GPU."]
    if options[0]["predicted"]["host_memory_bytes"]:
        said.append("There it offloads to the host.")
    if options[0]["predicted"].get("risky"):
        safe = next((o["devices"] for o in options if not o["predicted"].get("risky")), None)
        said.append(
            "There it may run out of memory" + (f"; on {safe:,} it has room." if safe else ".")
        )
    if not answer["steps"]:
        return [*said, "The batch has no tokens: give --steps N for days and cost."]
    said.append(f"Cheapest, to within {_AS_CHEAP - 1:.0%}: {_totals(_thrifty(options))}.")
    days = deadline and f"{deadline:g} day{'s' * (deadline != 1)}"
    if deadline and answer["ok"]:
        chosen = next(one for one in options if one["devices"] == answer["fewest_in_time"])
        said.append(f"Fewest to end within {days}: {_totals(chosen)}.")
    elif deadline:
        said.append(
            f"None ends within {days}. The quickest: {_totals(options[-1])}. "
            "A larger batch would keep more GPUs busy."
        )
    return said


def _thrifty(options: list[Document]) -> Document:
    """The quickest of those whose cost a prediction cannot tell from the least."""
    costs = [option["devices"] * option["predicted"]["step_time_s"] for option in options]
    return [one for one, cost in zip(options, costs) if cost <= _AS_CHEAP * min(costs)][-1]


def advised_devices(answer: Document) -> int:
    options = answer["options"]
    if answer["deadline_days"]:
        return int(answer["fewest_in_time"] or options[-1]["devices"])
    return int(_thrifty(options)["devices"])


def _totals(option: Document) -> str:
    text = f"{plural(option['devices'], 'GPU')} take {format_days(option['days'])}"
    text = text.replace("GPU take", "GPU takes")
    text += f" and {format_amount(option['gpu_hours'])} GPU-hours"
    return text + (f", which cost {format_amount(option['cost'])}" if option["cost"] else "")


def option_rows(answer: Document) -> Rows:
    first = answer["options"][0]
    columns, totals = [*rates(first["predicted"])], [key for key in _TOTALS if first[key]]
    names = _TOTALS | {"days": "time"}
    body = [
        [
            f"{option['devices']:,}",
            format_seconds(option["predicted"]["step_time_s"]),
            *(rates(option["predicted"]).get(column, "") for column in columns),
            *((format_days if key == "days" else format_amount)(option[key]) for key in totals),
            "risky: " * option["predicted"].get("risky", False) + plan_text(option),
        ]
        for option in answer["options"]
    ]
    header = ["GPUs", "step", *columns, *(names[key] for key in totals), "plan"]
    return Rows(header, body, range(len(header) - 1))


def plot_data(answer: Document) -> dict[str, Any]:
    """Time and expense against the number of GPUs, in the most telling units that are known."""
    options = answer["options"]
    steps_s = [option["predicted"]["step_time_s"] for option in options]
    series = {
        "seconds a step": steps_s,
        "GPU-seconds a step": [s * option["devices"] for s, option in zip(steps_s, options)],
    }
    if answer["steps"]:
        keys = ("days", "cost" if answer["price"] else "gpu_hours")
        series = {_TOTALS[key]: [option[key] for option in options] for key in keys}
    return {
        "devices": [option["devices"] for option in options],
        "series": [*series.items()],
        "plans": [plan_text(option) for option in options],
        "deadline": answer["deadline_days"],
    }
