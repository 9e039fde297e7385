"""Products in fp8 of rows that are sorted by expert. All experts share each cast.

torch has one kernel for them on Hopper alone. Elsewhere each expert has a product of its own.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ir.ops.cost import FP8, Site, Work
from autopar.ir.ops.scaled import (
    ALIGNMENT,
    Priced,
    Scaled,
    cast_cost,
    product_cost,
    scaled_product,
    to_fp8,
)
from autopar.torch_internals import is_fake

MOST_GROUPS = 1024  # CUDA's kernels set up all groups in one block of threads.
_HOPPER = re.compile(r"\bG?H\d{2,3}\b")
_KERNEL_CALLS, _SLICING_CALLS, _SPACING_CALLS = 6, 6, 18


class Groups(Protocol):
    experts: Tensor  # Each row's.
    ends: Tensor  # Of each expert's rows.

    @property
    def counts(self) -> list[int]: ...


def _fits_kernel(count: int, *widths: int) -> bool:
    return 0 < count < MOST_GROUPS and all(n and n % ALIGNMENT == 0 for n in widths)


def _runs_grouped(rows: Tensor, matrices: Tensor) -> bool:
    if not (rows.is_cuda and len(rows) and _fits_kernel(*matrices.shape)):
        return False
    return is_fake(rows) or torch.cuda.get_device_capability(rows.device)[0] == 9


def _slices(groups: Groups) -> Iterator[slice]:
    bounds = itertools.accumulate(groups.counts, initial=0)
    return itertools.starmap(slice, itertools.pairwise(bounds))


def _kernel(left: Scaled, right: Scaled, ends: Tensor) -> Tensor:
    """Two matrices are cut at `ends` along the summed dim, and each group has its own scales."""
    stacked = [len(ends)] * (right.values.ndim == 2)
    if is_fake(ends):
        shape = *stacked, len(left.values), right.values.shape[-2]
        return ends.new_empty(shape, dtype=torch.bfloat16)
    first, second = (x.scales.squeeze(-1) for x in (left, right))
    if stacked:
        first, second = first.repeat(stacked), second.repeat(stacked)
    by_row = F.ScalingType.RowWise
    scales = first, by_row, second, by_row
    return F.scaled_grouped_mm(left.values, right.values.mT, *scales, offs=ends)  # type: ignore[attr-defined]


def fp8_product(rows: Tensor, matrices: Tensor, is_in_out: bool, groups: Groups) -> Tensor:
    left, right = to_fp8(rows), to_fp8(matrices, is_in_out)
    if _runs_grouped(rows, matrices):
        return _kernel(left, right, groups.ends)
    result = rows.new_empty(len(rows), right.values.shape[1])
    for at, own in enumerate(_slices(groups)):
        result[own] = scaled_product(left.rows(own), right.rows(at))
    return result


def add_fp8_products(
    target: Tensor, fresh: bool, left: Tensor, right: Tensor, groups: Groups
) -> None:
    """To each expert's matrix: its rows of `left`, transposed, times those of `right`."""
    first, second = to_fp8(left, transpose=True), to_fp8(right, transpose=True)
    if not _runs_grouped(left, target):
        for room, own in zip(target, _slices(groups)):
            product = scaled_product(first.columns(own), second.columns(own))
            room.copy_(product) if fresh else room.add_(product)
        return
    # The kernel takes groups in sixteens, and no empty one, so 1 to 16 zeros follow each.
    zeros = ALIGNMENT - groups.ends.diff(prepend=groups.ends.new_zeros(1)) % ALIGNMENT
    shifts = zeros.cumsum(0, dtype=torch.int32)
    places = torch.arange(len(left), device=left.device) + (shifts - zeros)[groups.experts]
    length = (len(left) // ALIGNMENT + len(target)) * ALIGNMENT

    def spaced(x: Scaled) -> Scaled:
        values = x.values.new_zeros(len(x.values), length, dtype=torch.uint8)
        return Scaled(values.index_copy_(1, places, x.values.view(torch.uint8)).view(FP8), x.scales)

    first, second = spaced(first), spaced(second)
    products = _kernel(first, second, groups.ends + shifts)
    target.copy_(products) if fresh else target.add_(products)


def has_fp8_kernel(site: Site, count: int, *widths: int) -> bool:
    device = site.cluster.device
    return (
        device.type == "cuda"
        and bool(_HOPPER.search(device.model))
        and _fits_kernel(count, *widths)
    )


def _kernel_cost(site: Site, count: int, m: int, n: int, k: int) -> Work:
    cluster = site.cluster
    return Work(cluster.matmul_s(m, n, k, "fp8", count) / cluster.device.sustained, _KERNEL_CALLS)


def _loop_cost(site: Site, count: int, m: int, n: int, k: int) -> Priced:
    one, scratch = product_cost(site, m, n, k)
    return Priced(
        Work(count * one.device_s, count * (one.calls + _SLICING_CALLS)), scratch + 2 * m * n
    )


def fp8_product_cost(
    site: Site, count: int, each: int, n: int, k: int, dtype: torch.dtype
) -> Priced:
    """Of `each` rows for each of `count` matrices of `dtype`."""
    rows, matrices = cast_cost(site, count * each * k), cast_cost(site, count * n * k, dtype)
    if has_fp8_kernel(site, count, n, k):
        work, scratch = _kernel_cost(site, count, each, n, k), 0
    else:
        work, scratch = _loop_cost(site, count, each, n, k)
        work = work.plus(site.copies(4 * count * each * n))
    casting = max(rows.scratch, count * each * k + matrices.scratch)
    scratch = max(casting, count * (each + n) * k + scratch)
    return Priced(work.plus(rows.work).plus(matrices.work), scratch)


def fp8_weight_cost(site: Site, count: int, each: int, m: int, n: int) -> Priced:
    """Of `add_fp8_products`, but for the adding."""
    left, right = cast_cost(site, count * each * m), cast_cost(site, count * each * n)
    held = count * each * (m + n)
    if has_fp8_kernel(site, count, m, n):
        work = _kernel_cost(site, count, m, n, each + ALIGNMENT // 2)
        work = work.plus(site.copies(held, 2 * held)).plus(Work(0, _SPACING_CALLS))
        scratch = max(held, 2 * count * m * n)
    else:  # Hardly any expert's rows come in sixteens, so they are copied and padded.
        work, scratch = _loop_cost(site, count, m, n, each | 1)
    scratch = max(left.scratch, count * each * m + right.scratch, held + scratch)
    return Priced(work.plus(left.work).plus(right.work), scratch)
