"""Where streams stand in their laps, and so which shards a cache must hold now and next."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardtool.core.runs import Indices, find_runs, numbers_in_runs, running_totals
from shardtool.documents.history import LaneTable
from shardtool.documents.holdings import Holdings
from shardtool.order import NEVER, ShardOutlook
from shardtool.order.streams import Streams

if TYPE_CHECKING:
    from shardtool.order.epochs import LaneOrder

Flags = NDArray[np.bool_]

_WARNING_PART = 8  # A phase's first blocks are fetched during the last such part of the phase before it.


class UnderWay:
    """The lap that each of some streams is in, after so many draws."""

    def __init__(self, streams: Streams, which: Indices, draws: Indices) -> None:
        self.laps, within = streams.laps(which, draws)
        self.blocks, self.firsts = streams.blocks(which, self.laps)  # the lane at which each lap begins
        self.positions = self.blocks.merge.starts[self.firsts[:-1]] + within

    def unread(self, low: Indices, high: Indices) -> LaneTable:
        """What is left of each lap's lanes from `low` up to `high`."""
        lanes, which = numbers_in_runs(low, high - low), np.repeat(np.arange(len(low)), high - low)
        table = self.blocks.lanes.table.take(lanes)._replace(first=self.blocks.cursors(lanes, self.positions[which]))
        return table.take(table.first < table.last)

    def current_blocks(self) -> tuple[LaneTable, Indices]:
        """What is left of the block that each lap is in, and the numbers of those blocks."""
        last = find_runs(self.blocks.cuts, self.firsts[1:])[0] - 1
        numbers = np.minimum(find_runs(self.blocks.starts, self.positions)[0], last)
        low = np.maximum(self.blocks.cuts[numbers], self.firsts[:-1])  # A stream that has run dry has no lanes.
        return self.unread(low, self.blocks.cuts[numbers + 1]), numbers


def _active(holdings: Holdings, streams: Streams, are_drawn: Flags) -> Indices:
    """The streams that are drawn from, and that have lanes. `are_drawn` has a column for each dataset."""
    has_lanes = (streams.left + streams.sizes > 0).reshape(-1, streams.datasets) & ~holdings.are_common
    return np.flatnonzero(has_lanes & are_drawn)


def _are_unpaused(holdings: Holdings) -> Flags:
    return np.array(holdings.manifest.weights or [1] * len(holdings.are_common)) > 0


def _lent(holdings: Holdings, partitions: range, are_drawn: Flags) -> Indices:
    """With phases, a common dataset waits for its own as any other does."""
    lent = holdings.lent(partitions)
    if not holdings.manifest.budget:
        return lent
    return lent[:, are_drawn[lent[0] - partitions.start, find_runs(holdings.first_ids, lent[1])[0]]]


def current_ranges(order: "LaneOrder", epoch: int, position: int) -> Indices:
    """As `range_table`, for what all partitions need at a position."""
    holdings, everyone, positions = order.holdings, range(len(order.lengths)), np.minimum(position, order.lengths)
    (streams, firsts), are_drawn = order.streams(everyone, epoch), _are_unpaused(holdings)
    if (table := order.phases(everyone)) is not None:
        phases = (table.sum(axis=2).cumsum(axis=1)[:, :-1] <= positions[:, None]).sum(axis=1)
        are_drawn = table[everyone, phases] > 0
    active = _active(holdings, streams, are_drawn)
    draws = streams.timetable.draws_before(firsts + positions).ravel()[active]
    lanes = UnderWay(streams, active, draws).current_blocks()[0]
    return np.concatenate([[lanes.partition, lanes.start, lanes.stop], _lent(holdings, everyone, are_drawn)], axis=1)


class _Horizon(NamedTuple):
    """How far phases let a cache look. The first two have an item for each dataset."""

    present: Indices  # the draws that it has left in the present phase
    coming: Indices  # and with those of the phases that are about to begin
    until: int  # the position from which that changes


def _horizon(table: Indices, position: int, drawn: Indices) -> _Horizon:
    """`table` has a partition's draws by phase and dataset, of which it has made those that are `drawn`."""
    starts = running_totals(table.sum(axis=1))
    warnings = starts[:-1] - 1 - np.diff(starts[:-1], prepend=0) // _WARNING_PART
    begun, near = starts[:-1] <= position, warnings <= position
    changes = np.append(starts, warnings)
    until = int(changes[changes > position].min(initial=NEVER))
    return _Horizon(table[begun].sum(axis=0) - drawn, table[near].sum(axis=0) - drawn, until)


def outlook_at(order: "LaneOrder", partition: int, epoch: int, position: int) -> ShardOutlook:
    """Its `until` is a position, which may lie beyond the epoch."""
    holdings, own = order.holdings, range(partition, partition + 1)
    streams, first = order.streams(own, epoch)
    timetable, endless = streams.timetable, NEVER * _are_unpaused(holdings)
    drawn, horizon = timetable.draws_before(first + position)[0], _Horizon(endless, endless, NEVER)
    if (table := order.phases(own)) is not None:
        horizon = _horizon(table[0], position, drawn - timetable.draws_before(first)[0])
    active = _active(holdings, streams, horizon.coming > 0)
    here = UnderWay(streams, active, drawn[active])
    blocks, numbers = here.current_blocks()
    left = here.blocks.starts[numbers + 1] - here.positions  # in each stream's block
    are_going, ends = here.firsts[1:] > here.firsts[:-1], drawn[active] + left
    end_soon = are_going & (left <= horizon.present[active])
    until = timetable.moments_of(active[end_soon], ends[end_soon] - 1).min(initial=NEVER) + 1 - first[0]
    go_on = (horizon.present[active] > 0) & (left < horizon.coming[active])
    following = UnderWay(streams, active[go_on], ends[go_on]).current_blocks()[0]
    # The shard in which an aligned lap begins is needed again at its end.
    begun = here.blocks.lanes.table.start[here.firsts[:-1][are_going & holdings.are_aligned[active]]]
    lent = _lent(holdings, own, horizon.coming[None] > 0)
    starts, stops = np.append(blocks.start, lent[1]), np.append(blocks.stop, lent[2])
    return ShardOutlook(
        holdings.shards_of(starts, stops)[1].tolist(),
        holdings.shards_of(np.append(following.start, begun), np.append(following.stop, begun + 1))[1].tolist(),
        min(int(until), horizon.until),
    )


def block_ends(holdings: Holdings, streams: Streams, first: int, count: int) -> Indices:
    """Where a cache moves on to other shards, among `count` positions from the moment `first`."""
    most = holdings.manifest.block_lanes
    before, after = (streams.timetable.draws_before(np.array([first + each]))[0] for each in (0, count))
    lanes = np.bincount(find_runs(holdings.first_ids, streams.own.start)[0], minlength=len(most))
    seams = [np.zeros(0, np.int64)]
    for stream in _active(holdings, streams, _are_unpaused(holdings)):
        (lap, last), (within, _) = streams.laps(np.array([stream] * 2), np.array([before[stream], after[stream] - 1]))
        # A cache keeps a stream of two blocks for good, apart from what a change has left it.
        laps = np.arange(lap, last + 1 if lanes[stream] > 2 * most[stream] else 0)
        if most[stream] and len(laps) and before[stream] < after[stream]:
            ends = before[stream] - within + streams.blocks(np.full_like(laps, stream), laps)[0].starts[1:]
            ends = ends[(before[stream] < ends) & (ends <= after[stream])]
            seams.append(streams.timetable.moments_of(np.full_like(ends, stream), ends - 1) + 1 - first)
    return np.concatenate(seams)
