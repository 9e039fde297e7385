"""The unmodified model on one device, with the products that a graph has in fp8 rounded alike."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopar.frontend.hf.experts import experts_as_one_op
from autopar.frontend.tidy.fp8 import is_fp8, weights_of
from autopar.ir.graph import Graph
from autopar.ir.ops.fp8_linear import fp8_linear

# A function's arguments as those of `fp8_linear`.
_PRODUCTS: list[tuple[Any, str, Any]] = [
    (F, "linear", lambda input, weight, bias=None: (input, weight, bias, False)),
    (Tensor, "__matmul__", lambda x, weight: (x, weight, None, True)),
    *(
        (owner, name, arguments)
        for owner in (torch, Tensor)
        for name, arguments in [
            ("matmul", lambda input, other: (input, other, None, True)),
            ("mm", lambda input, mat2: (input, mat2, None, True)),
            ("addmm", lambda input, mat1, mat2: (mat1, mat2, input, True)),
        ]
    ),
]


def fp8_weights(graph: Graph) -> set[str]:
    return {weight.name for node in filter(is_fp8, graph.nodes()) for weight in weights_of(node)}


def _mark(matrix: Tensor) -> tuple[Any, ...]:
    """The same for its transpose, and for its copy in bf16."""
    return *sorted(matrix.shape), *matrix.detach().diagonal().bfloat16().tolist()


@contextlib.contextmanager
def products_in_fp8(model: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Around forward and backward, which may recompute. It patches torch, for the whole process."""
    marks = {_mark(m) for w in weights.values() for m in (w.unbind() if w.ndim == 3 else [w])}
    # Another weight may be equal to one of these, as two that start at zero are.
    own, every = (
        {w.untyped_storage() for w in ws} for ws in (weights.values(), model.parameters())
    )

    def is_chosen(weight: Any) -> bool:
        if not isinstance(weight, Tensor) or weight.ndim != 2 or not weight.is_floating_point():
            return False
        memory = weight.untyped_storage()
        return memory in own if memory in every else _mark(weight) in marks

    def product(plain: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            x, weight, bias, transposed = arguments(*args, **kwargs)
        except TypeError:  # It has options, such as `out`.
            return plain(*args, **kwargs)
        if not is_chosen(weight):
            return plain(*args, **kwargs)
        if bias is not None and bias.shape != (weight.shape[transposed],):
            return fp8_linear(x.bfloat16(), weight, None, transposed) + bias.bfloat16()
        return fp8_linear(
            x.bfloat16(), weight, bias if bias is None else bias.bfloat16(), transposed
        )

    with contextlib.ExitStack() as patches:
        patches.enter_context(experts_as_one_op(model))
        for owner, name, arguments in _PRODUCTS:
            plain = getattr(owner, name)

            def patched(*args: Any, how: Any = (plain, arguments), **kwargs: Any) -> Any:
                return product(*how, *args, **kwargs)

            patches.enter_context(mock.patch.object(owner, name, patched))
        yield
