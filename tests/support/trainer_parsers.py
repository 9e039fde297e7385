"""Gives settings to a trainer's own parser and validation, and prints what it made of them.

    python trainer_parsers.py TRAINER < [{"settings": [...], "devices": N}, ...]

It is a process of its own, since both trainers change torch as they are imported.
"""

import contextlib
import importlib.metadata
import json
import os
import sys
import types
import typing
from unittest import mock

import torch
import typing_extensions


def megatron(settings, devices):
    if not hasattr(typing, "override"):  # All that its arguments need of Python 3.12.
        typing.override = typing_extensions.override
    from megatron.core.transformer.enums import LayerType
    from megatron.training.argument_utils import core_transformer_config_from_args
    from megatron.training.arguments import parse_args, validate_args

    os.environ.update(WORLD_SIZE=str(devices), CUDA_DEVICE_MAX_CONNECTIONS="1")
    hopper = types.SimpleNamespace(major=9, minor=0)
    with (
        mock.patch("sys.argv", ["pretrain_gpt.py", *settings]),
        mock.patch("torch.cuda.get_device_properties", return_value=hopper),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("megatron.core.transformer.transformer_config.is_te_min_version"),
    ):
        args = validate_args(parse_args())
        # For these two, the config only asks whether Transformer Engine is installed.
        args.apply_rope_fusion = args.moe_permute_fusion = False
        config = core_transformer_config_from_args(args)
    layers, pp = [config.num_layers], config.pipeline_model_parallel_size
    if layout := config.pipeline_model_parallel_layout:
        chunks = range(pp * layout.virtual_pipeline_model_parallel_size)
        layers = [layout.layout[at % pp][at // pp].count(LayerType.decoder) for at in chunks]
    count, left = divmod(args.global_batch_size, args.micro_batch_size * args.data_parallel_size)
    assert not left
    return {
        "shape": [
            *(config.num_layers, config.hidden_size),
            config.moe_ffn_hidden_size or config.ffn_hidden_size,
            *(config.num_attention_heads, config.num_query_groups, config.kv_channels),
            *(args.padded_vocab_size, not args.untie_embeddings_and_output_weights),
            *(config.qk_layernorm, config.add_qkv_bias, config.num_moe_experts or 0),
            config.moe_router_topk if config.num_moe_experts else 0,
        ],
        "batch": [args.global_batch_size, args.seq_length],
        "row_parts": args.data_parallel_size,
        "tp": config.tensor_model_parallel_size,
        "pp": pp,
        "sep": config.context_parallel_size,
        "expert_ranks": config.expert_model_parallel_size,
        "sequence_parallel": config.sequence_parallel,
        "micro_batches": count,
        "layers": layers,
        "recompute": config.recompute_granularity or "none",
        "shards": args.data_parallel_size * args.context_parallel_size
        if args.use_distributed_optimizer
        else 1,
    }


def torchtitan(settings, devices):
    """As its Trainer starts, on fake ranks: up to the parallel model, whose weights are meta."""
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims, parallel_dims, utils

    config = ConfigManager().parse_args(settings)
    parallelism, training, spec = config.parallelism, config.training, config.model_spec
    torch.distributed.init_process_group("fake", FakeStore(), rank=0, world_size=devices)
    try:
        dims = ParallelDims.from_config(parallelism, devices)
        with mock.patch.object(parallel_dims, "device_type", "cpu"):
            dims.build_mesh()
        utils.set_spmd_backend(parallelism.spmd_backend)
        spec.model.update_from_config(config=config)
        with torch.device("meta"):
            model = spec.model.build()
        weights = sum(parameter.numel() for parameter in model.parameters())
        how = {
            "parallel_dims": dims,
            "training": training,
            "parallelism": parallelism,
            "compile_config": config.compile,
            "ac_config": config.activation_checkpoint,
            "dump_folder": config.dump_folder,
        }
        if dims.pp_enabled:
            more = {"model_config": spec.model, "parallelize_fn": spec.parallelize_fn}
            more |= {"device": torch.device("cpu"), "loss_fn": lambda *_: None}
            _, parts, *_ = spec.pipelining_fn(model, **how, **more)
        else:
            parts = [spec.parallelize_fn(model, **how)]
    finally:
        sys.excepthook = sys.__excepthook__  # Each group adds its rank to a traceback's lines.
        torch.distributed.destroy_process_group()
    row_parts = dims.dp_replicate * dims.dp_shard
    count, left = divmod(training.global_batch_size, training.local_batch_size * row_parts)
    assert not left and training.seq_len // dims.cp % config.loss.num_chunks == 0
    if dims.pp_enabled:
        count *= training.local_batch_size // parallelism.pipeline_parallel_microbatch_size
    chunks = parallelism.module_fqns_per_model_part or [["layers."] * len(spec.model.layers)]
    kind = type(config.activation_checkpoint).__qualname__
    return {
        "weights": weights,
        "first_rank_weights": sum(p.to_local().numel() for m in parts for p in m.parameters()),
        "batch": [training.global_batch_size, training.seq_len],
        "row_parts": row_parts,
        "tp": dims.tp,
        "pp": dims.pp,
        "sep": dims.cp,
        "expert_ranks": dims.ep,
        "sequence_parallel": dims.tp > 1 and parallelism.enable_sequence_parallel,
        "micro_batches": count,
        "layers": [sum(name.startswith("layers.") for name in chunk) for chunk in chunks],
        "recompute": kind.removesuffix("AC.Config").removesuffix("Type").lower(),
        "shards": dims.dp_shard * dims.cp,
    }


def torchtitan_shape(config):
    from torchtitan.config import ConfigManager

    words = ["--module", config.partition("_")[0], "--config", config]
    with torch.device("meta"):
        model = ConfigManager().parse_args(words).model_spec.model.build()
    layer, own = model.layers["0"], model.config.layers[0]
    attention, moe = layer.attention, own.moe
    inner = moe.routed_experts.inner_experts.hidden_dim if moe else own.feed_forward.w1.out_features
    return [
        *(len(model.layers), model.config.dim, inner),
        *(attention.n_heads, attention.n_kv_heads, attention.head_dim),
        *(model.config.vocab_size, model.enable_weight_tying, attention.q_norm is not None),
        any("bias" in name for name, _ in attention.named_parameters()),
        *((moe.num_experts, moe.router.top_k) if moe else (0, 0)),
    ]


PACKAGES = {"megatron": "megatron-core", "torchtitan": "torchtitan"}

if __name__ == "__main__":
    name = sys.argv[1]
    with contextlib.redirect_stdout(sys.stderr):
        read = [globals()[name](**case) for case in json.load(sys.stdin)]
    print(
        json.dumps(
            {"version": importlib.metadata.version(PACKAGES[name.split("_")[0]]), "read": read}
        )
    )
