"""The order "lanes-1". A stream is a partition's lanes of one dataset: what a change has left, then pass after pass."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardtool.core.permutation import derive_key, hash_numbers
from shardtool.core.runs import Indices, distinct, find_runs, numbers_in_runs, running_totals
from shardtool.documents.history import LaneTable, Rest
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import length, range_table
from shardtool.order import NEVER, ShardOutlook
from shardtool.order.lanes import Blocks, Lanes, Remnant, keys_of, remnants_in
from shardtool.order.timetable import BySize, ByWeight, periods


class Resting(NamedTuple):
    """A partition's own lane, and the next pass that it would begin."""

    partition: int
    start: int
    stop: int
    next_pass: int


class Standing(NamedTuple):
    """How far a run has read."""

    read: list[int]  # from each dataset, in the whole run
    left_in_epoch: int
    turn: int  # where the weighted mix stands within its period
    unread: list[Remnant]  # of the passes that are under way
    resting: list[Resting]


def own_lanes(holdings: Holdings, partitions: Sequence[int]) -> LaneTable:
    """The partitions' ranges, cut where lanes end."""
    owners, starts, stops = range_table(holdings.manifest, partitions)
    edges = holdings.lane_edges
    firsts = find_runs(edges, starts)[0]
    counts = edges.searchsorted(stops) - firsts
    cells, ranges = numbers_in_runs(firsts, counts), np.repeat(np.arange(len(starts)), counts)
    starts, stops = np.maximum(starts[ranges], edges[cells]), np.minimum(stops[ranges], edges[cells + 1])
    zeros, sizes = np.zeros_like(starts), stops - starts
    return LaneTable(owners[ranges], zeros, starts, stops, zeros, sizes, zeros, sizes, zeros)


class Streams:
    """Those of some consecutive partitions, numbered by partition and then by dataset.

    A lap is one of a stream's whole passes, counted from the latest change. Lap -1 is what that change left.
    """

    def __init__(self, holdings: Holdings, partitions: range, shuffle: bool, rest: Rest | None) -> None:
        manifest, own = holdings.manifest, own_lanes(holdings, partitions)
        self._holdings, self._shuffle, self._rest = holdings, shuffle, rest
        self.datasets = len(manifest.datasets)
        self.own = own
        left = holdings.remnants.of(partitions) if rest else own.take(slice(0))
        table = LaneTable._make(map(np.concatenate, zip(left, own, strict=True)))
        streams = (table.partition - partitions.start) * self.datasets + find_runs(holdings.first_ids, table.start)[0]
        # Each stream has two slots of lanes: those that were left, and its own.
        slots = 2 * streams + (np.arange(len(streams)) >= len(left.start))
        order = np.argsort(slots, kind="stable")
        self._table = table.take(order)
        self._slot_starts = slots[order].searchsorted(np.arange(2 * len(partitions) * self.datasets + 1))
        samples = np.diff(running_totals(self._table.last - self._table.first)[self._slot_starts])
        self.left, self.sizes = samples[::2], samples[1::2]
        self.first_passes = np.array(rest.passes if rest else [0] * self.datasets)
        self.timetable = (
            ByWeight(manifest.weights, rest.turn if rest else 0)
            if manifest.weights
            else BySize(self.left.reshape(-1, self.datasets), self.sizes.reshape(-1, self.datasets))
        )
        self._latest: tuple[bytes, tuple[Blocks, Indices]] | None = None

    def laps(self, streams: Indices, draws: Indices) -> tuple[Indices, Indices]:
        """The lap of each draw, and its position in that."""
        return periods(draws, self.left.take(streams), self.sizes.take(streams))

    def blocks(self, streams: Indices, laps: Indices) -> tuple[Blocks, Indices]:
        """These laps one after another, and the lane at which each begins. The latest serve many batches."""
        latest, name = self._latest, streams.tobytes() + laps.tobytes()
        if latest is None or latest[0] != name:
            latest = self._latest = name, self._arranged(streams, laps)
        return latest[1]

    def _arranged(self, streams: Indices, laps: Indices) -> tuple[Blocks, Indices]:
        manifest, slots = self._holdings.manifest, 2 * streams + (laps >= 0)
        counts = self._slot_starts[slots + 1] - self._slot_starts[slots]
        table = self._table.take(numbers_in_runs(self._slot_starts[slots], counts))
        which, firsts = np.repeat(np.arange(len(slots)), counts), running_totals(counts)
        datasets = streams[which] % self.datasets
        table = table._replace(
            number=np.where(laps[which] < 0, table.number, self.first_passes[datasets] + laps[which])
        )
        places, most = np.arange(len(which)), np.ones_like(which)
        if self._shuffle:
            edges = self._holdings.lane_edges
            by_hash = keys_of(manifest.seed, "lanes", table.number, edges[find_runs(edges, table.start)[0]])
            # Aligned lanes only rotate. However a party's shards cut them, each shard is then needed for one stretch.
            turns = hash_numbers(derive_key(manifest.seed, "rotation"), table.number) >> np.uint64(1)
            rotated = (places - firsts[which] + turns.view(np.int64) % counts[which]) % counts[which]
            places = np.where(self._holdings.are_aligned[datasets], rotated.view(np.uint64), by_hash)
            most = np.array([lanes or NEVER for lanes in manifest.block_lanes])[datasets]
        table = table.take(np.lexsort((places, table.stage, which)))
        stages = np.cumsum((np.diff(which, prepend=0) != 0) | (np.diff(table.stage, prepend=0) != 0))
        lanes = Lanes(table, self._rest.bitmaps if self._rest else b"", manifest.seed if self._shuffle else None)
        return Blocks(lanes, stages, most), firsts

    def ids(self, streams: Indices, draws: Indices) -> Indices:
        if (streams == streams[0]).all() and (np.diff(draws) == 1).all():
            (lap, last_lap), (start, _) = self.laps(streams[:1], draws[[0, -1]])
            if lap == last_lap:
                return self.blocks(streams[:1], np.array([lap]))[0].ids_between(start, start + len(draws))
        laps, positions = self.laps(streams, draws)
        codes = (laps + 1) * len(self.sizes) + streams
        different = np.sort(distinct(codes))
        blocks, firsts = self.blocks(different % len(self.sizes), different // len(self.sizes) - 1)
        return blocks.ids(blocks.merge.starts[firsts].take(different.searchsorted(codes)) + positions)

    def active(self) -> Indices:
        """The streams that are drawn from, and that have lanes."""
        weights, streams = self._holdings.manifest.weights, np.arange(len(self.sizes))
        are_drawn = (np.array(weights or 1) > 0) & ~self._holdings.are_common
        active: Indices = streams[are_drawn[streams % self.datasets] & (self.left + self.sizes > 0)]
        return active

    def under_way(self, streams: Indices, draws: Indices) -> "UnderWay":
        laps, positions = self.laps(streams, draws)
        blocks, firsts = self.blocks(streams, laps)
        return UnderWay(blocks, firsts, laps, blocks.merge.starts[firsts[:-1]] + positions)


class UnderWay(NamedTuple):
    """The lap that each of some streams is in."""

    blocks: Blocks
    firsts: Indices  # the lane at which each lap begins
    laps: Indices
    positions: Indices

    def unread(self, low: Indices, high: Indices) -> tuple[LaneTable, Indices]:
        """What is left of each lap's lanes from `low` up to `high`, and which of the laps each belongs to."""
        lanes, which = numbers_in_runs(low, high - low), np.repeat(np.arange(len(low)), high - low)
        table = self.blocks.lanes.table.take(lanes)._replace(first=self.blocks.cursors(lanes, self.positions[which]))
        return table.take(table.first < table.last), which[table.first < table.last]

    def current_blocks(self) -> tuple[LaneTable, Indices]:
        """What is left of the block that each lap is in, and the numbers of those blocks."""
        last = find_runs(self.blocks.cuts, self.firsts[1:])[0] - 1
        numbers = np.minimum(find_runs(self.blocks.starts, self.positions)[0], last)
        low = np.maximum(self.blocks.cuts[numbers], self.firsts[:-1])  # A stream that has run dry has no lanes.
        return self.unread(low, self.blocks.cuts[numbers + 1])[0], numbers


class LaneOrder:
    """The rest of the epoch that a change interrupted if `is_rest`, and otherwise whole epochs."""

    def __init__(self, holdings: Holdings, shuffle: bool, *, is_rest: bool = False) -> None:
        manifest = self._manifest = holdings.manifest
        self._holdings, self._shuffle, self._is_rest = holdings, shuffle, is_rest
        self._sizes = np.array(list(map(length, manifest.partitions)))
        self.lengths = np.array(manifest.rest.lengths) if manifest.rest and is_rest else self._sizes
        self._streams: dict[tuple[range, bool], Streams] = {}

    def _rest_behind(self, epoch: int) -> Rest | None:
        """Epochs before the change, which only a reader without the run's state meets, begin with the first pass."""
        rest = self._manifest.rest
        return rest if rest and (self._is_rest or (epoch > rest.epoch and rest.shuffle == self._shuffle)) else None

    def _at(self, partitions: range, epoch: int) -> tuple[Streams, Indices]:
        """The partitions' streams, and the moments at which the epoch begins in them."""
        rest, sizes = self._rest_behind(epoch), self._sizes[partitions.start : partitions.stop]
        if (partitions, bool(rest)) not in self._streams:
            self._streams[partitions, bool(rest)] = Streams(self._holdings, partitions, self._shuffle, rest)
        if rest and not self._is_rest:
            firsts = rest.lengths[partitions.start : partitions.stop] + (epoch - rest.epoch - 1) * sizes
        else:
            firsts = (0 if rest else epoch) * sizes
        return self._streams[partitions, bool(rest)], firsts

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        streams, (first,) = self._at(range(partition, partition + 1), epoch)
        holdings, count, size = self._holdings, int(self.lengths[partition]), int(self._sizes[partition])
        are_padding = positions >= count
        if are_padding.any() and not size:
            ids = np.full_like(positions, holdings.borrowed(partition))
            ids[~are_padding] = self.ids(partition, epoch, positions[~are_padding]) if count else 0
            return ids
        if are_padding.any():
            # Padding is the start of the next epoch. A cache has that at hand, but only about a lane's worth.
            is_bounded = self._manifest.cache or self._manifest.is_aligned
            reach = size // len(streams.own.start) if is_bounded else size
            positions = np.where(are_padding, count + (positions - count) % reach, positions)
        datasets, draws = streams.timetable(first + positions)
        if not holdings.are_common.any():
            return streams.ids(datasets, draws) if len(draws) else draws
        rest, own = self._rest_behind(epoch), np.flatnonzero(~holdings.are_common[datasets])
        turns = (np.array(rest.read)[datasets] if rest else 0) + draws * len(self._sizes) + partition
        ids = holdings.first_ids[datasets] + turns % np.diff(holdings.first_ids)[datasets]
        ids[own] = streams.ids(datasets[own], draws[own]) if len(own) else 0
        return ids

    def spares(self, partition: int, epoch: int, key: int, batch: Indices, at_once: int) -> Iterator[Indices]:
        """With a cache they come from the batch's own shards, because it may hold no others."""
        edges = self._holdings.lane_edges
        cells = np.sort(distinct(find_runs(edges, batch)[0]))
        _, starts, stops = self._holdings.ranges(range(partition, partition + 1))
        if self._manifest.cache:
            starts, stops = np.maximum(starts[:, None], edges[cells]), np.minimum(stops[:, None], edges[cells + 1])
            starts, stops = starts[starts < stops], stops[starts < stops]
        totals = running_totals(stops - starts)
        for first in range(0, total := int(totals[-1]), at_once):
            ranges, within = find_runs(totals, (key % total + np.arange(first, min(total, first + at_once))) % total)
            yield starts[ranges] + within

    def outlook(self, partition: int, epoch: int, position: int) -> ShardOutlook:
        streams, firsts = self._at(range(partition, partition + 1), epoch)
        holdings, count, active = self._holdings, int(self.lengths[partition]), streams.active()
        draws = streams.timetable.draws_before(firsts + min(position, max(0, count - 1)))[0][active]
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
        ).within(int(firsts[0]), count)

    def first_lanes(self, epoch: int, position: int) -> LaneTable:
        """The current blocks of all partitions."""
        streams, firsts = self._at(range(len(self._sizes)), epoch)
        active, draws = streams.active(), streams.timetable.draws_before(firsts + np.minimum(position, self.lengths))
        return streams.under_way(active, draws.ravel()[active]).current_blocks()[0]

    def standing(self, epoch: int, given: Indices) -> Standing:
        """How far the run has read, once each partition has given so many samples of the epoch."""
        (streams, firsts), rest = self._at(range(len(self._sizes)), epoch), self._rest_behind(epoch)
        holdings, weights = self._holdings, self._manifest.weights
        draws = streams.timetable.draws_before(firsts + given)
        here = streams.under_way(np.arange(draws.size), draws.ravel())
        is_begun = (here.laps < 0) | (here.positions > here.blocks.merge.starts[here.firsts[:-1]])
        is_begun &= np.tile(~holdings.are_common, len(draws))
        unread = here.unread(here.firsts[:-1], np.where(is_begun, here.firsts[1:], here.firsts[:-1]))[0]
        next_passes = streams.first_passes + (here.laps + is_begun).reshape(draws.shape)
        own = streams.own
        passes = next_passes[own.partition, find_runs(holdings.first_ids, own.start)[0]]
        return Standing(
            read=(draws.sum(axis=0) + (rest.read if rest else 0)).tolist(),
            left_in_epoch=int((self.lengths - given).sum()),
            turn=int(firsts[0] + given[0] + (rest.turn if rest else 0)) % sum(weights) if weights else 0,
            unread=remnants_in(unread, rest.bitmaps if rest else b""),
            resting=list(map(Resting._make, np.stack([own.partition, own.start, own.stop, passes], axis=1).tolist())),
        )
