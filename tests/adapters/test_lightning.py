"""A LightningModule on two ranks matches one device, and resumes under another plan."""

import os
import warnings

import pytest
import tiny_gpt
import torch
import torch.distributed as dist
import torch.nn.functional as F
from exactness import assert_tensors_match, built
from torch.utils.data import DataLoader

import autopar
from autopar.runtime.ranks.launch import run_ranks
from scripts import planning

MICRO = "gradient_merge.micro_batches"


def build():
    import lightning
    from torchmetrics import SumMetric
    from torchmetrics.classification import MulticlassAccuracy

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = tiny_gpt.TinyGPT()
            self.accuracy = MulticlassAccuracy(tiny_gpt.VOCABULARY, ignore_index=-100)
            self.ids = SumMetric()
            self.example_input_array, self.losses = tiny_gpt.example_batch()["ids"], []

        def forward(self, ids):
            return self.net(ids)

        def training_step(self, batch, batch_idx):
            loss = tiny_gpt.compute_loss(self.net, batch)
            self.log("loss", loss, on_epoch=True, sync_dist=True)
            return loss

        def validation_step(self, batch, batch_idx):
            logits, labels = self.net(batch["ids"]).flatten(0, 1), batch["labels"].flatten()
            accuracy = self.accuracy(logits, labels)
            self.losses.append(F.cross_entropy(logits, labels))
            self.log("labels", (labels >= 0).sum().float(), reduce_fx="sum", sync_dist=True)
            self.log("accuracy", self.accuracy)
            self.log_dict({"held_out": F.cross_entropy(logits, labels)}, sync_dist=True)
            return {"accuracy": accuracy}

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            assert torch.is_tensor(outputs["accuracy"])
            self.ids.update(batch["ids"].sum() + outputs["accuracy"])
            self.log("ids", self.ids)
            self.log("rows", float(len(batch["ids"])), reduce_fx="sum", sync_dist=True)

        def on_validation_epoch_end(self):
            self.log("worst", torch.stack(self.losses).max())
            total = SumMetric()
            total.update(torch.stack(self.losses))
            self.log("total", total.compute())
            self.losses.clear()

        def on_save_checkpoint(self, checkpoint):
            assert "net.gain" in checkpoint["state_dict"]

        def predict_step(self, batch, batch_idx):
            return self.net(batch["ids"])

        def configure_optimizers(self):
            optimizer = tiny_gpt.build_optimizer(self)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    return Model()


def build_with_a_hook_that_differs_by_rank():
    model = build()
    model.on_train_batch_start = lambda batch, _: batch["ids"][0].fill_(dist.get_rank()).tolist()
    return model


def build_with_a_step_that_fetches():
    model = build()
    type(model).training_step = lambda self, dataloader_iter: next(dataloader_iter)
    return model


def fit(folder, epochs, plan=None, resume=None, model=build):
    import lightning

    ranks, model = 1 if plan is None else dist.get_world_size(), built(model)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=ranks, max_epochs=epochs, accumulate_grad_batches=2,
        strategy="auto" if plan is None else autopar.LightningStrategy(**plan),
        gradient_clip_val=0.5, default_root_dir=folder, logger=False, enable_progress_bar=False,
        enable_checkpointing=False, use_distributed_sampler=False,
    )  # fmt: skip
    rows = tiny_gpt.build_dataset(16)[dist.get_rank() :: ranks]
    loader = DataLoader(rows, 4 // ranks)
    trainer.fit(model, loader, loader, ckpt_path=resume)
    trainer.save_checkpoint(folder / f"{epochs}.ckpt")
    metrics = {key: float(value) for key, value in trainer.callback_metrics.items()}
    return metrics, model.state_dict(), torch.cat(trainer.predict(model, loader))


def on_ranks(folder, plans, expected):
    os.environ["TORCHELASTIC_RUN_ID"] = "started"  # So that Lightning starts no ranks itself.
    os.environ.setdefault("GROUP_RANK", "0")
    with warnings.catch_warnings(action="ignore"):
        with planning(False):
            fit(folder, 1, plans[0])
        for plan in plans[1:]:
            with planning(searches=not plan):
                metrics, weights, predicted = fit(folder, 2, plan, folder / "1.ckpt")
            assert metrics == pytest.approx(expected[0], rel=1e-4)
            assert_tensors_match(weights, expected[1])
            assert_tensors_match({"": predicted}, {"": expected[2][dist.get_rank() :: 2]})
        with planning(False), pytest.raises(autopar.AutoparError, match="batch"):
            fit(folder / "odd", 1, plans[0], model=build_with_a_hook_that_differs_by_rank)
        with pytest.raises(autopar.AutoparError, match="takes dataloader_iter"):
            fit(folder / "fetching", 1, plans[0], model=build_with_a_step_that_fetches)


@pytest.mark.parametrize(
    "others", [[], pytest.param([{"mesh": {"tp": 2}}, {}], marks=pytest.mark.slow)]
)
def test_lightning_matches_one_device_and_resumes(tmp_path, others):
    pytest.importorskip("lightning")
    (expected,) = run_ranks(fit, 1, tmp_path / "alone", 2)
    sharded = {"mesh": {"dp": 2}, "strategy": {"sharding.stage": 3}}
    plans = [{"mesh": {"pp": 2}, "strategy": {MICRO: 2}}, sharded, *others]
    run_ranks(on_ranks, 2, tmp_path, plans, expected)
