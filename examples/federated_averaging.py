"""Federated averaging over clients whose labels are skewed, as in a Dirichlet partition.

    python examples/federated_averaging.py

Each client is a rank. They run in one process here, and each could as well stage and read on a machine of its own.
"""

import tempfile
from pathlib import Path

import numpy as np

import shardtool

CLIENTS, CLASSES, FEATURES, ROUNDS = 5, 6, 8, 8


def samples():
    random = np.random.default_rng(0)
    centres = random.normal(size=(CLASSES, FEATURES))
    for label in random.integers(CLASSES, size=6000).tolist():
        yield {"x": (centres[label] + random.normal(0, 0.7, FEATURES)).astype(np.float32), "label": label}


def readers(manifest, folder):
    """With "keep", a small client takes fewer steps, and repeats no sample to keep up with the others."""
    for client in range(CLIENTS):
        shardtool.stage(manifest, to=folder, node=client)
        options = {"batch_size": 32, "batch_format": "numpy", "remainder": "keep"}
        yield shardtool.Reader(manifest, local=folder, rank=client, world_size=CLIENTS, **options)


def train(weights, reader):
    """One epoch of softmax regression. Returns the new weights, and how many samples they have seen."""
    count = 0
    for batch in reader:
        scores = np.exp(batch["x"] @ weights)
        errors = scores / scores.sum(axis=1, keepdims=True) - np.eye(CLASSES)[batch["label"]]
        weights, count = weights - 0.1 * batch["x"].T @ errors / len(errors), count + len(errors)
    return weights, count


def accuracy(weights, clients):
    return np.concatenate([(b["x"] @ weights).argmax(axis=1) == b["label"] for each in clients for b in each]).mean()


def main(folder):
    steps = {"split": {"train": 0.8, "test": 0.2}, "rank_by": "label", "dirichlet": 0.2}
    splits = shardtool.reshard(samples(), folder / "ready", nodes=CLIENTS, **steps).splits
    training, testing = (list(readers(splits[name].manifest, folder / "local")) for name in ("train", "test"))
    for number, client in enumerate(training):
        labels = np.concatenate([batch["label"] for batch in client])
        print(f"client {number}'s labels:", *np.bincount(labels, minlength=CLASSES))

    weights = np.zeros((FEATURES, CLASSES))
    print(f"client 0 alone: {accuracy(train(weights, training[0])[0], testing):.3f}")
    for _ in range(ROUNDS):
        updates, counts = zip(*(train(weights, client) for client in training), strict=True)
        weights = np.average(updates, axis=0, weights=counts)
    print(f"averaged: {accuracy(weights, testing):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
