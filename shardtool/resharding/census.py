"""The census: what has to be known about the keys before any shard is written."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices
from shardtool.engines import Report
from shardtool.resharding import ordering
from shardtool.resharding.buckets import Sorter, starts_of
from shardtool.resharding.spill import Bucket, size_of
from shardtool.resharding.work import Work
from shardtool.sources import keys

_MOST_BOUNDARIES = 2**22  # so that the driver's memory does not grow with the groups


def _one_per_cell(positions: Indices, cell: int) -> Indices:
    return positions[np.unique(positions // cell, return_index=True)[1]]


def group_boundaries(sorter: Sorter, buckets: list[Bucket], work: Work) -> Indices:
    """Positions at which a shard may end. Thinned on a fixed grid, so that they do not depend on the buckets."""
    *starts, rows = starts_of(buckets)
    cell = rows // _MOST_BOUNDARIES + 1
    find, tasks = functools.partial(_boundaries_in, sorter, cell), list(zip(buckets, starts, strict=True))
    found = work.map("Counting groups", sum(map(size_of, buckets)), find, tasks)
    return np.append(_one_per_cell(np.concatenate(found), cell), rows)


def _boundaries_in(sorter: Sorter, cell: int, task: tuple[Bucket, int], report: Report) -> Indices:
    bucket, start = task
    starts = np.zeros(1, np.int64)
    if sorter.fits(bucket):  # otherwise it is one giant group
        words = ordering.key_words(sorter.read(bucket).tags)
        starts = np.append(starts, ordering.key_changes(words[np.lexsort(words.T[::-1])]))
    report(size_of(bucket))
    return _one_per_cell(starts + start, cell)


def refuse_repeated_keys(sorter: Sorter, buckets: list[Bucket], names: Sequence[str], work: Work) -> None:
    repeats = work.map("Checking keys", sum(map(size_of, buckets)), functools.partial(_first_repeat, sorter), buckets)
    for key, origins in filter(None, repeats):
        places = " and ".join(f"{names[ordering.source_of(each)]} (sample {ordering.row_of(each)})" for each in origins)
        raise BadInput(f"The key {key!r} is a duplicate: it is in {places}. --align-by needs unique keys.")


def _first_repeat(sorter: Sorter, bucket: Bucket, report: Report) -> tuple[str, Indices] | None:
    """A key that two samples share, and their origins."""
    runs = sorter.runs(bucket)[:2]  # more than one means a single hash, which any two rows show
    names = [ordering.HASH, ordering.SECOND_HASH, ordering.ORIGIN, ordering.KEY]
    batch = pa.concat_batches([sorter.read(run).tags.select(names) for run in runs])
    places = ordering.sorted_places(batch)
    words = ordering.key_words(batch)[places]
    repeats = np.flatnonzero((words[1:] == words[:-1]).all(axis=1))
    report(size_of(bucket))
    if not repeats.size:
        return None
    pair = places[repeats[0] : repeats[0] + 2]
    key = batch[ordering.KEY][int(pair[0])].as_py()
    return key[:200].decode(errors="replace"), arrays.to_numpy(batch[ordering.ORIGIN])[pair]


def found_keys(sorter: Sorter, buckets: list[Bucket], wanted: keys.KeySet, work: Work) -> list[Indices]:
    """For each bucket, the places in `wanted` of the keys that its samples have."""

    def places_in(bucket: Bucket, report: Report) -> Indices:
        report(size_of(bucket))
        return wanted.places(keys.hash_keys(sorter.read(bucket).tags[ordering.KEY].to_pylist()))

    return work.map("Finding missing keys", sum(map(size_of, buckets)), places_in, buckets)
