"""Recognises an autograd.Function that works element by element, so that it needs no rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from autopar.frontend.guards.signature import new_symbol
from autopar.ir.graph import leaves
from autopar.ir.rules import is_pointwise
from autopar.torch_internals import (
    FakeTensorMode,
    ShapeEnv,
    SingleLevelFunction,
    TorchDispatchMode,
    disable_current_modes,
)

_UNTAGGED = (
    "alias clone contiguous copy detach empty_like full_like lift_fresh masked_fill ones_like "
    "rsub to type_as view_as where zeros_like _to_copy __and__ __or__ gelu softplus"
)


class _Context(FunctionCtx):
    needs_input_grad: tuple[bool, ...]

    @property
    def saved_tensors(self) -> Any:
        return self.to_save


class _Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = op.overloadpacket.__name__, leaves((args, kwargs))
        harmless = op.namespace == "prim" or name.startswith("sym_") or is_pointwise(op)
        harmless |= not {name, name.removesuffix("_")}.isdisjoint(_UNTAGGED.split())
        if name == "index_put_":  # As `grad[x < 0] = 0`.
            masks = [(index.dtype, index.ndim) for index in args[1]]
            harmless = masks == [(torch.bool, args[0].ndim)] and args[2].ndim == 0
        if not harmless or any(isinstance(x, torch.SymInt | torch.SymFloat) for x in given):
            raise NotImplementedError(op)
        result = op(*args, **kwargs or {})
        made = [x for x in leaves(result) if isinstance(x, Tensor)]
        if any(x.ndim for x in made) and not any(getattr(x, "ndim", 0) for x in given):
            raise NotImplementedError(op)
        return result


def is_elementwise(function: Any, args: Sequence[Any]) -> bool:
    """Runs forward and backward with every size a symbol. Neither may use a size in any way."""
    tensors = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor)]
    if len({str(x.shape) for x in tensors}) != 1 or len(tensors) != sum(map(torch.is_tensor, args)):
        return False
    shape_env = ShapeEnv(duck_shape=False)
    shape = [new_symbol(shape_env, f"d{dim}", 3 + dim) for dim in range(tensors[0].ndim)]
    context = _Context()
    context.needs_input_grad = tuple(getattr(arg, "requires_grad", False) for arg in args)
    dtypes = [arg.dtype if isinstance(arg, Tensor) else None for arg in args]
    with disable_current_modes(), FakeTensorMode(shape_env=shape_env), torch.no_grad():
        args = [torch.empty(shape, dtype=dtype) if dtype else x for x, dtype in zip(args, dtypes)]
        try:
            with _Watcher():
                if function.setup_context is SingleLevelFunction.setup_context:
                    result = function.forward(context, *args)
                else:
                    result = function.forward(*args)
                    function.setup_context(context, tuple(args), result)
                function.backward(context, *map(torch.empty_like, leaves(result)))
        except Exception:  # Then it runs whole, which is right in any case.
            return False
    return not shape_env.guards and all(x.ndim == len(shape) for x in leaves(result))
