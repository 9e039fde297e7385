"""A search's results and plans, as the terminal shows them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autopar.cli.terminal import say, show_commands, show_rows
from autopar.ir.plan.context import DistContext
from autopar.planner.report import answers, folding, phrases, size
from autopar.planner.report.diff import cost_rows
from autopar.planner.report.phrases import describe
from autopar.rows import Rows
from autopar.units import format_bytes, format_seconds


def show_summary(summary: Mapping[str, Any], folder: str | Path) -> None:
    say(phrases.headline(summary))
    say(f"Winner: {phrases.plan_text(summary['best'])}", "bold green")
    if why := summary.get("why"):
        say(why)
    show_rows(answers.rival_rows(summary))
    show_rows(phrases.front_rows(summary))
    show_rows(phrases.measured_rows(summary))
    say()
    say(phrases.basis_text(summary["cluster"]["basis"]))
    say(answers.error_text(summary["best"]["predicted"]["device_type"]))
    say(phrases.search_text(summary))
    for note in phrases.notes(summary):
        say(f"note: {note}", "yellow")
    if (report := Path(folder, "report.html")).exists():
        say(f"Report: {report}")
    show_commands(phrases.launch_title(summary), phrases.launch_texts(summary, summary["launch"]))


def show_sizes(answer: Mapping[str, Any]) -> None:
    say(size.headline(answer))
    for at, verdict in enumerate(size.verdicts(answer)):
        say(verdict, None if at else "bold green")
    show_rows(size.option_rows(answer))
    say()
    say(phrases.basis_text("preset"))
    say(answers.error_text("cuda"))
    for note in answer["notes"]:
        say(f"note: {note}", "yellow")
    say(f"Plot: {answer['plot']}")
    show_commands("For a plan that launches, with a fuller search:", [answer["tune"]])


def show_plan(context: DistContext) -> None:
    say(f"Plan: {describe(context.mesh, context.strategy)}", "bold green")
    predicted = context.predicted
    if "stages" not in predicted:
        say("It holds no prediction: autopar predict scores a layout.")
        return
    cap = predicted.get("memory_cap_bytes")
    verdict = "fits" if predicted["fits"] else "does not fit"
    if cap and not predicted["fits"] and predicted["peak_memory_bytes"] <= cap:
        verdict = "needs more of the host's memory than there is, but fits"
    say(
        f"{format_seconds(predicted['step_time_s'])} a step on "
        f"{predicted.get('cluster', predicted['device_type'])}, and "
        f"{format_bytes(predicted['peak_memory_bytes'])} at the peak, which {verdict}"
        + (f" in {format_bytes(cap)}." if cap else ".")
    )
    if predicted.get("risky"):
        doubt = format_bytes(predicted["doubt_bytes"])
        say(
            f"It is risky: {doubt} more is in doubt, and the device has no room for that.", "yellow"
        )
    if rates := answers.rates_text(predicted):
        say(rates)
    say(phrases.basis_text(predicted["basis"]))
    say(answers.error_text(predicted["device_type"]))
    for line in phrases.lever_texts(predicted):
        say(line[0].upper() + line[1:])
    if measured_s := predicted.get("measured", {}).get("step_time_s"):
        say(f"Measured: {format_seconds(measured_s)} a step.")
    show_rows(phrases.time_rows(predicted), "Time in a step (communication that is not hidden)")
    show_rows(phrases.memory_rows(predicted), "Memory of one device")
    show_rows(phrases.collective_rows(predicted), "Collectives of the first rank in a step")


def show_attrs(context: DistContext, each_op: bool) -> None:
    show_rows(phrases.strategy_rows(context.strategy.to_dict()), "Strategy")
    if len(context.stages) > 1:
        show_rows(folding.stage_rows(context), "Pipeline")
    show_rows(folding.weight_rows(context), "Weights, as the ops use them")
    rows = folding.op_rows(context) if each_op else folding.module_rows(context)
    show_rows(rows, "Activations")


def show_diff(document: Mapping[str, Any]) -> None:
    for side in "ab":
        say(f"{side}: {phrases.plan_text(document[side])} ({document[side]['context']})")
    show_rows(cost_rows(document["a"]["predicted"], document["b"]["predicted"], ["a", "b"]))
    for section, changes in document["differences"].items():
        body = [
            [change["name"], *("absent" if change[s] is None else str(change[s]) for s in "ab")]
            for change in changes
        ]
        show_rows(Rows(["", "a", "b"], body), section.capitalize())
    if not any(document["differences"].values()):
        say()
        say(
            "The plans are the same."
            if document["identical"]
            else "They differ only inside modules (see --ops), in the graph, or in where ranks sit."
        )


def show_why(document: Mapping[str, Any]) -> None:
    asked = ", ".join(phrases.assignments(document["mesh"] | document["strategy"])) or "any layout"
    say(f"{asked}: {document['verdict'].replace('_', ' ')}", "bold")
    say(document["reason"])
    say(f"Winner: {phrases.plan_text(document['winner'])}")
    if tried := document["tried"]:
        title = f"The best of {phrases.plural(document['simulated'], 'plan')} simulated"
        show_rows(phrases.tried_rows(tried), title)
    if document["verdict"] in ("winner", "invalid"):
        return
    if tried:
        names = ["winner", "this layout"]
        show_rows(cost_rows(document["winner"]["predicted"], tried[0]["predicted"], names))
    show_commands("To score it:", [document["predict"]])
    title = "A search simulates few plans of each layout. For a closer look, with another --out:"
    show_commands(title, [document["tune"]])
