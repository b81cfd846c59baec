"""Which kind of run a manifest has."""

from typing import TYPE_CHECKING

from shardtool.documents.manifest import Manifest
from shardtool.documents.state import Pace
from shardtool.schedule.run import Run

if TYPE_CHECKING:
    from shardtool.documents.parts import Parts


def run_class(manifest: Manifest) -> type[Run]:
    if not manifest.buckets:
        return Run
    from shardtool.schedule.bucketed import BucketRun

    return BucketRun


def run_at(pace: Pace, manifest: Manifest, name: str, shuffle: bool, parts: "Parts") -> Run:
    """With the settings that a state has recorded."""
    ranks = pace.global_batch_size // pace.batch_size
    return run_class(manifest)(
        manifest, name, shuffle, ranks, pace.batch_size, pace.remainder, parts, pace.batch_budget
    )
