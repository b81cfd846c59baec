"""The order of each partition in each epoch, as a pure function of position. docs/order.md specifies it.

A sample's id is its number in its dataset, plus the samples of all earlier datasets.
"""

from collections.abc import Callable, Iterator

import numpy as np

from shardtool.documents.manifest import Carryover, Manifest, Numbering, Partition, find_runs, length, running_totals
from shardtool.errors import BadInput
from shardtool.permutation import Indices, Permutation, derive_key
from shardtool.runtime.mixing import Mixer

_SCAN_BLOCK = 65_536


def by_value(values: Indices) -> Iterator[tuple[int, Indices]]:
    """Each distinct value, with the places that hold it in rising order."""
    order = np.argsort(values, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(values[order])) + 1) if len(order) else ():
        yield int(values[places[0]]), places


def map_by_value(values: Indices, function: Callable[[int, Indices], Indices]) -> Indices:
    result = np.empty(len(values), np.int64)
    for value, places in by_value(values):
        result[places] = function(value, places)
    return result


def dataset_starts(manifest: Manifest) -> Indices:
    return running_totals([Numbering(dataset, manifest.window).samples for dataset in manifest.datasets])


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
        if self._shuffle:
            positions = Permutation(length(ranges), derive_key(self._manifest.seed, *purpose))(positions)
        runs, places = find_runs(running_totals([stop - start for _, start, stop in ranges]), positions)
        firsts: Indices = np.array([self._dataset_starts[dataset] + start for dataset, start, _ in ranges])
        return firsts[runs] + places


class CarriedOrder(Order):
    """The ordinary order, without the samples that were read under an earlier manifest."""

    def __init__(self, manifest: Manifest, carryover: Carryover) -> None:
        super().__init__(manifest, carryover.shuffle)
        self._carryover = carryover
        self._ordinary = Order(manifest, carryover.shuffle)
        self.lengths = np.array(carryover.remaining)
        self._scans: dict[int, Indices] = {}
        old = []
        for partition, ranges in enumerate(carryover.partitions):
            before = running_totals([stop - start for _, start, stop in ranges])
            old += [
                (self._dataset_starts[d] + start, partition, n)
                for (d, start, _), n in zip(ranges, before, strict=False)
            ]
        self._old_starts, self._old_partitions, self._old_places = np.array(sorted(old)).T

    def _unread(self, partition: int, block: int) -> Indices:
        """The ids still to be read in one block of the partition's ordinary order."""
        carryover = self._carryover
        stop = min((block + 1) * _SCAN_BLOCK, self._ordinary.lengths[partition])
        ids = self._ordinary.ids(partition, carryover.epoch, np.arange(block * _SCAN_BLOCK, stop))
        runs, places = find_runs(self._old_starts, ids)
        places += self._old_places[runs]

        def turns_ahead(old: int, some: Indices) -> Indices:
            key = derive_key(carryover.seed, "epoch", carryover.epoch, old)
            permutation = Permutation(length(carryover.partitions[old]), key)
            return (permutation.positions_of(places[some]) if carryover.shuffle else places[some]) - carryover.consumed[
                old
            ]

        return ids[map_by_value(self._old_partitions[runs], turns_ahead) >= 0]

    def scan(self, partition: int) -> Indices:
        """Running totals of unread samples by block, which is all that has to be kept."""
        if partition not in self._scans:
            blocks = range(-(-int(self._ordinary.lengths[partition]) // _SCAN_BLOCK))
            self._scans[partition] = running_totals([len(self._unread(partition, block)) for block in blocks])
        return self._scans[partition]

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        totals = self.scan(partition)
        if totals[-1] != self.lengths[partition]:
            raise BadInput(
                "The manifest miscounts the rest of its interrupted epoch. Run `shardtool plan --from` again."
            )
        if not totals[-1]:
            return self._ordinary.ids(partition, epoch, positions)  # padding has to come from somewhere
        blocks, places = find_runs(totals, positions % totals[-1])
        return map_by_value(blocks, lambda block, some: self._unread(partition, block)[places[some]])
