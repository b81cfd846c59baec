"""Trains a bigram model with Ray Train. Ray picks the machines, so each worker stages its node's share first.

    python examples/train_ray.py "$PWD/even/manifest.json" "$PWD/local"

make_tokens.py shows how to prepare the data.
"""

import sys

import ray.train
import ray.train.torch
import torch

import shardtool


def train(config):
    shardtool.stage(config["manifest"], to=config["local"])
    reader = shardtool.Reader(config["manifest"], local=config["local"], batch_size=16, batch_format="numpy")
    loader = shardtool.Loader(reader)  # not through prepare_data_loader
    model = ray.train.torch.prepare_model(torch.nn.Embedding(64, 64))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for epoch in range(3):
        loader.set_epoch(epoch)
        for batch in loader:
            tokens = batch["input_ids"].to(ray.train.torch.get_device())
            loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.4f}")


manifest, local = sys.argv[1:]
ray.train.torch.TorchTrainer(
    train,
    train_loop_config={"manifest": manifest, "local": local},
    scaling_config=ray.train.ScalingConfig(num_workers=2),
).fit()
