"""Which order a manifest has. A run needs only its own, so each is imported on demand."""

from typing import TYPE_CHECKING

from shardtool.documents.history import Start
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest
from shardtool.order import Order, PlannedOrder

if TYPE_CHECKING:
    from shardtool.documents.parts import Parts


def order_of(manifest: Manifest, shuffle: bool, parts: "Parts | None" = None) -> PlannedOrder:
    """The order of whole epochs. Only its samples need the manifest's parts, and not its lengths or shards."""
    if manifest.has_lanes:
        from shardtool.order.epochs import LaneOrder

        return LaneOrder(Holdings(manifest), shuffle, parts)
    from shardtool.legacy import orders

    return orders.order_of(manifest, shuffle)


def rest_of_epoch(manifest: Manifest, parts: "Parts | None" = None) -> Order:
    """The order of what was left of the epoch that `plan --from --resume` interrupted."""
    if manifest.rest:
        from shardtool.order.epochs import LaneOrder

        return LaneOrder(Holdings(manifest), manifest.rest.shuffle, parts, is_rest=True)
    from shardtool.legacy import orders

    return orders.rest_of_epoch(manifest)


def start_of(manifest: Manifest) -> Start | None:
    if manifest.has_lanes:
        return manifest.start
    from shardtool.legacy import orders

    return orders.start_of(manifest)
