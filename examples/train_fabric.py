"""Trains with Lightning Fabric, and carries on from its checkpoint if there is one.

    python examples/train_fabric.py even/manifest.json local

make_tokens.py shows how to prepare the data.
"""

import os
import sys

import lightning
import torch
from tiny_lm import TinyLM

import shardtool

manifest, local = sys.argv[1:]
model = TinyLM()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
fabric = lightning.Fabric(devices=2, strategy="ddp")
fabric.launch()
model, optimizer = fabric.setup(model, optimizer)

reader = shardtool.Reader(manifest, local=local, batch_size=16, batch_format="numpy")
loader = fabric.setup_dataloaders(shardtool.Loader(reader))
state = {"model": model, "optimizer": optimizer, "data": loader}
if os.path.exists("checkpoint.pt"):
    fabric.load("checkpoint.pt", state)

for epoch in range(reader.epoch, 3):
    loader.set_epoch(epoch)
    for step, batch in enumerate(loader, 1):
        loss = model(batch["input_ids"]).mean()
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            fabric.save("checkpoint.pt", state)
            fabric.print(f"epoch {epoch}: loss {loss.item():.4f}")

# A model that outlives the process group keeps gloo's threads, which can then hang or abort the program as it ends.
del model, state
torch.distributed.destroy_process_group()
