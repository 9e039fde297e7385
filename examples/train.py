"""Your own training loop, under a plan. Run it again and it resumes.

autopar-tune examples/gpt.py --devices 2
torchrun --standalone --nproc-per-node 2 examples/train.py --context results/gpt
"""

import argparse

import gpt
import torch

import autopar

parser = argparse.ArgumentParser()
parser.add_argument("--context", help="default: $AUTOPAR_DIST_CONTEXT, else search at launch")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--checkpoint", help="a folder to save to, and to resume from")
args = parser.parse_args()

torch.manual_seed(0)
with autopar.lazy_init():
    model = gpt.build_model()
optimizer = gpt.build_optimizer(model)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=10)
engine = autopar.Engine(model, gpt.compute_loss, optimizer, args.context, max_grad_norm=1.0)
loader = engine.dataloader(gpt.build_dataset(), gpt.BATCH, shuffle=True)
if args.checkpoint and autopar.has_checkpoint(args.checkpoint):
    engine.load(args.checkpoint, scheduler=scheduler)

while engine.steps < args.steps:
    for batch in loader:
        loss = engine.step(batch)
        scheduler.step()
        if engine.rank == 0:
            print(f"step {engine.steps}: loss {loss:.4f}, gradient norm {engine.grad_norm:.3f}")
        if args.checkpoint and (engine.steps % 10 == 0 or engine.steps == args.steps):
            engine.save(args.checkpoint, scheduler=scheduler)
        if engine.steps == args.steps:
            break
