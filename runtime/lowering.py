"""From a graph and a plan to a Program, and the list of its collectives."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from autopar.ir.context import DistContext
from autopar.ir.errors import PlanError
from autopar.ir.graph import Graph, Value
from autopar.ir.placement import Layout, Place, window
from autopar.ir.sizes import Env
from autopar.ir.strategy import Strategy
from autopar.runtime.buckets import plan_buckets
from autopar.runtime.communication import WORLD, Collective, Group, wire_op
from autopar.runtime.partition import BlockProgram, Call, Move
from autopar.runtime.passes import run_passes
from autopar.runtime.program import Program, Task
from autopar.runtime.reshard import collective_of
from autopar.runtime.schedules import action_table

AGREEMENT_BYTES = 16  # Each step starts by checking that all ranks hold the same kind of batch.


def lower(
    graph: Graph,
    context: DistContext,
    frozen: Collection[str] = (),
    strategy: Strategy | None = None,
) -> Program:
    """`strategy` replaces the plan's; it may differ only in what leaves the buckets alone."""
    buckets = plan_buckets(context.weights, context.stages, frozen, context.mesh, context.strategy)
    attrs, cuts = context.attrs_for(graph), context.cuts_for(graph)
    strategy = strategy or context.strategy
    program = run_passes(
        Program(
            graph,
            context.mesh,
            strategy,
            attrs,
            context.weights,
            cuts,
            frozenset(frozen),
            tuple(buckets),
        )
    )
    _check_stages(program)
    return program


def _check_stages(program: Program) -> None:
    """Another batch may take the model down a path that the plan's stages do not hold."""
    uses, pp = program.bucket_uses(), program.mesh.pp
    readers: dict[int, set[int]] = {}
    for index, chunk in enumerate(program.chunks):
        for at in (at for block in chunk.blocks for at in uses[block]):
            readers.setdefault(at, set()).add(index)
    for at, chunks in readers.items():
        planned = set(program.buckets[at].traits.chunks)
        if pp > 1 and (chunks != planned if program.graph.trains else not chunks <= planned):
            raise PlanError(
                f"this batch uses {next(iter(program.buckets[at].offsets))} in other pipeline "
                "stages than the example batch did. Tune again with an example like this one."
            )


def local_value(value: Value, layout: Layout, place: Place) -> Value:
    return replace(value, shape=window(value.shape, layout, place).local_shape)


def local_bytes(value: Value, layout: Layout, place: Place) -> int:
    return window(value.shape, layout, place).numel * value.dtype.itemsize


def own_factor(call_options: dict[str, object], own: Collection[str]) -> tuple[str, Group] | None:
    """The factor with a lowering of its own that an op splits, and the axes that split it."""
    chosen = {axis: o.factor for axis, o in call_options.items() if o.factor in own}  # type: ignore[attr-defined]
    return (next(iter(chosen.values())), Group(tuple(chosen))) if chosen else None


def instruction_collectives(
    instruction: Call | Move, place: Place, backward: bool
) -> list[Collective]:
    if isinstance(instruction, Move):
        steps = instruction.backward if backward else instruction.forward
        return list(filter(None, (collective_of(s, instruction.value, place) for s in steps)))
    op, rule = instruction.op, instruction.op.node.rule.rule
    split = own_factor(op.options, rule.own)  # type: ignore[arg-type]
    if (
        not split
        or not rule.exchanges
        or (backward and not any(v.requires_grad for v in op.node.outputs))
    ):
        return []
    factor, group = split
    operands = [local_value(v, layout, place) for v, layout in zip(op.node.inputs, op.inputs)]
    exchanges = rule.exchanges(factor, math.prod(place.degrees[a] for a in group.axes), *operands)
    return [
        Collective(e.op, group, e.bytes)
        for e in exchanges
        if e.backward == backward and (e.bytes or e.op == "alltoall")
    ]


def _block_collectives(block: BlockProgram, task: Task, place: Place) -> Iterator[Collective]:
    for instruction in block.body:
        replayed = task.kind == "backward" and block.recompute != "none" and not instruction.keep
        if task.kind == "forward" or replayed:
            yield from instruction_collectives(instruction, place, backward=False)
    for instruction in reversed(block.body) if task.kind == "backward" else ():
        yield from instruction_collectives(instruction, place, backward=True)


def step_collectives(program: Program, env: Env, rank: int, device_type: str) -> list[Collective]:
    """What one rank sends in one steady training step. Expert routing is taken as balanced."""
    mesh, graph = program.mesh, program.graph
    stage = mesh.coordinates(rank)["pp"]
    found = [Collective("allreduce", WORLD, AGREEMENT_BYTES)]

    def add(task: Task, place: Place) -> None:
        if task.kind in ("forward", "backward"):
            if task.kind == "forward" or any(
                v.requires_grad for v in graph.blocks[task.target].outputs
            ):
                found.extend(_block_collectives(program.blocks[task.target], task, place))
        elif task.kind != "weight_grads":
            bucket = program.buckets[task.target]
            found.extend(bucket.collectives(task.kind, mesh))

    for task in program.held(program.before, stage):
        add(task, program.place(env, rank))
    table = action_table(program.schedule, mesh.pp, program.virtual_stages, program.micro_batches)
    for kind, index, micro in table[stage]:
        chunk, place = program.chunks[index], program.place(env, rank, micro)
        for task in chunk.tasks.get(kind, ()):
            if not task.last_only or micro == program.micro_batches - 1:
                add(task, place)
        for value in {"SEND_F": chunk.sends, "SEND_B": chunk.receives}.get(kind, ()):
            size = local_bytes(value, program.layouts[value][0], place)
            if size and (kind == "SEND_F" or value.requires_grad):
                found.append(Collective("sendrecv", Group(("pp",)), size))
    for task in program.held(program.after, stage):
        add(task, program.place(env, rank))
    for value in graph.results[graph.has_loss :]:
        if not value.hoisted:
            found.append(
                Collective("broadcast", Group(("pp",)), local_bytes(value, (), program.place(env)))
            )
    found.append(Collective("allreduce", WORLD, 8 * len(program.totals)))
    return [c._replace(op=wire_op(c.op, device_type)) for c in found if c.group.ranks(mesh) > 1]
