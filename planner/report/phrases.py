"""A summary's facts as short texts and rows, which the terminal and the report both show."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from autopar.ir.mesh import ProcessMesh
from autopar.ir.plan.precision import Precision
from autopar.ir.plan.strategy import FIELDS, Strategy
from autopar.rows import Rows
from autopar.units import format_bytes, format_seconds

Entry = Mapping[str, Any]  # A mesh, a strategy and their prediction, as summary.json holds them.
_BASES = {
    "preset": "a preset's data-sheet figures, not a measurement",
    "measured": "measurements of these devices",
    "mixed": "measurements, with a preset's figures for what was not measured",
}
_ATTENTION = {
    "cudnn": "cuDNN's kernel",
    "flash": "FlashAttention 2",
    "efficient": "the memory-efficient kernel, which takes masks and fp32",
    "flex": "FlexAttention",
    "transformer_engine": "Transformer Engine's attention",
    "math": "torch's unfused math kernel, which keeps every score",
}
_LAYOUT_FIELDS = (
    "gradient_merge.micro_batches",
    "sharding.stage",
    "recompute.mode",
    "pipeline.schedule",
    "mp_optimization.sequence_parallel",
    "sep_optimization.method",
)
_SHOWN_OPS, _LINE_WIDTH = 5, 92
_LOOSEST_BOUND = 100  # Beyond this ratio, overheads that the bound leaves out are the whole step.


def plan_text(entry: Entry) -> str:
    return describe(ProcessMesh(**entry["mesh"]), Strategy(entry["strategy"]))


def basis_text(basis: str) -> str:
    return f"Predicted from {_BASES.get(basis, basis)}."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def value_text(value: Any) -> str:
    """As `--set` reads it."""
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def assignments(settings: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value_text(value)}" for name, value in settings.items()]


def whole_entry(summary: Mapping[str, Any], tried: Entry) -> Entry:
    """A tried plan records only the fields that the search chose; this adds the others."""
    defaults = {name: field.default for name, field in FIELDS.items()}
    pins = summary["search"]["pinned"]["strategy"]
    return {**tried, "strategy": defaults | pins | tried["strategy"]}


def planning_line(
    command: str, summary: Mapping[str, Any], mesh: Mapping[str, int], settings: Mapping[str, Any]
) -> str:
    """A `tune` or `predict` line for the job, cluster and memory cap of this summary."""
    trainer = summary.get("trainer")
    if command == "predict":  # It takes what is left out at its default.
        defaults = {name: field.default for name, field in FIELDS.items()}
        if trainer:  # Only a search has its kernels, and that would choose these anew.
            pins = summary["search"]["pinned"]["strategy"]
            command, defaults = "tune", defaults | dict.fromkeys([*_LAYOUT_FIELDS, *pins])
        else:
            mesh = {axis: size for axis, size in mesh.items() if size > 1}
        settings = {name: v for name, v in settings.items() if v != defaults.get(name)}
    cluster, cap = summary["cluster"], summary["cluster"]["memory_cap_bytes"]
    on_preset = ["--cluster", cluster["name"]] if cluster["basis"] == "preset" else []
    words = [*(cluster.get("arguments") or on_preset or ["--devices", str(cluster["devices"])])]
    if cap != cluster.get("memory_bytes"):
        words += ["--memory", f"{cap >> 30}GiB" if cap % (1 << 30) == 0 else str(cap)]
    words += ["--for", trainer["name"]] if trainer else []
    words += ["--mesh", ",".join(assignments(mesh))] if mesh else []
    words += [word for assignment in assignments(settings) for word in ("--set", assignment)]
    return f"autopar {command} {summary['model']['arguments']} {shlex.join(words)}"


def trainer_text(holder: Mapping[str, Any]) -> str:
    """Of a summary or a prediction; empty if that is for autopar's own runtime."""
    return "{title} {version}".format_map(holder["trainer"]) if holder.get("trainer") else ""


def launch_title(summary: Mapping[str, Any]) -> str:
    nodes, trainer = summary["cluster"]["nodes"], trainer_text(summary)
    launch = f"Launch {trainer}" if trainer else "Launch"
    rank = "NODE_RANK" if trainer else "rank"
    return launch + (f" on each of the {nodes} nodes, with its own {rank}:" if nodes > 1 else ":")


def continued(line: str) -> str:
    """A long command over several lines, which a shell reads as the same."""
    lines = [""]
    for flag in re.findall(r"(?:(?:'[^']*'|\S)+ ?)(?:(?!-)(?:'[^']*'|\S)+ ?)?", line):
        if lines[-1] and len(lines[-1] + flag) > _LINE_WIDTH:
            lines.append("")
        lines[-1] += flag
    return "\\\n    ".join(lines)


def launch_texts(summary: Mapping[str, Any], lines: Iterable[str]) -> list[str]:
    return [continued(line) if summary.get("trainer") else line for line in lines]


def model_text(model: Mapping[str, Any]) -> str:
    count = model["parameters"]
    scale, unit = next(s for s in ((1e9, "B"), (1e6, "M"), (1e3, "k"), (0, "")) if count >= s[0])
    return f"{model['name']} ({count / (scale or 1):.3g}{unit} parameters)"


def headline(summary: Mapping[str, Any]) -> str:
    cluster = summary["cluster"]
    return (
        f"{model_text(summary['model'])} on {cluster['name']}: "
        f"{plural(cluster['devices'], 'device')}, {format_bytes(cluster['memory_cap_bytes'])} each"
        + (f", for {trainer}" if (trainer := trainer_text(summary)) else "")
    )


def search_text(summary: Mapping[str, Any]) -> str:
    search = summary["search"]
    text = f"Simulated {plural(search['evaluations'], 'plan')} in {search['seconds']:.1f} s"
    ending = "it was interrupted" if search.get("interrupted") else "the time limit"
    text += f", until {ending}." if search.get("stopped_early") else "."
    if bound := search["lower_bound_s"]:
        ratio = summary["best"]["predicted"]["step_time_s"] / bound
        if ratio < _LOOSEST_BOUND:
            text += f" The winner takes {ratio:.2f}× the lower bound of {format_seconds(bound)}."
        else:
            text += " The lower bound is too loose to judge the winner by."
    return text


def attention_text(predicted: Mapping[str, Any]) -> list[str]:
    kernels = [_ATTENTION.get(name, name) for name in predicted.get("attention", ())]
    if trainer := trainer_text(predicted):
        return [f"time and memory are for the kernels of {trainer}, with {' and '.join(kernels)}."]
    return [f"attention runs, and is priced as, {' and '.join(kernels)}."] if kernels else []


def offload_text(predicted: Mapping[str, Any]) -> list[str]:
    if not (kinds := predicted.get("offloaded_bytes")):
        return []
    parts = " and ".join(f"{format_bytes(size)} of {kind}" for kind, size in kinds.items())
    cap = predicted["host_cap_bytes"]
    if predicted["device_type"] != "cuda":
        room = "On CPU ranks that is the same memory, so it saves none."
    elif cap is None:
        room = "The profile does not say how much the host has: give --host-memory to check it."
    else:
        only = "only " * (predicted["host_memory_bytes"] > cap)
        room = f"The host has {only}{format_bytes(cap)} for each. The copies' time is priced."
    return [f"a device keeps up to {parts} in the host's memory. {room}"]


def lever_texts(predicted: Mapping[str, Any]) -> list[str]:
    return [*attention_text(predicted), *offload_text(predicted)]


def notes(summary: Mapping[str, Any]) -> list[str]:
    ops, said = (
        summary["replicated_ops"],
        [*summary["notes"], *lever_texts(summary["best"]["predicted"])],
    )
    if not ops:
        return said
    listed = [
        f"{op['op']}{' in ' * bool(op['module'])}{op['module']} ({format_seconds(op['seconds'])})"
        for op in ops[:_SHOWN_OPS]
    ]
    listed += [f"and {len(ops) - _SHOWN_OPS} more"] * (len(ops) > _SHOWN_OPS)
    share = sum(op["seconds"] for op in ops) / summary["best"]["predicted"]["step_time_s"]
    return [
        *said,
        f"ops without a sharding rule run whole on every rank, for {share:.1%} of the step: "
        f"{', '.join(listed)}.",
    ]


def _cost(predicted: Mapping[str, Any]) -> list[str]:
    return [format_seconds(predicted["step_time_s"]), format_bytes(predicted["peak_memory_bytes"])]


def _departures(entry: Entry, other: Entry) -> str:
    """What tells apart two plans that the same few words describe."""
    changed = {
        name.partition(".")[2]: value
        for name, value in entry["strategy"].items()
        if value != other["strategy"].get(name)
    }
    return ", ".join(assignments(changed)) or "other dist attrs, cuts or placement"


def front_rows(summary: Mapping[str, Any]) -> Rows:
    body, front = [], summary["pareto"]
    texts = [plan_text(point) for point in front]
    for k, (point, text) in enumerate(zip(front, texts)):
        if (first := texts.index(text)) < k:
            text = f"as {first}, with {_departures(point, front[first])}"
        mark = "risky: " * point["predicted"].get("risky", False)
        body.append([str(k), *_cost(point["predicted"]), mark + text])
    return Rows(["plan", "step", "memory", "Pareto front"], body, range(3))


def tried_rows(entries: Iterable[Entry]) -> Rows:
    body = [
        [
            *_cost(entry["predicted"]),
            "risky"
            if entry["predicted"].get("risky")
            else "yes"
            if entry["predicted"]["fits"]
            else "no",
            plan_text(entry),
        ]
        for entry in entries
    ]
    return Rows(["step", "memory", "fits", "plan"], body, range(2))


def strategy_rows(settings: Mapping[str, Any]) -> Rows:
    body = [[name, value_text(value)] for name, value in settings.items() if value is not None]
    return Rows(["field", "value"], body)


def measured_rows(summary: Mapping[str, Any]) -> Rows:
    body = []
    for entry in summary.get("measured", ()):
        found, predicted_s = entry["measured"], entry["predicted"]["step_time_s"]
        if failure := found.get("failed"):
            cause = str(failure).strip().partition("\n")[0]
            outcome = ["failed", "", f"{plan_text(entry)}: {cause}"]
        else:
            kept = " (kept)" * (found == summary["best"]["predicted"].get("measured"))
            error = f"{predicted_s / found['step_time_s'] - 1:+.0%}"
            outcome = [format_seconds(found["step_time_s"]), error, plan_text(entry) + kept]
        body.append([format_seconds(predicted_s), *outcome])
    return Rows(["predicted", "measured", "error", "plans run for real"], body, range(3))


def time_rows(predicted: Mapping[str, Any]) -> Rows:
    stages = predicted["stages"]
    kinds = list(stages[0]["time_s"])
    body = [
        [str(at), *(format_seconds(stage["time_s"][kind]) for kind in kinds)]
        for at, stage in enumerate(stages)
    ]
    return Rows(["stage", *kinds], body, range(len(kinds) + 1))


def memory_rows(predicted: Mapping[str, Any]) -> Rows:
    stages = predicted["stages"]
    kinds = list(dict.fromkeys(k for s in stages for k, size in s["memory_bytes"].items() if size))
    on_host = [sum(stage.get("offloaded_bytes", {}).values()) for stage in stages]
    body = [
        [
            str(at),
            *(format_bytes(stage["memory_bytes"].get(kind, 0)) for kind in kinds),
            format_bytes(stage["peak_memory_bytes"]),
            *[format_bytes(on_host[at])] * any(on_host),
        ]
        for at, stage in enumerate(stages)
    ]
    head = ["stage", *kinds, "peak", *["on the host"] * any(on_host)]
    return Rows(head, body, range(len(head)))


def collective_rows(predicted: Mapping[str, Any]) -> Rows:
    body = [
        [entry["op"], entry["group"], f"{entry['count']:,}", format_bytes(entry["bytes"])]
        for entry in sorted(predicted.get("collectives", ()), key=lambda entry: -entry["bytes"])
    ]
    return Rows(["collective", "group", "calls", "bytes"], body, range(2, 4))


def launch_lines(mapping: list[dict[str, Any]], model: str, context: str) -> list[str]:
    """One line for one machine; for several, torchrun's line for the first, second and last."""
    run = f"run {model} --context {shlex.quote(context)}"
    if len(mapping) == 1:
        return [f"autopar {run}"]
    master = f"--master-addr {shlex.quote(mapping[0]['addr'])} --master-port {mapping[0]['port']}"
    return [
        f"torchrun --nnodes {len(mapping)} --node-rank {node} "
        f"--nproc-per-node {len(mapping[node]['ranks'])} {master} -m autopar {run}"
        for node in sorted({0, 1, len(mapping) - 1})
    ]


def _of_layers(layers: int | list[int] | None) -> str:
    most = max(layers) if isinstance(layers, list) else layers
    return "" if most is None else f" of {plural(most, 'layer')}"


def describe(mesh: ProcessMesh, strategy: Strategy) -> str:
    """A plan in a few words: the mesh, and the levers that it uses."""
    count, offload = strategy.gradient_merge.micro_batches, strategy.offload
    some = _of_layers(strategy.recompute.layers)
    virtual = strategy.pipeline.virtual_stages
    folds = mesh.tp > 1 and strategy.ep_optimization.fold_tp
    words = [
        (str(mesh), True),
        ("sequence parallel", mesh.tp > 1 and strategy.mp_optimization.sequence_parallel),
        ("ring attention", mesh.sep > 1 and strategy.sep_optimization.method == "ring"),
        ("fused loss", strategy.fused_passes.linear_cross_entropy),
        ("compiled", strategy.compile.enable),
        ("experts over tp too", folds),
        ("overlapped all-to-alls", strategy.ep_optimization.overlap and (folds or mesh.ep > 1)),
        (
            f"sharding {strategy.sharding.stage}"
            + f" over {strategy.sharding.degree}" * bool(strategy.sharding.degree),
            strategy.sharding.stage,
        ),
        (f"{count} micro-batches", count > 1),
        (strategy.pipeline.schedule + f" ×{virtual}" * (virtual > 1), mesh.pp > 1),
        (f"{strategy.recompute.mode} recompute{some}", strategy.recompute.mode != "none"),
        ("optimizer on the host", offload.optimizer),
        (f"activations{_of_layers(offload.layers)} on the host", offload.activations),
        (f"{strategy.amp.dtype} {strategy.amp.level}", Precision.of(strategy.amp).mixed),
    ]
    return ", ".join(text for text, shown in words if shown)
