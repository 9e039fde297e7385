"""torchtitan, in the last release whose command line sets the parallelism."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from autopar.costmodel.hardware.device import Device
from autopar.ir.graph import derived
from autopar.ir.mesh import ProcessMesh
from autopar.ir.ops.attention import attention
from autopar.ir.ops.cost import OpCost, Site
from autopar.ir.ops.fused_loss import chunk_count
from autopar.planner.search.space import (
    COMPILE,
    DEGREE,
    FOLD,
    FUSED_LOSS,
    LEVEL,
    MICRO_BATCHES,
    MODE,
    SCHEDULE,
    SEP_METHOD,
    SEQUENCE,
    STAGE,
    VIRTUAL,
    Settings,
    divisors,
)
from autopar.planner.trainers import kernels
from autopar.planner.trainers.decoder import Decoder, Inexpressible, Shape
from autopar.planner.trainers.trainer import (
    DTYPE,
    MESH,
    OVERLAP,
    SPLIT_SPEC,
    Flags,
    Layout,
    Objection,
    Only,
    Trainer,
)
from autopar.runtime.lower.partition import BlockProgram, Call


class Family(NamedTuple):
    module: str
    longest: int
    rope_theta: float
    rope_type: str
    norm_eps: float


_LLAMA = Family("llama3", 131072, 5e5, "llama3", 1e-5)
_QWEN = Family("qwen3", 40960, 1e6, "default", 1e-6)
# No flag changes a model's sizes. These are its configs in bf16.
CONFIGS = {
    Shape(32, 4096, 14336, 32, 8, 128, 128256): "llama3_8b",
    Shape(80, 8192, 28672, 64, 8, 128, 128256): "llama3_70b",
    Shape(28, 1024, 3072, 16, 8, 128, 151936, tied=True, qk_norm=True): "qwen3_0_6b",
    Shape(28, 2048, 6144, 16, 8, 128, 151936, tied=True, qk_norm=True): "qwen3_1_7b",
    Shape(40, 5120, 17408, 40, 8, 128, 151936, qk_norm=True): "qwen3_14b",
    Shape(64, 5120, 25600, 64, 8, 128, 151936, qk_norm=True): "qwen3_32b",
    Shape(48, 2048, 768, 32, 4, 128, 151936, qk_norm=True, experts=128, top_k=8): "qwen3_30b_a3b",
}
_SCHEDULES = {"1f1b": "1F1B", "gpipe": "GPipe", "interleaved": "Interleaved1F1B"}
_RECOMPUTED = ("o_proj", "up_proj")  # Every second matmul, with Q, K and V as one.


class Torchtitan(Trainer):
    name, title, version = "torchtitan", "torchtitan", "0.3.0"
    program = ("-m", "torchtitan.train")
    attention = "flex"
    free = (
        *(MICRO_BATCHES, SEQUENCE, FOLD, SEP_METHOD, VIRTUAL, SPLIT_SPEC),
        *(MODE, STAGE, DEGREE, OVERLAP, COMPILE),
    )
    only: ClassVar = {
        DTYPE: Only(("bf16",), "it has no fp16, and takes fp8 only from a config in Python"),
        LEVEL: Only(("O2",), "FSDP gives the layers half-precision weights"),
        FUSED_LOSS: Only((True,), "its loss always runs in chunks"),
        SCHEDULE: Only((*_SCHEDULES,), "its others split backward, which fails with FlexAttention"),
    }
    defaults: ClassVar = {DTYPE: "bf16", COMPILE: True}

    def __init__(self, decoder: Decoder, device: Device) -> None:
        super().__init__(decoder, device)
        self.family = _QWEN if self.shape.qk_norm else _LLAMA
        if self.shape not in CONFIGS:
            raise Inexpressible(
                f"no flag sets a model's sizes, and none of its configs has those of this "
                f"{decoder.config.model_type}. {_nearest(self.shape)}"
            )
        if decoder.config.attention_dropout or not decoder.normalises_top_k:
            raise Inexpressible("it has no attention_dropout, and always has norm_topk_prob")
        if decoder.length > self.family.longest:
            raise Inexpressible(f"its {CONFIGS[self.shape]} has {self.family.longest} positions")

    def objections(self, mesh: ProcessMesh, chosen: Settings) -> Iterator[Objection]:
        yield from super().objections(mesh, chosen)
        if self.shape.tied and mesh.pp > 1:
            yield Objection(MESH, "it has no pipeline for tied embeddings")
        if mesh.sep > 1 and chosen.get(SEP_METHOD) == "all_to_all":
            yield Objection(SEP_METHOD, "it sends keys and values, and never trades heads")
        if mesh.pp > chosen.get(MICRO_BATCHES, mesh.pp) and chosen.get(SCHEDULE) == "1f1b":
            yield Objection(SCHEDULE, "1F1B needs at least pp micro-batches")
        if self.shape.experts and chosen.get(MODE) == "selective":
            yield Objection(MODE, "its selective recompute of experts is not priced")
        if mesh.replicas > 1:
            yield from _against_sharding(mesh, chosen)

    def fewest_layers(self, mesh: ProcessMesh) -> int:
        return int(mesh.sep > 1)  # Its context parallelism starts from a chunk's first layer.

    def recomputed(self, block: BlockProgram) -> BlockProgram:
        return _keeping_every_second(block) if block.recompute == "selective" else block

    def reprice(self, site: Site, cost: OpCost) -> None:
        kernels.flex_attention(site, cost, self.device)
        kernels.rotary_in_fp32(site, cost)
        kernels.separate_accumulation(site, cost)
        kernels.a_row_for_each_choice(site, cost)
        kernels.shares_after_the_experts(site, cost)

    def flags(self, layout: Layout) -> Flags:
        mesh, strategy, (*_, rows, length) = layout.mesh, layout.strategy, self.decoder
        shards = (strategy[DEGREE] or mesh.replicas) if strategy[STAGE] else 1
        is_piped, tokens = mesh.pp > 1, length // mesh.sep
        local_rows = rows // mesh.row_parts if is_piped else layout.micro_rows
        chunks = chunk_count(layout.micro_rows * tokens)
        is_1f1b = strategy[SCHEDULE] == "interleaved" and strategy[VIRTUAL] == 1
        pipeline = {
            "pipeline_parallel_schedule": _SCHEDULES["1f1b" if is_1f1b else strategy[SCHEDULE]],
            "pipeline_parallel_microbatch_size": layout.micro_rows,
            "module_fqns_per_model_part": _chunks(layout.layers),
        }
        parallelism = {
            "spmd_backend": "partial_dtensor",  # Its default needs a later torch than 2.13.
            "data_parallel_replicate_degree": mesh.replicas // shards,
            "data_parallel_shard_degree": shards // mesh.sep,
            "fsdp_reshard_after_forward": "default" if strategy[STAGE] == 3 else "never",
            "tensor_parallel_degree": mesh.tp,
            "no_enable_sequence_parallel": mesh.tp > 1 and not strategy[SEQUENCE],
            "context_parallel_degree": mesh.sep,
            "expert_parallel_degree": layout.expert_ranks if self.shape.experts else None,
            "pipeline_parallel_degree": mesh.pp,
            **(pipeline if is_piped else {}),
        }
        return {
            "--module": self.family.module,
            "--config": CONFIGS[self.shape],
            "--training.seq_len": length,
            "--training.global_batch_size": rows,
            "--training.local_batch_size": local_rows,
            "--training.disable_cuda_graphs": True,
            **{f"--parallelism.{name}": value for name, value in parallelism.items()},
            "--loss.num_chunks": next((n for n in divisors(tokens) if n >= chunks), tokens),
            "--compile.enable": strategy[COMPILE],
            f"activation-checkpoint:{strategy[MODE]}": True,
        }

    def notes(self) -> Iterator[str]:
        yield "put your own flags, such as --hf_assets_path, before the last word."
        config, family = self.decoder.config, self.family
        constants = {
            "rope_theta": (config.rope_parameters["rope_theta"], family.rope_theta),
            "rope_type": (config.rope_parameters["rope_type"], family.rope_type),
            "rms_norm_eps": (config.rms_norm_eps, family.norm_eps),
        }
        if other := [f"{k} {its} (not {v})" for k, (v, its) in constants.items() if v != its]:
            yield f"{CONFIGS[self.shape]} has your model's sizes, but {', '.join(other)}."
        if self.shape.experts:
            yield "torchtitan balances experts by a bias in the router, and has no balance loss."


def _nearest(shape: Shape) -> str:
    def differences(known: Shape) -> list[str]:
        return [
            f"{name} {its}" for name, its, own in zip(Shape._fields, known, shape) if its != own
        ]

    known = min(CONFIGS, key=lambda known: len(differences(known)))
    return f"The nearest, {CONFIGS[known]}, has {', '.join(differences(known))}"


def _against_sharding(mesh: ProcessMesh, chosen: Settings) -> Iterator[Objection]:
    """FSDP's behaviour, in autopar's stages. Without a pipeline it acts on each micro-batch."""
    stage, degree = chosen.get(STAGE), chosen.get(DEGREE) or mesh.replicas
    repeats = mesh.pp == 1 and chosen.get(MICRO_BATCHES, 1) > 1
    if mesh.pp > 1 and stage in (2, 3):
        yield Objection(STAGE, "in a pipeline it keeps whole weights and gradients, as in stage 1")
    if mesh.pp == 1 and stage == 1:
        yield Objection(STAGE, "without a pipeline it shards gradients too, as in stages 2 and 3")
    if repeats and stage in (0, 2):
        yield Objection(STAGE, "it gathers and reduces for each micro-batch, as only stage 3 does")
    if stage == 0 and mesh.dp < mesh.replicas:
        yield Objection(STAGE, "it always shards over the sep and ep ranks")
    if stage and degree < mesh.replicas and (repeats or mesh.dp < mesh.replicas):
        yield Objection(
            DEGREE,
            "sharding over some replicas is priced only without sep, ep or gradient accumulation",
        )
    if chosen.get(OVERLAP) is (mesh.pp > 1):
        yield Objection(OVERLAP, "it overlaps reductions with backward, but never in a pipeline")


def _chunks(layers: Sequence[int]) -> list[str]:
    bounds = itertools.pairwise(itertools.accumulate(layers, initial=0))
    chunks = [[f"layers.{at}" for at in range(*pair)] for pair in bounds]
    chunks[0].insert(0, "tok_embeddings")
    chunks[-1] += ["norm", "lm_head"]
    return [",".join(chunk) for chunk in chunks]


@derived
def _keeping_every_second(block: BlockProgram) -> BlockProgram:
    """It also keeps attention's result, and that of a reduce-scatter."""
    body = list(block.body)
    for at, step in enumerate(body):
        if isinstance(step, Call) and step.op.node.op is attention:
            body[at] = replace(step, keep="result")
        elif isinstance(step, Call) and step.op.node.module.endswith(_RECOMPUTED):
            body[at] = replace(step, keep="")
    return replace(block, body=tuple(body))
