"""Turning sample ids into samples, from a node's staged files."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardtool.core.errors import Error
from shardtool.core.runs import Indices, by_value, find_runs
from shardtool.documents.manifest import Manifest, dataset_starts
from shardtool.documents.staged import StagedFolder, StagedShard
from shardtool.formats.staged.rows import LineRows, Sample, StagedRows, TarRows, Unrepresentable
from shardtool.reader.numbering import RowFinder

DATASET = "__dataset__"
_OPEN_SHARDS = 2048  # each takes two of a process's 65,530 memory maps, and no file descriptor
_AHEAD_BYTES = 4 * 2**20


def _interleaved(groups: Indices, stream: Callable[[int, Indices], Iterator[Sample]]) -> Iterator[Sample]:
    """Draw from one stream for each group, in the order that `groups` gives."""
    streams = {group: stream(group, places) for group, places in by_value(groups)}
    return map(next, map(streams.__getitem__, groups.tolist()))


class Store:
    def __init__(self, manifest: Manifest, folder: StagedFolder, as_numpy: bool, repair: str) -> None:
        self._starts = dataset_starts(manifest)
        self._datasets = [_DatasetStore(manifest, n, folder, as_numpy, repair) for n in range(len(manifest.datasets))]

    def read(self, ids: Indices) -> Iterator[Sample]:
        """Lazily, holding only a few megabytes ahead of the caller."""
        if len(self._datasets) == 1:
            return self._datasets[0].read(ids)
        datasets, samples = find_runs(self._starts, ids)
        return _interleaved(
            datasets, lambda n, places: ({**sample, DATASET: n} for sample in self._datasets[n].read(samples[places]))
        )

    def origin(self, sample_id: int) -> tuple[str, int]:
        """The shard and row at which a sample begins."""
        (dataset,), sample = find_runs(self._starts, np.array([sample_id]))
        return self._datasets[int(dataset)].origin(sample)


class _DatasetStore:
    def __init__(self, manifest: Manifest, number: int, folder: StagedFolder, as_numpy: bool, repair: str) -> None:
        self._dataset = manifest.datasets[number]
        self._window = manifest.window
        self._finder = RowFinder(self._dataset, manifest.window, self._group_lengths)
        self._folder = folder
        self._as_numpy = as_numpy
        self._repair = repair
        self._open = functools.lru_cache(_OPEN_SHARDS)(self._open)  # type: ignore[method-assign]
        self._row_bytes = max(1, sum(shard.staged_bytes for shard in self._dataset.shards) // self._dataset.rows)

    def _open(self, shard: int) -> StagedRows:
        files = self._files(shard)
        if self._dataset.format == "tar":
            return TarRows(files)
        if self._dataset.format == "jsonl":
            return LineRows(files, self._as_numpy)
        from shardtool.formats.staged.table import TableRows

        return TableRows(files, self._as_numpy)

    def _files(self, shard: int) -> StagedShard:
        return self._folder.shard(self._dataset, self._dataset.shards[shard])

    @contextlib.contextmanager
    def _explaining(self, shard: int) -> Iterator[None]:
        try:
            yield
        except Unrepresentable as error:
            raise Error(f"{self._dataset.shards[shard].path}: {error}. Leave it out with `plan --columns`.") from None
        except (ValueError, LookupError, OSError, RecursionError) as error:
            fault = self._files(shard).fault() or f"{self._files(shard).data} cannot be read ({error})"
            raise Error(f"{fault}. It holds {self._dataset.shards[shard].path}. Run: {self._repair} --verify") from None

    def read(self, samples: Indices) -> Iterator[Sample]:
        if self._window:
            return map(self._read_window, self._finder.first_rows(samples).tolist())
        shards, rows = self._finder.shard_rows(samples)
        share = min(1, _AHEAD_BYTES / (len(samples) * self._row_bytes))

        def chunks(shard: int, places: Indices) -> Iterator[list[Sample]]:
            size = max(1, int(len(places) * share))
            with self._explaining(shard):
                pending = self._open(shard).take(rows[places], size)
                yield from itertools.islice(pending, (len(places) - 1) // size)
                last = next(pending)
            del pending  # nobody asks for more, so this generator never ends, and would keep the shard mapped
            yield last

        return _interleaved(shards, lambda shard, places: itertools.chain.from_iterable(chunks(shard, places)))

    def _group_lengths(self, shard: int) -> Indices:
        with self._explaining(shard):
            return self._open(shard).array("groups")

    def _read_window(self, first_row: int) -> Sample:
        assert self._window
        shards, rows = self._finder.shard_rows(first_row + np.arange(self._window.length))
        parts = []
        for shard, places in by_value(shards):
            with self._explaining(shard):
                parts.append((self._open(shard).columns(rows[places]), len(places)))
        if len(parts) == 1:
            return parts[0][0]
        names = dict.fromkeys(name for part, _ in parts for name in part)
        return {name: _joined([part.get(name, [None] * count) for part, count in parts]) for name in names}

    def origin(self, sample: Indices) -> tuple[str, int]:
        (shard,), (row,) = self._finder.shard_rows(self._finder.first_rows(sample))
        return self._dataset.shards[shard].path, int(row)


def _joined(parts: list[Any]) -> Any:
    if all(isinstance(part, np.ndarray) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)
    return [value for part in parts for value in part]
