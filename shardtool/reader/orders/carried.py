"""The rest of an epoch that was begun under another manifest."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices, find_runs, map_by_value, running_totals
from shardtool.documents.manifest import Carryover, Manifest, Partition, dataset_starts
from shardtool.reader.orders import PlannedOrder, order_of
from shardtool.reader.orders.blocks import NEVER, BlockOrder, Outlook

_SPAN = 65_536  # positions that are scanned at once


class _Locator:
    """Finds the partition of a sample."""

    def __init__(self, partitions: list[Partition], starts: Indices) -> None:
        ranges = [(starts[dataset] + start, n) for n, each in enumerate(partitions) for dataset, start, _ in each]
        self._firsts, self._partitions = np.array(sorted(ranges)).T.copy()

    def __call__(self, ids: Indices) -> Indices:
        partitions: Indices = self._partitions[find_runs(self._firsts, ids)[0]]
        return partitions


def _old_order(manifest: Manifest, carryover: Carryover) -> PlannedOrder:
    old = msgspec.structs.replace(manifest, seed=carryover.seed, partitions=carryover.partitions)
    return order_of(old.with_cache(carryover.cache), carryover.shuffle)


def count_unread(manifest: Manifest, carryover: Carryover) -> list[int]:
    """How many samples of each of the manifest's partitions the interrupted epoch had not reached."""
    order, locate = _old_order(manifest, carryover), _Locator(manifest.partitions, dataset_starts(manifest))
    counts = np.zeros(len(manifest.partitions), np.int64)
    for partition, (consumed, size) in enumerate(zip(carryover.consumed, order.lengths.tolist(), strict=True)):
        for first in range(consumed, size, _SPAN):
            ids = order.ids(partition, carryover.epoch, np.arange(first, min(size, first + _SPAN)))
            counts += np.bincount(locate(ids), minlength=len(counts))
    return [int(count) for count in counts]


class CarriedOrder:
    """The ordinary order, without the samples that were read under an earlier manifest."""

    def __init__(self, manifest: Manifest, carryover: Carryover) -> None:
        self.lengths = np.array(carryover.remaining)
        self._ordinary = order_of(manifest, carryover.shuffle)
        self._old = _old_order(manifest, carryover)
        self._carryover = carryover
        self._locate_old = _Locator(carryover.partitions, dataset_starts(manifest))
        self._totals: dict[int, Indices] = {}
        self._latest: dict[int, tuple[int, Indices]] = {}  # a span lasts for many batches

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        ordinary, size = self._ordinary, int(self._scan(partition)[-1])
        if not isinstance(ordinary, BlockOrder):
            # With nothing left, padding still has to come from somewhere.
            return ordinary.ids(partition, epoch, self._in_ordinary(partition, positions % size) if size else positions)
        ids = ordinary.ids(partition, epoch, self._up_to_the_last(partition, positions))
        return ordinary.padded(partition, epoch, ids, positions - size)

    def outlook(self, partition: int, epoch: int, position: int) -> Outlook:
        ordinary, size = self._ordinary, int(self._scan(partition)[-1])
        assert isinstance(ordinary, BlockOrder)
        now, following, until = ordinary.outlook(
            partition, epoch, int(self._up_to_the_last(partition, np.array([position]))[0])
        )
        if until == NEVER:
            return Outlook(self._with_unread(partition, now), following, NEVER)
        span = until // _SPAN
        until = int(self._scan(partition)[span] + self._unread(partition, span).searchsorted(until))
        if until >= size:  # The rest of the ordinary epoch has been read, so the next epoch follows.
            return Outlook(self._with_unread(partition, now), ordinary.outlook(partition, epoch + 1, 0).now, NEVER)
        return Outlook(self._with_unread(partition, now), self._with_unread(partition, following), until)

    def _with_unread(self, partition: int, shards: list[int]) -> list[int]:
        assert isinstance(self._ordinary, BlockOrder)
        return [shard for shard in shards if self._are_unread(self._ordinary.ids_in(partition, shard)).any()]

    def _up_to_the_last(self, partition: int, positions: Indices) -> Indices:
        """Their ordinary positions, with that of the last sample for padding."""
        if size := int(self.lengths[partition]):
            return self._in_ordinary(partition, np.minimum(positions, size - 1))
        return np.full_like(positions, self._ordinary.lengths[partition] - 1)

    def _in_ordinary(self, partition: int, positions: Indices) -> Indices:
        spans, places = find_runs(self._scan(partition), positions)
        return map_by_value(spans, lambda span, some: self._unread(partition, span)[places[some]])

    def _scan(self, partition: int) -> Indices:
        """Running totals of unread samples by span, which is all that has to be kept."""
        if partition not in self._totals:
            spans = range(-(-int(self._ordinary.lengths[partition]) // _SPAN))
            self._totals[partition] = running_totals([len(self._unread(partition, span)) for span in spans])
        if self._totals[partition][-1] != self.lengths[partition]:
            raise BadInput(
                f"The manifest says that partition {partition} has {self.lengths[partition]:,} samples left in its "
                f"interrupted epoch, but it has {self._totals[partition][-1]:,}. Run `shardtool plan --from` again."
            )
        return self._totals[partition]

    def _unread(self, partition: int, span: int) -> Indices:
        """The positions still to be read in one span of the partition's ordinary order."""
        if partition not in self._latest or self._latest[partition][0] != span:
            positions = np.arange(span * _SPAN, min((span + 1) * _SPAN, self._ordinary.lengths[partition]))
            ids = self._ordinary.ids(partition, self._carryover.epoch, positions)
            self._latest[partition] = span, positions[self._are_unread(ids)]
        return self._latest[partition][1]

    def _are_unread(self, ids: Indices) -> NDArray[np.bool_]:
        def turns_ahead(old: int, some: Indices) -> Indices:
            return self._old.positions_of(old, self._carryover.epoch, ids[some]) - self._carryover.consumed[old]

        return map_by_value(self._locate_old(ids), turns_ahead) >= 0
