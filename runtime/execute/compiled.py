"""Compiles each distinct run of a block once in a process."""

from collections.abc import Callable
from typing import Any

import torch

from autopar.errors import PlanError
from autopar.ir.graph import frozen
from autopar.torch_internals import compiler_error, has_compiler

_COMPILED: dict[Any, Callable[..., Any]] = {}
# Otherwise the compiler drops a model's own rounding, as in x.bfloat16().float().
_OPTIONS: dict[str, Any] = {"emulate_precision_casts": True}
_WAY_OUT = "tune again with --set compile.enable=false."


def compiled(source: str, names: dict[str, Any], device: torch.device) -> Callable[..., Any]:
    """Of the function `block` that `source` has put among `names`.

    A size that changes is compiled once more, as a symbol. At torch's limit of such recompiles, 8
    by default, what is new runs uncompiled.
    """
    constants = {name: one for name, one in names.items() if name.startswith("c")}
    key = (source, frozen(constants))
    if key not in _COMPILED:
        _require_compiler(device.type)
        function = names["block"]
        # torch knows a function by its name, and would take another run's sizes for a change.
        function.__code__ = function.__code__.replace(co_name=f"run_{len(_COMPILED)}")
        _COMPILED[key] = _explaining(torch.compile(function, options=_OPTIONS))
    return _COMPILED[key]


def _require_compiler(device_type: str) -> None:
    if not has_compiler(device_type):
        tool = "Triton with a C compiler" if device_type == "cuda" else "C++ compiler"
        raise PlanError(
            f"this plan has compile.enable, and torch.compile finds no {tool} here. Install it "
            f"with Python's headers, or {_WAY_OUT}"
        )


def _explaining(run: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        try:
            return run(*args)
        except compiler_error() as error:
            cause = str(error).strip().partition("\n")[0]
            raise PlanError(f"torch.compile failed ({cause}). Mend that, or {_WAY_OUT}") from error

    return call
