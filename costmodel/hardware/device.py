"""One device: its limits, and the formulas that time its kernels.

A kernel is named by a kind, a dtype and a shape; `SHAPES` lists what each shape holds.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from msgspec import Meta

from autopar.records import Count, Natural, NotNegative, Positive, Share, one_of

DTYPE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
MATMUL_DTYPES = (*DTYPE_BYTES, "fp8")  # No other kernel takes fp8.
_ATTENTION = ("batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "causal")
SHAPES = {
    "matmul": ("m", "n", "k", "batch"),
    "attention": _ATTENTION,
    "attention_backward": _ATTENTION,
    "memory": ("bytes",),
    "optimizer": ("elements",),
    "optimizer_fused": ("elements",),
}
KernelShape = tuple[int, ...]
Sharpness = Annotated[float, Meta(ge=0.1, le=8)]

# Output tiles that GPU libraries choose from, and the share of the top rate that each sustains.
_TILES = ((256, 128, 1.0), (128, 128, 0.92), (128, 64, 0.75), (64, 64, 0.55), (64, 16, 0.25))
_QUERY_TILE = 128
# Backward does five matmuls for forward's two, and its atomic adds lose a further tenth.
_BACKWARD_FLOPS = 2.5 / 0.9
# fp32 values moved per element: fused AdamW reads four and writes three; the default makes
# eight passes.
_OPTIMIZER_BYTES = {"optimizer_fused": 7 * 4, "optimizer": 20 * 4}
# GPUs that multiply in fp8 and lack cuDNN's attention: Ada, and Blackwell's desktop cards.
_OTHER_FP8_MODELS = re.compile(r"\b(L4|L20|L40S?|Ada|Blackwell|RTX ?[45]0[5-9]0)\b")
_FP8_OVER_BF16 = 1.8  # About what the presets have, for a profile that has no rate of its own.


def blend(first: float, second: float, sharpness: float) -> float:
    """The sum at sharpness 1, tending to the larger as sharpness grows."""
    return float((first**sharpness + second**sharpness) ** (1 / sharpness))


@dataclass(frozen=True)
class Roofline:
    """A kernel family's time: a fixed cost, then arithmetic blended with memory traffic."""

    flops: Positive
    bytes_per_s: Positive
    overhead_s: NotNegative = 0.0
    sharpness: Sharpness = 2.0
    # Each tile's prologue and epilogue, as extra length of the summed dimension.
    ramp: NotNegative = 0.0
    # How much of a part-filled last wave of tiles is lost; split-k kernels win some back.
    wave_loss: Share = 0.0

    def seconds(self, flops: float, nbytes: float) -> float:
        return self.overhead_s + blend(
            flops / self.flops, nbytes / self.bytes_per_s, self.sharpness
        )

    def slower(self, factor: float) -> "Roofline":
        return replace(
            self,
            flops=self.flops / factor,
            bytes_per_s=self.bytes_per_s / factor,
            overhead_s=self.overhead_s * factor,
        )


def _occupied(tiles: float, processors: int, wave_loss: float) -> float:
    """How many tiles' time the processors spend, idle ones included."""
    waves = math.ceil(tiles / processors) * processors
    return float(tiles * (waves / tiles) ** wave_loss)


def matmul_work(
    shape: KernelShape, dtype: str, processors: int, line: Roofline
) -> tuple[float, float]:
    """FLOPs, padding included, and bytes."""
    m, n, k, batch = shape
    read, written = (1, 2) if dtype == "fp8" else (DTYPE_BYTES[dtype],) * 2
    nbytes = batch * ((m * k + k * n) * read + m * n * written)
    if not processors:
        return 2.0 * batch * m * n * (k + line.ramp), nbytes
    long, short = max(m, n), min(m, n)
    area = min(
        _occupied(batch * -(-long // rows) * -(-short // columns), processors, line.wave_loss)
        * (rows * columns / rate)
        for rows, columns, rate in _TILES
    )
    return 2.0 * area * (k + line.ramp), nbytes


def attention_work(
    shape: KernelShape, dtype: str, processors: int, line: Roofline, backward: bool
) -> tuple[float, float]:
    batch, heads, kv_heads, q_len, kv_len, head_dim, causal = shape
    keys = kv_len - min(q_len, kv_len) / 2 if causal else kv_len
    rows: float = batch * heads * q_len
    if processors:
        tiles = batch * heads * -(-q_len // _QUERY_TILE)
        rows = _occupied(tiles, processors, line.wave_loss) * _QUERY_TILE
    # The softmax costs the same for any head size: about as much as 32 more columns.
    flops = 4.0 * rows * (keys + line.ramp) * (head_dim + 32) * (128 / 160)
    nbytes = 2 * batch * head_dim * (heads * q_len + kv_heads * kv_len) * DTYPE_BYTES[dtype]
    return (flops * _BACKWARD_FLOPS, nbytes * 2.5) if backward else (flops, nbytes)


@dataclass(frozen=True)
class Device:
    type: Annotated[str, one_of("cuda", "cpu")]
    model: str
    memory_bytes: Count
    reserve_bytes: Natural
    launch_s: NotNegative
    memory_bytes_per_s: Positive
    peak_flops: dict[str, Positive]
    matmul: dict[str, Roofline]
    attention: dict[str, Roofline]
    # Streaming multiprocessors; 0 where work is not cut into tiles, as on a CPU.
    processors: Natural = 0
    kernel_overhead_s: NotNegative = 0.0
    # The share of a lone kernel's rate that arithmetic keeps at the power limit, as in training.
    sustained: Positive = 1.0
    communicator_bytes: Natural = 0  # What NCCL holds for each, beyond `reserve_bytes`.
    # The kernel that `attention` describes in half precision, and how much longer others take.
    attention_kernel: Annotated[str, one_of("cudnn", "flash")] = "flash"
    flash_slowdown: Positive = 1.0
    efficient_slowdown: Positive = 1.0

    def __post_init__(self) -> None:
        """A dtype that a profile is too old to know is priced as bf16, or if wider as fp32."""
        for dtype, size in DTYPE_BYTES.items():
            for table in (self.peak_flops, self.matmul, self.attention):
                if known := table.get("bf16" if size <= 2 else "fp32") or table.get("fp32"):
                    table.setdefault(dtype, known)  # type: ignore[arg-type]
        is_new = self.fast_cudnn or _OTHER_FP8_MODELS.search(self.model)
        if self.type == "cuda" and (is_new or "fp8" in self.peak_flops) and "bf16" in self.matmul:
            half, half_peak = self.matmul["bf16"], self.peak_flops.get("bf16", math.inf)
            share = self.peak_flops.setdefault("fp8", 2 * half_peak) / (2 * half_peak)
            self.matmul.setdefault("fp8", replace(half, flops=half.flops * _FP8_OVER_BF16 * share))

    @property
    def has_fp8(self) -> bool:
        """A CPU emulates it."""
        return self.type == "cpu" or "fp8" in self.matmul

    def priced_as(self, dtype: str) -> str:
        return dtype if dtype in self.peak_flops else "bf16"

    @property
    def fast_cudnn(self) -> bool:
        return self.attention_kernel == "cudnn"

    @property
    def has_grouped_mm(self) -> bool:
        """torch has that kernel for the same generations of GPU."""
        return self.fast_cudnn

    def attention_slowdown(self, kernel: str, dtype: str) -> float:
        """In fp32 only the efficient kernel runs, and `attention` describes that."""
        slower = {"flash": self.flash_slowdown, "efficient": self.efficient_slowdown}
        return 1.0 if dtype == "fp32" else slower.get(kernel, 1.0)

    def formula_s(self, kind: str, dtype: str, shape: KernelShape) -> float:
        if kind == "matmul":
            line = self.matmul[self.priced_as(dtype)]
            return line.seconds(*matmul_work(shape, dtype, self.processors, line))
        if kind.startswith("attention"):
            line, backward = self.attention[dtype], kind == "attention_backward"
            return line.seconds(*attention_work(shape, dtype, self.processors, line, backward))
        nbytes = shape[0] * _OPTIMIZER_BYTES.get(kind, 1)
        return self.kernel_overhead_s + nbytes / self.memory_bytes_per_s

    def with_peak_flops(self, peaks: dict[str, float]) -> "Device":
        """A device of other peak rates, that reaches the same share of them."""

        def scaled(lines: dict[str, Roofline]) -> dict[str, Roofline]:
            return lines | {
                dtype: replace(lines[dtype], flops=lines[dtype].flops * peak / old[dtype])
                for dtype, peak in peaks.items()
                if dtype in lines
            }

        old = self.peak_flops
        return replace(
            self,
            peak_flops=old | peaks,
            matmul=scaled(self.matmul),
            attention=scaled(self.attention),
        )

    def with_memory_rate(self, bytes_per_s: float) -> "Device":
        def scaled(lines: dict[str, Roofline]) -> dict[str, Roofline]:
            ratio = bytes_per_s / self.memory_bytes_per_s
            return {d: replace(v, bytes_per_s=v.bytes_per_s * ratio) for d, v in lines.items()}

        return replace(
            self,
            memory_bytes_per_s=bytes_per_s,
            matmul=scaled(self.matmul),
            attention=scaled(self.attention),
        )


def slowest_and_smallest(devices: Sequence[Device]) -> tuple[Device, tuple[str, ...]]:
    """One device that stands for all of them, and a warning if they differ."""
    slowest = min(devices, key=lambda device: device.matmul["bf16"].flops)
    memory_bytes = min(device.memory_bytes for device in devices)
    peaks = {
        dtype: min(device.peak_flops[device.priced_as(dtype)] for device in devices)
        for dtype in slowest.peak_flops
    }
    worst = slowest.with_peak_flops(peaks).with_memory_rate(
        min(device.memory_bytes_per_s for device in devices)
    )
    if all(device == slowest for device in devices):
        return slowest, ()
    if worst.has_fp8 and (older := [device for device in devices if not device.has_fp8]):
        rates = {dtype: worst.peak_flops[dtype] for dtype in DTYPE_BYTES}
        lines = {dtype: worst.matmul[dtype] for dtype in DTYPE_BYTES}
        worst = replace(
            worst, model=older[0].model, attention_kernel="flash", peak_flops=rates, matmul=lines
        )
    warning = mixed_warning([device.model for device in devices], memory_bytes)
    return replace(worst, memory_bytes=memory_bytes), (warning,)


def mixed_warning(models: Sequence[str], memory_bytes: int) -> str:
    return (
        f"the devices differ ({', '.join(sorted(set(models)))}): all are priced as the slowest, "
        f"with the smallest memory ({memory_bytes / 2**30:.1f} GiB)."
    )
