"""Global-norm clipping, which shares one all-reduce with the loss and the overflow check."""

from dataclasses import replace

from autopar.ir.plan.strategy import Amp
from autopar.runtime.lower.passes import register_pass
from autopar.runtime.lower.program import Program


@register_pass("grad_clip", reads="amp", after="dp_optimization")
def sum_squares(program: Program, options: Amp) -> Program:
    """An overflow on any rank makes the sum of squares infinite on all of them."""
    return replace(program, totals=("loss", "squares") if program.graph.trains else ("loss",))
