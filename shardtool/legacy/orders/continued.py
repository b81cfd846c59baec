"""The order after a change: each partition finishes the passes that were begun, and then makes whole ones."""

import functools
from collections.abc import Iterator
from typing import cast

import numpy as np

from shardtool.core.runs import Indices, find_runs, map_by_value, running_totals
from shardtool.documents.manifest import Manifest
from shardtool.legacy.orders.blocks import BlockOrder
from shardtool.legacy.orders.mixing import Interleaving
from shardtool.legacy.orders.passes import PassFactory, Run
from shardtool.legacy.orders.progress import PassProgress, Strand
from shardtool.legacy.orders.strands import Filter, StrandRun
from shardtool.legacy.orders.timeline import DatasetStream, DatasetTurns, LeadingRuns, Timeline
from shardtool.order import PlannedOrder, ShardOutlook


class _Stage:
    """Strands that take turns."""

    def __init__(self, runs: list[StrandRun], sizes: list[int]) -> None:
        self._runs = runs
        self._starts = running_totals(sizes)
        self._interleaving = Interleaving(sizes, None)

    def ids(self, turns: Indices) -> Indices:
        strands, within = find_runs(self._starts, self._interleaving(turns))
        return map_by_value(strands, lambda strand, some: self._runs[strand].ids(within[some]))


def turns_after(manifest: Manifest, progress: PassProgress, partition: int) -> DatasetTurns:
    """How a partition's datasets take turns, counted from the change. Without weights, only until the epoch ends."""
    datasets = sorted({dataset for dataset, _, _ in manifest.partitions[partition]})
    return DatasetTurns(
        [progress.queues[partition][dataset].samples for dataset in datasets], manifest.weights, progress.turn
    )


def first_moment(progress: PassProgress, partition: int, epoch: int, epoch_length: int) -> int:
    """The moment at which an epoch begins, counted from the change. The interrupted epoch resumes at 0."""
    return 0 if epoch == progress.epoch else progress.remaining[partition] + (epoch - progress.epoch - 1) * epoch_length


class ContinuedOrder:
    """The rest of the interrupted epoch if `is_rest`, and otherwise whole epochs of a manifest with weights."""

    def __init__(
        self,
        manifest: Manifest,
        progress: PassProgress,
        ordinary: PlannedOrder,
        unread: Filter | None,
        *,
        is_rest: bool,
    ) -> None:
        self._manifest = manifest
        self._progress = progress
        self._is_rest = is_rest
        self._ordinary = ordinary
        self.lengths = np.array(progress.remaining) if is_rest else self._ordinary.lengths
        self._passes = PassFactory(manifest)
        self._unread = unread
        self._timelines: dict[int, Timeline] = {}

    def _is_ordinary(self, partition: int, epoch: int) -> bool:
        """Whether to use the ordinary order, as earlier epochs do, and as a partition with nothing left pads."""
        return not self.lengths[partition] if self._is_rest else epoch <= self._progress.epoch

    def _first_moment(self, partition: int, epoch: int) -> int:
        return 0 if self._is_rest else first_moment(self._progress, partition, epoch, int(self.lengths[partition]))

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        ordinary, size = self._ordinary, int(self.lengths[partition])
        if self._is_ordinary(partition, epoch):
            return ordinary.ids(partition, epoch, positions + ordinary.lengths[partition] - size)
        timeline, first = self._timeline(partition), self._first_moment(partition, epoch)
        if not isinstance(ordinary, BlockOrder):
            return timeline.ids(first + positions % size)
        return ordinary.padded(
            partition, epoch, timeline.ids(first + np.minimum(positions, size - 1)), positions - size
        )

    def spares(self, partition: int, epoch: int, key: int, batch: Indices, at_once: int) -> Iterator[Indices]:
        return self._ordinary.spares(partition, epoch, key, batch, at_once)

    def outlook(self, partition: int, epoch: int, position: int) -> ShardOutlook:
        ordinary, size = cast(BlockOrder, self._ordinary), int(self.lengths[partition])
        if self._is_ordinary(partition, epoch):
            return ordinary.outlook(partition, epoch, position + int(ordinary.lengths[partition]) - size)
        first = self._first_moment(partition, epoch)
        return self._timeline(partition).outlook(first + min(position, size - 1)).within(first, size)

    def _timeline(self, partition: int) -> Timeline:
        if partition not in self._timelines:
            progress = self._progress
            streams = [
                DatasetStream(self._passes, partition, dataset, progress.shuffle, self._head(partition, dataset))
                for dataset in self._passes.held[partition]
            ]
            self._timelines[partition] = Timeline(turns_after(self._manifest, progress, partition), streams)
        return self._timelines[partition]

    def _head(self, partition: int, dataset: int) -> LeadingRuns:
        queue = self._progress.queues[partition][dataset]
        sizes = [sum(strand.left for strand in stage) for stage in queue.stages]
        return LeadingRuns(sizes, [functools.partial(self._stage, stage) for stage in queue.stages], queue.next_pass)

    def _stage(self, strands: list[Strand]) -> Run:
        shuffles = self._progress.shuffles
        runs = [
            StrandRun(self._passes, shuffles[each.shuffle], each.spans, each.left, self._unread) for each in strands
        ]
        return runs[0] if len(runs) == 1 else _Stage(runs, [strand.left for strand in strands])
