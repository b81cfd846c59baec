"""Which order a manifest has. Those of earlier releases are imported on demand."""

from shardtool.documents.history import Start
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest
from shardtool.order import Order, PlannedOrder
from shardtool.order.epochs import LaneOrder


def order_of(manifest: Manifest, shuffle: bool) -> PlannedOrder:
    """The order of whole epochs."""
    if manifest.has_lanes:
        return LaneOrder(Holdings(manifest), shuffle)
    from shardtool.legacy import orders

    return orders.order_of(manifest, shuffle)


def rest_of_epoch(manifest: Manifest) -> Order:
    """The order of what was left of the epoch that `plan --from --resume` interrupted."""
    if manifest.rest:
        return LaneOrder(Holdings(manifest), manifest.rest.shuffle, is_rest=True)
    from shardtool.legacy import orders

    return orders.rest_of_epoch(manifest)


def start_of(manifest: Manifest) -> Start | None:
    if manifest.has_lanes:
        return manifest.start
    from shardtool.legacy import orders

    return orders.start_of(manifest)
