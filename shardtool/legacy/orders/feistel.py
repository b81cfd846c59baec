"""The order "feistel-1": a full shuffle of each partition in each epoch."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardtool.core.hashing import derive_key
from shardtool.core.permutation import Permutations
from shardtool.core.runs import Indices, find_runs, running_totals
from shardtool.documents.manifest import Manifest, Partition, dataset_starts, length
from shardtool.legacy.orders.mixing import Interleaving
from shardtool.order.weights import Mixer


def _by_dataset(ranges: Partition) -> Partition:
    """A partition's ranges as they lie end to end. A sample's number in this arrangement is its place."""
    return sorted(ranges, key=lambda each: each[0])


def _sizes_by_dataset(ranges: Partition) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for dataset, start, stop in _by_dataset(ranges):
        sizes[dataset] += stop - start
    return sizes


def _interleaving_of(ranges: Partition, shuffle: bool, *key_parts: int | str) -> Interleaving:
    """From a partition's positions to its places."""
    sizes = _sizes_by_dataset(ranges)
    keys = [derive_key(*key_parts, dataset) for dataset in sizes] if len(sizes) > 1 else [derive_key(*key_parts)]
    return Interleaving(list(sizes.values()), keys if shuffle else None)


class _PartitionRanges(NamedTuple):
    """What a partition's places stand for."""

    range_starts: Indices  # in places
    first_ids: Indices  # of each range
    dataset_starts: Indices  # in places


class FeistelOrder:
    def __init__(self, manifest: Manifest, shuffle: bool) -> None:
        self.lengths = np.array([length(partition) for partition in manifest.partitions])
        self._manifest = manifest
        self._shuffle = shuffle
        self._dataset_starts = dataset_starts(manifest)
        self._mixer = Mixer(manifest.weights) if manifest.weights else None
        self._places: dict[int, _PartitionRanges] = {}
        self._interleavings: dict[int, tuple[int, Interleaving]] = {}  # each partition's latest epoch

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        size = int(self.lengths[partition])
        if positions.max(initial=0) >= size:
            positions = positions % size
        if self._mixer is None:
            places = self._interleaving(partition, epoch)(positions)
        else:
            places = self._weighted(partition, *self._mixer(epoch * size + positions))
        known = self._places_of(partition)
        if len(known.first_ids) == 1:
            return places + int(known.first_ids[0])
        ranges, within = find_runs(known.range_starts, places)
        return known.first_ids[ranges] + within

    def positions_of(self, partition: int, epoch: int, ids: Indices) -> Indices:
        """The inverse of `ids`, where there are no weights."""
        known = self._places_of(partition)
        by_id = np.argsort(known.first_ids)
        ranges, within = find_runs(known.first_ids[by_id], ids)
        return self._interleaving(partition, epoch).positions_of(known.range_starts[by_id[ranges]] + within)

    def spares(self, partition: int, epoch: int, key: int, batch: Indices, at_once: int) -> Iterator[Indices]:
        size = int(self.lengths[partition])
        for first in range(0, size, at_once):
            yield self.ids(partition, epoch, key % size + np.arange(first, min(size, first + at_once)))

    def _interleaving(self, partition: int, epoch: int) -> Interleaving:
        latest = self._interleavings.get(partition)
        if latest is None or latest[0] != epoch:
            key_parts = self._manifest.seed, "epoch", epoch, partition
            latest = epoch, _interleaving_of(self._manifest.partitions[partition], self._shuffle, *key_parts)
            self._interleavings[partition] = latest
        return latest[1]

    def _weighted(self, partition: int, datasets: Indices, drawn_before: Indices) -> Indices:
        """The places of draws from datasets, each of which is shuffled anew for every pass over it."""
        starts = self._places_of(partition).dataset_starts
        sizes = np.diff(starts)
        passes, within = np.divmod(drawn_before, sizes[datasets])
        if self._shuffle:
            pairs = (passes - passes.min()) * len(sizes) + datasets
            _, examples, which = np.unique(pairs, return_index=True, return_inverse=True)
            keys = [
                derive_key(self._manifest.seed, "pass", number, partition, dataset)
                for number, dataset in zip(passes[examples].tolist(), datasets[examples].tolist(), strict=True)
            ]
            within = Permutations(sizes[datasets[examples]].tolist(), keys)(which, within)
        places: Indices = starts[datasets] + within
        return places

    def _places_of(self, partition: int) -> _PartitionRanges:
        if partition not in self._places:
            ranges = self._manifest.partitions[partition]
            datasets, starts, stops = np.array(_by_dataset(ranges)).T
            self._places[partition] = _PartitionRanges(
                running_totals(stops - starts),
                self._dataset_starts[datasets] + starts,
                running_totals(list(_sizes_by_dataset(ranges).values())),
            )
        return self._places[partition]
