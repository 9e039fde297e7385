"""What each source's hardware and framework were. These are descriptions: nothing is fitted.

docs/accuracy.md says which of them the sources state, and which are their frameworks' defaults.
"""

import functools
import itertools
import re
from dataclasses import replace
from typing import Any, NamedTuple

from published_kernels import Trainer
from published_models import Kernels, Shape

from autopar.costmodel.hardware.cluster import Cluster
from autopar.costmodel.presets import gpu_for_model, preset
from autopar.errors import AutoparError
from autopar.ir.mesh import DEFAULT_ORDER, ProcessMesh

Row = dict[str, str]


class Framework(NamedTuple):
    kernels: Kernels = Kernels()
    trainer: Trainer = Trainer()
    flash_version: int = 2
    fp32_grads: bool = True
    overlaps_reduction: bool = True
    overlaps_input_grad: bool = False
    pads_vocab: bool = False
    splits_by_weights: bool = False
    network_gbps: float | None = None  # A node's, if the row does not give it.
    matmul_flops: float | None = None  # In bf16, if the source timed lone matmuls on its machine.
    folds_tp: bool = True  # Unless the row says, tp's ranks hold whole experts.
    recomputes_to_fit: bool = False  # If the row does not say: in full where it must.


_MEGATRON_DEEPSPEED = Framework(
    Kernels(fused_accumulation=False, dropout=0.1),
    fp32_grads=False,
    overlaps_reduction=False,
    pads_vocab=True,
)
_MEGATRON_CORE = Framework(
    Kernels(fused_projections=True, half_logits=True),
    Trainer(transformer_engine=True, overlaps_tp=True, sends_to="expert"),
    flash_version=3,
)
_NEMO = _MEGATRON_CORE._replace(
    kernels=_MEGATRON_CORE.kernels._replace(dropout=0.1), fp32_grads=False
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
    "megatron_bridge": _NEMO._replace(
        trainer=_NEMO.trainer._replace(sends_to="node", loss_in_place=True)
    ),
    "megatron_h100": _MEGATRON_CORE,
    "mosaic_mpt": Framework(
        Kernels(fused_accumulation=False, half_logits=True),
        Trainer(loss_in_place=True),
        flash_version=1,
        fp32_grads=False,
    ),
    "nanotron": Framework(overlaps_input_grad=True, splits_by_weights=True),
    "nemo_automodel": Framework(
        trainer=Trainer(sends_to="node"), flash_version=3, recomputes_to_fit=True
    ),
    "nemo_long_context": _NEMO,
    "nvidia_dgxc": _NEMO,
    "simumax_b200": _MEGATRON_CORE._replace(
        trainer=_MEGATRON_CORE.trainer._replace(overlaps_tp=False, loss_in_place=True),
        overlaps_reduction=False,
        matmul_flops=1098e12,  # From SimuMax's configs/system/b200_bf16_ceperm.json.
    ),
    "sailor_gh200": _MEGATRON_DEEPSPEED._replace(network_gbps=800),
    "vtrain_multi": _MEGATRON_DEEPSPEED,
    "vtrain_single": _MEGATRON_DEEPSPEED,
}
# The presets hold FlashAttention 2 on an A100 and 3 on an H100. These ratios are from the paper
# on version 2: its best rates on the two GPUs, and the middle of its 1.3 to 2.5 times over the
# Triton kernel of version 1.
_FLASH_2_ON_H100, _FLASH_1 = 335 / 230, 1 / 1.8
# The preset, then memory in GiB, and its bandwidth and the peak rates over the preset's, from the
# data sheets. The H100 that is held to 500 W gets the peak of an H100 NVL.
_VARIANTS = {
    "H100-96GB-HBM2e-500W": ("h100", 95.0, 2.4 / 3.35, 835 / 989),
    "GH200-96GB": ("h100", 95.0, 4.0 / 3.35, 1.0),
}


def framework_of(row: Row) -> Framework:
    framework = FRAMEWORKS.get(row["source"], Framework())
    if re.search("fp32 gradient accumulation|fsdp_mixed_precision=DEFAULT", row["note"]):
        return framework._replace(fp32_grads=True)
    if "expert capacity factor" in row["note"]:  # Those recipes are older than folding.
        return framework._replace(folds_tp=False)
    return framework


def count(row: Row, column: str, otherwise: int = 1) -> int:
    """Older tables lack the newer columns."""
    return int(row.get(column) or otherwise)


def is_fp8(row: Row) -> bool:
    """Megatron Bridge's first tables do not say; its recipes of that time ran dense models so."""
    is_unsaid = "precision not stated" in row["note"] and not count(row, "experts", 0)
    return row["precision"] in ("fp8", "mxfp8") or is_unsaid


def trainer_of(row: Row) -> Trainer:
    trainer, part = framework_of(row).trainer, re.search(r"recompute=(\w+)", row["note"])
    is_own = trainer.transformer_engine and row["recompute"] == "selective"
    return trainer._replace(
        sequence_parallel=row["sequence_parallel"] != "false",
        fp8=is_fp8(row) and "rowwise" not in row["note"],  # That recipe is priced as autopar's.
        overlaps_tp=trainer.overlaps_tp or bool(re.search("async[ _]tp", row["note"])),
        replays=(part[1] if part else "core_attn") if is_own else "",
    )


def shape_of(row: Row) -> Shape:
    sizes = {name: count(row, name, 0) for name in Shape._fields[:-3]}
    sizes["head_dim"] = sizes["head_dim"] or sizes["hidden"] // sizes["heads"]
    sizes["layers"] += bool(re.search("w/ MTP|MTP inferred", row["note"]))
    if framework_of(row).pads_vocab:  # To what divides by 128 on each of 8 ranks.
        sizes["vocab"] = -(-sizes["vocab"] // 1024) * 1024
    tied, gated = row["tied_embeddings"] != "false", row["gated_mlp"] == "true"
    return Shape(**sizes, tied=tied, gated=gated, rotary=gated or row.get("arch") == "nemotron")


def kernels_of(row: Row) -> Kernels:
    kernels, is_gpt = framework_of(row).kernels, not shape_of(row).rotary
    return kernels._replace(
        flash_attention=row["flash_attention"] != "false",
        fused_norm="kernel=" not in row["note"] or "RMS kernel" in row["note"],
        dropout=kernels.dropout * is_gpt,
        bias=is_gpt,
    )


def folds_tp(row: Row) -> bool:
    usual = 1 if framework_of(row).folds_tp else count(row, "tp")
    return count(row, "experts", 0) > 0 and count(row, "etp", usual) < count(row, "tp")


def mesh_of(row: Row) -> ProcessMesh:
    """A row's dp counts the ranks of ep too, and folded, its ep counts those of tp."""
    ep, rest = divmod(count(row, "ep"), count(row, "tp") if folds_tp(row) else 1)
    if rest or count(row, "dp") % ep:
        raise AutoparError("its experts lie on ranks that no mesh has as a group.")
    order = list(DEFAULT_ORDER)
    if folds_tp(row):  # The ranks that share a layer's experts are then neighbours.
        order.insert(order.index("ep"), order.pop(order.index("sep")))
    degrees = {"dp": count(row, "dp") // ep, "ep": ep, "sep": count(row, "cp")}
    return ProcessMesh(**degrees, tp=count(row, "tp"), pp=count(row, "pp"), order=tuple(order))


def settings_of(row: Row) -> dict[str, Any]:
    """The row's layout as Strategy fields. An empty cell takes the commonest choice."""
    framework, virtual = framework_of(row), int(row["virtual_stages"] or 1)
    if row["precision"] == "nvfp4":
        raise AutoparError("autopar has no 4-bit products.")
    half = "fp8" if is_fp8(row) else "bf16"  # fp16 is priced alike.
    stage = count(row, "zero", int(framework.trainer.transformer_engine))
    rows_at_once = int(row["dp"]) * int(row["micro_batch"] or 1)
    return {
        "amp.dtype": "fp32" if row["precision"] == "fp32" else half,
        "amp.level": "O2",
        "amp.master_grad": framework.fp32_grads,
        "gradient_merge.micro_batches": -(-int(row["global_batch"]) // rows_at_once),
        # Within a pipeline, torch's FSDP gathers and reduces once a step.
        "sharding.stage": min(stage, 1) if count(row, "pp") > 1 else stage,
        "recompute.mode": "none" if trainer_of(row).replays else row["recompute"] or "none",
        "pipeline.schedule": "interleaved" if virtual > 1 else "1f1b",
        "pipeline.virtual_stages": virtual,
        "mp_optimization.sequence_parallel": row["sequence_parallel"] != "false",
        "mp_optimization.allreduce_matmul_grad_overlapping": framework.overlaps_input_grad,
        "dp_optimization.overlap_comm_calc": framework.overlaps_reduction,
        "ep_optimization.fold_tp": folds_tp(row),
        "ep_optimization.load_spread": 0,  # These benchmarks force an even load.
        "sep_optimization.method": "all_to_all" if row.get("cp_type") == "a2a" else "ring",
        "compile.enable": "compile" in map(str.strip, row["note"].split(";")),
    }


def keeps_half_grads(row: Row) -> bool:
    """DeepSpeed's bf16 optimizer adds them to the fp32 ones only after backward."""
    return "fp32 gradient accumulation" in row["note"]


def with_recompute(row: Row) -> Row | None:
    """What the framework's recipes do where memory is short, if the row does not say."""
    framework = framework_of(row)
    if row["recompute"]:
        return None
    if framework.trainer.transformer_engine and shape_of(row).kv_lora_rank:
        return row | {"recompute": "selective", "note": f"{row['note']}; recompute=mla_up_proj"}
    return row | {"recompute": "full"} if framework.recomputes_to_fit else None


def first_layers(row: Row, stages: int) -> list[int]:
    """For each pipeline stage but the first, the layer that it starts with."""
    shape = shape_of(row)
    if given := re.search(r"layers_per_stage_with_embedding_and_head=([\d/]+)", row["note"]):
        return [end - 1 for end in itertools.accumulate(map(int, given[1].split("/")[:-1]))]
    is_uneven = framework_of(row).trainer.transformer_engine and shape.layers % stages
    if is_uneven or "embeddings count as pipeline layers" in row["note"]:
        return [-(-stage * (shape.layers + 2) // stages) - 1 for stage in range(1, stages)]
    if framework_of(row).splits_by_weights:  # A stage ends with the layer that passes its share.
        total = shape.layers + shape.vocab / (4 * shape.hidden + 3 * shape.ffn_hidden)
        return [int(stage * total / stages) + 1 for stage in range(1, stages)]
    return [-(-stage * shape.layers // stages) for stage in range(1, stages)]


def cluster_of(row: Row) -> Cluster:
    framework = framework_of(row)._replace(trainer=trainer_of(row))
    stated = re.search(r"(\d+) Gb/s.* per node", row["interconnect"])
    gbps = float(stated[1]) if stated else framework.network_gbps
    return _cluster(row["gpu"], int(row["gpus"]), int(row["gpus_per_node"]), gbps, framework)


@functools.lru_cache(maxsize=64)
def _cluster(
    model: str, devices: int, per_node: int, gbps: float | None, framework: Framework
) -> Cluster:
    usual = (gpu_for_model(model) or model, 0, 1, 1)
    gpu, memory_gib, memory_rate, peak_rate = _VARIANTS.get(model, usual)
    cluster = preset(gpu, devices, per_node, gbps)
    device = cluster.device.with_memory_rate(cluster.device.memory_bytes_per_s * memory_rate)
    device = replace(device, memory_bytes=int(memory_gib * 2**30) or device.memory_bytes)
    device = replace(device, flash_slowdown=1.0, efficient_slowdown=1.0)  # They have their own.
    if gpu.startswith(("a100", "h100", "h200")) and framework.flash_version < 3:
        rate = preset("a100", 1).device.attention["bf16"].flops
        rate *= _FLASH_2_ON_H100 if gpu.startswith("h") else 1
        rate *= _FLASH_1 if framework.flash_version == 1 else 1
        slower = {"bf16": replace(device.attention["bf16"], flops=rate)}
        device = replace(device, attention=device.attention | slower)
    if framework.matmul_flops:
        line = replace(device.matmul["bf16"], flops=framework.matmul_flops / device.sustained)
        device = replace(device, matmul=device.matmul | {"bf16": line})
    device = device.with_peak_flops({d: peak * peak_rate for d, peak in device.peak_flops.items()})
    return replace(cluster, name=f"{cluster.name} {framework.trainer}", device=device)
