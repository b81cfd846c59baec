"""Putting back what a pool of buckets has not delivered yet, although the order has come past it."""

from collections import defaultdict

import numpy as np

from shardtool.core.runs import Indices, by_value, find_runs
from shardtool.documents.history import LaneTable
from shardtool.order.epochs import LaneOrder
from shardtool.order.lanes import Lanes
from shardtool.order.standing import Remnant, Standing, selected
from shardtool.planning.remnants import entries_of


class EntryOrder(LaneOrder):
    """In place of a sample it gives its entry, numbered on through the passes."""

    def _sample_ids(self, entries: Indices, passes: Indices) -> Indices:
        numbers: Indices = passes * self.holdings.first_ids[-1] + entries
        return numbers

    def _lanes(self, table: LaneTable) -> Lanes:
        return Lanes(table, self.bitmap, self._manifest.seed if self._shuffle else None, self._sample_ids)


def with_unread(standing: Standing, order: EntryOrder, epoch: int, passed: list[Indices], seed: int | None) -> Standing:
    """`passed` has the positions of each partition. Their entries join what is left of the same cell and pass."""
    holdings, read = order.holdings, np.array(standing.read)
    edges = holdings.lane_edges
    lanes: dict[tuple[int, int, int], list[Remnant]] = defaultdict(list)
    for each in standing.unread:
        lanes[each.partition, each.number, int(edges.searchsorted(each.start, side="right")) - 1].append(each)
    for partition, positions in enumerate(passed):
        passes, entries = np.divmod(order.ids(partition, epoch, positions), holdings.first_ids[-1])
        datasets = find_runs(holdings.first_ids, entries)[0]
        read -= np.bincount(datasets, minlength=len(read))
        passes, entries = passes[~holdings.are_common[datasets]], entries[~holdings.are_common[datasets]]
        for code, some in by_value(passes * len(edges) + find_runs(edges, entries)[0]):
            number, cell = divmod(code, len(edges))
            own = lanes[partition, number, cell]
            own[:] = [selected(partition, number, np.sort(np.append(entries_of(own, seed), entries[some])))]
    return standing._replace(
        read=read.tolist(),
        left_in_epoch=standing.left_in_epoch + sum(map(len, passed)),
        unread=[each for own in lanes.values() for each in own],
    )
