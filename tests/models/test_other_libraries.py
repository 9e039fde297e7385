"""Models and losses of other libraries that read their batch, or keep state, in Python."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from exactness import assert_matches_one_process, built, hand_plan

from autopar.errors import CaptureError
from autopar.frontend.capture import capture
from autopar.runtime.ranks.launch import run_ranks

PLANS = [("dp=2", {"sharding.stage": 3}), ("tp=2", {}), ("pp=2", {})]
IMAGE, START = 60, 61


def qwen():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 4}
    vision |= {
        "out_hidden_size": 32,
        "patch_size": 2,
        "window_size": 8,
        "fullatt_block_indexes": [1],
    }
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | {"bos_token_id": 0, "eos_token_id": 1},
        vision_config=vision,
        image_token_id=IMAGE,
        vision_start_token_id=START,
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def pictures(seed, *sizes):
    chance = torch.Generator().manual_seed(seed)
    ids = torch.randint(2, IMAGE, (len(sizes), 20), generator=chance)
    for row, (height, width) in zip(ids, sizes):
        row[1], row[2 : 2 + height * width // 4] = START, IMAGE
    mask = (torch.arange(20) < torch.arange(20, 20 - len(sizes), -1)[:, None]).long()
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "mm_token_type_ids": (ids == IMAGE).int(),
        "labels": ids.masked_fill((ids == IMAGE) | (mask == 0), -100),
        "pixel_values": torch.randn(sum(h * w for h, w in sizes), 24, generator=chance),
        "image_grid_thw": torch.tensor([[1, *size] for size in sizes]),
    }


def sees_pictures(plans):
    first, other = [(4, 4), (2, 6), (6, 8)], [(8, 4), (2, 2), (4, 6)]
    batches = [pictures(0, *first), pictures(1, *other), pictures(2, *first)]
    for plan in plans:
        engine = assert_matches_one_process(
            qwen, batches, hand_plan(built(qwen), batches[0], *plan)
        )
        assert engine.programs["train"].captures == 2


def unet():
    from diffusers import UNet2DModel

    return UNet2DModel(
        sample_size=8,
        layers_per_block=1,
        block_out_channels=(8, 16),
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )


def denoises(plans):
    from diffusers import DDPMScheduler

    scheduler = DDPMScheduler()
    table = scheduler.alphas_cumprod

    def loss(model, batch):
        images, noise, times = batch
        return F.mse_loss(model(scheduler.add_noise(images, noise, times), times).sample, noise)

    torch.manual_seed(0)
    batches = [(*torch.randn(2, 4, 3, 8, 8), torch.randint(1000, (4,))) for _ in range(2)]
    for plan in plans:
        context = hand_plan(built(unet), batches[0], *plan, loss)
        engine = assert_matches_one_process(unet, batches, context, loss)
        assert scheduler.alphas_cumprod is table and engine.programs["train"].captures == 1


@pytest.mark.slow
@pytest.mark.parametrize("plans", [PLANS[:1], PLANS[1:]])
class TestExact:
    def test_qwen_with_images_of_different_sizes(self, plans):
        run_ranks(sees_pictures, 2, plans)

    def test_a_unet_with_add_noise_in_its_loss(self, plans):
        pytest.importorskip("diffusers")
        run_ranks(denoises, 2, plans)


@pytest.mark.slow
def test_trls_loss_is_refused_for_what_it_really_does(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2))
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_dict({"text": ["one two three", "four five"]}),
        processing_class=tokenizer,
    )
    batch = dict(trainer.data_collator(list(trainer.train_dataset)))
    with pytest.raises(CaptureError, match=r"depends on the weights(.|\n)*_metrics"):
        capture(model.train(), trainer.compute_loss, batch)
