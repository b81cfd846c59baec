"""The order of each partition in each epoch, as a pure function of position. spec/order.md specifies it.

Read `merge`, `lanes`, `timetable`, `streams` and `epochs` in that order. A plain plan needs no others. A sample's id is
its number in its dataset, plus the samples of all earlier datasets. Entries have ids in the same way.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from shardtool.core.runs import Indices

NEVER = 2**62


class ShardOutlook(NamedTuple):
    """The shards that a partition needs at some moment, numbered through all datasets."""

    now: list[int]
    next: list[int]
    until: int  # the moment from which that changes

    def within(self, first_moment: int, size: int) -> "ShardOutlook":
        """The same outlook, with `until` as a position in the epoch that begins at `first_moment`."""
        until = self.until - first_moment
        return self._replace(until=until if until < size else NEVER)


class Order(Protocol):
    lengths: Indices  # of each partition's epoch

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        """The samples at these positions. Positions past the partition's end are padding."""


class PlannedOrder(Order, Protocol):
    """The order of whole epochs."""

    def spares(self, partition: int, epoch: int, key: int, batch: Indices, at_once: int) -> Iterator[Indices]:
        """Samples that may stand in for those of a batch that a transform has skipped."""


class CachedOrder(Order, Protocol):
    def outlook(self, partition: int, epoch: int, position: int) -> ShardOutlook: ...
