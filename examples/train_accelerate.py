"""Trains with accelerate, and carries on from its checkpoint if there is one.

    torchrun --nproc-per-node 2 examples/train_accelerate.py even/manifest.json local

make_tokens.py shows how to prepare the data.
"""

import os
import sys

import torch
from accelerate import Accelerator
from tiny_lm import TinyLM

import shardtool

manifest, local = sys.argv[1:]
model = TinyLM()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
accelerator = Accelerator(cpu=not torch.cuda.is_available())
model, optimizer = accelerator.prepare(model, optimizer)

loader = shardtool.Loader(shardtool.Reader(manifest, local=local, batch_size=16, batch_format="numpy"))
accelerator.register_for_checkpointing(loader)
if os.path.isdir("checkpoint"):
    accelerator.load_state("checkpoint")

for epoch in range(loader.epoch, 3):
    loader.set_epoch(epoch)
    for step, batch in enumerate(loader, 1):
        loss = model(batch["input_ids"].to(accelerator.device)).mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            accelerator.save_state("checkpoint")
            accelerator.print(f"epoch {epoch}: loss {loss.item():.4f}")

# A model that outlives the process group keeps gloo's threads, which can then hang or abort the program as it ends.
del model
accelerator.free_memory()
accelerator.end_training()
