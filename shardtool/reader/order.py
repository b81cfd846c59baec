"""The order of each partition in each epoch, as a pure function of position. docs/order.md specifies it.

A sample's id is its number in its dataset, plus the samples of all earlier datasets.
"""

from collections import Counter

import msgspec
import numpy as np

from shardtool.core.errors import BadInput
from shardtool.core.permutation import derive_key
from shardtool.core.runs import Indices, find_runs, map_by_value, running_totals
from shardtool.documents.manifest import Carryover, Manifest, Numbering, Partition, length
from shardtool.reader.mixing import Interleaving, Mixer

_SCAN_BLOCK = 65_536


def dataset_starts(manifest: Manifest) -> Indices:
    return running_totals([Numbering(dataset, manifest.window).samples for dataset in manifest.datasets])


def _by_dataset(ranges: Partition) -> Partition:
    return sorted(ranges, key=lambda each: each[0])


def _permutation(ranges: Partition, shuffle: bool, *key_parts: int | str) -> Interleaving:
    """From positions to places in `_by_dataset(ranges)`."""
    sizes: Counter[int] = Counter()
    for dataset, start, stop in _by_dataset(ranges):
        sizes[dataset] += stop - start
    keys = [derive_key(*key_parts, dataset) for dataset in sizes] if len(sizes) > 1 else [derive_key(*key_parts)]
    return Interleaving(list(sizes.values()), keys if shuffle else None)


class Order:
    def __init__(self, manifest: Manifest, shuffle: bool) -> None:
        self.lengths = np.array([length(partition) for partition in manifest.partitions])
        self._manifest = manifest
        self._shuffle = shuffle
        self._dataset_starts = dataset_starts(manifest)
        self._mixer = Mixer(manifest.weights) if manifest.weights else None

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        """Positions past the partition's end start it again."""
        ranges, size = self._manifest.partitions[partition], int(self.lengths[partition])
        if self._mixer is None:
            return self._draw(ranges, positions % size, "epoch", epoch, partition)
        datasets, counts = self._mixer(epoch * size + positions % size)

        def from_dataset(dataset: int, places: Indices) -> Indices:
            own = [each for each in ranges if each[0] == dataset]
            passes, within = np.divmod(counts[places], length(own))
            return map_by_value(passes, lambda n, some: self._draw(own, within[some], "pass", n, partition, dataset))

        return map_by_value(datasets, from_dataset)

    def _draw(self, ranges: Partition, positions: Indices, *purpose: int | str) -> Indices:
        ranges = _by_dataset(ranges)
        positions = _permutation(ranges, self._shuffle, self._manifest.seed, *purpose)(positions)
        runs, places = find_runs(running_totals([stop - start for _, start, stop in ranges]), positions)
        firsts: Indices = np.array([self._dataset_starts[dataset] + start for dataset, start, _ in ranges])
        return firsts[runs] + places


class _Locator:
    """Finds the partition of a sample, and its place there."""

    def __init__(self, partitions: list[Partition], starts: Indices) -> None:
        ranges = []
        for number, partition in enumerate(partitions):
            place = 0
            for dataset, start, stop in _by_dataset(partition):
                ranges.append((starts[dataset] + start, number, place))
                place += stop - start
        self._firsts, self._partitions, self._places = np.array(sorted(ranges)).T.copy()

    def __call__(self, ids: Indices) -> tuple[Indices, Indices]:
        ranges, within = find_runs(self._firsts, ids)
        return self._partitions[ranges], self._places[ranges] + within


def count_unread(manifest: Manifest, carryover: Carryover) -> list[int]:
    """How many samples of each of the manifest's partitions the interrupted epoch had not reached."""
    old = msgspec.structs.replace(manifest, seed=carryover.seed, partitions=carryover.partitions)
    order, locate = Order(old, carryover.shuffle), _Locator(manifest.partitions, dataset_starts(manifest))
    counts = np.zeros(len(manifest.partitions), np.int64)
    for partition, (consumed, size) in enumerate(zip(carryover.consumed, order.lengths.tolist(), strict=True)):
        for first in range(consumed, size, _SCAN_BLOCK):
            ids = order.ids(partition, carryover.epoch, np.arange(first, min(size, first + _SCAN_BLOCK)))
            counts += np.bincount(locate(ids)[0], minlength=len(counts))
    return [int(count) for count in counts]


class CarriedOrder(Order):
    """The ordinary order, without the samples that were read under an earlier manifest."""

    def __init__(self, manifest: Manifest, carryover: Carryover) -> None:
        super().__init__(manifest, carryover.shuffle)
        self._full_lengths, self.lengths = self.lengths, np.array(carryover.remaining)
        self._ordinary = Order(manifest, carryover.shuffle)
        self._carryover = carryover
        self._locate_old = _Locator(carryover.partitions, self._dataset_starts)
        self._old_permutations: dict[int, Interleaving] = {}
        self._totals: dict[int, Indices] = {}
        self._latest: dict[int, tuple[int, Indices]] = {}  # a block lasts for many batches

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        totals = self._scan(partition)
        if not totals[-1]:
            return self._ordinary.ids(partition, epoch, positions)  # padding has to come from somewhere
        blocks, places = find_runs(totals, positions % totals[-1])
        return map_by_value(blocks, lambda block, some: self._unread(partition, block)[places[some]])

    def _scan(self, partition: int) -> Indices:
        """Running totals of unread samples by block, which is all that has to be kept."""
        if partition not in self._totals:
            blocks = range(-(-int(self._full_lengths[partition]) // _SCAN_BLOCK))
            self._totals[partition] = running_totals([len(self._unread(partition, block)) for block in blocks])
        if self._totals[partition][-1] != self.lengths[partition]:
            raise BadInput(
                f"The manifest says that partition {partition} has {self.lengths[partition]:,} samples left in its "
                f"interrupted epoch, but it has {self._totals[partition][-1]:,}. Run `shardtool plan --from` again."
            )
        return self._totals[partition]

    def _unread(self, partition: int, block: int) -> Indices:
        """The ids still to be read in one block of the partition's ordinary order."""
        if partition not in self._latest or self._latest[partition][0] != block:
            stop = min((block + 1) * _SCAN_BLOCK, self._full_lengths[partition])
            ids = self._ordinary.ids(partition, self._carryover.epoch, np.arange(block * _SCAN_BLOCK, stop))
            old_partitions, places = self._locate_old(ids)
            ahead = map_by_value(old_partitions, lambda old, some: self._turns_ahead(old, places[some]))
            self._latest[partition] = block, ids[ahead >= 0]
        return self._latest[partition][1]

    def _turns_ahead(self, old: int, places: Indices) -> Indices:
        """How long after the interruption these places of an old partition would have been read."""
        carryover = self._carryover
        if old not in self._old_permutations:
            key_parts = carryover.seed, "epoch", carryover.epoch, old
            self._old_permutations[old] = _permutation(carryover.partitions[old], carryover.shuffle, *key_parts)
        return self._old_permutations[old].positions_of(places) - carryover.consumed[old]
