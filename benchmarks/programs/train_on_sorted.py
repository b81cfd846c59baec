"""Train a small network on data sorted by label, in each order: train_on_sorted SAMPLES SEEDS FOLDER

It prints the final loss on held-out data for each order and seed. A seed fixes the shuffles and the first weights.
"""

import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import shardtool

CLASSES, FEATURES, CLUSTERS = 10, 32, 8
SHARDS, EPOCHS, BATCH_SIZE, HELD_OUT = 128, 3, 128, 20_000


def draw(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each class is several overlapping clusters, so no line separates them and no loss reaches zero."""
    centres = np.random.default_rng(0).normal(size=(CLASSES, CLUSTERS, FEATURES))
    random = np.random.default_rng(seed)
    labels = np.sort(random.integers(0, CLASSES, count))
    points = centres[labels, random.integers(0, CLUSTERS, count)] + random.normal(0, 1.5, (count, FEATURES))
    return points.astype(np.float32), labels


class FullShuffle:
    """Every epoch is a random permutation of all the samples, in memory."""

    def __init__(self, points: np.ndarray, labels: np.ndarray, seed: int) -> None:
        self._points, self._labels, self._random = points, labels, np.random.default_rng(seed)

    def __len__(self) -> int:
        return -(-len(self._labels) // BATCH_SIZE)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        for rows in np.array_split(self._random.permutation(len(self._labels)), len(self)):
            yield {"x": torch.from_numpy(self._points[rows]), "label": torch.from_numpy(self._labels[rows])}


def final_loss(loader: FullShuffle | shardtool.Loader, seed: int) -> float:
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(FEATURES, 128), torch.nn.ReLU(), torch.nn.Linear(128, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, EPOCHS * len(loader))
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]).backward()
            optimizer.step()
            schedule.step()
    points, labels = map(torch.from_numpy, draw(HELD_OUT, seed=2))
    return torch.nn.functional.cross_entropy(model(points), labels).item()


def losses(source: Path, folder: Path, seed: int) -> dict[str, float]:
    options = {"world_size": 1, "shards": SHARDS, "seed": seed, "jobs": 1}
    shuffled = shardtool.reshard(source, folder / "shuffled", **options).dataset
    unshuffled = shardtool.reshard(source, folder / "unshuffled", shuffle=False, **options).dataset
    measured = {}
    for data, dataset in ("", shuffled), (", never shuffled", unshuffled):
        planning = {"world_size": 1, "seed": seed, "accept": "skewed", "overwrite": True}
        whole = shardtool.plan(dataset, output=folder / "whole.json", **planning)
        shardtool.stage(whole.manifest, to=folder / "disk")
        cached = shardtool.plan(
            dataset, output=folder / "cached.json", cache=whole.nodes[0].disk_bytes // 2, **planning
        )
        for order, planned in ("without a cache", whole), ("with a cache", cached):
            reader = shardtool.Reader(
                planned.manifest, local=folder / "disk", batch_size=BATCH_SIZE, batch_format="numpy"
            )
            measured[order + data] = final_loss(shardtool.Loader(reader), seed)
    return measured


def main(samples: str, seeds: str, folder: str) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    points, labels = draw(int(samples), seed=1)
    source = Path(folder, "sorted.parquet")
    pq.write_table(
        pa.table({"x": pa.FixedSizeListArray.from_arrays(points.ravel(), FEATURES), "label": labels}), source
    )
    by_seed = [
        {
            "full shuffle": final_loss(FullShuffle(points, labels, seed), seed),
            **losses(source, Path(folder, str(seed)), seed),
        }
        for seed in range(int(seeds))
    ]
    print(json.dumps({order: [each[order] for each in by_seed] for order in by_seed[0]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
