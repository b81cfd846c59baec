"""Fits a bigram model with NumPy alone, as a JAX or TensorFlow loop would read its data.

    python examples/no_torch.py even/manifest.json local

make_tokens.py shows how to prepare the data.
"""

import sys

import numpy as np

import shardtool

manifest, local = sys.argv[1:]
# One process reads the whole node. Under a launcher, leave out the last argument.
reader = shardtool.Reader(manifest, local=local, batch_size=32, batch_format="numpy", ranks_per_node=1)
logits = np.zeros((64, 64))

for epoch in range(3):
    reader.set_epoch(epoch)
    for batch in reader:
        tokens = batch["input_ids"]
        inputs, targets = tokens[:, :-1].ravel(), tokens[:, 1:].ravel()
        probabilities = np.exp(logits[inputs])
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        loss = -np.log(probabilities[np.arange(len(targets)), targets]).mean()
        np.subtract.at(logits, inputs, 0.1 * (probabilities - np.eye(64)[targets]))
    print(f"epoch {epoch}: loss {loss:.4f}")
