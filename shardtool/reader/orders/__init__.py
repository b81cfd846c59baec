"""The order of each partition in each epoch, as a pure function of position. docs/order.md specifies it.

A sample's id is its number in its dataset, plus the samples of all earlier datasets.
"""

from collections.abc import Iterator
from typing import Protocol

from shardtool.core.runs import Indices
from shardtool.documents.manifest import Manifest
from shardtool.reader.orders.feistel import FeistelOrder


class Order(Protocol):
    lengths: Indices  # of each partition's epoch

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        """The samples at these positions. Positions past the partition's end are padding."""


class PlannedOrder(Order, Protocol):
    """The order of a whole epoch, as a manifest names it."""

    def positions_of(self, partition: int, epoch: int, ids: Indices) -> Indices:
        """The inverse of `ids`, where there are no weights."""

    def spares(self, partition: int, epoch: int, key: int, batch: Indices, at_once: int) -> Iterator[Indices]:
        """Samples that may stand in for those of a batch that a transform has skipped."""


def order_of(manifest: Manifest, shuffle: bool) -> PlannedOrder:
    if manifest.order == "feistel-1":
        return FeistelOrder(manifest, shuffle)
    from shardtool.reader.orders.blocks import BlockOrder  # only a manifest with a cache needs it

    return BlockOrder(manifest, shuffle)
