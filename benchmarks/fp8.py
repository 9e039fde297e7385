"""How closely fp8 plans follow one fp8 device, and how closely fp8 training follows bf16's.

python benchmarks/fp8.py agreement --out results/fp8.json    # on two CPU ranks
python benchmarks/fp8.py training --out results/fp8.json     # on one

The text is the manual that ships with Python, read as bytes.
"""

import argparse
import json
import pydoc_data.topics
import statistics
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from autopar import Engine, Job, Strategy
from autopar.files import write_atomically
from autopar.ir.mesh import ProcessMesh
from autopar.planner.hand_plan import hand_plan
from autopar.runtime.ranks.launch import run_ranks

MICRO = "gradient_merge.micro_batches"
PLANS = {
    "dp": ({"dp": 2}, {"sharding.stage": 3, MICRO: 2}),
    "pp": ({"pp": 2}, {"pipeline.schedule": "zero_bubble", MICRO: 4}),
    "sep": ({"sep": 2}, {"recompute.mode": "selective"}),
    "ep": ({"ep": 2}, {}),
    "tp": ({"tp": 2}, {"mp_optimization.allreduce_matmul_grad_overlapping": True}),
}
STEPS, ROWS, LENGTH = 300, 8, 64


def model_of(experts=0, width=64, layers=2, seed=0):
    torch.manual_seed(seed)
    shape = dict(vocab_size=256, hidden_size=width, intermediate_size=3 * width, use_cache=False)
    shape |= dict(num_hidden_layers=layers, num_attention_heads=4, num_key_value_heads=2)
    if experts:
        config = transformers.MixtralConfig(**shape, num_local_experts=experts)
        return transformers.MixtralForCausalLM(config)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))


def text():
    """As bytes: nine tenths to train on, and the rest."""
    every = torch.tensor(list("".join(pydoc_data.topics.topics.values()).encode()))
    return every.tensor_split([len(every) * 9 // 10])


def batch_of(source, seed, rows=ROWS, length=LENGTH):
    chance = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(source) - length, (rows, 1), generator=chance)
    ids = source[starts + torch.arange(length)]
    return {"input_ids": ids, "labels": ids}


def engine_for(model, batch, degrees, settings, optimizer=None):
    plan = hand_plan(Job(model, batch), ProcessMesh(**degrees), Strategy(settings), "cpu")
    return Engine(model, None, optimizer, plan, max_grad_norm=1.0)


def gradients(cases):
    """On every rank. Each case's gradients, as one vector."""
    found, batch = [], batch_of(text()[0], 0, length=24)
    for experts, dtype, degrees, settings in cases:
        amp = {"amp": {"dtype": dtype, "level": "O2"}}
        engine = engine_for(model_of(experts), batch, degrees, settings | amp)
        engine.forward_backward(batch)
        whole = engine.full_gradients()
        if dist.get_rank() == 0:
            found.append(torch.cat([whole[name].flatten() for name in sorted(whole)]).double())
    return found


def agreement(names=tuple(PLANS)):
    """By plan and dtype: its distance from one device, and that device's from fp32."""
    experts = {name: 4 * (name == "ep") for name in names}
    alone = [(n, dtype) for n in {*experts.values()} for dtype in ("fp32", "bf16", "fp8")]
    one = dict(zip(alone, run_ranks(gradients, 1, [(*key, {}, {}) for key in alone])[0]))
    split = [(name, dtype) for name in names for dtype in ("bf16", "fp8")]
    ours = run_ranks(gradients, 2, [(experts[n], dtype, *PLANS[n]) for n, dtype in split])[0]
    found = {name: {} for name in names}
    for (name, dtype), plan in zip(split, ours):
        theirs, exact = one[experts[name], dtype], one[experts[name], "fp32"]
        found[name][dtype] = {
            "plan_from_one_device": float((plan - theirs).norm() / exact.norm()),
            "one_device_from_fp32": float((theirs - exact).norm() / exact.norm()),
            "plan_from_fp32": float((plan - exact).norm() / exact.norm()),
        }
    return found


def trained(dtype, seed, experts):
    model, (seen, unseen) = model_of(experts, seed=seed), text()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))
    engine = engine_for(model, batch_of(seen, 0), {}, {"amp.dtype": dtype}, optimizer)
    losses = []
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 30, 1 - 0.9 * step / STEPS)
        losses.append(float(engine.step(batch_of(seen, seed * STEPS + step))))
    plain = model_of(experts)
    plain.load_state_dict(engine.full_state_dict())
    with torch.no_grad():
        held_out = float(plain(**batch_of(unseen, 0, rows=256)).loss)
    return {"first": losses[0], "last_20": statistics.fmean(losses[-20:]), "held_out": held_out}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("agreement", "training"))
    parser.add_argument("--dtypes", nargs="+", default=["bf16", "fp8"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--experts", type=int, default=0, help="a Mixtral in place of the Llama")
    parser.add_argument("--out", type=Path, help="a JSON file, to which the figures are added")
    args = parser.parse_args()
    if args.part == "agreement":
        found = {"agreement": agreement()}
    else:
        found = {
            f"training: {args.experts} experts, seed {seed}, {dtype}": run_ranks(
                trained, 1, dtype, seed, args.experts
            )[0]
            for seed in args.seeds
            for dtype in args.dtypes
        }
    print(json.dumps(found, indent=1))
    if args.out:
        earlier = json.loads(args.out.read_text()) if args.out.exists() else {}
        write_atomically(args.out, json.dumps(earlier | found, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
