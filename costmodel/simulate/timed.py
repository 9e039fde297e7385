"""Names a block's steps as a profile's timed ops, and prices them by those."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.hardware.measurements import OpTable
from autopar.costmodel.simulate.compiled import with_compiled_runs
from autopar.ir.graph import Value, derived, leaves
from autopar.ir.ops.cost import OpCost, Work
from autopar.runtime.lower.local import own_factor
from autopar.runtime.lower.partition import BlockProgram, Call, Move

COMPILED = "compiled"
Shapes = Sequence[tuple[int, ...]]


class Unit(NamedTuple):
    """What is timed as one: a call, a move's own copies, or a compiled run."""

    places: range
    op: str
    operands: str
    formula_s: tuple[float, float, float]
    parts: tuple["Unit", ...] = ()  # A compiled run's calls.


@derived
def op_table(cluster: Cluster) -> OpTable:
    return OpTable(cluster.ops)


def timed_s(work: Work, cluster: Cluster) -> float:
    """What a clock sees of it. A GPU's leaves out the host's launches."""
    return work.seconds(cluster) if cluster.device_type == "cpu" else work.device_s


def _formula_s(cost: OpCost, cluster: Cluster) -> Any:
    return tuple(timed_s(work, cluster) for work in (cost.forward, cost.backward, cost.weight_grad))


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _operand(value: Value, shape: tuple[int, ...]) -> str:
    return f"{_short(value.dtype)}[{'x'.join(map(str, shape))}]{'*' * value.requires_grad}"


def _named(step: Call | Move, shapes: Shapes) -> tuple[str, str]:
    """A star marks what has a gradient. Sizes among the arguments show in the shapes."""
    if isinstance(step, Move):
        ways = ("+".join(s.kind for s in steps) for steps in (step.forward, step.backward))
        words = [*(_operand(step.value, shape) for shape in shapes), *map(str, step.owned)]
        return f"move {'/'.join(ways)} {_short(step.value.dtype)}", " ".join(words)
    node, whole = step.op.node, (step.op.whole or step.op).node
    words = [*map(_operand, (*whole.inputs, *whole.outputs), shapes)]
    words += [str(x) for x in leaves((node.args, node.kwargs)) if isinstance(x, bool | str)]
    words += ["handle"] * step.direct + ["random"] * node.random
    if split := own_factor(step.op.options, node.rule.rule.own):
        words.append(f"{split[0]}/{split[1]}")
    return f"{node.op_name} {_short(whole.outputs[0].dtype)}", " ".join(words)


def units_of(
    block: BlockProgram, shapes: Sequence[Shapes], costs: list[OpCost], cluster: Cluster
) -> list[Unit]:
    """From each step's local shapes, and its cost by formula when it is not compiled."""
    units = [
        Unit(range(at, at + 1), *_named(step, shapes[at]), _formula_s(costs[at], cluster))
        for at, step in enumerate(block.body)
    ]
    costs = with_compiled_runs(block, costs, cluster)
    for places, _, _ in reversed(block.runs):
        parts = tuple(units[places.start : places.stop])
        calls = "; ".join(f"{part.op}: {part.operands}" for part in parts)
        run = Unit(places, COMPILED, calls, _formula_s(costs[places[-1]], cluster), parts)
        units[places.start : places.stop] = [run]
    return units


def _factors(unit: Unit, table: OpTable) -> list[float]:
    """If no compiled run was timed, each is as far from its formula as its calls are."""
    if factors := table.factors(unit.op, unit.operands, unit.formula_s):
        return factors
    formula_s = sum(sum(part.formula_s) for part in unit.parts)
    seconds = sum(f * s for p in unit.parts for f, s in zip(_factors(p, table), p.formula_s))
    return [max(seconds / formula_s, 1) if formula_s else 1.0] * 3


def with_timings(costs: list[OpCost], units: Sequence[Unit], cluster: Cluster) -> list[OpCost]:
    costs, table, on_cpu = list(costs), op_table(cluster), cluster.device_type == "cpu"
    for unit in units:
        cost, factors = costs[unit.places[-1]], _factors(unit, table)
        # What it costs to call a compiled run was measured apart, and is not its ops' to change.
        with_calls = on_cpu and (not unit.parts or table.factors(*unit[1:4]))
        forward, backward, weight_grad = (
            Work(work.device_s * factor, work.calls * (factor if with_calls else 1))
            for work, factor in zip((cost.forward, cost.backward, cost.weight_grad), factors)
        )
        costs[unit.places[-1]] = replace(
            cost, forward=forward, backward=backward, weight_grad=weight_grad
        )
    return costs
