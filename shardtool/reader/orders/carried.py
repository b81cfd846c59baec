"""The rest of an epoch that was begun under another manifest."""

import msgspec
import numpy as np

from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices, find_runs, map_by_value, running_totals
from shardtool.documents.manifest import Carryover, Manifest, Partition, dataset_starts
from shardtool.reader.orders import order_of
from shardtool.reader.orders.feistel import by_dataset, interleaving_of
from shardtool.reader.orders.mixing import Interleaving

_SCAN_BLOCK = 65_536


class _Locator:
    """Finds the partition of a sample, and its place there."""

    def __init__(self, partitions: list[Partition], starts: Indices) -> None:
        ranges = []
        for number, partition in enumerate(partitions):
            place = 0
            for dataset, start, stop in by_dataset(partition):
                ranges.append((starts[dataset] + start, number, place))
                place += stop - start
        self._firsts, self._partitions, self._places = np.array(sorted(ranges)).T.copy()

    def __call__(self, ids: Indices) -> tuple[Indices, Indices]:
        ranges, within = find_runs(self._firsts, ids)
        return self._partitions[ranges], self._places[ranges] + within


def count_unread(manifest: Manifest, carryover: Carryover) -> list[int]:
    """How many samples of each of the manifest's partitions the interrupted epoch had not reached."""
    old = msgspec.structs.replace(manifest, seed=carryover.seed, partitions=carryover.partitions)
    order, locate = order_of(old, carryover.shuffle), _Locator(manifest.partitions, dataset_starts(manifest))
    counts = np.zeros(len(manifest.partitions), np.int64)
    for partition, (consumed, size) in enumerate(zip(carryover.consumed, order.lengths.tolist(), strict=True)):
        for first in range(consumed, size, _SCAN_BLOCK):
            ids = order.ids(partition, carryover.epoch, np.arange(first, min(size, first + _SCAN_BLOCK)))
            counts += np.bincount(locate(ids)[0], minlength=len(counts))
    return [int(count) for count in counts]


class CarriedOrder:
    """The ordinary order, without the samples that were read under an earlier manifest."""

    def __init__(self, manifest: Manifest, carryover: Carryover) -> None:
        self.lengths = np.array(carryover.remaining)
        self._ordinary = order_of(manifest, carryover.shuffle)
        self._carryover = carryover
        self._locate_old = _Locator(carryover.partitions, dataset_starts(manifest))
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
            blocks = range(-(-int(self._ordinary.lengths[partition]) // _SCAN_BLOCK))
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
            stop = min((block + 1) * _SCAN_BLOCK, self._ordinary.lengths[partition])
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
            self._old_permutations[old] = interleaving_of(carryover.partitions[old], carryover.shuffle, *key_parts)
        return self._old_permutations[old].positions_of(places) - carryover.consumed[old]
