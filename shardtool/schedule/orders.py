"""Which order a manifest has. Those of earlier releases are imported on demand."""

from typing import cast

import numpy as np

from shardtool.documents.history import Start
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest
from shardtool.order import CachedOrder, Order, PlannedOrder
from shardtool.order.streams import LaneOrder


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


def first_shards(manifest: Manifest, nodes: range) -> list[list[int]]:
    """What these nodes' caches need for their first step, which is in epoch 0 or at the place of the latest change."""
    start, count = start_of(manifest), len(manifest.partitions)
    shuffle, epoch, position = (start.shuffle, start.epoch, start.consumed // count) if start else (True, 0, 0)
    order = rest_of_epoch(manifest) if start and start.is_carried else order_of(manifest, shuffle)
    if position >= order.lengths.max():
        order, epoch, position = order_of(manifest, shuffle), epoch + 1, 0
    partitions = [manifest.nodes[node].partitions for node in nodes]
    if isinstance(order, LaneOrder):
        holdings, lanes = Holdings(manifest), order.first_lanes(epoch, position)
        ranges = np.concatenate([[lanes.partition, lanes.start, lanes.stop], holdings.lent(range(count))], axis=1)
        shards = dict(enumerate(holdings.by_partition(ranges)))
    else:
        shards = {
            each: cast(CachedOrder, order).outlook(each, epoch, position).now for own in partitions for each in own
        }
    return [list(dict.fromkeys(shard for each in own for shard in shards[each])) for own in partitions]
