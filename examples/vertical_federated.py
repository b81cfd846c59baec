"""Two parties train one model on different columns of the same customers, and exchange no column.

A bank and a shop each reshard their own files, in their own process, and hold one half of a linear model. At each
step the shop sends its half's outputs, and the bank, which has the labels, sends back the errors. No key is sent, so
this works only if the n-th row of both batches is the same customer. The second run shows what happens otherwise.

    python examples/vertical_federated.py
"""

import json
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardtool

CUSTOMERS, FEATURES = 2400, 4
SEED, BATCH_SIZE, EPOCHS, LEARNING_RATE = 7, 50, 4, 0.02


def write_data(folder):
    """The parties differ in customers, columns, format and order. The label depends mostly on the shop's columns."""
    random = np.random.default_rng(0)
    accounts, purchases = random.normal(size=(2, CUSTOMERS, FEATURES))
    labels = 0.1 * accounts.sum(axis=1) + purchases.sum(axis=1)
    bank, shop = range(CUSTOMERS - 200), random.permutation(range(200, CUSTOMERS)).tolist()
    table = {"customer": bank, "features": accounts[bank].tolist(), "label": labels[bank]}
    pq.write_table(pa.table(table), folder / "bank.parquet")
    lines = (json.dumps({"client_id": str(n), "features": purchases[n].tolist()}) for n in shop)
    (folder / "shop.jsonl").write_text("\n".join(lines))
    # In practice this list comes from a private set intersection, which shardtool does not do.
    (folder / "agreed.txt").write_text("\n".join(map(str, sorted(set(bank) & set(shop)))))


def prepare(source, key, shards, aligned):
    """What each party runs at home. They agree on the keys, the seed, the topology and the batch size."""
    home = source.with_name(f"{source.stem}-{'aligned' if aligned else 'unaligned'}")
    alignment = {"align_by": key, "only_keys": source.with_name("agreed.txt")} if aligned else {}
    made = shardtool.reshard(source, home / "even", world_size=1, shards=shards, seed=SEED, **alignment)
    shardtool.stage(made.manifest, to=home / "local")
    reader = shardtool.Reader(made.manifest, local=home / "local", batch_size=BATCH_SIZE, batch_format="numpy")
    return reader, reader.key_digest


def run_shop(folder, aligned, bank):
    reader, digest = prepare(folder / "shop.jsonl", "client_id", 5, aligned)
    bank.send(digest)
    weights = np.zeros(FEATURES)
    for epoch in range(EPOCHS):
        reader.set_epoch(epoch)
        for batch in reader:
            features = batch["features"]
            bank.send(features @ weights)
            weights -= LEARNING_RATE * features.T @ bank.recv() / len(features)


def run_bank(folder, aligned, shop):
    """Returns the mean squared error of each epoch."""
    reader, digest = prepare(folder / "bank.parquet", "customer", 2, aligned)
    if shop.recv() != digest:
        raise SystemExit("The parties hold different keys.")
    weights, losses = np.zeros(FEATURES), []
    for epoch in range(EPOCHS):
        reader.set_epoch(epoch)
        total = 0.0
        for batch in reader:
            features = batch["features"]
            errors = features @ weights + shop.recv() - batch["label"]
            shop.send(errors)
            weights -= LEARNING_RATE * features.T @ errors / len(features)
            total += np.mean(errors**2)
        losses.append(total / len(reader))
    return losses


def train(folder, aligned):
    context = multiprocessing.get_context("spawn")
    to_shop, to_bank = context.Pipe()
    shop = context.Process(target=run_shop, args=(folder, aligned, to_bank))
    shop.start()
    to_bank.close()  # so that either party notices if the other stops
    with to_shop:
        losses = run_bank(folder, aligned, to_shop)
    shop.join()
    return losses


def main():
    with tempfile.TemporaryDirectory() as name:
        write_data(Path(name))
        for label, aligned in ("aligned", True), ("unaligned", False):
            losses = train(Path(name), aligned)
            print(f"{label} loss by epoch:", *(f"{loss:.3f}" for loss in losses))


if __name__ == "__main__":
    main()
