"""Megatron-LM's pretrain_gpt.py, with Transformer Engine's kernels."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from autopar.costmodel.hardware.device import Device
from autopar.ir.mesh import ProcessMesh
from autopar.ir.ops.cost import OpCost, Site
from autopar.planner.search.space import (
    BUCKET_MB,
    COMPILE,
    DEGREE,
    FOLD,
    LAYERS,
    LEVEL,
    MATMUL_OVERLAP,
    MICRO_BATCHES,
    MODE,
    SCHEDULE,
    SEP_METHOD,
    SEQUENCE,
    STAGE,
    VIRTUAL,
    Settings,
)
from autopar.planner.trainers import kernels
from autopar.planner.trainers.decoder import Decoder, Inexpressible
from autopar.planner.trainers.trainer import (
    DTYPE,
    MASTER_GRAD,
    OVERLAP,
    SPLIT_SPEC,
    Flags,
    Layout,
    Objection,
    Only,
    Trainer,
)
from autopar.runtime.lower.partition import BlockProgram

_LOSS_SCALE = "amp.init_loss_scaling"
_LLAMA_3_SCALING = {
    "rope_type": "llama3",
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}


class Megatron(Trainer):
    name, title, version = "megatron", "Megatron-LM", "0.19.2"
    program = ("pretrain_gpt.py",)
    environment: ClassVar = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    attention = "transformer_engine"
    free = (
        *(MICRO_BATCHES, SEQUENCE, FOLD, SEP_METHOD, VIRTUAL, SPLIT_SPEC, LAYERS, DEGREE),
        *(MASTER_GRAD, _LOSS_SCALE, MATMUL_OVERLAP, OVERLAP, BUCKET_MB),
    )
    only: ClassVar = {
        DTYPE: Only(("bf16", "fp16", "fp8"), "its fused kernels are for half precision"),
        LEVEL: Only(("O2",), "it keeps half-precision weights beside fp32 ones"),
        STAGE: Only((0, 1), "its distributed optimizer shards only the optimizer's state"),
        MODE: Only(("none", "full"), "its selective recompute keeps other results than autopar's"),
        SCHEDULE: Only(("1f1b", "interleaved"), "it has no other schedule"),
        COMPILE: Only((False,), "it has fused kernels of its own, and compiles no layer"),
    }
    # The bucket is about its own default of 40 million weights.
    defaults: ClassVar = {DTYPE: "bf16", COMPILE: False, BUCKET_MB: 160}
    recomputes_some_layers = True

    def __init__(self, decoder: Decoder, device: Device) -> None:
        super().__init__(decoder, device)
        rope = decoder.config.rope_parameters
        is_known = rope["rope_type"] == "default" or _LLAMA_3_SCALING.items() <= rope.items()
        if not is_known or rope["rope_theta"] % 1 or rope.get("partial_rotary_factor", 1) != 1:
            raise Inexpressible(f"its settings do not express the config's rope_parameters={rope}")

    def objections(self, mesh: ProcessMesh, chosen: Settings) -> Iterator[Objection]:
        yield from super().objections(mesh, chosen)
        if chosen.get(DEGREE) not in (None, mesh.replicas):
            yield Objection(DEGREE, "its distributed optimizer is priced only over all replicas")
        if mesh.tp > 1 and chosen.get(MATMUL_OVERLAP) is False:
            yield Objection(MATMUL_OVERLAP, "it always overlaps them")
        layers = chosen.get(LAYERS)
        if layers is not None and (chosen.get(SCHEDULE) == "interleaved" and mesh.pp > 1):
            yield Objection(SCHEDULE, "it counts recomputed layers in each chunk, not each stage")
        if isinstance(layers, list) and len(set(layers)) > 1:
            yield Objection(LAYERS, "it recomputes the same number of layers on every stage")

    def reprice(self, site: Site, cost: OpCost) -> None:
        kernels.fused_swiglu(site, cost)
        kernels.fused_rotary(site, cost)
        kernels.a_row_for_each_choice(site, cost)

    def reprice_block(self, block: BlockProgram, costs: list[OpCost]) -> list[OpCost]:
        return kernels.sequence_first(block, costs)

    def flags(self, layout: Layout) -> Flags:
        return (
            self._model(layout)
            | (self._experts(layout) if self.shape.experts else {})
            | self._precision(layout)
            | self._parallelism(layout)
            | _recompute(layout)
        )

    def _model(self, layout: Layout) -> Flags:
        shape, (_, config, _, length), tp = self.shape, self.decoder, layout.mesh.tp
        rope, is_grouped = config.rope_parameters, shape.kv_heads < shape.heads
        is_scaled = rope["rope_type"] == "llama3"
        return {
            "--num-layers": shape.layers,
            "--hidden-size": shape.hidden,
            "--ffn-hidden-size": config.intermediate_size,
            "--num-attention-heads": shape.heads,
            "--group-query-attention": is_grouped,
            "--num-query-groups": shape.kv_heads if is_grouped else None,
            "--kv-channels": shape.head_dim,
            "--vocab-size": shape.vocab,
            "--padded-vocab-size": -(-shape.vocab // tp) * tp,
            "--seq-length": length,
            "--max-position-embeddings": max(length, config.max_position_embeddings),
            "--position-embedding-type": "rope",
            "--rotary-base": int(rope["rope_theta"]),
            "--use-rope-scaling": is_scaled,
            "--rope-scaling-factor": rope["factor"] if is_scaled else None,
            "--normalization": "RMSNorm",
            "--norm-epsilon": config.rms_norm_eps,
            "--qk-layernorm": shape.qk_norm,
            "--swiglu": True,
            "--disable-bias-linear": True,
            "--add-qkv-bias": shape.qkv_bias,
            "--untie-embeddings-and-output-weights": not shape.tied,
            "--attention-dropout": config.attention_dropout,
            "--hidden-dropout": 0.0,
            "--no-create-attention-mask-in-dataloader": True,
            "--cross-entropy-loss-fusion": True,
        }

    def _experts(self, layout: Layout) -> Flags:
        shape, balance = self.shape, self.decoder.balance_loss
        return {
            "--num-experts": shape.experts,
            "--moe-ffn-hidden-size": shape.ffn_hidden,
            "--moe-router-topk": shape.top_k,
            "--moe-router-pre-softmax": not self.decoder.normalises_top_k,
            "--moe-router-load-balancing-type": "aux_loss" if balance else "none",
            "--moe-aux-loss-coeff": balance or None,
            "--moe-grouped-gemm": True,
            "--moe-permute-fusion": True,
            "--moe-token-dispatcher-type": "alltoall",
            "--expert-model-parallel-size": layout.expert_ranks,
            "--expert-tensor-parallel-size": 1,
        }

    def _precision(self, layout: Layout) -> Flags:
        dtype, in_fp32 = layout.strategy[DTYPE], layout.strategy[MASTER_GRAD]
        if dtype == "fp16":
            return {
                "--fp16": True,
                "--initial-loss-scale": layout.strategy[_LOSS_SCALE],
                "--accumulate-allreduce-grads-in-fp32": in_fp32,
            }
        fp8 = {"--fp8-format": "hybrid", "--fp8-recipe": "tensorwise"} if dtype == "fp8" else {}
        return {"--bf16": True, "--grad-reduce-in-bf16": not in_fp32, **fp8}

    def _parallelism(self, layout: Layout) -> Flags:
        mesh, strategy = layout.mesh, layout.strategy
        is_sharded, overlaps = strategy[STAGE] == 1, strategy[OVERLAP] and mesh.replicas > 1
        bucket = round(strategy[BUCKET_MB] * 2**20 / (4 if strategy[MASTER_GRAD] else 2))
        method = {"ring": "p2p", "all_to_all": "a2a"}[strategy[SEP_METHOD]]
        return {
            "--global-batch-size": self.decoder.rows,
            "--micro-batch-size": layout.micro_rows,
            "--tensor-model-parallel-size": mesh.tp,
            "--sequence-parallel": mesh.tp > 1 and strategy[SEQUENCE],
            "--context-parallel-size": mesh.sep,
            "--cp-comm-type": method if mesh.sep > 1 else None,
            "--pipeline-model-parallel-size": mesh.pp,
            "--pipeline-model-parallel-layout": _chunks(layout.layers) if mesh.pp > 1 else None,
            "--use-distributed-optimizer": is_sharded,
            "--overlap-grad-reduce": overlaps,
            "--overlap-param-gather": overlaps and is_sharded,
            "--ddp-bucket-size": max(bucket, 1) if overlaps else None,
        }

    def notes(self) -> Iterator[str]:
        yield "add your own flags for data, tokenizer, learning rate, length and checkpoints."
        if self.decoder.balance_loss:
            yield (
                "Megatron-LM takes the balance loss for each layer and micro-batch, where the "
                "model takes it once over the batch, so check --moe-aux-loss-coeff."
            )


def _chunks(layers: Sequence[int]) -> str:
    """E is the embedding, t a layer and L the head. A bar ends a chunk."""
    return "E" + "|".join(f"t*{count}" if count else "" for count in layers) + "L"


def _recompute(layout: Layout) -> Flags:
    if layout.strategy[MODE] == "none":
        return {}
    counts = layout.strategy[LAYERS]
    most = max(counts) if isinstance(counts, list) else counts
    if most == 0:
        return {}
    return {
        "--recompute-granularity": "full",
        "--recompute-method": "uniform" if most is None else "block",
        "--recompute-num-layers": min(most or 1, max(layout.layers)),
    }
