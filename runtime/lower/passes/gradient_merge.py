"""Micro-batches: one more axis that splits the rows, and a first pass where those must meet."""

from dataclasses import replace

from autopar.errors import PlanError
from autopar.ir.graph import Graph, Value, derived
from autopar.ir.placement import MICRO
from autopar.ir.sharding.coupling import split_in_time
from autopar.runtime.lower.partition import ABSENT, BlockProgram, Call, Move
from autopar.runtime.lower.program import Program


class RowsCoupled(PlanError):
    """The rows of a batch meet within the model, so micro-batches cannot split it."""

    @classmethod
    def at(cls, where: str) -> "RowsCoupled":
        return cls(
            f"micro-batches would change the result: {where} needs all rows of the batch at once, "
            "and more than a loss follows it, as after a batch norm."
        )


def split_batch(program: Program) -> Program:
    count = program.strategy.gradient_merge.micro_batches
    if count == 1:
        return program
    in_time = split_in_time(program.graph)
    if in_time.is_refused:
        raise RowsCoupled.at(in_time.meeting)
    return replace(program, attrs={MICRO: in_time.attrs, **program.attrs}, micro_batches=count)


def add_first_pass(program: Program) -> Program:
    if program.micro_batches == 1:
        return program
    for block in set(program.blocks):
        if where := _uncollected(block):
            raise RowsCoupled.at(where)
    return replace(program, collectors=collectors_of(program.graph, program.blocks))


@derived
def _uncollected(block: BlockProgram) -> str | None:
    """Only a whole value can be collected, and never a gradient."""
    for move in block.moves():
        if any(step.kind == "collect" for step in move.backward) or (
            move.collects and MICRO in dict(move.layout)
        ):
            readers = (r for r in block.readers()[move.outputs[0]] if isinstance(r, Call))
            node = next((reader.op.node for reader in readers), move.value.node)
            return f"{node.op_name} in {node.module or 'the loss'}" if node else "a block"
    return None


def collectors_of(graph: Graph, blocks: tuple[BlockProgram, ...]) -> tuple[BlockProgram, ...]:
    needs = split_in_time(graph).first_pass
    return tuple(
        _collector(lowered, needed, len(block.outputs))
        for block, lowered, needed in zip(graph.blocks, blocks, needs)
    )


@derived
def _collector(block: BlockProgram, needed: frozenset[Value], outputs: int) -> BlockProgram:
    """The part of a block that computes what is `needed`, and collects from it."""
    body: list[Call | Move] = []
    read: set[int] = set()
    for step in reversed(block.body):
        if isinstance(step, Call):
            if needed.isdisjoint((step.op.whole or step.op).node.outputs):
                continue
        elif step.collects and step.value in needed:
            last = [one.kind for one in step.forward].index("collect")
            step = replace(step, forward=step.forward[: last + 1])
        elif step.outputs[0] not in read:
            continue
        body.append(step)
        read.update(step.inputs)
    made = {register for step in body for register in step.outputs}
    return BlockProgram(
        tuple(feed for feed in block.feeds if feed.register in read),
        tuple(reversed(body)),
        tuple(register if register in made else ABSENT for register in block.outputs[:outputs]),
        only_collects=True,
    )
