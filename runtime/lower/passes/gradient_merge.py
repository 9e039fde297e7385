"""Micro-batches: one more axis that splits the rows, on which nothing may be exchanged."""

from dataclasses import replace

from autopar.ir.placement import MICRO
from autopar.ir.plan.strategy import GradientMerge
from autopar.ir.sharding.data_axes import split_rows
from autopar.runtime.lower.passes import register_pass
from autopar.runtime.lower.program import Program


@register_pass("gradient_merge", reads="gradient_merge", after="amp")
def split_in_time(program: Program, options: GradientMerge) -> Program:
    if options.micro_batches == 1:
        return program
    attrs = {MICRO: split_rows(program.graph), **program.attrs}
    return replace(program, attrs=attrs, micro_batches=options.micro_batches)
