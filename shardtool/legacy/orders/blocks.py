"""The order "blocks-1": each pass permutes a partition's shards, and shuffles a few of them at a time."""

from collections.abc import Iterator

import numpy as np

from shardtool.core.hashing import derive_key
from shardtool.core.permutation import Permutation
from shardtool.core.runs import Indices
from shardtool.documents.manifest import Manifest, length
from shardtool.legacy.orders.passes import PassFactory, Pieces
from shardtool.legacy.orders.spans import size_of
from shardtool.legacy.orders.timeline import DatasetStream, DatasetTurns, LeadingRuns, Timeline
from shardtool.order import ShardOutlook


class BlockOrder:
    def __init__(self, manifest: Manifest, shuffle: bool) -> None:
        self.lengths = np.array([length(partition) for partition in manifest.partitions])
        self._manifest = manifest
        self._shuffle = shuffle
        self._passes = PassFactory(manifest)
        self._timelines: dict[int, Timeline] = {}
        self._pieces: dict[tuple[int, int], Pieces] = {}

    def _timeline(self, partition: int) -> Timeline:
        if partition not in self._timelines:
            held = self._passes.held[partition]
            streams = [
                DatasetStream(self._passes, partition, dataset, self._shuffle, LeadingRuns()) for dataset in held
            ]
            turns = DatasetTurns(list(map(size_of, held.values())), self._manifest.weights)
            self._timelines[partition] = Timeline(turns, streams)
        return self._timelines[partition]

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        size = int(self.lengths[partition])
        ids = self._timeline(partition).ids(epoch * size + np.minimum(positions, size - 1))
        return self.padded(partition, epoch, ids, positions - size)

    def padded(self, partition: int, epoch: int, ids: Indices, excess: Indices) -> Indices:
        """Fill in the padding, which is wherever `excess` is not negative.

        `ids` holds the epoch's last sample at those places. The padding comes from that sample's shard, because the
        cache is sure to hold it.
        """
        if (is_padding := excess >= 0).any():
            pieces, places = self._piece_of(partition, int(ids[is_padding][0]))
            numbers = excess[is_padding] % len(places)
            if self._shuffle:
                key = derive_key(self._manifest.seed, "padding", epoch, partition)
                numbers = Permutation(len(places), key)(numbers)
            ids[is_padding] = pieces.ids(places.start + numbers)
        return ids

    def _piece_of(self, partition: int, sample_id: int) -> tuple[Pieces, range]:
        dataset = int(self._passes.first_ids.searchsorted(sample_id, side="right")) - 1
        if (partition, dataset) not in self._pieces:
            self._pieces[partition, dataset] = self._passes.pieces(dataset, self._passes.held[partition][dataset])
        pieces = self._pieces[partition, dataset]
        return pieces, pieces.around(sample_id)

    def spares(self, partition: int, epoch: int, key: int, batch: Indices, at_once: int) -> Iterator[Indices]:
        """Spares come from the batch's own shards, because the cache may hold no others."""
        for pieces, places in dict.fromkeys(self._piece_of(partition, each) for each in batch.tolist()):
            for first in range(0, len(places), at_once):
                numbers = key % len(places) + np.arange(first, min(len(places), first + at_once))
                yield pieces.ids(places.start + numbers % len(places))

    def outlook(self, partition: int, epoch: int, position: int) -> ShardOutlook:
        size = int(self.lengths[partition])
        return self._timeline(partition).outlook(epoch * size + min(position, size - 1)).within(epoch * size, size)
