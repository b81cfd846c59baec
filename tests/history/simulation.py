"""A run whose manifests exist only in memory, so that thousands of changes take seconds."""

import itertools
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np

import shardtool
from shardtool.documents import codec
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.index import Index
from shardtool.documents.manifest import Manifest, dataset_starts
from shardtool.documents.parts import Parts
from shardtool.reader.cursor import Cursor
from shardtool.schedule.runs import run_class
from shardtool.storage import Storage
from tests.spec.independent_reader import Order

SHARD_BYTES = 100_000


def write_index(folder, number, rows, arrangement="shuffled", shard_bytes=SHARD_BYTES):
    """Of a dataset whose shards are hollow. `plan` looks only at their sizes. With further `rows` it grows."""
    shards = [
        Shard(
            path=f"shards/{n}.tar",
            bytes=shard_bytes,
            rows=count,
            hash=f"{number:016x}{n:016x}",
            staged_bytes=shard_bytes,
        )
        for n, count in enumerate(rows)
    ]
    index = Index(samples=sum(rows), dataset=Dataset(root=".", format="tar", arrangement=arrangement, shards=shards))
    path = folder / f"data-{number}" / "index.json"
    (path.parent / "shards").mkdir(parents=True, exist_ok=True)
    for shard in shards:
        with open(path.parent / shard.path, "wb") as file:
            file.truncate(shard.bytes)
    path.write_bytes(codec.encode(index))
    return path.parent


def manifest_at(path):
    return codec.decode(Path(path).read_bytes(), Manifest, Path(path).name)


def as_released(path):
    """Gives a fresh manifest the order that earlier releases wrote."""
    manifest = manifest_at(path)
    order = "blocks-1" if manifest.cache else "feistel-1"
    Path(path).write_bytes(codec.encode(msgspec.structs.replace(manifest, order=order)))
    return path


def marked(draws):
    """The ids, with those of padding made negative."""
    return np.where(draws.padding, ~draws.ids, draws.ids).tolist()


class Simulation:
    """It steps all ranks with one cursor, as each Reader does with its own."""

    def __init__(self, folder, shuffle, *datasets, remainder="mask", **options):
        self.path, self.shuffle, self.remainder = folder / "manifest.json", shuffle, remainder
        self.log = {}  # each rank's marked samples, by epoch and step
        self.steps_of_plan = []  # those that were taken with the present manifest
        self.planned = shardtool.plan(*datasets, output=self.path, **options)
        self._open()

    @classmethod
    def of(cls, path, state=None, remainder="mask"):
        """A run of a manifest that exists."""
        self = cls.__new__(cls)
        self.path, self.shuffle, self.remainder = path, state["shuffle"] if state else True, remainder
        self.log, self.steps_of_plan = {}, []
        self._open()
        if state:
            self.cursor.load(state)
        return self

    def _open(self):
        self.manifest = manifest_at(self.path)
        self.parts = Parts(Storage(), [str(self.path)])
        self.starts = dataset_starts(self.manifest)
        self.cursor = Cursor(self.manifest, "manifest.json", self.shuffle)

    @property
    def state(self):
        return self.cursor.state.to_dict()

    def change(self, state=None, **options):
        state, before = state or self.state, self.manifest
        self.planned = shardtool.plan(previous=self.path, output=self.path, resume=state, **options)
        self._open()
        self.cursor.load(state)
        self.steps_of_plan = [name for name in self.steps_of_plan if name in self.log and self.manifest == before]

    def run(self, batch_size):
        ranks = self.manifest.topology.world_size
        return run_class(self.manifest)(
            self.manifest, "manifest.json", self.shuffle, ranks, batch_size, self.remainder, self.parts
        )

    def train(self, batch_size, part=None, steps=None):
        """That part of the rest of the epoch, or of the next if it is over. Gives each partition's new samples."""
        cursor, run = self.cursor, self.run(batch_size)
        cursor.move_to(cursor.state)
        if self.manifest.budget and not run.steps_left(cursor.step(run)):
            cursor.set_epoch(cursor.epoch + 1)
        first = cursor.start(run)
        left = run.steps_left(first)
        count = round(part * left) if steps is None else min(steps, left)
        cursor.advance(cursor.begin(first), run, run.after(first, count), count == left)
        drawn, by_rank = [], [run.draws(place, first, count) for place in run.places() if count]
        for draws in by_rank:
            real = (each[~draws.padding].tolist() for each in (draws.positions, draws.partitions, draws.ids))
            drawn += zip(*real, strict=True)
        for number in range(count):
            name = first.epoch, run.number(first) + number
            assert name not in self.log
            self.steps_of_plan.append(name)
            self.log[name] = [marked(draws.of_steps(number, number + 1)) for draws in by_rank]
            assert all(0 < len(batch) <= batch_size for batch in self.log[name])  # No hang
        by_partition = {}
        for _, partition, sample in sorted(drawn):
            by_partition.setdefault(partition, []).append(sample)
        return by_partition

    def check_outlooks(self, batch_size):
        """Through the present epoch, a cache is told of every shard before it is read."""
        run = self.run(batch_size)
        step = self.cursor.step(run)
        order = run.order(step)
        for partition, length in enumerate(order.lengths):
            position = 0
            while position < length:
                now, _, until = order.outlook(partition, step.epoch, position)
                ids = order.ids(partition, step.epoch, np.arange(position, min(until, length)))
                assert until > position and set(self.shards_of(ids)) <= set(now)
                position = until

    def levels(self, times):
        """For each dataset, how often its samples will have been read once the passes that were begun are over."""
        order = Order(self.path, self.shuffle)
        streams = itertools.product(range(len(order.partitions)), order.datasets if order.rest else ())
        times = times + Counter(n for each in streams for lane in order.carried_lanes(*each) for n in order.turns(lane))
        return [{times[sample] for sample in range(*ends)} for ends in itertools.pairwise(order.firsts)]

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
