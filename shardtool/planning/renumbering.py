"""Restating what a run has left once datasets have grown. The ids of every later dataset then move up."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from shardtool.core.runs import find_runs
from shardtool.documents.dataset import Dataset
from shardtool.documents.history import LaneTable
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest
from shardtool.order.standing import Remnant, selected
from shardtool.order.streams import own_lanes
from shardtool.planning.remnants import entries_of


def has_grown(old: Manifest, new: Manifest) -> bool:
    pairs = zip(old.datasets, new.datasets, strict=False)
    return any(len(before.shards) < len(after.shards) for before, after in pairs)


def before_growth(new: Manifest, old: Manifest) -> Manifest:
    """`new` without the shards that the datasets have gained since `old`. It serves only to number entries."""

    def trimmed(before: Dataset, after: Dataset) -> Dataset:
        count = len(before.shards)
        selection = after.selection and replace(after.selection, entries=after.selection.entries[:count])
        return replace(after, shards=after.shards[:count], selection=selection)

    return replace(new, datasets=[*map(trimmed, old.datasets, new.datasets), *new.datasets[len(old.datasets) :]])


def lanes_of_new_shards(holdings: Holdings, before: Holdings) -> LaneTable:
    """A range that goes on from an old shard into a new one is cut there, as at the end of any shard."""
    lanes = own_lanes(holdings, range(len(holdings.manifest.partitions)))
    datasets, numbers = find_runs(holdings.first_ids, lanes.start)
    return lanes.take(numbers >= np.diff(before.first_ids)[datasets])


def moved(remnants: list[Remnant], distance: int, seed: int | None) -> Iterator[Remnant]:
    """A lane's shuffle depends on its first id. So one that is partly read lists the samples that it has left."""
    for each in remnants:
        if distance and seed is not None and each.last - each.first < each.size:
            yield selected(each.partition, each.number, entries_of([each], seed) + distance)._replace(stage=each.stage)
        else:
            yield each._replace(start=each.start + distance, stop=each.stop + distance)
