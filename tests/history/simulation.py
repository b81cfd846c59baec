"""A run whose manifests exist only in memory, so that thousands of changes take seconds."""

from collections import Counter

import numpy as np

import shardtool
from shardtool.documents import codec
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.index import Index
from shardtool.documents.manifest import Manifest, dataset_starts
from shardtool.documents.state import BatchGeometry
from shardtool.reader.cursor import Cursor, Step
from shardtool.schedule.orders import order_of, rest_of_epoch
from shardtool.schedule.places import Place
from shardtool.schedule.states import layout_of
from shardtool.schedule.steps import Schedule

SHARD_BYTES = 100_000


def write_index(folder, number, rows):
    """Of a dataset whose shards are hollow. `plan` looks only at their sizes."""
    shards = [
        Shard(
            path=f"shards/{n}.tar",
            bytes=SHARD_BYTES,
            rows=count,
            hash=f"{number:016x}{n:016x}",
            staged_bytes=SHARD_BYTES,
        )
        for n, count in enumerate(rows)
    ]
    index = Index(samples=sum(rows), dataset=Dataset(root=".", format="tar", arrangement="shuffled", shards=shards))
    path = folder / f"data-{number}" / "index.json"
    (path.parent / "shards").mkdir(parents=True)
    for shard in shards:
        with open(path.parent / shard.path, "wb") as file:
            file.truncate(shard.bytes)
    path.write_bytes(codec.encode(index))
    return path.parent


class Simulation:
    """It steps every rank's schedule with one cursor, as each Reader does with its own."""

    def __init__(self, folder, shuffle, *datasets, **options):
        self.path, self.shuffle = folder / "manifest.json", shuffle
        self.planned = shardtool.plan(*datasets, output=self.path, **options)
        self._open()

    def _open(self):
        self.manifest = codec.decode(self.path.read_bytes(), Manifest, "manifest.json")
        self.starts = dataset_starts(self.manifest)
        self.cursor = Cursor(self.manifest, "manifest.json", self.shuffle)

    @property
    def state(self):
        return self.cursor.state.to_dict()

    def change(self, **options):
        state = self.state
        self.planned = shardtool.plan(previous=self.path, output=self.path, resume=state, **options)
        self._open()
        self.cursor.load(state)

    def schedules(self, batch_size, is_rest):
        manifest = self.manifest
        order = rest_of_epoch(manifest) if is_rest else order_of(manifest, self.shuffle)
        places = [(node, rank, each.ranks) for node, each in enumerate(manifest.nodes) for rank in range(each.ranks)]
        return [
            Schedule(manifest, order, Place(*place, len(places), rank), batch_size, "mask")
            for rank, place in enumerate(places)
        ]

    def train(self, batch_size, part):
        """That part of the rest of the epoch, or of the next if it is over. Gives each partition's new samples."""
        cursor = self.cursor
        schedules = self.schedules(batch_size, cursor.step.carried)
        step = cursor.step if schedules[0].steps(cursor.step.consumed) else Step(cursor.step.epoch + 1, 0)
        schedules = self.schedules(batch_size, step.carried)
        (left,) = {schedule.steps(step.consumed) for schedule in schedules}  # No hang
        count, size = round(part * left), schedules[0].global_batch_size
        pace = BatchGeometry(batch_size, size, layout_of(self.manifest))
        cursor.advance(cursor.begin(step), step._replace(consumed=step.consumed + count * size), pace, count == left)
        drawn = []
        for draws in (schedule.draws(step.epoch, step.consumed, count) for schedule in schedules if count):
            drawn += zip(*(each[~draws.padding].tolist() for each in draws[::-1] if each.dtype != bool), strict=True)
        by_partition = {}
        for _, partition, sample in sorted(drawn):
            by_partition.setdefault(partition, []).append(sample)
        return by_partition

    def dataset_of(self, sample):
        return int(np.searchsorted(self.starts, sample, side="right")) - 1

    def held(self, partition, dataset):
        ranges = self.manifest.partitions[partition]
        return [int(self.starts[d]) + n for d, start, stop in ranges if d == dataset for n in range(start, stop)]

    def shards_of(self, samples):
        rows = [shard.rows for dataset in self.manifest.datasets for shard in dataset.shards]
        return (np.searchsorted(np.cumsum(rows), samples, side="right")).tolist()

    def by_dataset(self, samples):
        return Counter(map(self.dataset_of, samples))
