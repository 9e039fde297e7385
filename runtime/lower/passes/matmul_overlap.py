"""Hides the all-reduce of a column-parallel matmul's dX behind its dW."""

from dataclasses import replace

from autopar.ir.graph import derived
from autopar.runtime.lower.partition import BlockProgram, Call
from autopar.runtime.lower.program import Program


def overlap_input_grad(program: Program) -> Program:
    """Start dX's all-reduce before computing dW, and wait for it after."""
    if not program.strategy.mp_optimization.allreduce_matmul_grad_overlapping:
        return program
    return replace(program, blocks=tuple(map(_overlapped, program.blocks)))


@derived
def _overlapped(block: BlockProgram) -> BlockProgram:
    summed = {
        move.outputs[0]
        for move in block.moves()
        if any(step.kind in ("allreduce", "reduce_scatter") for step in move.backward)
    }
    matmuls = [i for i in block.body if isinstance(i, Call) and i.direct and i.inputs[0] in summed]
    hidden = {call.inputs[0] for call in matmuls}
    body = tuple(
        replace(i, defer=i.defer or i in matmuls)
        if isinstance(i, Call)
        else replace(i, overlap=i.outputs[0] in hidden)
        for i in block.body
    )
    return replace(block, body=body)
