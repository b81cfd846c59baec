"""Turning sample ids into batches, a few megabytes at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardtool.core.allocator import keep_freed_memory
from shardtool.core.runs import Indices, find_runs, running_totals
from shardtool.core.samples import DATASET, INDEX, Batch, Columns, Sample
from shardtool.order import Order
from shardtool.reader.layouts.base import DecodedRows, Form, LocatedRows
from shardtool.reader.shelf import FAILURES, Shelf
from shardtool.schedule.draws import DrawnSamples

# What is decoded at once, unless one batch is larger. Each chunk has a fixed cost, and a large one outgrows the CPU's
# cache. Columns are worked on as whole arrays, and samples one by one.
_COLUMN_CHUNK_BYTES = 2**21
_SAMPLE_CHUNK_BYTES, _CHUNK_SAMPLES = 2**23, 2048
_FAULTING_BYTES = 2**17  # By default, glibc gives freed blocks of this size back to the kernel.


class Chunk:
    """Consecutive rows in memory. Rows of one layout were decoded together, and each part knows their places."""

    def __init__(self, parts: list[tuple[Indices, DecodedRows]], length: int) -> None:
        self.parts = parts
        self._length = length

    def samples(self) -> list[Sample]:
        if len(self.parts) == 1:
            return self.parts[0][1].samples()
        samples: list[Any] = [None] * self._length
        for places, part in self.parts:
            for place, sample in zip(places.tolist(), part.samples(), strict=True):
                samples[place] = sample
        return samples

    def columns(self, start: int, stop: int) -> Columns:
        if len(self.parts) == 1:
            return self.parts[0][1].columns(start, stop)
        from shardtool.reader.columns import merged  # Plain samples need none of that module.

        own = [(places[a:b] - start, part.columns(a, b)) for places, part, a, b in _overlaps(self.parts, start, stop)]
        return own[0][1] if len(own) == 1 else merged(own, stop - start)


def _overlaps(parts: list[tuple[Indices, Any]], start: int, stop: int) -> Iterator[tuple[Indices, Any, int, int]]:
    """Each part that has places from `start` up to `stop`, and the range of its own rows that lie there."""
    for places, part in parts:
        first, last = places.searchsorted((start, stop)).tolist()
        if first < last:
            yield places, part, first, last


class Assembler:
    """Makes batches from the shards on a shelf."""

    def __init__(self, shelf: Shelf, form: Form, with_numbers: bool) -> None:
        self._shelf = shelf
        self._finder = shelf.finder
        self.rows_per_sample = self._finder.window.length
        self._has_windows = shelf.manifest.window is not None
        self._form = form
        self._added = [name for name, on in ((DATASET, len(shelf.manifest.datasets) > 1), (INDEX, with_numbers)) if on]

    def newly_fetched(self) -> int:
        """The bytes that have come into a cache since this was last asked."""
        return 0

    def newly_repaired(self) -> int:
        """The shards that this process has replaced since this was last asked."""
        return self._shelf.mender.newly_repaired()

    def origin(self, sample_id: int) -> tuple[str, int]:
        """The shard and row at which a sample begins."""
        shards, rows = self._finder.rows(np.array([sample_id]), self._shelf.group_lengths)
        return self._shelf.path_of(int(shards[0])), int(rows[0])

    def source(self, sample_id: int) -> str:
        """For a message, where `reshard` took a sample from. It is empty if that is not known."""
        shards, rows = self._finder.rows(np.array([sample_id]), self._shelf.group_lengths)
        return self._shelf.source_of(int(shards[0]), int(rows[0]))

    def read_steps(self, draws: DrawnSamples, order: Order, epoch: int) -> Iterator[Batch]:
        """A batch for each step that has a sample."""
        counts = np.diff(draws.bounds)
        return self.read(draws.ids, counts[counts > 0])

    def read(self, ids: Indices, counts: Indices) -> Iterator[Batch]:
        """A batch for each of `counts`, which must be positive and add up to the ids."""
        added = {}
        if self._added:
            numbers = dict(zip((DATASET, INDEX), find_runs(self._finder.first_ids, ids), strict=True))
            added = {name: numbers[name] for name in self._added}
        for bounds, chunk in self._chunks(ids, running_totals(counts)):
            own = {name: numbers[bounds[0] : bounds[-1]] for name, numbers in added.items()}
            edges = itertools.pairwise((bounds - bounds[0]).tolist())
            if self._form is Form.NUMPY:
                yield from (self._columns(chunk, own, start, stop) for start, stop in edges)
            else:
                samples = self._samples(chunk, own, int(bounds[-1] - bounds[0]))
                yield from (samples[start:stop] for start, stop in edges)
                del samples
            del chunk  # or it would stay in memory while the next is read

    def _columns(self, chunk: Chunk, added: dict[str, Indices], start: int, stop: int) -> Columns:
        length = self.rows_per_sample
        columns = chunk.columns(start * length, stop * length)
        if self._has_windows:
            from shardtool.reader.columns import windows_of

            columns = {name: windows_of(column, length) for name, column in columns.items()}
        for name, numbers in added.items():
            columns[name] = numbers[start:stop].copy()
        return columns

    def _samples(self, chunk: Chunk, added: dict[str, Indices], count: int) -> list[Sample]:
        length = self.rows_per_sample
        samples = (
            [chunk.columns(n * length, (n + 1) * length) for n in range(count)]
            if self._has_windows
            else chunk.samples()
        )
        for name, numbers in added.items():
            for sample, number in zip(samples, numbers.tolist(), strict=True):
                sample[name] = number
        return samples

    def _chunks(self, ids: Indices, batch_bounds: Indices) -> Iterator[tuple[Indices, Chunk]]:
        """Whole batches with their bounds."""
        generation = -1
        chunks: Iterator[tuple[Indices, Chunk]] = iter(())

        def next_chunk() -> tuple[Indices, Chunk]:
            nonlocal generation, chunks, batch_bounds
            if generation != self._shelf.generation:
                generation, chunks = self._shelf.generation, self._located_chunks(ids, batch_bounds)
            bounds, chunk = next(chunks)
            batch_bounds = batch_bounds[len(bounds) - 1 :]
            return bounds, chunk

        while len(batch_bounds) > 1:
            yield self._shelf.mending(next_chunk)

    def _located_chunks(self, ids: Indices, batch_bounds: Indices) -> Iterator[tuple[Indices, Chunk]]:
        """All are located at once, and the disk fetches each chunk while the one before is being used."""
        shards, rows = self._finder.rows(ids[batch_bounds[0] :], self._shelf.group_lengths)
        row_bounds, at_work, form = (batch_bounds - batch_bounds[0]) * self.rows_per_sample, slice(None), None
        failures = FAILURES  # Python may close an unfinished iterator at exit, after it has emptied this module.
        try:
            located = self._shelf.locate(shards, rows)
            sizes = np.empty(len(rows), np.int64)
            for places, part in located:
                sizes[places] = part.sizes
            cuts = chunk_cuts(sizes, row_bounds, self._form)
            spans = list(itertools.pairwise(row_bounds[cuts].tolist()))
            at_work, form = slice(*spans[0]), self._form
            _prefetch(located, spans[:1])
            for number, (start, stop) in enumerate(spans):
                at_work = slice(start, spans[min(number + 1, len(spans) - 1)][1])
                _prefetch(located, spans[number + 1 : number + 2])
                yield batch_bounds[cuts[number] : cuts[number + 1] + 1], self._decoded(located, start, stop)
        except failures as failure:
            raise self._shelf.blame(shards[at_work], rows[at_work], form, failure) from None

    def _decoded(self, located: list[tuple[Indices, LocatedRows]], start: int, stop: int) -> Chunk:
        parts, size = [], 0
        for places, part, first, last in _overlaps(located, start, stop):
            parts.append((places[first:last] - start, part.read(slice(first, last), self._form)))
            size += int(part.sizes[first:last].sum())
        self._shelf.files.note_chunk(stop - start)
        if size > _FAULTING_BYTES:
            keep_freed_memory()
        return Chunk(parts, stop - start)


def chunk_cuts(row_sizes: Indices, row_bounds: Indices, form: Form) -> list[int]:
    """The batches at which chunks begin, and then the number of batches."""
    limit = _COLUMN_CHUNK_BYTES if form is Form.NUMPY else _SAMPLE_CHUNK_BYTES
    least_row_bytes = 0 if form is Form.NUMPY else limit // _CHUNK_SAMPLES
    sizes = np.add.reduceat(np.maximum(row_sizes, least_row_bytes), row_bounds[:-1])
    is_last = (np.diff(running_totals(sizes) // limit) > 0) | (sizes > limit // 2)
    return [0, *(np.flatnonzero(is_last[:-1]) + 1).tolist(), len(sizes)]


def _prefetch(located: list[tuple[Indices, LocatedRows]], spans: list[tuple[int, int]]) -> None:
    for start, stop in spans:
        for _, part, first, last in _overlaps(located, start, stop):
            part.prefetch(slice(first, last))
