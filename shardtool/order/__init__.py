"""The order of each partition in each epoch, as a pure function of position. spec/order.md specifies it.

A sample's id is its number in its dataset, plus the samples of all earlier datasets.
"""

from collections.abc import Iterator
from typing import Protocol

from shardtool.core.runs import Indices


class Order(Protocol):
    lengths: Indices  # of each partition's epoch

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        """The samples at these positions. Positions past the partition's end are padding."""


class PlannedOrder(Order, Protocol):
    """The order of whole epochs."""

    def spares(self, partition: int, epoch: int, key: int, batch: Indices, at_once: int) -> Iterator[Indices]:
        """Samples that may stand in for those of a batch that a transform has skipped."""
