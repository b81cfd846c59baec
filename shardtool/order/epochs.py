"""The order "lanes-1": from the positions of an epoch to the streams' samples, and to the shards that they need."""

from collections.abc import Iterator

import numpy as np

from shardtool.core.runs import Indices, distinct, find_runs, running_totals
from shardtool.documents.history import LaneTable, Rest
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import length
from shardtool.order import NEVER, ShardOutlook
from shardtool.order.streams import Streams


class LaneOrder:
    """The rest of the epoch that a change interrupted if `is_rest`, and otherwise whole epochs."""

    def __init__(self, holdings: Holdings, shuffle: bool, *, is_rest: bool = False) -> None:
        manifest = self._manifest = holdings.manifest
        self.holdings, self._shuffle, self._is_rest = holdings, shuffle, is_rest
        self._sizes = np.array(list(map(length, manifest.partitions)))
        self.lengths = np.array(manifest.rest.lengths) if manifest.rest and is_rest else self._sizes
        self._streams: dict[tuple[range, bool], Streams] = {}

    def rest_behind(self, epoch: int) -> Rest | None:
        """Epochs before the change, which only a reader without the run's state meets, begin with the first pass."""
        rest = self._manifest.rest
        return rest if rest and (self._is_rest or (epoch > rest.epoch and rest.shuffle == self._shuffle)) else None

    def streams(self, partitions: range, epoch: int) -> tuple[Streams, Indices]:
        """The partitions' streams, and the moments at which the epoch begins in them."""
        rest, sizes = self.rest_behind(epoch), self._sizes[partitions.start : partitions.stop]
        if (partitions, bool(rest)) not in self._streams:
            self._streams[partitions, bool(rest)] = Streams(self.holdings, partitions, self._shuffle, rest)
        if rest and not self._is_rest:
            firsts = rest.lengths[partitions.start : partitions.stop] + (epoch - rest.epoch - 1) * sizes
        else:
            firsts = (0 if rest else epoch) * sizes
        return self._streams[partitions, bool(rest)], firsts

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        streams, (first,) = self.streams(range(partition, partition + 1), epoch)
        holdings, count, size = self.holdings, int(self.lengths[partition]), int(self._sizes[partition])
        are_padding = positions >= count
        if are_padding.any() and not size:
            ids = np.full_like(positions, holdings.borrowed(partition))
            ids[~are_padding] = self.ids(partition, epoch, positions[~are_padding]) if count else 0
            return ids
        if are_padding.any():
            # Padding is the start of the next epoch. A cache has that at hand, but only until a block ends.
            is_bounded, end = self._manifest.cache or self._manifest.is_aligned, first + count
            reach = min(size, self._outlook_at(partition, streams, end).until - end) if is_bounded else size
            positions = np.where(are_padding, count + (positions - count) % reach, positions)
        datasets, draws = streams.timetable(first + positions)
        if not holdings.are_common.any():
            return streams.ids(datasets, draws) if len(draws) else draws
        rest, own = self.rest_behind(epoch), np.flatnonzero(~holdings.are_common[datasets])
        turns = (np.array(rest.read)[datasets] if rest else 0) + draws * len(self._sizes) + partition
        ids = holdings.first_ids[datasets] + turns % np.diff(holdings.first_ids)[datasets]
        ids[own] = streams.ids(datasets[own], draws[own]) if len(own) else 0
        return ids

    def spares(self, partition: int, epoch: int, key: int, batch: Indices, at_once: int) -> Iterator[Indices]:
        """With a cache they come from the batch's own shards, because it may hold no others."""
        edges = self.holdings.lane_edges
        cells = np.sort(distinct(find_runs(edges, batch)[0]))
        _, starts, stops = self.holdings.ranges(range(partition, partition + 1))
        if self._manifest.cache:
            starts, stops = np.maximum(starts[:, None], edges[cells]), np.minimum(stops[:, None], edges[cells + 1])
            starts, stops = starts[starts < stops], stops[starts < stops]
        totals = running_totals(stops - starts)
        for first in range(0, total := int(totals[-1]), at_once):
            ranges, within = find_runs(totals, (key % total + np.arange(first, min(total, first + at_once))) % total)
            yield starts[ranges] + within

    def outlook(self, partition: int, epoch: int, position: int) -> ShardOutlook:
        (streams, (first,)), count = self.streams(range(partition, partition + 1), epoch), int(self.lengths[partition])
        return self._outlook_at(partition, streams, first + min(position, max(0, count - 1))).within(int(first), count)

    def _outlook_at(self, partition: int, streams: Streams, moment: int) -> ShardOutlook:
        holdings, active = self.holdings, streams.active()
        draws = streams.timetable.draws_before(np.array([moment]))[0][active]
        here = streams.under_way(active, draws)
        now, numbers = here.current_blocks()
        are_going = here.firsts[1:] > here.firsts[:-1]
        ends = draws + here.blocks.starts[numbers + 1] - here.positions
        until = streams.timetable.moments_of(active[are_going], ends[are_going] - 1).min(initial=NEVER - 1) + 1
        following = streams.under_way(active, ends).current_blocks()[0]
        # The shard in which an aligned lap begins is needed again at its end.
        begun = here.blocks.lanes.table.start[here.firsts[:-1][are_going & holdings.are_aligned[active]]]
        lent = holdings.lent(range(partition, partition + 1))
        return ShardOutlook(
            [*holdings.shards_of(now.start, now.stop)[1].tolist(), *holdings.shards_of(*lent[1:])[1].tolist()],
            holdings.shards_of(np.append(following.start, begun), np.append(following.stop, begun + 1))[1].tolist(),
            int(until),
        )

    def first_lanes(self, epoch: int, position: int) -> LaneTable:
        """The current blocks of all partitions."""
        streams, firsts = self.streams(range(len(self._sizes)), epoch)
        active, draws = streams.active(), streams.timetable.draws_before(firsts + np.minimum(position, self.lengths))
        return streams.under_way(active, draws.ravel()[active]).current_blocks()[0]
