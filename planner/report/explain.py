"""Why a layout lost or did not fit, from what a search recorded."""

import math
from collections.abc import Mapping
from typing import Any

from autopar.ir.mesh import AXES, parse_degrees
from autopar.planner.report.phrases import (
    Entry,
    assignments,
    plan_text,
    planning_line,
    plural,
    whole_entry,
)
from autopar.units import format_bytes, format_seconds

Document = Mapping[str, Any]
_SHOWN = 5
_NEVER_SEARCHED = (
    "amp.dtype",
    "amp.master_grad",
    "amp.init_loss_scaling",
    "ep_optimization.load_spread",
)


def explain(
    summary: Document, details: Document, degrees: Mapping[str, int], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """The verdict on the plans with these degrees and settings. What they leave out is free."""
    meshes = [
        dict.fromkeys(AXES, 1) | parse_degrees(name if "=" in name else None)
        for name in details["meshes"]
    ]
    meshes = [mesh for mesh in meshes if _has(mesh, degrees)]
    on_mesh = [whole_entry(summary, e) for e in details["tried"] if _has(e["mesh"], degrees)]
    tried = sorted((e for e in on_mesh if _has(e["strategy"], settings)), key=_order)
    distinct: dict[str, Entry] = {}  # Many plans differ only in details that no row shows.
    for entry in tried:
        distinct.setdefault(plan_text(entry), entry)
    found: dict[str, Any] = {"simulated": len(tried), "tried": list(distinct.values())[:_SHOWN]}
    if reason := _invalid(summary, details, degrees) if not meshes else None:
        return {"verdict": "invalid", "reason": reason, **found, "predict": None, "tune": None}
    pins = summary["search"]["pinned"]["strategy"] | dict(settings)
    if tried:
        verdict, reason = _compared(summary, tried[0], degrees, settings)
        mesh, strategy = tried[0]["mesh"], tried[0]["strategy"]
    else:
        verdict, reason = _not_simulated(summary, degrees, settings, bool(meshes), len(on_mesh))
        # The mesh's best plan is a fairer start than the defaults.
        near = min(on_mesh, key=_order, default=None)
        mesh = near["mesh"] if near else next(iter(meshes), _filled(summary, degrees))
        strategy = (near["strategy"] if near else {}) | pins
    return {
        "verdict": verdict,
        "reason": reason,
        **found,
        "predict": planning_line("predict", summary, mesh, strategy),
        "tune": planning_line("tune", summary, degrees, pins),
    }


def _has(values: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(values.get(name) == value for name, value in wanted.items())


def _order(entry: Entry) -> tuple[float, ...]:
    predicted = entry["predicted"]
    memory = predicted["peak_memory_bytes"]
    return 0 if predicted["fits"] else memory, predicted["step_time_s"], memory


def _filled(summary: Document, degrees: Mapping[str, int]) -> dict[str, int]:
    """The first axis that is free takes the devices that are left."""
    left = summary["cluster"]["devices"] // math.prod(degrees.values())
    return dict.fromkeys([axis for axis in AXES if axis not in degrees][:1], left) | dict(degrees)


def _invalid(summary: Document, details: Document, degrees: Mapping[str, int]) -> str | None:
    devices, product = summary["cluster"]["devices"], math.prod(degrees.values())
    if devices % product or (len(degrees) == len(AXES) and product != devices):
        return f"Its axes multiply to {product}, and a mesh must use all {devices} devices."
    for axis, limit in details["limits"].items():
        if degrees.get(axis, 1) > (most := max(limit["at_most"], 1)):
            return f"{axis} can be at most {most}: {limit['why']}."
    return None


def _not_simulated(
    summary: Document,
    degrees: Mapping[str, int],
    settings: Mapping[str, Any],
    in_space: bool,
    on_mesh: int,
) -> tuple[str, str]:
    search = summary["search"]
    pins, asked = search["pinned"]["mesh"] | search["pinned"]["strategy"], {**degrees, **settings}
    if clashes := {name: pin for name, pin in pins.items() if asked.get(name, pin) != pin}:
        return "not_searched", f"The search was pinned to {', '.join(assignments(clashes))}."
    for name in _NEVER_SEARCHED:
        if (
            name in settings
            and settings[name] != whole_entry(summary, summary["best"])["strategy"][name]
        ):
            return "not_searched", f"The search never changes {name} unasked."
    if not in_space:
        return "not_searched", (
            "The search left this mesh out. It skips meshes that do not suit the pins, that leave "
            "ranks without rows of the batch, or whose tp×sep is very large."
        )
    if search.get("sampler") == "random":
        reason = "No random draw fell on it."
    elif search.get("stopped_early"):
        reason = "Its lower bound ruled it out, or the search was stopped before it."
    elif settings.get("offload.optimizer") or settings.get("offload.activations"):
        reason = "Offload is tried only on GPUs, and where the bounds promise a gain of 3%."
    elif "compile.enable" in settings:
        reason = (
            "Compiling is tried on GPUs' presets and where autopar calibrate has measured it, "
            "and both ways only on the best plan."
        )
    elif on_mesh:
        reason = (
            f"None of the {plural(on_mesh, 'plan')} simulated on this mesh had these settings: "
            "their lower bounds ranked them behind, or they are of no use on this mesh."
        )
    else:
        reason = "Its lower bound was above the winner's time, or ranked it behind the trials."
    return "screened_out", f"It was never simulated. {reason}"


def _compared(
    summary: Document, closest: Entry, degrees: Mapping[str, int], settings: Mapping[str, Any]
) -> tuple[str, str]:
    best, cap = summary["best"], summary["cluster"]["memory_cap_bytes"]
    mine, winner = closest["predicted"], best["predicted"]
    if _has(best["mesh"], degrees) and _has(whole_entry(summary, best)["strategy"], settings):
        return "winner", "It did not lose: the winner has this layout."
    if not mine["fits"] and mine["peak_memory_bytes"] <= cap:
        return "does_not_fit", (
            f"None of its simulated plans fits. The nearest offloads "
            f"{format_bytes(mine['host_memory_bytes'])} from a device, and the host has "
            f"{format_bytes(mine['host_cap_bytes'] or 0)} for each."
        )
    if not mine["fits"]:
        needs, kinds = mine["peak_memory_bytes"], mine["memory_bytes"]
        kind = max(kinds, key=kinds.get)
        return "does_not_fit", (
            f"None of its simulated plans fits. The smallest needs {format_bytes(needs)}, which is "
            f"{format_bytes(needs - cap)} over the cap of {format_bytes(cap)}; "
            f"the largest part is {kind}, at {format_bytes(kinds[kind])}."
        )
    lost_s = mine["step_time_s"] - winner["step_time_s"]
    if lost_s <= 0 and mine.get("risky"):
        return "risky", "It is predicted no slower, but may run out of memory."
    if lost_s <= 0 and "measured" in winner:
        return "not_kept", "It is predicted no slower, but --measure chose the winner by real runs."
    if lost_s <= 0:
        return "tied", "It is as fast as the winner, and needs no less memory."
    extra = {kind: s - winner["time_s"].get(kind, 0) for kind, s in mine["time_s"].items()}
    kind = max(extra, key=lambda kind: extra[kind])
    return "slower", (
        f"Its best simulated plan takes {format_seconds(lost_s)} "
        f"({lost_s / winner['step_time_s']:.1%}) longer than the winner; the largest loss is in "
        f"{kind} time, at {format_seconds(extra[kind])}."
    )
