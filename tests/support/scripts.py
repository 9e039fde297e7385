"""Training scripts for one device. `prepare` is the one line that each gains."""

import contextlib
import copy
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from cpu_profile import cpu_cluster
from tiny_gpt import TinyGPT, build_dataset, build_optimizer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autopar


def plain(*given):
    return given


@contextlib.contextmanager
def planning(searches):
    """A search for a stored profile, or else textbook dist attrs on the given mesh."""
    profile = cpu_cluster(dist.get_world_size())
    with (
        mock.patch.object(autopar.Engine, "_searches", searches),
        mock.patch("autopar.costmodel.profiles.load_cluster", lambda *_: profile),
    ):
        yield


class WithLoss(TinyGPT):
    def forward(self, ids, targets=None):
        logits = super().forward(ids)
        if targets is None:
            return logits[:, [-1], :], None
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))


def language_model(prepare):
    """It evaluates first, accumulates, scales, clips, and sets the learning rate by hand."""
    torch.manual_seed(1337)
    rows = build_dataset()

    def get_batch():
        chosen = [rows[at] for at in torch.randint(len(rows), (6,))]
        return [torch.stack([row[key] for row in chosen]) for key in ("ids", "labels")]

    model = WithLoss()
    optimizer, scaler, losses = build_optimizer(model), torch.amp.GradScaler("cpu"), []
    model, optimizer = prepare(model, optimizer)
    x, y = get_batch()
    for step in range(3):
        optimizer.param_groups[0]["lr"] = 0.01 * (step + 1)
        if step % 2 == 0:
            model.eval()
            with torch.no_grad():
                losses.append(model(*get_batch())[1].item())
            model.train()
        for _ in range(2):
            _logits, loss = model(x, y)
            loss = loss / 2
            x, y = get_batch()
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        losses.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
        losses.append(loss.item() * 2)
    return losses, model.state_dict()


def image_classifier(prepare):
    """Batch norm, a loss and an accuracy outside the model, and a shuffling loader."""
    torch.manual_seed(0)
    stages = [
        nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        for inputs in (3, 8, 8)
    ]
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    data = TensorDataset(torch.randn(14, 3, 6, 6), torch.randint(5, (14,)))
    criterion, losses = nn.CrossEntropyLoss(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    model, optimizer, loader = prepare(model, optimizer, DataLoader(data, 8, shuffle=True))
    for _ in range(2):
        model.train()
        for images, target in loader:
            output = model(images)
            loss = criterion(output, target)
            hits = output.topk(2, 1).indices.eq(target[:, None]).sum()
            losses += [loss.item(), hits.item()]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            losses.append(criterion(model(data.tensors[0]), data.tensors[1]).item())
        scheduler.step()
    moments = optimizer.state_dict()["state"]
    return losses, model.state_dict() | {f"{k}": v["momentum_buffer"] for k, v in moments.items()}


def diffusion(prepare):
    """Noise and timesteps are drawn in the loop, and diffusers' EMAModel follows the weights."""
    from diffusers import DDPMScheduler, UNet2DModel
    from diffusers.training_utils import EMAModel

    torch.manual_seed(0)
    model = UNet2DModel(
        sample_size=8, in_channels=1, out_channels=1, layers_per_block=1, norm_num_groups=2,
        block_out_channels=(8, 8), down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2, add_attention=False,
    )  # fmt: skip
    ema, noising, losses = EMAModel(model.parameters(), 0.9), DDPMScheduler(20), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4)
    model, optimizer = prepare(model, optimizer)
    for clean in torch.randn(3, 4, 1, 8, 8):
        noise, times = torch.randn_like(clean), torch.randint(20, (4,))
        loss = F.mse_loss(model(noising.add_noise(clean, noise, times), times).sample, noise)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ema.step(model.parameters())
        losses.append(loss.detach().item())
    trained = copy.deepcopy(model.state_dict())
    ema.store(model.parameters())
    ema.copy_to(model.parameters())
    with torch.no_grad():
        losses.append(model(clean, times).sample.square().mean().item())
    averaged = {f"average {name}": value.clone() for name, value in model.state_dict().items()}
    ema.restore(model.parameters())
    assert all(torch.equal(value, trained[name]) for name, value in model.state_dict().items())
    return losses, trained | averaged
