"""The order "lanes-1": from the positions of an epoch to the streams' samples, and to the shards that they need."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from shardtool.core.runs import Indices, distinct, find_runs, running_totals
from shardtool.documents.history import LaneTable, Rest
from shardtool.documents.holdings import Holdings
from shardtool.order import NEVER, ShardOutlook
from shardtool.order.lanes import Lanes
from shardtool.order.streams import Streams

if TYPE_CHECKING:
    from shardtool.documents.parts import Parts
    from shardtool.order.selection import Selection


class LaneOrder:
    """The rest of the epoch that a change interrupted if `is_rest`, and otherwise whole epochs."""

    def __init__(
        self, holdings: Holdings, shuffle: bool, parts: "Parts | None" = None, *, is_rest: bool = False
    ) -> None:
        manifest = self._manifest = holdings.manifest
        self.holdings, self._shuffle, self._is_rest = holdings, shuffle, is_rest
        self._sizes = np.array(manifest.lengths)
        self.lengths = np.array(manifest.rest.lengths) if manifest.rest and is_rest else self._sizes
        self._streams: dict[tuple[range, bool], Streams] = {}
        self._parts, self._is_selective = parts, any(dataset.selection for dataset in manifest.datasets)

    @functools.cached_property
    def _selection(self) -> "Selection":
        from shardtool.order.selection import Selection

        assert self._parts
        return Selection(self.holdings, self._parts)

    def bitmap(self, number: int) -> bytes:
        rest = self._manifest.rest
        assert self._parts and rest and rest.bitmaps
        return self._parts.piece(rest.bitmaps, number)

    def _lanes(self, table: LaneTable) -> Lanes:
        seed = self._manifest.seed if self._shuffle else None
        return Lanes(table, self.bitmap, seed, self._sample_ids if self._is_selective else None)

    def _sample_ids(self, entries: Indices, passes: Indices) -> Indices:
        return self._selection.samples(entries, passes) if self._is_selective else entries

    def rest_behind(self, epoch: int) -> Rest | None:
        """Epochs before the change, which only a reader without the run's state meets, begin with the first pass."""
        rest = self._manifest.rest
        return rest if rest and (self._is_rest or (epoch > rest.epoch and rest.shuffle == self._shuffle)) else None

    def streams(self, partitions: range, epoch: int) -> tuple[Streams, Indices]:
        """The partitions' streams, and the moments at which the epoch begins in them."""
        rest, sizes = self.rest_behind(epoch), self._sizes[partitions.start : partitions.stop]
        if (partitions, bool(rest)) not in self._streams:
            self._streams[partitions, bool(rest)] = Streams(self.holdings, partitions, self._shuffle, rest, self._lanes)
        if rest and not self._is_rest:
            firsts = rest.lengths[partitions.start : partitions.stop] + (epoch - rest.epoch - 1) * sizes
        else:
            firsts = (0 if rest else epoch) * sizes
        return self._streams[partitions, bool(rest)], firsts

    def phases(self, partitions: range) -> Indices | None:
        """If the run has a budget, the partitions' draws in an epoch, by phase and dataset."""
        manifest = self._manifest
        if not (quotas := manifest.rest.quotas if manifest.rest and self._is_rest else manifest.quotas):
            return None
        from shardtool.order.phases import phase_table

        return phase_table(quotas, partitions)

    def phase_ends(self, partition: int, epoch: int) -> Indices:
        """The position at which each phase ends, which is the same in all epochs. It may repeat."""
        table = self.phases(range(partition, partition + 1))
        return np.zeros(0, np.int64) if table is None else table[0].sum(axis=1).cumsum()

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        streams, (first,) = self.streams(range(partition, partition + 1), epoch)
        holdings, count, size = self.holdings, int(self.lengths[partition]), int(self._sizes[partition])
        are_padding = positions >= count
        if are_padding.any() and not size:
            ids = self._sample_ids(np.full_like(positions, holdings.borrowed(partition)), np.zeros_like(positions))
            ids[~are_padding] = self.ids(partition, epoch, positions[~are_padding]) if count else 0
            return ids
        if are_padding.any() and self._manifest.budget:  # The next epoch begins with another phase's datasets.
            positions = np.where(are_padding, max(0, count - 1) - (positions - count) % max(1, count), positions)
        elif are_padding.any():
            # Padding is the start of the next epoch. A cache has that at hand, but only until a block ends.
            is_bounded = self._manifest.cache or self._manifest.is_aligned
            reach = min(size, self._outlook_at(partition, epoch, count).until - count) if is_bounded else size
            positions = np.where(are_padding, count + (positions - count) % reach, positions)
        return self.drawn(range(partition, partition + 1), epoch, *streams.timetable(first + positions))

    def drawn(self, partitions: range, epoch: int, which: Indices, draws: Indices) -> Indices:
        """The samples that some of the partitions' streams give at these draws."""
        holdings, streams = self.holdings, self.streams(partitions, epoch)[0]
        if not holdings.are_common.any():
            return streams.ids(which, draws) if len(draws) else draws
        rows, datasets = np.divmod(which, streams.datasets)
        rest, own = self.rest_behind(epoch), np.flatnonzero(~holdings.are_common[datasets])
        turns = (np.array(rest.read)[datasets] if rest else 0) + draws * len(self._sizes) + partitions.start + rows
        passes, places = np.divmod(turns, np.diff(holdings.first_ids)[datasets])
        ids: Indices = np.empty_like(turns)
        common = holdings.are_common[datasets]
        ids[common] = self._sample_ids((holdings.first_ids[datasets] + places)[common], passes[common])
        ids[own] = streams.ids(which[own], draws[own]) if len(own) else 0
        return ids

    def spares(self, partition: int, epoch: int, key: int, batch: Indices, at_once: int) -> Iterator[Indices]:
        """With a cache they come from the batch's own shards, because it may hold no others."""
        edges = self.holdings.entry_starts
        shards = np.sort(distinct(find_runs(self.holdings.sample_starts, batch)[0]))
        _, starts, stops = self.holdings.ranges(range(partition, partition + 1))
        if self._manifest.cache:
            starts, stops = np.maximum(starts[:, None], edges[shards]), np.minimum(stops[:, None], edges[shards + 1])
            starts, stops = starts[starts < stops], stops[starts < stops]
        totals = running_totals(stops - starts)
        for first in range(0, total := int(totals[-1]), at_once):
            ranges, within = find_runs(totals, (key % total + np.arange(first, min(total, first + at_once))) % total)
            yield self._sample_ids(starts[ranges] + within, np.full_like(within, epoch))

    def outlook(self, partition: int, epoch: int, position: int) -> ShardOutlook:
        count = int(self.lengths[partition])
        outlook = self._outlook_at(partition, epoch, min(position, max(0, count - 1)))
        return outlook if outlook.until < count else outlook._replace(until=NEVER)

    def _outlook_at(self, partition: int, epoch: int, position: int) -> ShardOutlook:
        from shardtool.order.outlooks import outlook_at  # Only a cache or aligned data needs it.

        return outlook_at(self, partition, epoch, position)
