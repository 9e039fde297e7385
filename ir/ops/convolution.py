"""Convolutions in one to three dims: plain, grouped and transposed."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from autopar.ir.graph import Value
from autopar.ir.ops.base import aten, is_traced, primitive, rewrite, rule
from autopar.ir.ops.empty import zeros_from
from autopar.ir.rules import Rule

Steps = Sequence[int]


@primitive
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Steps,
    padding: Steps,
    dilation: Steps,
    transposed: bool,
    output_padding: Steps,
    group_width: int | None,
) -> Tensor:
    """`group_width` counts one group's input channels, so that it holds for a shard of groups."""
    groups = x.shape[1] // group_width if group_width else 1
    if not is_traced(x) and x.numel() and weight.numel():
        settings = (stride, padding, dilation, transposed, output_padding, groups)
        return aten.convolution(x, weight, bias, *settings)
    shape = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    for at, (size, kernel) in enumerate(zip(x.shape[2:], weight.shape[2:])):
        overhang = dilation[at] * (kernel - 1) + 1 - 2 * padding[at]
        widened = (size - 1) * stride[at] + overhang + output_padding[at]
        shape.append(widened if transposed else (size - overhang) // stride[at] + 1)
    if is_traced(x):
        return x.new_empty(shape)
    zeros = zeros_from(shape, x, weight)
    return zeros if bias is None else zeros + bias.reshape(len(bias), *[1] * (x.ndim - 2))


@rule(convolution)
def convolution_rule(x: Value, weight: Value, bias: Value | None, *settings: Any) -> Rule:
    *_, transposed, _, group_width = settings
    space = " _" * (x.ndim - 2)
    if group_width is None:
        spec = f"b i{space}, {'i o' if transposed else 'o i'}{space}, o -> b o{space}"
        return Rule(spec, sums="i", addends=(2,))
    kernels = "(g _i) _" if transposed else "(g _o) _"
    spec = f"b (g _i){space}, {kernels}{space}, (g _o) -> b (g _o){space}"
    return Rule(spec, sizes={"g": x.shape[1] // group_width})


@rewrite(aten.convolution.default)
def as_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    *steps, transposed, output_padding, groups = settings
    if x.ndim == weight.ndim - 1:
        return as_convolution(x.unsqueeze(0), weight, bias, *settings).squeeze(0)
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    if x.ndim != weight.ndim or x.shape[1] != channels or x.dtype != weight.dtype:
        raise RuntimeError(
            f"a convolution's {weight.dtype} weight {list(weight.shape)} does not fit its "
            f"{x.dtype} input {list(x.shape)}"
        )
    stride, padding, dilation, output_padding = (
        _for_each_dim(values, x.ndim - 2) for values in (*steps, output_padding)
    )
    x = x.reshape(x.shape[0], channels, *x.shape[2:])
    width = None if groups == 1 else channels // groups
    return convolution(
        x, weight, bias, stride, padding, dilation, transposed, output_padding, width
    )


def _for_each_dim(values: Steps, dims: int) -> list[int]:
    return list(values) * dims if len(values) == 1 else list(values)


@rewrite(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
@rewrite(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding)
def forwards(
    x: Tensor, weight: Tensor, bias: Any, stride: Steps, padding: Any, dilation: Steps, groups: int
) -> Tensor:
    if padding == "same":
        spacing = _for_each_dim(dilation, weight.ndim - 2)
        totals = [step * (kernel - 1) for step, kernel in zip(spacing, weight.shape[2:])]
        padding = [total // 2 for total in totals]
        if any(total % 2 for total in totals):
            x = F.pad(x, [width for total in reversed(totals) for width in (0, total % 2)])
    padding = [0] if padding == "valid" else padding
    return as_convolution(x, weight, bias, stride, padding, dilation, False, [0], groups)


@rewrite(aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input)
def backwards(x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Tensor:
    stride, padding, output_padding, groups, dilation = settings
    return as_convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups)
