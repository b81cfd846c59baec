"""From sample ids to rows of shards. Shards and rows are numbered through all of a manifest's datasets."""

from collections.abc import Callable

import numpy as np

from shardtool.core.runs import Indices, distinct, find_runs, running_totals
from shardtool.documents.manifest import Manifest, Numbering, Window


class LazyRuns:
    """A table with an entry for each run, such as a group or a record batch. An entry begins with its run's start.

    A shard's entries are loaded when they are first needed.
    """

    def __init__(self) -> None:
        # The shards loaded, their starts and their whole entries. It is replaced as one, for the sake of threads.
        self._table: tuple[frozenset[int], Indices, Indices] = frozenset(), np.empty(0, np.int64), np.empty(0, np.int64)

    def find(self, shards: Indices, numbers: Indices, load: Callable[[int], Indices]) -> tuple[Indices, Indices]:
        """For each number, the entry of its run and its place within that run."""
        loaded, starts, entries = self._table
        if new := set(distinct(shards).tolist()) - loaded:
            entries = np.concatenate([*([entries] if loaded else []), *map(load, new)])
            entries = entries[np.argsort(entries[:, 0], kind="stable")]
            starts = entries[:, 0].copy()
            self._table = loaded | new, starts, entries
        runs, within = find_runs(starts, numbers)
        return entries[runs], within


class RowFinder:
    """Finds the shard and the row of each sample id."""

    def __init__(self, manifest: Manifest) -> None:
        numberings = [Numbering(dataset, manifest.window) for dataset in manifest.datasets]
        self.window = manifest.window or Window(length=1, stride=1)
        self.first_ids = running_totals([each.samples for each in numberings])  # of each dataset
        self.first_shards = running_totals([len(dataset.shards) for dataset in manifest.datasets])
        self.first_rows = _joined([each.row_starts for each in numberings])  # of each shard
        self._has_windows = manifest.window is not None
        self.segment_first_ids = _joined([each.segment_sample_starts for each in numberings])
        self._segment_row_starts = _joined([each.segment_row_starts for each in numberings])
        counts = [len(each.segment_row_starts) - 1 for each in numberings]
        self._is_grouped = np.repeat([each.windows_need_groups for each in numberings], counts)
        self._groups = LazyRuns()

    def rows(self, ids: Indices, group_lengths: Callable[[int], Indices]) -> tuple[Indices, Indices]:
        """The shard and the row within it of every row of these samples. A window has several."""
        if not self._has_windows:
            return find_runs(self.first_rows, ids)
        segments, windows = find_runs(self.segment_first_ids, ids)
        firsts = self._segment_row_starts[segments]
        if (grouped := self._is_grouped[segments]).any():
            shards = find_runs(self.first_rows, firsts[grouped])[0]
            first_ids = dict(zip(shards.tolist(), (ids - windows)[grouped].tolist(), strict=True))
            groups, windows[grouped] = self._groups.find(
                shards, ids[grouped], lambda shard: self._group_entries(shard, first_ids[shard], group_lengths(shard))
            )
            firsts[grouped] = groups[:, 1]
        rows = (firsts + windows * self.window.stride)[:, None] + np.arange(self.window.length)
        return find_runs(self.first_rows, rows.ravel())

    def _group_entries(self, shard: int, first_id: int, lengths: Indices) -> Indices:
        """The first id and the first row of each of a shard's groups that has a window."""
        windows = self.window.counts(lengths)
        entries = np.stack([first_id + running_totals(windows), self.first_rows[shard] + running_totals(lengths)], 1)
        return entries[np.flatnonzero(windows)]


def _joined(totals: list[Indices]) -> Indices:
    """Several lists of running totals as one."""
    return running_totals(np.concatenate(list(map(np.diff, totals))))
