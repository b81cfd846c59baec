"""The rest of an interrupted epoch, as manifests of release 0.1.0 order it."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices, find_runs, map_by_value, running_totals
from shardtool.documents.manifest import Manifest, dataset_starts
from shardtool.legacy.orders.feistel import FeistelOrder
from shardtool.legacy.orders.passes import PassFactory
from shardtool.legacy.orders.progress import Carryover, PassProgress, Queue, Strand
from shardtool.legacy.orders.spans import size_of

_SPAN = 65_536  # positions that are scanned at once


class Unread:
    """Tells which samples the interrupted epoch had not reached."""

    def __init__(self, manifest: Manifest, carryover: Carryover) -> None:
        old = msgspec.structs.replace(manifest, seed=carryover.seed, partitions=carryover.partitions, weights=None)
        self._order = FeistelOrder(old, carryover.shuffle)
        self._carryover = carryover
        starts = dataset_starts(manifest)
        ranges = [(starts[dataset] + start, n) for n, each in enumerate(old.partitions) for dataset, start, _ in each]
        self._firsts, self._partitions = np.array(sorted(ranges)).T.copy()

    def __call__(self, ids: Indices) -> NDArray[np.bool_]:
        def turns_ahead(old: int, some: Indices) -> Indices:
            return self._order.positions_of(old, self._carryover.epoch, ids[some]) - self._carryover.consumed[old]

        return map_by_value(self._partitions[find_runs(self._firsts, ids)[0]], turns_ahead) >= 0


class CarriedOrder:
    """The ordinary order, without the samples that were read under an earlier manifest."""

    def __init__(self, manifest: Manifest, carryover: Carryover) -> None:
        self.lengths = np.array(carryover.remaining)
        self._ordinary = FeistelOrder(manifest, carryover.shuffle)
        self._are_unread = Unread(manifest, carryover)
        self._carryover = carryover
        self._totals: dict[int, Indices] = {}
        self._latest: dict[int, tuple[int, Indices]] = {}  # The latest span is kept, because it serves many batches.

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        size = int(self._scan(partition)[-1])
        # A partition with nothing left still has to pad, and takes that from the ordinary order.
        return self._ordinary.ids(
            partition, epoch, self._in_ordinary(partition, positions % size) if size else positions
        )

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


def as_progress(manifest: Manifest, carryover: Carryover, consumed: list[int]) -> PassProgress:
    """Where each dataset stands once each partition has `consumed` so much of the rest of the epoch.

    It serves only to plan the next change. The samples are the right ones, but its datasets take other turns.
    """
    order, passes = CarriedOrder(manifest, carryover), PassFactory(manifest)
    epoch, datasets = carryover.epoch, range(len(manifest.datasets))
    progress = PassProgress(
        name=carryover.name,
        state=carryover.state,
        epoch=epoch,
        shuffle=carryover.shuffle,
        remaining=[size - count for size, count in zip(carryover.remaining, consumed, strict=True)],
        read=[0 for _ in datasets],
        shuffles=[],
        queues=[[Queue(next_pass=epoch + 1) for _ in datasets] for _ in consumed],
        carryover=carryover,
    )
    for partition, held in enumerate(passes.held):
        left = np.zeros(len(datasets), np.int64)
        for first in range(consumed[partition], carryover.remaining[partition], _SPAN):
            positions = np.arange(first, min(first + _SPAN, carryover.remaining[partition]))
            ids = order.ids(partition, epoch, positions)
            left += np.bincount(find_runs(passes.first_ids, ids)[0], minlength=len(left))
        for dataset, spans in held.items():
            progress.read[dataset] += (epoch + 1) * size_of(spans) - int(left[dataset])
            if left[dataset]:
                strand = Strand(shuffle=len(progress.shuffles), spans=spans, left=int(left[dataset]))
                progress.queues[partition][dataset].stages = [[strand]]
                shuffle = passes.ordinary(partition, dataset, epoch, carryover.shuffle)
                progress.shuffles.append(msgspec.structs.replace(shuffle, is_carried=True))
    return progress
