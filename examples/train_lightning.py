"""Trains with Lightning, under its own launcher.

    python examples/train_lightning.py even/manifest.json local

make_tokens.py shows how to prepare the data.
"""

import sys

import lightning
import torch
from tiny_lm import TinyLM

import shardtool


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = TinyLM()

    def training_step(self, batch):
        loss = self.model(batch["input_ids"]).mean()
        if self.trainer.is_last_batch:
            self.print(f"epoch {self.current_epoch}: loss {loss.item():.4f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


manifest, local = sys.argv[1:]
reader = shardtool.Reader(manifest, local=local, batch_size=16, batch_format="numpy")
trainer = lightning.Trainer(devices=2, strategy="ddp", max_epochs=3)
trainer.fit(Module(), shardtool.Loader(reader))  # to resume, add ckpt_path
