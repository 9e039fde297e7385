"""Trainers on ranks match their run on one device, and resume under another plan."""

import functools
import os
import warnings

import pytest
import small_models
import torch
import torch.distributed as dist
from exactness import assert_tensors_match, built

import autopar
from autopar.runtime.ranks.launch import run_ranks
from scripts import planning

pytest.importorskip("accelerate")
ROWS, STEPS = 4, 4  # The first is of a global batch.
MICRO = "gradient_merge.micro_batches"
SHARDED = {"mesh": {"dp": 2}, "strategy": {"sharding.stage": 3}}
TENSOR, PIPELINE = {"mesh": {"tp": 2}}, {"mesh": {"pp": 2}, "strategy": {MICRO: 2}}


def sentences(count, seed=0):
    chance = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, 10, (count,), generator=chance)
    ids = (torch.randint(3, small_models.VOCABULARY, (n,), generator=chance) for n in lengths)
    return [row.tolist() for row in ids]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(small_models.VOCABULARY)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def text(ids):
    return "".join(f"w{n} " for n in ids)


def settings(folder, ranks):
    return dict(
        output_dir=folder, use_cpu=True, bf16=False, max_steps=STEPS, learning_rate=3e-3,
        per_device_train_batch_size=ROWS // ranks, per_device_eval_batch_size=ROWS // ranks,
        gradient_accumulation_steps=2, logging_steps=1, save_steps=2, eval_strategy="steps",
        eval_steps=STEPS, report_to=[], disable_tqdm=True, weight_decay=0.1, adam_epsilon=1e-5,
    )  # fmt: skip


def plain_trainer(folder, ranks):
    from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

    def accuracy(made):
        return {"accuracy": (made.predictions.argmax(-1)[:, :-1] == made.label_ids[:, 1:]).mean()}

    class WithOwnLoader(Trainer):
        def get_train_dataloader(self):
            rows = torch.utils.data.DataLoader(
                self.train_dataset, ROWS // ranks, True, collate_fn=collate
            )
            return self.accelerator.prepare(rows)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows[22:])

    rows = [{"input_ids": ids} for ids in sentences(28)]
    held_out = {"rows": rows[22:], "stream": Stream()}  # Each ends with a short batch.
    collate = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    arguments = TrainingArguments(**settings(folder, ranks))
    model = built(small_models.llama)
    return WithOwnLoader(model, arguments, collate, rows[:22], held_out, compute_metrics=accuracy)


def sft_trainer(folder, ranks, **changes):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows = Dataset.from_dict({"text": [*map(text, sentences(24))]})
    arguments = SFTConfig(**settings(folder, ranks), **changes)
    model, held_out = built(small_models.llama), rows.select(range(6))
    return SFTTrainer(model, arguments, None, rows, held_out, tokenizer())


def dpo_trainer(folder, ranks):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    columns = enumerate(("prompt", "chosen", "rejected"))
    rows = Dataset.from_dict({key: [*map(text, sentences(24, seed))] for seed, key in columns})
    lora = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    return DPOTrainer(
        built(small_models.llama), args=DPOConfig(**settings(folder, ranks)), train_dataset=rows,
        eval_dataset=rows.select(range(6)), processing_class=tokenizer(), peft_config=lora,
    )  # fmt: skip


def logged(trainer):
    timed = ("runtime", "per_second", "preparation_time", "train_loss", "total_flos")
    return {
        (entry["step"], key): value
        for entry in trainer.state.log_history
        for key, value in entry.items()
        # At DPO's first step all rewards are zero, so rounding decides which is the larger.
        if not key.endswith(timed) and (entry["step"], key) != (1, "rewards/accuracies")
    }


def alone(build, folder):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    trainer = build(folder, 1)
    trainer.train()
    return logged(trainer), trainer.model.state_dict(), trainer.state.total_flos


def on_ranks(build, folder, plans, expected):
    """The first plan trains from the start, and the others from its checkpoint."""
    for at, plan in enumerate(plans):
        trainer = build(folder / str(at), dist.get_world_size())
        with planning(searches=not plan), warnings.catch_warnings(action="ignore"):
            autopar.attach(trainer, **plan).train(
                str(folder / "0" / "checkpoint-2") if at else None
            )
        ours, theirs = logged(trainer), expected[0]
        if at:  # TRL counts tokens from where it resumes.
            ours, theirs = (
                {k: v for k, v in x.items() if "num_tokens" not in k[1]} for x in (ours, theirs)
            )
        assert ours.keys() == theirs.keys()
        wrong = {
            k: (v, theirs[k]) for k, v in ours.items() if v != pytest.approx(theirs[k], 1e-4, 1e-6)
        }
        assert not wrong, (plan, wrong)
        assert trainer.state.total_flos == pytest.approx(expected[2])
        assert_tensors_match(trainer.model.state_dict(), expected[1], what=str(plan))
    trainer.save_model(folder / "final")
    base = built(small_models.llama)
    if hasattr(trainer.model, "peft_config"):
        loaded = type(trainer.model).from_pretrained(base, folder / "final")
    else:
        loaded = base.from_pretrained(folder / "final")
    assert_tensors_match(loaded.state_dict(), expected[1])


PADDING_FREE = functools.partial(sft_trainer, padding_free=True, max_length=None)
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("build", "plans"),
    [
        pytest.param(plain_trainer, [PIPELINE, SHARDED], id="Trainer"),
        pytest.param(plain_trainer, [TENSOR, {}], id="Trainer searched", marks=SLOW),
        pytest.param(
            plain_trainer,
            [PIPELINE | {"mesh": {"tp": 2, "pp": 2}}, {"mesh": {"dp": 4}}],
            id="4 ranks",
            marks=SLOW,
        ),
        pytest.param(sft_trainer, [SHARDED, TENSOR, PIPELINE, {}], id="SFT", marks=SLOW),
        pytest.param(PADDING_FREE, [TENSOR, SHARDED, PIPELINE, {}], id="padding-free", marks=SLOW),
        pytest.param(dpo_trainer, [SHARDED, TENSOR], id="DPO", marks=SLOW),
        pytest.param(dpo_trainer, [PIPELINE, {}], id="DPO searched", marks=SLOW),
    ],
)
def test_a_trainer_matches_one_device_and_resumes(build, plans, tmp_path):
    if build is not plain_trainer:
        pytest.importorskip("trl")
    (expected,) = run_ranks(alone, 1, build, tmp_path / "alone")
    ranks = functools.reduce(int.__mul__, plans[0]["mesh"].values())
    run_ranks(on_ranks, ranks, build, tmp_path, plans, expected)


def evaluated(folder):
    """The batch's first tensor does not tell its rows."""
    from transformers import Trainer, TrainingArguments, default_data_collator

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows)

    class Model(torch.nn.Linear):
        def forward(self, gain, x, labels):
            logits = super().forward(x * gain)
            return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

    ranks, found = dist.get_world_size(), []
    rows = [{"x": torch.arange(4.0).cos() * row, "labels": row % 3} for row in range(11)]
    undispatched = {"accelerator_config": {"dispatch_batches": False}}
    for data, options in ((rows, {"dataloader_drop_last": True}), (Stream(), undispatched)):
        trainer = Trainer(
            built(lambda: Model(4, 3)),
            TrainingArguments(**settings(folder, ranks) | {"eval_strategy": "no"}, **options),
            lambda some: {"gain": torch.ones(1), **default_data_collator(some)},
            compute_metrics=lambda made: {"rows": len(made.label_ids)},
        )
        scores = (autopar.attach(trainer, mesh={"dp": 2}) if ranks > 1 else trainer).evaluate(data)
        found += [scores["eval_loss"], scores["eval_rows"]]
    return found


def test_an_evaluation_keeps_the_rows_that_one_device_does(tmp_path):
    (expected,) = run_ranks(evaluated, 1, tmp_path)
    assert run_ranks(evaluated, 2, tmp_path) == [pytest.approx(expected)] * 2
    assert expected[1::2] == [8, 11]
