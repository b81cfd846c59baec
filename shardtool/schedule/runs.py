"""Which kind of run a manifest has."""

from typing import TYPE_CHECKING

from shardtool.core.errors import UsageError
from shardtool.documents.manifest import Manifest
from shardtool.documents.state import LARGEST_BATCH, Pace, Remainder
from shardtool.schedule.run import Run

if TYPE_CHECKING:
    from shardtool.documents.parts import Parts


def new_run(
    manifest: Manifest,
    name: str,
    shuffle: bool,
    world_size: int,
    batch_size: int,
    remainder: Remainder,
    parts: "Parts | None" = None,
    budget: float = 0.0,
) -> Run:
    if budget and not (manifest.sql and manifest.sql.length):
        raise UsageError(
            f"A batch budget needs the samples' lengths. Plan {name} again with --length, such as --length __tokens__."
        )
    if not manifest.buckets:
        return Run(manifest, name, shuffle, world_size, batch_size, remainder, parts)
    from shardtool.schedule.bucketed import BucketRun

    return BucketRun(manifest, name, shuffle, world_size, min(batch_size, LARGEST_BATCH), remainder, parts, budget)


def run_at(pace: Pace, manifest: Manifest, name: str, shuffle: bool, parts: "Parts") -> Run:
    """With the settings that a state has recorded."""
    ranks = pace.global_batch_size // pace.batch_size
    return new_run(manifest, name, shuffle, ranks, pace.batch_size, pace.remainder, parts, pace.batch_budget)
