"""A prepared script, a stream and a save in the background, on GPU ranks."""

import pytest
import tiny_gpt
import torch
from exactness import assert_tensors_match, built

import autopar
from autopar.runtime.ranks.launch import run_ranks
from scripts import WithLoss, planning

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def train(folder, plan):
    model, batch = built(WithLoss), tiny_gpt.example_batch()
    optimizer, losses = tiny_gpt.build_optimizer(model), []
    if plan:
        autopar.prepare(model, optimizer, **plan)
    device = "cuda" if plan else "cpu"
    for step in range(3):
        logits, loss = model(batch["ids"].to(device), batch["labels"].to(device))
        (loss / 2 if step else loss + logits.square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    state = {name: held.cpu() for name, held in model.state_dict().items()}
    if plan:
        engine = autopar.engine_of(model)
        engine.save(folder, wait=False).result()
        assert_tensors_match(autopar.load_state_dict(folder), state, 0)
        (first, *_) = engine.dataloader(tiny_gpt.build_dataset(), 4, pin_memory=True)
        assert first.rows == 4
    return losses, state


def compare(folder):
    expected = train(folder, None)
    sharded = {"mesh": {"dp": 2}, "strategy": {"sharding.stage": 3}}
    for plan in (sharded, {"mesh": {"pp": 2}, "strategy": {"gradient_merge.micro_batches": 2}}):
        with planning(False):
            losses, state = train(folder, plan)
        assert losses == pytest.approx(expected[0], rel=1e-4)
        assert_tensors_match(state, expected[1])


def test_a_prepared_script_on_gpus(tmp_path):
    run_ranks(compare, 2, tmp_path, share_gpus=True)
