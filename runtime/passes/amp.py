"""Mixed precision. Capture has made the casts explicit, and each bucket knows its dtypes."""

from dataclasses import replace

from autopar.ir.strategy import Amp
from autopar.runtime.passes import register_pass
from autopar.runtime.program import Program


@register_pass("amp", reads="amp", after=None)
def scale_loss(program: Program, options: Amp) -> Program:
    """fp16 gradients underflow unless the loss is scaled up first."""
    return replace(program, scales_loss=options.dtype == "fp16" and program.graph.trains)
