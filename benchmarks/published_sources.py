"""What each source's hardware and framework were. These are descriptions: nothing is fitted.

docs/accuracy.md says which of them the sources state, and which are their frameworks' defaults.
"""

import functools
import itertools
import re
from dataclasses import replace
from typing import Any, NamedTuple

from published_models import Kernels, Shape

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.presets import gpu_for_model, preset
from autopar.errors import AutoparError

Row = dict[str, str]


class Framework(NamedTuple):
    kernels: Kernels = Kernels()
    flash_version: int = 2
    fp32_grads: bool = True
    overlaps_reduction: bool = True
    overlaps_input_grad: bool = False
    pads_vocab: bool = False
    splits_by_weights: bool = False
    network_gbps: float | None = None  # A node's, if the row does not give it.


_MEGATRON_DEEPSPEED = Framework(
    Kernels(fused_accumulation=False, dropout=0.1),
    fp32_grads=False,
    overlaps_reduction=False,
    pads_vocab=True,
)
FRAMEWORKS = {
    "aleph_alpha": Framework(
        Kernels(fused_rotary=False, fused_loss=False, fused_accumulation=False),
        fp32_grads=False,
        overlaps_reduction=False,
    ),
    "bigscience_bloom": _MEGATRON_DEEPSPEED._replace(network_gbps=400),
    "megatron_a100": _MEGATRON_DEEPSPEED._replace(
        kernels=Kernels(dropout=0.1), overlaps_input_grad=True
    ),
    "megatron_h100": Framework(flash_version=3, overlaps_input_grad=True),
    "mosaic_mpt": Framework(Kernels(fused_accumulation=False), flash_version=1, fp32_grads=False),
    "nanotron": Framework(overlaps_input_grad=True, splits_by_weights=True),
    "sailor_gh200": _MEGATRON_DEEPSPEED._replace(network_gbps=800),
    "vtrain_multi": _MEGATRON_DEEPSPEED,
    "vtrain_single": _MEGATRON_DEEPSPEED,
}
# The presets hold FlashAttention 2 on an A100 and 3 on an H100. These ratios are from the paper
# on version 2: its best rates on the two GPUs, and the middle of its 1.3 to 2.5 times over the
# Triton kernel of version 1.
_FLASH_2_ON_H100, _FLASH_1 = 335 / 230, 1 / 1.8
# The preset, then memory in GiB and its bandwidth over the preset's, from the data sheets.
_VARIANTS = {
    "H100-96GB-HBM2e-500W": ("h100", 95.0, 2.4 / 3.35),
    "GH200-96GB": ("h100", 95.0, 4.0 / 3.35),
}


def framework_of(row: Row) -> Framework:
    framework = FRAMEWORKS.get(row["source"], Framework())
    if re.search("fp32 gradient accumulation|fsdp_mixed_precision=DEFAULT", row["note"]):
        return framework._replace(fp32_grads=True)
    return framework


def shape_of(row: Row) -> Shape:
    sizes = {name: int(row[name]) for name in Shape._fields[:-2]}
    if framework_of(row).pads_vocab:  # To what divides by 128 on each of 8 ranks.
        sizes["vocab"] = -(-sizes["vocab"] // 1024) * 1024
    return Shape(**sizes, tied=row["tied_embeddings"] != "false", gated=row["gated_mlp"] == "true")


def kernels_of(row: Row) -> Kernels:
    return framework_of(row).kernels._replace(
        flash_attention=row["flash_attention"] != "false",
        fused_norm="kernel=" not in row["note"] or "RMS kernel" in row["note"],
        bias=row["gated_mlp"] != "true",
    )


def settings_of(row: Row) -> dict[str, Any]:
    """The row's layout as Strategy fields. An empty cell takes the commonest choice."""
    framework, virtual = framework_of(row), int(row["virtual_stages"] or 1)
    if row["precision"] == "fp8":
        raise AutoparError("autopar has no fp8.")
    rows_at_once = int(row["dp"]) * int(row["micro_batch"] or 1)
    return {
        "amp.dtype": "fp32" if row["precision"] == "fp32" else "bf16",  # fp16 is priced alike.
        "amp.level": "O2",
        "amp.master_grad": framework.fp32_grads,
        "gradient_merge.micro_batches": -(-int(row["global_batch"]) // rows_at_once),
        "sharding.stage": int(row["zero"] or 0),
        "recompute.mode": row["recompute"] or "none",
        "pipeline.schedule": "interleaved" if virtual > 1 else "1f1b",
        "pipeline.virtual_stages": virtual,
        "mp_optimization.sequence_parallel": row["sequence_parallel"] != "false",
        "mp_optimization.allreduce_matmul_grad_overlapping": framework.overlaps_input_grad,
        "dp_optimization.overlap_comm_calc": framework.overlaps_reduction,
    }


def first_layers(row: Row, stages: int) -> list[int]:
    """For each pipeline stage but the first, the layer that it starts with."""
    shape = shape_of(row)
    if given := re.search(r"layers_per_stage_with_embedding_and_head=([\d/]+)", row["note"]):
        return [end - 1 for end in itertools.accumulate(map(int, given[1].split("/")[:-1]))]
    if "embeddings count as pipeline layers" in row["note"]:
        return [-(-stage * (shape.layers + 2) // stages) - 1 for stage in range(1, stages)]
    if framework_of(row).splits_by_weights:  # A stage ends with the layer that passes its share.
        total = shape.layers + shape.vocab / (4 * shape.hidden + 3 * shape.ffn_hidden)
        return [int(stage * total / stages) + 1 for stage in range(1, stages)]
    return [-(-stage * shape.layers // stages) for stage in range(1, stages)]


def cluster_of(row: Row) -> Cluster:
    framework = framework_of(row)
    stated = re.search(r"(\d+) Gb/s.* per node", row["interconnect"])
    gbps = float(stated[1]) if stated else framework.network_gbps
    return _cluster(row["gpu"], int(row["gpus"]), int(row["gpus_per_node"]), gbps, framework)


@functools.lru_cache(maxsize=64)
def _cluster(
    model: str, count: int, per_node: int, gbps: float | None, framework: Framework
) -> Cluster:
    gpu, memory_gib, memory_rate = _VARIANTS.get(model, (gpu_for_model(model) or model, 0, 1))
    cluster = preset(gpu, count, per_node, gbps)
    device = cluster.device.with_memory_rate(cluster.device.memory_bytes_per_s * memory_rate)
    device = replace(device, memory_bytes=int(memory_gib * 2**30) or device.memory_bytes)
    device = replace(device, flash_slowdown=1.0)  # These trainers choose their own kernel.
    if gpu.startswith(("a100", "h100")) and framework.flash_version < 3:
        rate = preset("a100", 1).device.attention["bf16"].flops
        rate *= _FLASH_2_ON_H100 if gpu == "h100" else 1
        rate *= _FLASH_1 if framework.flash_version == 1 else 1
        slower = {"bf16": replace(device.attention["bf16"], flops=rate)}
        device = replace(device, attention=device.attention | slower)
    return replace(cluster, device=device)
