"""Trains a small attention model on packs with JAX, in one run whose mix changes. It needs no torch.

python examples/train_jax.py
"""

import os
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import shardtool

VOCABULARY, WIDTH, PACK = 32, 32, 64


def prepare():
    """Each dataset counts up from a random start, in a stride of its own."""
    random = np.random.default_rng(0)
    for name, stride in ("web", 1), ("math", 3):
        lengths = random.integers(4, 24, 1000)
        rows = ({"input_ids": ((random.integers(99) + stride * np.arange(n)) % VOCABULARY).tolist()} for n in lengths)
        shardtool.reshard(rows, name, world_size=1, pack=PACK)
    phases = ["0:web=1", "75%:web=0.5,math=0.5"]
    shardtool.plan("web", "math", output="run.json", world_size=1, tokens="60k", phase=phases, max_passes="math=1")
    shardtool.stage("run.json", to="local")


def loss_of(weights, batch):
    states = weights["tokens"][batch["input_ids"]] + weights["positions"][batch["position_ids"]]
    segments, labels = batch["segment_ids"], batch["labels"]
    is_seen = jnp.tril(segments[:, :, None] == segments[:, None, :])  # No document sees another.
    scores = states @ weights["keys"] @ states.mT / WIDTH**0.5
    states += jax.nn.softmax(scores, where=is_seen) @ states @ weights["values"]
    losses = -jnp.take_along_axis(jax.nn.log_softmax(states @ weights["head"]), labels.clip(0)[..., None], -1)
    return losses[..., 0].mean(where=labels >= 0)


@jax.jit
def step(weights, batch):
    print("compiling for", batch["input_ids"].shape)
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    return jax.tree.map(lambda weight, gradient: weight - gradient, weights, gradients), loss


def main():
    prepare()
    # With "mask" the last batch has the same shape as the others, and its padding has no labels.
    place = {"rank": jax.process_index(), "world_size": jax.process_count()}
    reader = shardtool.Reader("run.json", local="local", batch_size=8, batch_format="numpy", remainder="mask", **place)
    rows = {"tokens": VOCABULARY, "positions": PACK, "keys": WIDTH, "values": WIDTH}
    shapes = {**{name: (count, WIDTH) for name, count in rows.items()}, "head": (WIDTH, VOCABULARY)}
    random = np.random.default_rng(0)
    weights = {name: jnp.array(random.normal(0, 0.1, shape)) for name, shape in shapes.items()}
    for number, batch in enumerate(reader):
        weights, loss = step(weights, shardtool.packed_arrays(batch, shift=True))
        if number % 20 == 0:
            print(f"step {number} of {len(reader)}: loss {loss:.3f}")
    print({name: count for name, count in reader.stats().items() if name.startswith("tokens")})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
