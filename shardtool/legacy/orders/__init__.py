"""The orders "feistel-1" and "blocks-1", which releases up to 0.2.0 wrote. spec/earlier-orders.md specifies them."""

from shardtool.documents.history import Start
from shardtool.documents.manifest import Manifest, dataset_sizes
from shardtool.legacy.orders.blocks import BlockOrder
from shardtool.legacy.orders.carryover import CarriedOrder, Unread
from shardtool.legacy.orders.continued import ContinuedOrder
from shardtool.legacy.orders.feistel import FeistelOrder
from shardtool.legacy.orders.progress import Carryover, PassProgress, interrupted_epoch
from shardtool.order import Order, PlannedOrder


def order_of(manifest: Manifest, shuffle: bool) -> PlannedOrder:
    """The order of whole epochs. With weights it carries on from earlier plans, because passes span epochs."""
    progress = interrupted_epoch(manifest) if manifest.weights else None
    if isinstance(progress, PassProgress) and progress.shuffle == shuffle:
        return _continued(manifest, progress, is_rest=False)
    return _ordinary(manifest, shuffle)


def rest_of_epoch(manifest: Manifest) -> Order:
    interrupted = interrupted_epoch(manifest)
    assert interrupted
    if isinstance(interrupted, Carryover):
        return CarriedOrder(manifest, interrupted)
    return _continued(manifest, interrupted, is_rest=True)


def start_of(manifest: Manifest) -> Start | None:
    """These manifests record no step number, so it is taken from the samples that each earlier rank had read."""
    if (interrupted := interrupted_epoch(manifest)) is None:
        return None
    changes = [each for each in manifest.history if each.state == interrupted.state]
    if changes:
        ranks = changes[-1].world_size
    else:
        ranks = len(interrupted.partitions if isinstance(interrupted, Carryover) else manifest.partitions)
    return Start(
        given=interrupted.state,
        plan=manifest.history.index(changes[-1]) if changes else len(manifest.history),
        epoch=interrupted.epoch,
        shuffle=interrupted.shuffle,
        is_carried=True,
        rank_samples=max(0, sum(dataset_sizes(manifest)) - sum(interrupted.remaining)) // ranks,
        stopped_epoch=interrupted.epoch,
    )


def _ordinary(manifest: Manifest, shuffle: bool) -> PlannedOrder:
    return FeistelOrder(manifest, shuffle) if manifest.order == "feistel-1" else BlockOrder(manifest, shuffle)


def _continued(manifest: Manifest, progress: PassProgress, *, is_rest: bool) -> PlannedOrder:
    unread = Unread(manifest, progress.carryover) if progress.carryover else None
    return ContinuedOrder(manifest, progress, _ordinary(manifest, progress.shuffle), unread, is_rest=is_rest)
