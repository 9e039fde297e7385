"""Micro-batches: one more axis that splits the rows, on which nothing may be exchanged."""

from dataclasses import replace

from autopar.ir.placement import MICRO
from autopar.ir.sharding.data_axes import split_rows
from autopar.runtime.lower.program import Program


def split_in_time(program: Program) -> Program:
    options = program.strategy.gradient_merge
    if options.micro_batches == 1:
        return program
    attrs = {MICRO: split_rows(program.graph), **program.attrs}
    return replace(program, attrs=attrs, micro_batches=options.micro_batches)
