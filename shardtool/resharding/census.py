"""What has to be known about the keys before any shard is written."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.core.runs import Indices, running_totals
from shardtool.engines import Engine, Report
from shardtool.resharding import ordering
from shardtool.resharding.buckets import Sorter
from shardtool.resharding.spill import Bucket, rows_of, size_of
from shardtool.sources import keys

_MOST_BOUNDARIES = 2**22  # so that the driver's memory does not grow with the groups


def _one_per_cell(positions: Indices, cell: int) -> Indices:
    return positions[np.unique(positions // cell, return_index=True)[1]]


def group_boundaries(
    sorter: Sorter, buckets: list[Bucket], engine: Engine, progress: ProgressCallback | None
) -> Indices:
    """Positions at which a shard may end. Thinned on a fixed grid, so that they do not depend on the buckets."""
    starts = running_totals(list(map(rows_of, buckets))).tolist()
    cell = starts[-1] // _MOST_BOUNDARIES + 1
    meter = Meter(progress, "Counting groups", sum(map(size_of, buckets)))
    found = engine.map(_boundaries_in, (sorter, cell), list(zip(buckets, starts, strict=False)), meter.advance)
    return np.append(_one_per_cell(np.concatenate(found), cell), starts[-1])


def _boundaries_in(context: tuple[Sorter, int], task: tuple[Bucket, int], report: Report) -> Indices:
    (sorter, cell), (bucket, start) = context, task
    starts = np.zeros(1, np.int64)
    if sorter.fits(bucket):  # otherwise it is one giant group
        words = ordering.key_words(sorter.read(bucket))
        starts = np.append(starts, ordering.key_changes(words[np.lexsort(words.T[::-1])]))
    report(size_of(bucket))
    return _one_per_cell(starts + start, cell)


def refuse_repeated_keys(
    sorter: Sorter, buckets: list[Bucket], names: Sequence[str], engine: Engine, progress: ProgressCallback | None
) -> None:
    meter = Meter(progress, "Checking keys", sum(map(size_of, buckets)))
    for repeat in filter(None, engine.map(_first_repeat, sorter, buckets, meter.advance)):
        key, origin = repeat
        places = (
            f"{names[n]} (sample {row})"
            for n, row in zip(ordering.source_of(origin), ordering.row_of(origin), strict=True)
        )
        raise BadInput(
            f"The key {key!r} is a duplicate: it is in {' and '.join(places)}. --align-by needs unique keys."
        )


def _first_repeat(sorter: Sorter, bucket: Bucket, report: Report) -> tuple[str, Indices] | None:
    runs = sorter.runs(bucket)[:2]  # more than one means a single hash, which any two rows show
    names = [ordering.HASH, ordering.SECOND_HASH, ordering.ORIGIN, ordering.KEY]
    batch = pa.concat_batches([sorter.read(run).select(names) for run in runs])
    places = ordering.sorted_places(batch)
    words = ordering.key_words(batch)[places]
    repeats = np.flatnonzero((words[1:] == words[:-1]).all(axis=1))
    report(size_of(bucket))
    if not repeats.size:
        return None
    pair = places[repeats[0] : repeats[0] + 2]
    return batch[ordering.KEY][int(pair[0])].as_py()[:200].decode(errors="replace"), arrays.to_numpy(
        batch[ordering.ORIGIN]
    )[pair]


def found_keys(sorter: Sorter, buckets: list[Bucket], wanted: keys.KeySet, engine: Engine) -> Indices:
    """The places in `wanted` of the keys that the samples have."""
    return np.concatenate([np.empty(0, np.int64), *engine.map(_places_in, (sorter, wanted), buckets, lambda _: None)])


def _places_in(context: tuple[Sorter, keys.KeySet], bucket: Bucket, report: Report) -> Indices:
    sorter, wanted = context
    return wanted.places(keys.hash_keys(sorter.read(bucket)[ordering.KEY].to_pylist()))
