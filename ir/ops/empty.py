"""Many kernels reject a tensor without elements, which is what a rank with no share holds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ir.graph import map_leaves
from autopar.ir.ops.base import Keep, WrappedOp, overloads, rewrite


def zeros_from(shape: Sequence[int], first: Tensor, *others: Tensor | None) -> Tensor:
    """Zeros through which each of the tensors gets a gradient of zeros."""
    parts = [x.flatten()[:0].sum().to(first.dtype) for x in (first, *others) if x is not None]
    return first.new_zeros(shape) + torch.stack(parts).sum()


class EmptySafe(WrappedOp):
    """An op whose split dims have the same place in all its operands and results."""

    def __call__(self, x: Tensor, *args: Any) -> Any:
        empty = [dim for dim, size in enumerate(x.shape) if isinstance(size, int) and size == 0]
        if not empty:
            return self.described_by(x, *args)

        def filled(leaf: Any) -> Any:
            dims = [d for d in empty if isinstance(leaf, Tensor) and leaf.shape[d : d + 1] == (0,)]
            return leaf.sum(dims, keepdim=True, dtype=leaf.dtype) if dims else leaf

        def emptied(result: Tensor) -> Tensor:
            for dim in empty:
                result = result.narrow(dim, 0, 0)
            return result

        return map_leaves(self.described_by(*map_leaves((x, *args), filled)), emptied)


def accept_empty(*ops: Any) -> None:
    """Capture `ops` as EmptySafe. They must have no keyword-only arguments."""
    for op in overloads(ops):
        rewrite(op)(lambda *args, op=op: Keep(args, EmptySafe(op)))
