"""A plan's dist attrs by module, with repeated blocks folded into one row."""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, TypeVar

from autopar.ir.placement import describe
from autopar.ir.plan.context import DistContext
from autopar.rows import Rows

V = TypeVar("V", bound=Hashable)


def _ranges(indices: list[int]) -> str:
    indices = sorted(set(indices))
    runs = [
        [index for _, index in run]
        for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    ]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"[{text}]" if len(indices) > 1 else text


def fold(named: Iterable[tuple[str, V]]) -> list[tuple[str, V]]:
    """Names that differ only in an index and have one value become one, as `layers.[0-31].up`."""
    rows = [(tuple(name.split(".")), value) for name, value in named]
    for at in reversed(range(max((len(parts) for parts, _ in rows), default=0))):
        groups: dict[Any, list[int]] = {}
        for parts, value in rows:
            if at < len(parts) and parts[at].isdecimal():
                groups.setdefault((parts[:at], parts[at + 1 :], value), []).append(int(parts[at]))
            else:
                groups.setdefault((parts, None, value), [])
        rows = [
            (head if tail is None else (*head, _ranges(indices), *tail), value)
            for (head, tail, value), indices in groups.items()
        ]
    return [(".".join(parts), value) for parts, value in rows]


def weight_layouts(plan: DistContext) -> dict[str, str]:
    return {name: describe(weight.layout) for name, weight in plan.weights.items()}


def block_stages(plan: DistContext) -> dict[str, int]:
    return {block: at for at, blocks in enumerate(plan.stages) for block in blocks}


def _ops(plan: DistContext) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each op with its block and its module. A plan names the modules of the first alike only."""
    groups = {block: group for group in plan.ops for block in group["blocks"]}
    for block in block_stages(plan):
        first = groups[block]["blocks"][0]
        for op in groups[block]["ops"]:
            module = op["module"]
            if module == first or module.startswith(f"{first}."):
                module = block + module.removeprefix(first)
            yield block, module or "(top level)", op


def module_layouts(plan: DistContext) -> dict[str, tuple[str, str]]:
    """What each module's first op takes, and what its last op gives."""
    layouts: dict[str, tuple[str, str]] = {}
    for _, module, op in _ops(plan):
        # An embedding's first operand is its table.
        operands = op["inputs"][op["op"] == "embedding" :]
        takes = layouts[module][0] if module in layouts else next(iter(operands), "")
        layouts[module] = takes, next(iter(op["outputs"]), "")
    return layouts


def stage_rows(plan: DistContext) -> Rows:
    body = [
        [
            str(at),
            str(plan.schedule.homes[at]),
            ", ".join(name for name, _ in fold((b, 0) for b in blocks)),
        ]
        for at, blocks in enumerate(plan.stages)
    ]
    if len(plan.stages) > plan.mesh.pp:
        return Rows(["virtual stage", "on stage", "blocks"], body, range(2))
    return Rows(["stage", "blocks"], [row[1:] for row in body], range(1))


def weight_rows(plan: DistContext) -> Rows:
    folded = fold(
        (name, ("×".join(map(str, plan.weights[name].shape)), layout))
        for name, layout in weight_layouts(plan).items()
    )
    return Rows(["weight", "shape", "placement"], [[name, *rest] for name, rest in folded])


def module_rows(plan: DistContext) -> Rows:
    folded = fold(module_layouts(plan).items())
    return Rows(
        ["module's own ops", "the first takes", "the last gives"],
        [[name, *rest] for name, rest in folded],
    )


def op_rows(plan: DistContext) -> Rows:
    folded = fold(
        (module, (op["op"], op["ordinal"], "; ".join(op["inputs"]), "; ".join(op["outputs"])))
        for _, module, op in _ops(plan)
    )
    body = [[module, op, inputs, outputs] for module, (op, _, inputs, outputs) in folded]
    return Rows(["module", "op", "inputs", "outputs"], body)
