"""Telling ahead of time that a Reader would refuse its default remainder."""

from shardtool.core.errors import UsageError
from shardtool.documents.manifest import Manifest
from shardtool.schedule.run import Run, default_remainder


def _suits_default(manifest: Manifest, batch_size: int) -> bool:
    """Whether a Reader on the planned ranks needs no `remainder` argument."""
    if manifest.buckets:  # Its batches may be as small as they need to be.
        return all(manifest.partitions)
    try:
        Run(manifest, "", True, manifest.topology.world_size, batch_size, default_remainder(manifest)).check_fit()
    except UsageError:
        return False
    return True


def remainder_advice(manifest: Manifest) -> str | None:
    """How to read a manifest that is too small or too uneven for the default, before the batch size is known."""
    if _suits_default(manifest, 2):  # This is the smallest batch that can be half full.
        return None
    lengths = manifest.lengths
    if sum(lengths) < manifest.topology.world_size:
        return 'There are fewer samples than ranks, so read with remainder="mask".'
    return (
        f"Partitions of {min(lengths):,} to {max(lengths):,} samples are too uneven for equal steps without repeats, "
        'so read with remainder="mask", "pad" or "keep".'
    )
