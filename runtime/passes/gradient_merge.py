"""Micro-batches: one more axis that splits the rows, on which nothing may be exchanged."""

from dataclasses import replace

from autopar.ir.data_axes import split_rows
from autopar.ir.placement import MICRO
from autopar.ir.strategy import GradientMerge
from autopar.runtime.passes import register_pass
from autopar.runtime.program import Program


@register_pass("gradient_merge", reads="gradient_merge", after="amp")
def split_in_time(program: Program, options: GradientMerge) -> Program:
    if options.micro_batches == 1:
        return program
    attrs = {MICRO: split_rows(program.graph), **program.attrs}
    return replace(program, attrs=attrs, micro_batches=options.micro_batches)
