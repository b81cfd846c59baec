"""The order of each partition in each epoch, as a pure function of position. spec/order.md specifies it.

A sample's id is its number in its dataset, plus the samples of all earlier datasets. The orders that only some
manifests need are imported on demand.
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
    """The order of whole epochs."""

    def spares(self, partition: int, epoch: int, key: int, batch: Indices, at_once: int) -> Iterator[Indices]:
        """Samples that may stand in for those of a batch that a transform has skipped."""


def ordinary_order(manifest: Manifest, shuffle: bool) -> PlannedOrder:
    """The order that the manifest names, ignoring any earlier plans."""
    if manifest.order == "feistel-1":
        return FeistelOrder(manifest, shuffle)
    from shardtool.reader.orders.blocks import BlockOrder

    return BlockOrder(manifest, shuffle)


def order_of(manifest: Manifest, shuffle: bool) -> PlannedOrder:
    """The order of whole epochs. With weights it carries on from earlier plans, because passes span epochs."""
    progress = manifest.progress
    if not (progress and manifest.weights and progress.shuffle == shuffle):
        return ordinary_order(manifest, shuffle)
    from shardtool.reader.orders.continued import ContinuedOrder

    return ContinuedOrder(manifest, progress, is_rest=False)


def rest_of_epoch(manifest: Manifest) -> Order:
    """The order of what was left of the epoch that `plan --from --resume` interrupted."""
    from shardtool.reader.orders.carried import CarriedOrder
    from shardtool.reader.orders.continued import ContinuedOrder

    if manifest.progress:
        return ContinuedOrder(manifest, manifest.progress, is_rest=True)
    assert manifest.carryover
    return CarriedOrder(manifest, manifest.carryover)
