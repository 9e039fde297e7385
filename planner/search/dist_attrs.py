"""Chooses tp's dist attrs to minimise the costs that add up: ops, moves and weights.

Each op picks one option; each pair of neighbours has a joint choice whose margins agree with
theirs; and a move that several readers share is paid once. The linear relaxation of that is nearly
always whole already, and HiGHS rounds the rest.
"""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

from autopar.costmodel.simulate.block import BlockPricer
from autopar.ir.graph import Value
from autopar.ir.placement import MICRO, PARTIAL, Layout, Placement
from autopar.ir.sharding.completion import Choices
from autopar.ir.sharding.dist_attr import AxisAttrs, DistAttrs, OpAttr, op_attr
from autopar.runtime.lower.groups import Collective, Group
from autopar.runtime.lower.partition import Call, Move, direct_operands
from autopar.runtime.lower.passes.stages import stages_of
from autopar.runtime.lower.reshard import reshard_steps

Op = tuple[Choices, int]
End = tuple[Op, int]  # An op's operand; outputs count after inputs.
_NODE_LIMIT = 50


class _Problem:
    def __init__(self) -> None:
        self.costs: list[float] = []
        self.entries: list[tuple[int, int, float]] = []
        self.ranges: list[tuple[float, float]] = []

    def variable(self, cost: float) -> int:
        self.costs.append(cost)
        return len(self.costs) - 1

    def require(self, plus: list[int], minus: list[int], low: float, high: float) -> None:
        row = len(self.ranges)
        self.entries += [(row, v, 1.0) for v in plus] + [(row, v, -1.0) for v in minus]
        self.ranges.append((low, high))

    def solve(self, whole: int) -> Any:
        rows, columns, values = zip(*self.entries)
        matrix = coo_array((values, (rows, columns)), shape=(len(self.ranges), len(self.costs)))
        costs = np.array(self.costs)
        costs /= np.median(costs[costs > 0])
        constraint = LinearConstraint(matrix, *map(np.array, zip(*self.ranges)))
        solution = milp(costs, constraints=constraint, bounds=Bounds(0, 1)).x
        if np.minimum(solution[:whole], 1 - solution[:whole]).max() > 1e-6:
            integrality = np.arange(len(costs)) < whole
            options = {"node_limit": _NODE_LIMIT, "mip_rel_gap": 1e-3}
            rounded = milp(
                costs,
                constraints=constraint,
                bounds=Bounds(0, 1),
                integrality=integrality,
                options=options,
            )
            solution = solution if rounded.x is None else rounded.x
        return solution


def relax(pricer: BlockPricer, choices: list[Choices], data_attrs: DistAttrs) -> AxisAttrs:
    """`data_attrs` are those of the other axes, which stay as they are."""
    graph, problem = pricer.graph, _Problem()
    variables: dict[Op, list[int]] = {}
    attrs: dict[Op, list[OpAttr]] = {}
    for block, repeats in Counter(choices).items():
        index = choices.index(block)
        for at in range(len(block.allowed)):
            attrs[block, at] = _op_attrs(
                block, at, {axis: a[index][at] for axis, a in data_attrs.items()}
            )
            seconds = [_op_s(pricer, graph.blocks[index].pattern, op) for op in attrs[block, at]]
            variables[block, at] = [problem.variable(repeats * s) for s in seconds]
            problem.require(variables[block, at], [], 1, 1)
    whole = len(problem.costs)
    move_s: dict[Any, float] = {}
    for (source, readers), repeats in _edges(pricer, choices).items():
        node = source[0][0].block.nodes[source[0][1]]
        value = (*node.inputs, *node.outputs)[source[1]]
        made = _by_layouts(attrs[source[0]], variables[source[0]], source[1])
        paid: dict[Any, int] = {}
        for reader, operand in readers:
            wanted = _by_layouts(attrs[reader], variables[reader], operand)
            joint = {}
            for pair in ((a, b) for a in made for b in wanted):
                key = (value.shape, value.dtype, value.requires_grad, *pair)
                if key not in move_s:
                    move_s[key] = _move_s(pricer, value, *pair)
                joint[pair] = problem.variable(repeats * move_s[key] * (len(readers) == 1))
                if len(readers) > 1 and move_s[key]:
                    if pair not in paid:
                        paid[pair] = problem.variable(repeats * move_s[key])
                    problem.require([paid[pair]], [joint[pair]], 0, 1)
            for a, options in made.items():
                problem.require([joint[a, b] for b in wanted], options, 0, 0)
            for b, options in wanted.items():
                problem.require([joint[a, b] for a in made], options, 0, 0)
    solution = problem.solve(whole)
    picked = {
        block: tuple(
            allowed[int(np.argmax(solution[variables[block, at]]))]
            for at, allowed in enumerate(block.allowed)
        )
        for block in set(choices)
    }
    return tuple(picked[block] for block in choices)


def _op_attrs(block: Choices, at: int, others: dict[str, Any]) -> list[OpAttr]:
    node, chosen = block.block.nodes[at], {axis: o for axis, o in others.items() if o is not None}
    on_weights = not any(value.has_data for value in node.outputs)
    passed: dict[str, Placement] = {a: PARTIAL for a in (*others, "tp") if on_weights or a == MICRO}
    return [
        op_attr(
            node,
            chosen | {"tp": option}
            if option and all(map(option.coexists, chosen.values()))
            else chosen,
            passed,
        )
        for option in block.allowed[at]
    ]


def _op_s(pricer: BlockPricer, pattern: int, op: OpAttr) -> float:
    cluster, traffic = pricer.cluster, pricer.traffic
    seconds, direct = 0.0, bool(direct_operands(op.node))
    for stage in stages_of(op, False, 0.0):
        cost, call = pricer.op(pattern, stage, direct), Call(stage, (), ())
        seconds += cost.forward.device_s + cost.backward.device_s + cost.weight_grad.device_s
        seconds += sum(pricer.collectives_s(call, backward) for backward in (False, True))
    for value, layout, grad in zip(op.node.inputs, op.inputs, op.input_grads):
        if value.kind == "parameter" and value.requires_grad:  # Paid once a step, within a bucket.
            axes = tuple(axis for axis, placement in grad if placement is PARTIAL and axis != MICRO)
            per_byte = traffic.seconds(Collective("allreduce", Group(axes), 1 << 25)) / (1 << 25)
            per_byte += cluster.optimizer_s(1 << 23, True) / (1 << 25)
            seconds += pricer.bytes(value, layout) * per_byte / pricer.micro_batches
    return seconds * (1 + 1e-6 * ("tp" in op.options))  # On a tie, leave the op alone.


def _edges(pricer: BlockPricer, choices: list[Choices]) -> Counter[tuple[End, tuple[End, ...]]]:
    """Each value's source, its readers within one block, and how often that pattern occurs."""
    edges = Counter[tuple[End, tuple[End, ...]]]()
    sources: dict[Value, End] = {}
    for block, own in zip(pricer.graph.blocks, choices):
        pattern = own.block
        outside = dict(zip(pattern.inputs, block.inputs))
        for value, places in own.operands.items():
            if value.hoisted:
                continue
            ends = [((own, at), operand) for at, operand in places]
            if value in outside and outside[value] in sources:
                ends.insert(0, sources[outside[value]])
            elif value in outside:  # A weight is stored as its first reader wants it.
                sources[outside[value]] = ends[0]
            elif value in pattern.outputs:
                sources[block.outputs[pattern.outputs.index(value)]] = ends[0]
            if len(ends) > 1:
                edges[ends[0], tuple(ends[1:])] += 1
    return edges


def _by_layouts(
    ops: list[OpAttr], variables: list[int], operand: int
) -> dict[tuple[Layout, Layout], list[int]]:
    grouped = defaultdict(list)
    for op, variable in zip(ops, variables):
        layouts = (*op.inputs, *op.outputs)[operand], (*op.input_grads, *op.output_grads)[operand]
        grouped[layouts].append(variable)
    return grouped


def _move_s(
    pricer: BlockPricer, value: Value, made: tuple[Layout, Layout], wanted: tuple[Layout, Layout]
) -> float:
    if made == wanted:
        return 0.0
    backward = reshard_steps(wanted[1], made[1]) if value.requires_grad else ()
    move = Move(value, (0,), (1,), made[0], wanted[0], reshard_steps(made[0], wanted[0]), backward)
    cost = pricer.move(move)
    local = cost.forward.plus(cost.backward)
    collectives_s = pricer.collectives_s(move, False) + pricer.collectives_s(move, True)
    return local.device_s + local.calls * pricer.cluster.launch_s + collectives_s
