"""Making every range of hashes small enough to sort in memory, and reading it back in order."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.documents.codec import fingerprint
from shardtool.engines import Report
from shardtool.engines.budget import Budget
from shardtool.resharding import ordering
from shardtool.resharding.runs import Run
from shardtool.resharding.spill import Bucket, Piece, Spill, by_hash, into_buckets, rows_of, size_of
from shardtool.resharding.work import Work
from shardtool.sources.survey import in_batches

_SLICE_BYTES = 4 * 2**20  # small enough to be hashed and written while still in the CPU's cache
_PROBES_PER_RUN = 64


class Stretch(NamedTuple):
    """Neighbouring sections of the order, such as shards, with the buckets that hold them."""

    buckets: list[Bucket]
    start: int  # the position of the first bucket's first sample
    edges: list[int]  # the positions at which the sections begin, and the end of the last

    @classmethod
    def of(cls, buckets: list[Bucket], starts: list[int], edges: list[int]) -> "Stretch":
        first = bisect.bisect_right(starts, edges[0]) - 1
        return cls(buckets[first : bisect.bisect_left(starts, edges[-1])], starts[first], edges)


@dataclass(frozen=True)
class Sorter:
    spill: Spill
    schema: pa.Schema
    budget: Budget

    def fits(self, bucket: Bucket) -> bool:
        return size_of(bucket) <= self.budget.run_bytes or len(bucket) == 1

    def runs(self, bucket: Bucket) -> list[Bucket]:
        """Groups of pieces that each fit in memory."""
        return in_batches(bucket, [piece.length for piece in bucket], self.budget.run_bytes)

    def read(self, pieces: Bucket) -> Run:
        return self.spill.read(pieces, self.schema)

    def sections(self, stretch: Stretch) -> Iterator[Iterator[pa.RecordBatch]]:
        """The batches of each section in order. One section must be read to its end before the next."""
        batches = self._in_order(stretch.buckets, stretch.edges[0] - stretch.start, stretch.edges[-1] - stretch.start)
        rest: list[pa.RecordBatch] = []

        def section(rows: int) -> Iterator[pa.RecordBatch]:
            while rows > 0:
                batch = rest.pop() if rest else next(batches)
                if len(batch) > rows:
                    rest.append(batch.slice(rows))
                yield batch.slice(0, rows)
                rows -= len(batch)

        return (section(stop - start) for start, stop in itertools.pairwise(stretch.edges))

    def _in_order(self, buckets: list[Bucket], start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """The samples from position `start` up to `stop`, counted from the first bucket."""
        for bucket in buckets:
            if start < rows_of(bucket) and stop > 0:
                yield from (self._sort if self.fits(bucket) else self._sort_giant)(bucket, max(0, start), stop)
            start, stop = start - rows_of(bucket), stop - rows_of(bucket)

    def _sort(self, bucket: Bucket, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        run = self.read(bucket)
        places = ordering.sorted_places(run.tags)[start:stop]
        for part in arrays.slices_by_size(arrays.to_numpy(run.tags[ordering.SIZE])[places], _SLICE_BYTES):
            yield run.take(places[part])

    def _sort_giant(self, bucket: Bucket, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """One group larger than memory has a single hash, so it is cut at rows sampled from it."""
        names = [name for name in ordering.SORT_COLUMNS if name in self.schema.names]
        probes = []
        for run in self.runs(bucket):
            keys = self.read(run).tags.select(names)
            spread = np.unique(np.linspace(0, len(keys) - 1, _PROBES_PER_RUN).astype(np.int64))
            probes.append(keys.take(arrays.from_numpy(ordering.sorted_places(keys)[spread])))
        sample = pa.concat_batches(probes)
        count = min(len(sample), max(2, self.budget.fan_out(size_of(bucket))))
        splitters = sample.take(
            arrays.from_numpy(ordering.sorted_places(sample)[np.arange(1, count) * len(sample) // count])
        )
        pieces = []
        for run in self.runs(bucket):
            held = self.read(run)
            # The sort is stable, so a splitter lands just before the row it was copied from.
            places = ordering.sorted_places(pa.concat_batches([splitters, held.tags.select(names)])) - len(splitters)
            parts = [part[part >= 0] for part in np.split(places, np.flatnonzero(places < 0))]
            pieces += self.spill.write(fingerprint([run, start, stop]), held, parts)
        del held
        yield from self._in_order(into_buckets(pieces), start, stop)


class _Respill(NamedTuple):
    pieces: Bucket
    parts: int
    least_hash: int
    most_hash: int


def _respill(sorter: Sorter, name: str, task: _Respill, report: Report) -> list[Piece]:
    run = sorter.read(task.pieces)
    pieces = sorter.spill.write(name, run, by_hash(run, task.parts, task.least_hash, task.most_hash))
    report(size_of(task.pieces))
    return pieces


def _respills(sorter: Sorter, bucket: Bucket) -> list[_Respill]:
    least, most = min(piece.least_hash for piece in bucket), max(piece.most_hash for piece in bucket)
    if sorter.fits(bucket) or least == most:
        return []
    return [_Respill(run, max(2, sorter.budget.fan_out(size_of(bucket))), least, most) for run in sorter.runs(bucket)]


def respill_until_small(sorter: Sorter, buckets: list[Bucket], work: Work) -> tuple[list[Bucket], int]:
    """Also returns how many rounds of spilling there were, the first included."""
    rounds, respill = 1, functools.partial(_respill, sorter)
    while any(plans := [_respills(sorter, bucket) for bucket in buckets]):
        rounds += 1
        tasks = {fingerprint(task): task for plan in plans for task in plan}
        size = sum(size_of(task.pieces) for task in tasks.values())
        results = iter(work.map_once(f"Spilling, round {rounds}", size, respill, tasks, sorter.spill, list[Piece]))
        before = files_of(buckets)
        buckets = [
            smaller
            for bucket, plan in zip(buckets, plans, strict=True)
            for smaller in (into_buckets([piece for _ in plan for piece in next(results)]) if plan else [bucket])
        ]
        sorter.spill.remove(before - files_of(buckets))
    return buckets, rounds


def files_of(buckets: list[Bucket]) -> set[str]:
    return {piece.file for bucket in buckets for piece in bucket}


def starts_of(buckets: list[Bucket]) -> list[int]:
    """The position of each bucket's first sample, and then the number of all samples."""
    return [0, *itertools.accumulate(map(rows_of, buckets))]
