"""Finds every traced tensor in what a model returns: one that is missed would hold no data."""

import gc
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from autopar.errors import CaptureError
from autopar.ir.batch import flatten_batch
from autopar.ir.ops.base import is_traced
from autopar.ir.sizes import SYMBOLIC
from autopar.torch_internals import pytree

_NOT_ENTERED = (type, ModuleType, FrameType, nn.Module, SYMBOLIC)


def flatten_result(result: Any) -> tuple[list[Any], pytree.TreeSpec]:
    leaves, spec = flatten_batch(result, _reaches_traced)
    for leaf in leaves:
        if not isinstance(leaf, Tensor) and _reaches_traced(leaf):
            raise CaptureError(
                f"it returns a tensor within a {type(leaf).__name__}, which cannot be made again "
                "at each step. Return it in a tuple, a dict or an object's attribute."
            )
    return leaves, spec


def _reaches_traced(root: Any) -> bool:
    seen, stack = dict[int, Any](), [root]
    while stack:
        thing = stack.pop()
        if id(thing) in seen or issubclass(type(thing), _NOT_ENTERED):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, Tensor):
            if is_traced(thing):
                return True
        elif type(thing) is FunctionType:
            stack += [thing.__closure__, thing.__defaults__, thing.__kwdefaults__]
        else:
            stack += gc.get_referents(thing)
    return False
