"""Mix a large dataset with a small one in fixed proportions, and then change the proportions for free.

python examples/weighted_mix.py
"""

import tempfile
from pathlib import Path

import shardtool

NAMES = ["web", "books"]  # in the order given to `plan`, which `__dataset__` counts in
EPOCHS, BATCH_SIZE = 2, 20


def write_datasets(folder):
    """They may differ in format."""
    web = ({"text": f"page {n}"} for n in range(900))
    books = ({"text": f"chapter {n}"} for n in range(100))
    return [
        shardtool.reshard(web, folder / "web", world_size=1, shards=4, format="jsonl").dataset,
        shardtool.reshard(books, folder / "books", world_size=1, format="parquet").dataset,
    ]


def read_mix(datasets, weights, folder):
    manifest = shardtool.plan(
        *datasets, output=folder / f"mix-{weights[0]}.json", world_size=1, weights=weights
    ).manifest
    staged = shardtool.stage(manifest, to=folder / "local")
    print(f"weights {weights}: fetched {staged.fetched_bytes} bytes")

    reader = shardtool.Reader(manifest, local=folder / "local", batch_size=BATCH_SIZE)
    seen = [set() for _ in NAMES]
    for epoch in range(EPOCHS):
        reader.set_epoch(epoch)
        drawn = [0 for _ in NAMES]
        for batch in reader:
            for sample in batch:
                drawn[sample["__dataset__"]] += 1
                seen[sample["__dataset__"]].add(sample["text"])
        for name, count, texts in zip(NAMES, drawn, seen, strict=True):
            print(f"  epoch {epoch}, {name}: {count} drawn, {len(texts)} different so far")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        datasets = write_datasets(Path(name))
        for weights in [0.7, 0.3], [0.25, 0.75]:
            read_mix(datasets, weights, Path(name))
