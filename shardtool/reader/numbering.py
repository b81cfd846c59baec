"""Finding the row at which a sample begins. Without windows, that is the sample itself."""

import functools
from collections.abc import Callable

from shardtool.core.runs import Indices, by_value, find_runs, running_totals
from shardtool.documents.dataset import Dataset
from shardtool.documents.manifest import Numbering, Window

_CACHED_SHARDS = 2048


class RowFinder:
    def __init__(self, dataset: Dataset, window: Window | None, group_lengths: Callable[[int], Indices]) -> None:
        self._numbering = Numbering(dataset, window)
        self._window = window or Window(length=1, stride=1)

        @functools.lru_cache(_CACHED_SHARDS)
        def group_starts(shard: int) -> tuple[Indices, Indices]:
            """In rows, and in windows."""
            lengths = group_lengths(shard)
            return running_totals(lengths), running_totals(self._window.counts(lengths))

        self._group_starts = group_starts

    def first_rows(self, samples: Indices) -> Indices:
        """Counted through the whole dataset."""
        stretches, places = find_runs(self._numbering.stretch_samples, samples)
        offsets = places * self._window.stride
        for shard, some in by_value(stretches) if self._numbering.windows_need_groups else ():
            in_rows, in_windows = self._group_starts(shard)
            groups, within = find_runs(in_windows, places[some])
            offsets[some] = in_rows[groups] + within * self._window.stride
        return self._numbering.stretch_rows[stretches] + offsets

    def shard_rows(self, rows: Indices) -> tuple[Indices, Indices]:
        return find_runs(self._numbering.row_starts, rows)
