"""Ops that rearrange elements. Most are captured as reshape, permute, slice or unbind."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ir.graph import Value
from autopar.ir.ops.base import Keep, aten, named, rewrite, rule, traced_value
from autopar.ir.rules import Rule
from autopar.ir.sizes import Size, product, quotient
from autopar.torch_internals import statically_known_true


def _common_factors(
    before: Sequence[Size], after: Sequence[Size]
) -> tuple[list[list[str]], list[list[str]], dict[str, Size]]:
    """Cut two shapes of one tensor into the factors that they share, from the left."""
    terms: tuple[list[list[str]], ...] = ([[] for _ in before], [[] for _ in after])
    left = [list(before), list(after)]
    at = [0, 0]
    sizes: dict[str, Size] = {}
    while True:
        for side in (0, 1):
            while at[side] < len(left[side]) and left[side][at[side]] == 1:
                at[side] += 1
        if at[0] == len(before) or at[1] == len(after):
            break
        a, b = left[0][at[0]], left[1][at[1]]
        size = a if quotient(b, a) else b if quotient(a, b) else None
        if size is None:  # As (2, 3) and (3, 2): skip to where the two shapes meet again.
            ends = [
                (i, j)
                for i in range(at[0] + 1, len(before) + 1)
                for j in range(at[1] + 1, len(after) + 1)
                if product(left[0][at[0] : i]) == product(left[1][at[1] : j])
            ]
            for side, end in enumerate(ends[0] if ends else (len(before), len(after))):
                for dim in range(at[side], end):
                    name = f"_{side}.{dim}"
                    sizes[name] = left[side][dim]
                    terms[side][dim].append(name)
                at[side] = end
            continue
        name = f"f{len(sizes)}"
        sizes[name] = size
        for side in (0, 1):
            terms[side][at[side]].append(name)
            left[side][at[side]] = quotient(left[side][at[side]], size) or 1
    return terms[0], terms[1], sizes


@rule(aten.reshape.default)
def reshape(x: Value, shape: Sequence[Size]) -> Rule:
    before, after, sizes = _common_factors(x.shape, shape)
    spec = [
        ["_" if not names else f"({' '.join(names)})" for names in side] for side in (before, after)
    ]
    return Rule(([spec[0]], [spec[1]]), sizes=sizes, shape_arg=1, linear=(0,))


@rewrite(aten.reshape.default, aten.view.default, aten._unsafe_view.default)
def reshape_resolved(x: Tensor, shape: Sequence[Any]) -> Any:
    shape = list(shape)
    for dim, size in enumerate(shape):
        if isinstance(size, int) and size == -1:
            known = 1
            for other in shape[:dim] + shape[dim + 1 :]:
                known = known * other
            shape[dim] = x.numel() // known
    return Keep((x, shape), aten.reshape.default)


@rewrite(aten.unsqueeze.default)
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim %= x.ndim + 1
    return x.reshape([*x.shape[:dim], 1, *x.shape[dim:]])


@rewrite(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(x: Tensor, dims: Any = None) -> Tensor:
    dims = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    chosen = {dim % max(x.ndim, 1) for dim in dims}
    return x.reshape([n for dim, n in enumerate(x.shape) if dim not in chosen or n != 1])


@rewrite(aten.flatten.using_ints)
def flatten(x: Tensor, start: int, end: int) -> Tensor:
    if x.ndim == 0:
        return x.reshape(1)
    return x.reshape([*x.shape[: start % x.ndim], -1, *x.shape[end % x.ndim + 1 :]])


@rewrite(aten.unflatten.int)
def unflatten(x: Tensor, dim: int, sizes: Sequence[Any]) -> Tensor:
    dim %= x.ndim
    return x.reshape([*x.shape[:dim], *sizes, *x.shape[dim + 1 :]])


@rewrite(aten.view_as.default, aten.reshape_as.default)
def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


@rewrite(aten.contiguous.default)
def contiguous(x: Tensor, memory_format: Any = torch.contiguous_format) -> Tensor:
    same = x.is_contiguous(memory_format=memory_format)
    return x if same else x.clone(memory_format=memory_format)


@rule(aten.permute.default)
def permute(x: Value, dims: Sequence[int]) -> Rule:
    names = named(x)
    return Rule(([names], [[names[dim] for dim in dims]]), linear=(0,))


@rewrite(aten.permute.default)
def permute_from_left(x: Tensor, dims: Sequence[int]) -> Any:
    return Keep((x, [dim % x.ndim for dim in dims]))


@rewrite(aten.transpose.int, aten.t.default)
def transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    dims = list(range(x.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return x.permute(dims)


@rule(aten.expand.default)
def expand(x: Value, size: Any, implicit: bool = False) -> Rule:
    return Rule("... -> ...", shape_arg=1, linear=(0,))


@rewrite(aten.expand.default)
def expand_resolved(x: Tensor, size: Sequence[Any], implicit: bool = False) -> Any:
    ends = range(-len(size), 0)
    sizes = [x.shape[end] if isinstance(n, int) and n == -1 else n for end, n in zip(ends, size)]
    return Keep((x, sizes))


@rewrite(aten.expand_as.default)
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return x.expand(other.shape)


@rule(aten.slice.Tensor)
def slice_rule(x: Value, dim: int, *bounds: Any) -> Rule:
    return Rule(([named(x, [dim])], [named(x, [dim])]), linear=(0,))


@rule(aten.slice_scatter.default)
def slice_scatter(x: Value, source: Value, dim: int, *bounds: Any) -> Rule:
    return Rule(([named(x, [dim])] * 2, [named(x, [dim])]), linear="all")


def _without(x: Value, dim: int) -> list[str]:
    return [name for name in named(x, [dim]) if name != "_"]


@rule(aten.select.int)
def select(x: Value, dim: int, index: Any) -> Rule:
    return Rule(([named(x, [dim])], [_without(x, dim)]), linear=(0,))


@rule(aten.select_scatter.default)
def select_scatter(x: Value, source: Value, dim: int, index: Any) -> Rule:
    return Rule(([named(x, [dim]), _without(x, dim)], [named(x, [dim])]), linear="all")


@rule(aten.unbind.int)
def unbind(x: Value, dim: int) -> Rule:
    count = x.shape[dim]
    assert isinstance(count, int)
    return Rule(([named(x, [dim])], [_without(x, dim)] * count), linear=(0,))


@rewrite(aten.slice.Tensor)
def slice_or_part(x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Any:
    """One of several equal parts of a fused projection is a factor of its own."""
    size, dim = x.shape[dim], dim % x.ndim
    start, end = 0 if start is None else start, sys.maxsize if end is None else end
    if not (isinstance(step, int) and step == 1 and isinstance(start, int)):
        return NotImplemented
    to_end = isinstance(end, int) and end == sys.maxsize
    if start == 0 and (to_end or statically_known_true(end >= size)):
        return aten.alias.default(x)
    if (
        traced_value(x).requires_grad
        and dim == x.ndim - 1
        and isinstance(size, int)
        and isinstance(end, int)
    ):
        start, end, _ = slice(start, end).indices(size)
        length = end - start
        if length > 1 and size % length == 0 and start % length == 0 and size // length <= 8:
            return x.unflatten(dim, (size // length, length)).unbind(dim)[start // length]
    return NotImplemented


@rewrite(aten.narrow.default)
def narrow(x: Tensor, dim: int, start: Any, length: Any) -> Any:
    start = start + x.shape[dim] if start < 0 else start
    return aten.slice.Tensor(x, dim, start, start + length)


@rule(aten.split_with_sizes.default)
def split_unevenly(x: Value, sizes: Sequence[Size], dim: int) -> Rule:
    return Rule(([named(x, [dim])], [named(x, [dim])] * len(sizes)), linear=(0,))


@rewrite(aten.split_with_sizes.default, aten.split.sizes)
def split_evenly(x: Tensor, sizes: Sequence[Any], dim: int) -> Any:
    dim %= x.ndim
    if all(isinstance(size, int) for size in sizes) and len(set(sizes)) == 1:
        return list(x.unflatten(dim, (len(sizes), sizes[0])).unbind(dim))
    return Keep((x, list(sizes), dim), aten.split_with_sizes.default)


@rewrite(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: Tensor, size: Any, dim: int) -> Any:
    count = max(1, int((x.shape[dim] + size - 1) // size))
    return aten.split_with_sizes(x, [size] * (count - 1) + [x.shape[dim] - size * (count - 1)], dim)


@rewrite(aten.chunk.default, aten.unsafe_chunk.default)
def chunk(x: Tensor, chunks: int, dim: int) -> Any:
    return split(x, (x.shape[dim] + chunks - 1) // chunks, dim)


@rule(aten.cat.default)
def cat(tensors: Sequence[Value], dim: int) -> Rule:
    names = named(max(tensors, key=lambda tensor: tensor.ndim), [dim])
    # torch lets an empty one-dimensional tensor join any others.
    return Rule(
        ([names if t.ndim == len(names) else ["_"] for t in tensors], [names]), linear="all"
    )


@rule(aten.stack.default)
def stack(tensors: Sequence[Value], dim: int) -> Rule:
    names = named(tensors[0])
    dim %= len(names) + 1
    return Rule(([names] * len(tensors), [[*names[:dim], "_", *names[dim:]]]), linear="all")


@rule(aten.pad.default, aten.constant_pad_nd.default)
def pad(x: Value, widths: Sequence[Size], mode: Any = "constant", value: Any = None) -> Rule:
    constant = not isinstance(mode, str) or mode == "constant"
    padded = [-1 - i // 2 for i, width in enumerate(widths) if width != 0 or not constant]
    if not constant and x.ndim > len(widths) // 2:
        padded.append(-1 - len(widths) // 2)  # These kernels reject an empty channel dim.
    return Rule(([named(x, padded)], [named(x, padded)]))
