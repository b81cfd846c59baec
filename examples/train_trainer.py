"""Trains a small GPT-2 with the Hugging Face Trainer.

    torchrun --nproc-per-node 2 examples/train_trainer.py even/manifest.json local

make_tokens.py shows how to prepare the data.
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

import shardtool
from shardtool.adapters.transformers import Trainer

manifest, local = sys.argv[1:]
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=4, bos_token_id=0, eos_token_id=0))

reader = shardtool.Reader(manifest, local=local, batch_size=16, batch_format="numpy")
args = TrainingArguments(
    "checkpoints", per_device_train_batch_size=16, learning_rate=1e-2, use_cpu=not torch.cuda.is_available()
)
trainer = Trainer(model=model, args=args, train_dataset=reader, eval_dataset=reader)
trainer.train()  # or resume_from_checkpoint=True
trainer.accelerator.print(f"loss {trainer.evaluate()['eval_loss']:.4f}")
trainer.end()
