"""Ops over the last dims of images and signals: pooling, resampling, patches, Fourier."""

from collections.abc import Sequence
from typing import Any

from autopar.ir.graph import Value
from autopar.ir.ops.base import aten, named, overloads, rule
from autopar.ir.ops.empty import accept_empty
from autopar.ir.rules import Rule

_WINDOWS = (
    "max_pool{}d",
    "max_pool{}d_with_indices",
    "avg_pool{}d",
    "adaptive_avg_pool{}d",
    "adaptive_max_pool{}d",
    "upsample_nearest{}d",
    "_upsample_nearest_exact{}d",
)
_SMOOTH = {
    1: ["upsample_linear1d"],
    2: [
        "upsample_bilinear2d",
        "upsample_bicubic2d",
        "_upsample_bilinear2d_aa",
        "_upsample_bicubic2d_aa",
        "max_unpool2d",
    ],
    3: ["upsample_trilinear3d", "max_unpool3d"],
}


def _over_last(dims: int, *ops: Any, results: int | None = None) -> None:
    """Each of `ops` turns the last `dims` dims into `results` others, and leaves the rest."""
    before, after = ("..." + " _" * count for count in (dims, results or dims))
    rule(*ops)(lambda *args: Rule(f"{before}, {before} -> {after}, {after}"))
    accept_empty(*ops)


for _dims, _names in _SMOOTH.items():
    _packets = [getattr(aten, name.format(_dims)) for name in (*_WINDOWS, *_names)]
    _over_last(_dims, *(op for op in overloads(_packets) if not op._schema.is_mutable))
_over_last(3, aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
_over_last(3, aten.im2col.default, results=2)
_over_last(2, aten.col2im.default, results=3)


@rule(aten.grid_sampler.default)
def grid_sample(x: Value, grid: Value, *settings: Any) -> Rule:
    space = " _" * (x.ndim - 2)
    return Rule(f"b c{space}, b{space} _ -> b c{space}")


@rule(aten._fft_r2c.default, aten._fft_c2c.default, aten._fft_c2r.default)
def fourier(x: Value, dims: Sequence[int], *settings: Any) -> Rule:
    return Rule(([named(x, dims)], [named(x, dims)]))


accept_empty(
    aten.grid_sampler.default, aten._fft_r2c.default, aten._fft_c2c.default, aten._fft_c2r.default
)
