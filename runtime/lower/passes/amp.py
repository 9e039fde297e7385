"""Mixed precision. Capture has made the casts explicit, and each bucket knows its dtypes."""

from dataclasses import replace

from autopar.ir.plan.precision import Precision
from autopar.ir.plan.strategy import Amp
from autopar.runtime.lower.passes import register_pass
from autopar.runtime.lower.program import Program


@register_pass("amp", reads="amp", after=None)
def scale_loss(program: Program, options: Amp) -> Program:
    return replace(program, scales_loss=Precision.of(options).scales_loss and program.graph.trains)
