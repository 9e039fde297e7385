"""Lets Python read, during capture, a tensor that depends on nothing but shapes and literals."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from autopar.ir.errors import CaptureError
from autopar.ir.graph import Placeholder, Value, ancestors, leaves, map_leaves
from autopar.ir.rules.base import aten
from autopar.ir.sizes import SYMBOLIC

READS_VALUES = {
    aten._local_scalar_dense.default,
    aten.item.default,
    aten.is_nonzero.default,
    aten.equal.default,
    aten.allclose.default,
}
_VALUE_DEPENDENCE = (
    "Python reads a tensor's value, as in a branch on data, .item() or .tolist(). Ranks would "
    "each take their own path. Use torch.where, or decide outside the model."
)
_RANDOM_BRANCH = (
    "Python reads a random number, as layer drop does. A graph holds one path through the "
    "model. Set that probability to 0, or use torch.where."
)


def read_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run one of `READS_VALUES` on the real content of the Values among `args`."""
    with _disable_current_modes():
        return op(*map_leaves(args, lambda x: _content(x) if isinstance(x, Value) else x), **kwargs)


def _content(root: Value) -> Tensor:
    known: dict[Value, Tensor] = {}

    def real(item: Any) -> Any:
        if isinstance(item, SYMBOLIC):  # This adds a guard: other sizes are captured anew.
            return item.node.pytype(item)
        if item is Placeholder.DEVICE:
            return torch.device("cpu")
        return known[item] if isinstance(item, Value) else item

    for value in ancestors(root):
        if value.name == "literal" and value.tensor is not None:
            known[value] = value.tensor
        elif value.node and value.node.random:
            raise CaptureError(_RANDOM_BRANCH)
        elif value.node is None or not value.hoisted:
            raise CaptureError(_VALUE_DEPENDENCE)
        else:
            args, kwargs = map_leaves((value.node.args, value.node.kwargs), real)
            known.update(zip(value.node.outputs, leaves(value.node.op(*args, **kwargs))))
    return known[root]
