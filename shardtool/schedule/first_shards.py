"""The shards that a cache must hold before training can start."""

from typing import cast

from shardtool.documents.manifest import Manifest
from shardtool.order import CachedOrder
from shardtool.order.epochs import LaneOrder
from shardtool.order.outlooks import current_ranges
from shardtool.schedule.orders import order_of, rest_of_epoch, start_of


def first_shards(manifest: Manifest, nodes: range) -> list[list[int]]:
    """What these nodes' caches need for their first step, which is in epoch 0 or at the place of the latest change."""
    start, count = start_of(manifest), len(manifest.partitions)
    shuffle, epoch, position = (start.shuffle, start.epoch, start.consumed // count) if start else (True, 0, 0)
    order = rest_of_epoch(manifest) if start and start.is_carried else order_of(manifest, shuffle)
    if position >= order.lengths.max():
        order, epoch, position = order_of(manifest, shuffle), epoch + 1, 0
    partitions = [manifest.nodes[node].partitions for node in nodes]
    if isinstance(order, LaneOrder):
        shards = dict(enumerate(order.holdings.by_partition(current_ranges(order, epoch, position))))
    else:
        shards = {
            each: cast(CachedOrder, order).outlook(each, epoch, position).now for own in partitions for each in own
        }
    return [list(dict.fromkeys(shard for each in own for shard in shards[each])) for own in partitions]
