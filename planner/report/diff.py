"""What differs between two plans, and between their predictions."""

from collections.abc import Callable, Mapping
from typing import Any

from autopar.ir.plan.context import DistContext
from autopar.planner.report import folding
from autopar.planner.report.phrases import value_text
from autopar.rows import Rows
from autopar.units import format_bytes, format_seconds


def _settings(plan: DistContext) -> dict[str, str]:
    nesting = ",".join(axis for axis in plan.mesh.order if plan.mesh[axis] > 1)
    mesh = {f"mesh.{axis}": size for axis, size in plan.mesh.degrees.items()}
    settings = mesh | {"axes, outermost first": nesting} | plan.strategy.to_dict()
    return {name: value_text(value) for name, value in settings.items()}


def _modules(plan: DistContext) -> dict[str, str]:
    return {name: " → ".join(ends) for name, ends in folding.module_layouts(plan).items()}


_SECTIONS: dict[str, Callable[[DistContext], Mapping[str, Any]]] = {
    "settings": _settings,
    "stages": folding.block_stages,
    "weights": folding.weight_layouts,
    "modules": _modules,
}


def differences(first: DistContext, second: DistContext) -> dict[str, list[dict[str, Any]]]:
    """By section: each name, folded, with its value in both plans. None is for an absent name."""
    found = {}
    for section, read in _SECTIONS.items():
        a, b = read(first), read(second)
        pairs = ((name, (a.get(name), b.get(name))) for name in {**a, **b})
        folded = folding.fold((name, pair) for name, pair in pairs if pair[0] != pair[1])
        found[section] = [{"name": name, "a": pair[0], "b": pair[1]} for name, pair in folded]
    return found


def cost_rows(first: Mapping[str, Any], second: Mapping[str, Any], names: list[str]) -> Rows:
    """Two predictions side by side: time on the busiest stage, and memory on the fullest."""
    body = []
    for label, total, parts, text in (
        ("step time", "step_time_s", "time_s", format_seconds),
        ("peak memory", "peak_memory_bytes", "memory_bytes", format_bytes),
    ):
        if total not in first or total not in second:
            continue
        figures = [(label, first[total], second[total])] + [
            (f"  {kind}", first[parts].get(kind, 0), second[parts].get(kind, 0))
            for kind in first[parts] | second[parts]
        ]
        for name, a, b in figures:
            change = "" if a == b else "+-"[b < a] + text(abs(b - a))
            body += [[name, text(a), text(b), change]] if a or b else []
    return Rows(["", *names, "change"], body, range(1, 4))
