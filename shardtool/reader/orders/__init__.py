"""The order of each partition in each epoch, as a pure function of position. docs/order.md specifies it.

A sample's id is its number in its dataset, plus the samples of all earlier datasets.
"""

from collections.abc import Callable
from typing import Protocol

from shardtool.core.runs import Indices
from shardtool.documents.manifest import Manifest
from shardtool.reader.orders.feistel import FeistelOrder


class Order(Protocol):
    lengths: Indices  # of each partition's epoch

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        """The samples at these positions. Positions past the partition's end start it again."""


_ORDERS: dict[str, Callable[[Manifest, bool], Order]] = {"feistel-1": FeistelOrder}


def order_of(manifest: Manifest, shuffle: bool) -> Order:
    return _ORDERS[manifest.order](manifest, shuffle)
