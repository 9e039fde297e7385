"""Hand-written baselines for a Hugging Face Llama or Qwen3-MoE: serial | ddp | fsdp2 | tp | pp,
and DeepSpeed's zero1 | zero2 | zero3 | autotp.

    OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 --master-addr 127.0.0.1 by_hand.py --mode tp

Fused AdamW, clip 1.0; fp32, or bf16 over fp32 weights.
Every mode starts from the same weights, sees the
same global batches and optimises the same objective (mean over the non-ignored tokens of
the GLOBAL batch), so losses and gradient norms must match `serial`. Prints one JSON line.
`serial` trains on rank 0 only and also runs under plain `python`.

Each mode is a function (model, args) -> (parameters, fwd_bwd, grad_norm):
fwd_bwd(ids, labels, n_tokens) fills .grad and returns this rank's share of the loss.
"""

import argparse
import contextlib
import datetime
import json
import os
import resource
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def build_model(a):
    torch.manual_seed(a.seed)
    sizes = dict(
        hidden_size=a.hidden,
        intermediate_size=a.ffn or 4 * a.hidden,
        num_hidden_layers=a.layers,
        num_attention_heads=a.heads,
        num_key_value_heads=a.kv_heads or a.heads,
        vocab_size=a.vocab,
        max_position_embeddings=a.seq,
        tie_word_embeddings=a.tie,
        use_cache=False,
    )
    if not a.experts:
        return LlamaForCausalLM(LlamaConfig(**sizes)).train()
    config = transformers.Qwen3MoeConfig(
        **sizes,
        num_experts=a.experts,
        num_experts_per_tok=a.top,
        moe_intermediate_size=sizes["intermediate_size"],
        experts_implementation=a.kernel,
    )
    return transformers.Qwen3MoeForCausalLM(config).train()


def make_batch(a, step):
    """Skewed tokens, so the loss falls and a wrong gradient shows. Labels are already shifted."""
    g = torch.Generator().manual_seed(a.seed + 1 + step)
    tokens = (torch.rand(a.global_batch, a.seq + 1, generator=g) ** 4 * a.vocab).long()
    ids, labels = tokens[:, :-1].contiguous(), tokens[:, 1:].clone()
    if a.ragged:  # row i keeps about (i+1)/B of its labels
        keep = (torch.arange(1, a.global_batch + 1) * a.seq // a.global_batch).clamp(min=1)
        labels[torch.arange(a.seq) >= keep[:, None]] = -100
    labels[:, : a.prompt] = -100
    return ids, labels


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def compile_parts(model, a):
    """As torchtitan does: each layer, and the loss. Returns the loss function."""
    if not a.compile:
        return token_loss
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    return token_loss if a.mode == "tp" else torch.compile(token_loss, dynamic=False)


def autocast(a):
    return torch.autocast(a.device, torch.bfloat16, enabled=a.bf16)


def norm_of(tensors):
    return nn.utils.get_total_norm(list(tensors))


def local(t):
    return t.to_local() if hasattr(t, "to_local") else t


def accumulate(model, ids, labels, denom, a, sync=lambda last: contextlib.nullcontext()):
    total = torch.zeros((), device=a.device)
    for i, (x, y) in enumerate(zip(ids.tensor_split(a.micro), labels.tensor_split(a.micro))):
        with sync(i == a.micro - 1):
            with autocast(a):
                loss = a.loss(model(input_ids=x).logits, y) / denom
            loss.backward()
        total += local(loss.detach())
    return total


def serial(model, a):
    params = list(model.parameters())
    return (
        params,
        lambda x, y, n: accumulate(model, x, y, n, a),
        lambda: norm_of(p.grad for p in params),
    )


def ddp(model, a):
    net = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, forward_sync_buffers=False, bucket_cap_mb=a.bucket_mb
    )
    params = list(net.parameters())

    def fwd_bwd(
        x, y, n
    ):  # DDP averages over ranks: divide by n / WORLD to get the global token mean
        return (
            accumulate(
                net,
                x.tensor_split(WORLD)[RANK],
                y.tensor_split(WORLD)[RANK],
                n / WORLD,
                a,
                lambda last: contextlib.nullcontext() if last else net.no_sync(),
            )
            / WORLD
        )

    return params, fwd_bwd, lambda: norm_of(p.grad for p in params)


def fsdp2(model, a):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh(a.device, (WORLD,))
    policy = MixedPrecisionPolicy(torch.bfloat16 if a.bf16 else None, torch.float32)
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=a.reshard)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    params = list(model.parameters())  # only after sharding: fully_shard replaces the Parameters

    def sync(last):
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last or a.reshard)
        return contextlib.nullcontext()

    def fwd_bwd(x, y, n):
        x, y = x.tensor_split(WORLD)[RANK], y.tensor_split(WORLD)[RANK]
        return accumulate(model, x, y, n / WORLD, a, sync) / WORLD

    return params, fwd_bwd, lambda: norm_of(p.grad for p in params).full_tensor()


def tp(model, a):
    from torch.distributed.tensor import DTensor, Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        loss_parallel,
        parallelize_module,
    )

    cfg = model.config
    if cfg.num_key_value_heads % WORLD or cfg.intermediate_size % WORLD:
        raise SystemExit(f"tp: kv heads and ffn width must be divisible by {WORLD}")
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(use_local_output=False),
    }
    for name in (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    ):
        plan[f"model.layers.*.{name}"] = ColwiseParallel()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        plan[f"model.layers.*.{name}"] = RowwiseParallel()
    mesh = dist.init_device_mesh(a.device, (WORLD,))
    parallelize_module(model, mesh, plan, src_data_rank=None)
    if a.tie:  # parallelize_module makes one new Parameter per module
        model.lm_head.weight = model.model.embed_tokens.weight
    if a.compile:  # a compiled layer loses the history of a collective that is still under way
        model.model.embed_tokens.register_forward_hook(lambda m, i, out: out.clone())
    if not a.tp_plain:  # enter DTensor once per norm: 2 backward all-reduces a layer, not 5
        for layer in model.model.layers:
            for norm in (layer.input_layernorm, layer.post_attention_layernorm):
                norm.register_forward_hook(
                    lambda m, i, out: DTensor.from_local(out, mesh, [Replicate()], run_check=False)
                )
    params = list(model.parameters())

    def fwd_bwd(x, y, n):
        with loss_parallel():  # has to cover backward too
            loss = accumulate(model, x, y, n, a) / WORLD
        w = (
            model.model.embed_tokens.weight
        )  # the weight is Shard(0) but its grad comes back Replicate
        w.grad = w.grad.redistribute(placements=w.placements)
        return loss

    def grad_norm():  # shards are summed over ranks, replicated norm weights count once
        sq = norm_of(p.grad.to_local() for p in params if isinstance(p, DTensor)) ** 2
        dist.all_reduce(sq)
        return (sq + norm_of(p.grad for p in params if not isinstance(p, DTensor)) ** 2).sqrt()

    return params, fwd_bwd, grad_norm


def pp(model, a):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    first, last = RANK == 0, RANK == WORLD - 1
    if a.micro < WORLD or a.global_batch % a.micro:
        raise SystemExit(f"pp: --micro must be at least {WORLD} and divide the global batch")
    cuts = [0, a.split, a.layers] if a.split else [a.layers * r // WORLD for r in range(WORLD + 1)]

    class Stage(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = model.model, model.lm_head if last else nn.Identity()
            self.body.layers = self.body.layers[cuts[RANK] : cuts[RANK + 1]]
            self.body.embed_tokens = self.body.embed_tokens if first else None
            self.body.norm = self.body.norm if last else nn.Identity()
            model.lm_head = None

        @autocast(a)
        def forward(self, x):
            return self.head(
                self.body(**{"input_ids" if first else "inputs_embeds": x}).last_hidden_state
            )

    net = Stage()
    params = list(net.parameters())
    schedule = Schedule1F1B(
        PipelineStage(net, RANK, WORLD, params[0].device),
        a.micro,
        loss_fn=lambda out, y, n: a.loss(out.float(), y) / n,
        scale_grads=False,
    )
    tied = (
        (net.body.embed_tokens.weight if first else net.head.weight if last else None)
        if a.tie
        else None
    )
    ends = dist.new_group([0, WORLD - 1]) if a.tie else None

    def fwd_bwd(x, y, n):
        losses = []
        schedule.step(
            *([x] if first else []),
            target=y if last else None,
            losses=losses,
            return_outputs=False,
            loss_kwargs={"n": n},
        )
        if tied is not None:
            dist.all_reduce(tied.grad, group=ends)
        return sum((one.detach() for one in losses), torch.zeros((), device=a.device))

    def grad_norm():  # summed over stages, the tied weight counts once
        sq = norm_of(p.grad for p in params if first or p is not tied) ** 2
        dist.all_reduce(sq)
        return sq.sqrt()

    return params, fwd_bwd, grad_norm


EXPERT_KERNELS = ("grouped_mm", "eager", "batched_mm")  # All that transformers has for a CPU.
MODES = {f.__name__: f for f in (serial, ddp, fsdp2, tp, pp)}
DEEPSPEED_MODES = ("zero1", "zero2", "zero3", "autotp")


def parse(argv=None):
    p = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    p.add_argument("--mode", choices=[*MODES, *DEEPSPEED_MODES], required=True)
    for name, default, text in [
        ("hidden", 256, ""),
        ("layers", 4, ""),
        ("heads", 4, ""),
        ("vocab", 1024, ""),
        ("seq", 64, ""),
        ("global-batch", 8, ""),
        ("steps", 8, ""),
        ("warmup", 2, "steps left out of the timing"),
        ("kv-heads", 0, "default: heads"),
        ("ffn", 0, "default: 4 x hidden"),
        ("experts", 0, "in each layer, each as wide as ffn; not for tp"),
        ("top", 2, "experts for each token"),
        ("prompt", 0, "tokens at the start of each row whose labels are ignored"),
        ("seed", 0, ""),
        ("micro", 0, "micro-batches per rank (default 1; pp: 2)"),
        ("bucket-mb", 25, "ddp"),
        ("split", 0, "pp on 2 ranks: layers on the first stage"),
    ]:
        p.add_argument(f"--{name}", type=int, default=default, help=text)
    p.add_argument("--kernel", choices=EXPERT_KERNELS, default="grouped_mm")
    p.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    p.add_argument("--lr", type=float, default=3e-4)
    for name, text in [
        ("compile", "torch.compile on each layer and on the loss"),
        ("bf16", "autocast"),
        ("split-vocab", "autotp: also split the embedding, the output layer and the loss"),
        ("tie", "tie embeddings"),
        ("ragged", "unequal ignored labels per row"),
        ("reshard", "fsdp2: free weights after forward (ZeRO-3)"),
        ("tp-plain", "tp: the textbook plan, no input hoisting"),
        ("no-fused", "default AdamW"),
    ]:
        p.add_argument(f"--{name}", action="store_true", help=text)
    a = p.parse_args(argv)
    a.micro = a.micro or (WORLD if a.mode == "pp" else 1)
    return a


def by_torch(model, a):
    params, fwd_bwd, grad_norm = MODES[a.mode](model, a)
    # Step on the local shards: no DTensor dispatch, and no DTensor/Tensor mix in the fused kernel.
    with torch.no_grad():
        shards = [local(p).detach() for p in params]
    opt = adamw(shards, a)

    def step(ids, labels, n):
        loss = fwd_bwd(ids, labels, n)
        with torch.no_grad():
            norm = grad_norm()
            for s, p in zip(shards, params):
                s.grad, p.grad = local(p.grad), None
            nn.utils.clip_grads_with_norm_(shards, 1.0, norm)
        opt.step()
        opt.zero_grad()
        return loss, norm

    return step


def by_deepspeed(model, a):
    import deepspeed

    is_tp, rows = a.mode == "autotp", a.global_batch // a.micro
    config = {
        "train_micro_batch_size_per_gpu": rows if is_tp else rows // WORLD,
        "gradient_accumulation_steps": a.micro,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 0 if is_tp else int(a.mode[-1])},
        "bf16": {"enabled": a.bf16},
    }
    if is_tp:
        split = dict.fromkeys(("vocab_parallel_lm_head", "vocab_parallel_embedding"), a.split_vocab)
        config["tensor_parallel"] = {"autotp_size": WORLD, **split}
    else:  # Its default buckets would be filled with zeros far beyond these models.
        size = min(sum(p.numel() for p in model.parameters()), 5 * 10**8)
        config["zero_optimization"] |= {"reduce_bucket_size": size, "allgather_bucket_size": size}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=adamw(model.parameters(), a), config=config
    )

    def step(ids, labels, n):
        if not is_tp:
            ids, labels = ids.tensor_split(WORLD)[RANK], labels.tensor_split(WORLD)[RANK]
        total = torch.zeros((), device=a.device)
        for x, y in zip(ids.tensor_split(a.micro), labels.tensor_split(a.micro)):
            if a.split_vocab:
                loss = engine(input_ids=x, labels=y, shift_labels=y, num_items_in_batch=n).loss
            else:
                loss = a.loss(engine(input_ids=x).logits.float(), y) / n
            engine.backward(loss * a.micro * (1 if is_tp else WORLD))  # It takes means.
            engine.step()
            total += loss.detach()
        return total / (WORLD if is_tp else 1), engine.get_global_grad_norm() or 0

    return step


def adamw(params, a):
    return torch.optim.AdamW(params, lr=a.lr, weight_decay=0.01, fused=None if a.no_fused else True)


def trainer(a):
    """A function from a global batch to its loss and the gradients' norm, once it has trained."""
    model = build_model(a).to(a.device)
    a.loss = compile_parts(model, a)
    step = (by_torch if a.mode in MODES else by_deepspeed)(model, a)

    def train_on(batch):
        n = int((batch[1] != -100).sum())
        loss, norm = step(*(x.to(a.device) for x in batch), n)
        if a.mode != "serial":
            dist.all_reduce(loss)  # also makes the clock wait for the slowest rank
        return loss.item(), float(norm)

    return train_on


def train(a):
    multi, train_on = a.mode != "serial", trainer(a)
    losses, norms, times = [], [], []
    for step in range(a.steps):
        batch = make_batch(a, step)
        if multi:
            dist.barrier()
        t0 = time.perf_counter()
        loss, norm = train_on(batch)
        times.append(time.perf_counter() - t0)
        losses.append(loss)
        norms.append(norm)
    rss = [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024]
    if multi:
        mine, rss = rss[0], [None] * WORLD
        dist.all_gather_object(rss, mine)
    return {
        "mode": a.mode,
        "losses": losses,
        "grad_norms": norms,
        "median_step_s": round(statistics.median(times[a.warmup :] or times), 4),
        "step_s": [round(t, 4) for t in times],
        "peak_rss_mb": max(rss),
        "rss_mb_per_rank": rss,
        "args": {name: value for name, value in vars(a).items() if name != "loss"},
    }


if __name__ == "__main__":
    args = parse()
    if args.mode != "serial":
        os.sched_setscheduler(
            0, os.SCHED_BATCH, os.sched_param(0)
        )  # avoids stalls in small collectives
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if args.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(timeout=datetime.timedelta(seconds=60))
    if args.mode != "serial" or RANK == 0:
        result = train(args)
        if RANK == 0:
            print(json.dumps(result), flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()
