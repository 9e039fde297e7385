"""Matrices in fp8 and their products: the casts, torch's scaled matmul, and what both cost.

A block, which has one scale, is a rank's part of one row along the summed dim, so it never crosses
a shard's edge. Scales are powers of two. They move exponents only, and so an element rounds alike
in whichever block a plan puts it, unless it is below 2^-13 of that block's largest.
"""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.errors import PlanError
from autopar.ir.ops.cost import FP8, Site, Work
from autopar.torch_internals import DisableAutocast, has_compiler, is_fake

ALIGNMENT = 16  # CUDA's kernels want the summed dim and the result's width in multiples of it.
_EXPONENT_BITS = 0x7F800000
_HEADROOM = 2.0**-7  # A block's largest element lands in [128, 256), and fp8 ends at 448.
_SMALLEST_SCALE = 2.0**-120
_COMPILED_CALLS, _EAGER_CALLS, _PRODUCT_CALLS = 12, 12, 6


class Scaled(NamedTuple):
    """Stands for `values * scales`. The last dim is the one that a product sums."""

    values: Tensor
    scales: Tensor  # In fp32, with a last dim of 1.

    def rows(self, index: int | slice) -> "Scaled":
        # A copy, since the kernel wants scales that start at a multiple of 16 bytes.
        return Scaled(self.values[index], self.scales[index].clone())

    def columns(self, index: slice) -> "Scaled":
        return Scaled(self.values[:, index], self.scales)


def _cast_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """A block with an inf or a NaN gets an infinite scale, and so gives NaN."""
    largest = x.abs().amax(-1, keepdim=True).float()
    power = (largest.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    scales = (power * _HEADROOM).clamp(min=_SMALLEST_SCALE)
    values = (x / scales.to(x.dtype)).to(FP8, memory_format=torch.contiguous_format)
    return values, scales.contiguous()


def _cast_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    """A function of its own, since torch limits the variants that it compiles of each."""
    return _cast_rows(x.mT)


@functools.cache
def fused(cast: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(cast, dynamic=True)


@functools.cache
def _gpu_has_compiler() -> bool:
    if not (found := has_compiler("cuda")):
        warnings.warn(
            "torch.compile finds no Triton here, so each cast to fp8 takes several kernels, and "
            "steps take longer than predicted. Install it.",
            stacklevel=1,
        )
    return found


def to_fp8(x: Tensor, transpose: bool = False) -> Scaled:
    """Of a matrix or a stack of them, which is rounded to bf16 first, as autocast would."""
    x = x.detach().to(torch.bfloat16).contiguous()
    cast = _cast_columns if transpose else _cast_rows
    if not x.numel() or (x.is_cuda and is_fake(x)):  # A GPU's kernel has no temporaries.
        shape = (x.mT if transpose else x).shape
        return Scaled(x.new_empty(shape, dtype=FP8), x.new_ones(*shape[:-1], 1, dtype=torch.float))
    is_fused = type(x) is Tensor and x.is_cuda and _gpu_has_compiler()
    return Scaled(*(fused(cast) if is_fused else cast)(x))


def _padded(x: Scaled, rows: int, columns: int) -> Scaled:
    values, scales = x
    if rows or columns:
        values = F.pad(values.view(torch.uint8), (0, columns, 0, rows)).view(FP8)
    return Scaled(values.contiguous(), F.pad(scales, (0, 0, 0, rows)) if rows else scales)


def scaled_product(left: Scaled, right: Scaled, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias` in bf16, summed in fp32."""
    (m, k), n = left.values.shape, len(right.values)
    if not (m and n and k):
        zeros = left.scales.new_zeros(m, n, dtype=torch.bfloat16)
        return zeros if bias is None else zeros.add_(bias)
    if not left.values.is_cuda:  # fp32 holds the product of two fp8 numbers exactly.
        with DisableAutocast():
            result = torch.mm(left.values.float(), right.values.float().t())
        result.mul_(left.scales).mul_(right.scales.t())
        return (result if bias is None else result.add_(bias)).to(torch.bfloat16)
    more_n, more_k = -n % ALIGNMENT, -k % ALIGNMENT
    left, right = _padded(left, 0, more_k), _padded(right, more_n, more_k)
    if bias is not None:
        bias = F.pad(bias, (0, more_n)) if more_n else bias.clone()  # Aligned, as in no bucket.
    if is_fake(left.values):
        return left.scales.new_empty(m, n, dtype=torch.bfloat16)
    by_row = F.ScalingType.RowWise
    scales = left.scales.view(-1, 1), by_row, right.scales.view(1, -1), by_row
    result = F.scaled_mm(left.values, right.values.t(), *scales, bias=bias)
    return result[:, :n].contiguous() if more_n else result


def without_fp8(model: str, reason: str = "") -> PlanError:
    return PlanError(
        f"amp.dtype=fp8 needs fp8 matmuls, and {model} has none{reason}. Use --precision bf16, or "
        "a GPU of compute capability 8.9 or more, such as an L40S, H100 or B200."
    )


def check_fp8(device: torch.device) -> None:
    """Before the first step. Some builds of torch lack the kernel for a GPU that could run it."""
    if device.type != "cuda":
        return
    model = torch.cuda.get_device_name(device)
    if torch.cuda.get_device_capability(device) < (8, 9):
        raise without_fp8(model)
    one = Scaled(*_cast_rows(torch.ones(ALIGNMENT, ALIGNMENT, dtype=torch.bfloat16, device=device)))
    try:
        scaled_product(one, one)
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise without_fp8(model, f" in this build of torch ({cause})") from None


class Priced(NamedTuple):
    work: Work
    scratch: int


def cast_cost(site: Site, elements: int, dtype: torch.dtype = torch.bfloat16) -> Priced:
    """A GPU reads a matrix twice, for the scales and for the values, and writes it once."""
    narrowed = [elements * (dtype.itemsize + 2)] * (dtype != torch.bfloat16)
    if site.cluster.device_type == "cuda":
        passes, calls, held = [5], _COMPILED_CALLS, 1
    else:
        passes, calls, held = [4, 2, 4, 3], _EAGER_CALLS, 3
    work = site.copies(*narrowed, *(elements * size for size in passes))
    return Priced(Work(work.device_s, calls + len(narrowed)), elements * (held + 2 * len(narrowed)))


def product_cost(site: Site, m: int, n: int, k: int) -> Priced:
    """Of `scaled_product`. Its scratch leaves out the operands and the result."""
    cluster = site.cluster
    if cluster.device_type != "cuda":
        work = site.copies(5 * m * k, 5 * n * k, 8 * m * n, 8 * m * n, 6 * m * n)
        return Priced(work.plus(site.matmul(m, n, k, torch.float32)), 4 * (m * k + n * k + m * n))
    more_n, more_k = -n % ALIGNMENT, -k % ALIGNMENT
    padded = [m * k] * bool(more_k) + [n * k] * bool(more_n or more_k) + [2 * m * n] * bool(more_n)
    seconds = cluster.matmul_s(m, n + more_n, k + more_k, "fp8") / cluster.device.sustained
    work = site.copies(*(2 * size for size in padded)).plus(Work(seconds, _PRODUCT_CALLS))
    return Priced(work, sum(padded))
