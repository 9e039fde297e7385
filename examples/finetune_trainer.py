"""Fine-tunes pretrained GPT-2 with transformers' Trainer. It needs the `hf` extra.

    torchrun --standalone --nproc-per-node 2 examples/finetune_trainer.py

$GPT2_MODEL names another model, such as distilbert/distilgpt2.
"""

import torch
from finetune_gpt2 import build_dataset, build_model
from transformers import Trainer, TrainingArguments

import autopar

arguments = TrainingArguments(
    "gpt2-trainer",
    per_device_train_batch_size=2,
    max_steps=6,
    learning_rate=1e-4,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(build_model(), arguments, train_dataset=build_dataset())
trainer = autopar.attach(trainer)  # The one added line.
trainer.train()
trainer.save_model()
