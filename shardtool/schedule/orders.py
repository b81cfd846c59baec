"""Which order a manifest reads each epoch in. The orders that only some manifests need are imported on demand."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from shardtool.documents.history import Carryover, PassProgress
from shardtool.documents.manifest import Manifest
from shardtool.order import Order, PlannedOrder
from shardtool.order.feistel import FeistelOrder

if TYPE_CHECKING:
    from shardtool.order.blocks import BlockOrder
    from shardtool.order.strands import Filter


def order_of(manifest: Manifest, shuffle: bool) -> PlannedOrder:
    """The order of whole epochs. With weights it carries on from earlier plans, because passes span epochs."""
    progress = manifest.progress
    if progress and manifest.weights and progress.shuffle == shuffle:
        return _continued(manifest, progress, is_rest=False)
    return _ordinary(manifest, shuffle)


def rest_of_epoch(manifest: Manifest) -> Order:
    """The order of what was left of the epoch that `plan --from --resume` interrupted."""
    if manifest.progress:
        return _continued(manifest, manifest.progress, is_rest=True)
    from shardtool.legacy.carryover import CarriedOrder

    return CarriedOrder(manifest)


def unread_filter(manifest: Manifest, carryover: Carryover | None) -> "Filter | None":
    """What tells the samples of a pass that release 0.1.0 began, if one is still under way."""
    if carryover is None:
        return None
    from shardtool.legacy.carryover import Unread

    return Unread(manifest, carryover)


def first_shards(manifest: Manifest) -> Callable[[int], list[int]]:
    """What a node with a cache needs for its first step, which is in epoch 0 or at the place of the latest change."""
    progress = manifest.progress
    if progress and any(progress.remaining):
        order, epoch = rest_of_epoch(manifest), progress.epoch
    else:
        order, epoch = order_of(manifest, progress.shuffle if progress else True), progress.epoch + 1 if progress else 0

    def of_node(node: int) -> list[int]:
        outlooks = (cast("BlockOrder", order).outlook(each, epoch, 0) for each in manifest.nodes[node].partitions)
        return list(dict.fromkeys(shard for outlook in outlooks for shard in outlook.now))

    return of_node


def _ordinary(manifest: Manifest, shuffle: bool) -> PlannedOrder:
    """The order that the manifest names, ignoring any earlier plans."""
    if manifest.order == "feistel-1":
        return FeistelOrder(manifest, shuffle)
    from shardtool.order.blocks import BlockOrder

    return BlockOrder(manifest, shuffle)


def _continued(manifest: Manifest, progress: PassProgress, *, is_rest: bool) -> PlannedOrder:
    from shardtool.order.continued import ContinuedOrder

    ordinary, unread = _ordinary(manifest, progress.shuffle), unread_filter(manifest, progress.carryover)
    return ContinuedOrder(manifest, progress, ordinary, unread, is_rest=is_rest)
