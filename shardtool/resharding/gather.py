"""The last phase: write each shard from the sorted ranges that it overlaps."""

import contextlib
import functools
import itertools
import json
import os
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from shardtool.core import arrays
from shardtool.core.checksums import checksum
from shardtool.core.hashing import Words
from shardtool.core.runs import Indices, running_totals
from shardtool.documents.dataset import Shard
from shardtool.documents.groups import encode_group_lengths
from shardtool.engines import Report
from shardtool.formats import format_named
from shardtool.formats.annotations import AnnotationWriter
from shardtool.formats.base import Findings, ShardSchema
from shardtool.formats.labels import LABEL, add_labels
from shardtool.formats.tables.casting import conform
from shardtool.formats.tables.labels import count_labels
from shardtool.formats.tar import INLINE
from shardtool.formats.tar.building import fields_of
from shardtool.resharding import ordering
from shardtool.resharding.buckets import Sorter, Stretch, starts_of
from shardtool.resharding.origins import side_columns
from shardtool.resharding.publication import Claim, WrittenShard, side_path
from shardtool.resharding.spill import Bucket
from shardtool.resharding.work import Work
from shardtool.storage import Entry
from shardtool.storage.backend import Bytes, changed
from shardtool.storage.local import check_unchanged

_BUCKETS_PER_TASK = 8  # a bucket that two tasks share is read twice
_OPEN_FILES = 128


@dataclass(frozen=True)
class GatherJob:
    sorter: Sorter
    claim: Claim
    format: str
    shard: ShardSchema
    grouped: bool
    sources: Sequence[Entry]
    paths: pa.Array  # of the sources, as origins name them
    beside: Mapping[str, pa.Schema]  # by folder
    labels: Sequence[str]  # the columns whose classes are to be counted


def gather(
    job: GatherJob,
    buckets: list[Bucket],
    paths: list[str],
    cuts: list[int],
    done: Container[str],
    size: int,
    work: Work,
) -> list[WrittenShard]:
    """Write the shards between the `cuts`, except for those that are `done`."""
    todo, starts = [number for number, path in enumerate(paths) if path not in done], starts_of(buckets)
    per_task = -(-len(paths) // max(job.sorter.budget.tasks, len(buckets) // _BUCKETS_PER_TASK))
    tasks = []
    for _, neighbours in itertools.groupby(enumerate(todo), lambda pair: (pair[1] - pair[0], pair[1] // per_task)):
        numbers = [number for _, number in neighbours]
        first, beyond = numbers[0], numbers[-1] + 1
        tasks.append((paths[first:beyond], Stretch.of(buckets, starts, cuts[first : beyond + 1])))
    reused = size * (len(paths) - len(todo)) // len(paths)
    return list(itertools.chain(*work.map("Writing", size, functools.partial(_gather, job), tasks, reused)))


def _gather(job: GatherJob, task: tuple[list[str], Stretch], report: Report) -> list[WrittenShard]:
    paths, stretch = task
    # A worker that died on this task may have finished some of its shards.
    written = list(filter(None, itertools.takewhile(bool, map(job.claim.finished, paths))))
    sections = job.sorter.sections(stretch._replace(edges=stretch.edges[len(written) :]))
    left = zip(paths[len(written) :], sections, strict=True)
    return written + [_write_shard(job, path, batches, report) for path, batches in left]


class _GroupCounter:
    def __init__(self) -> None:
        self._starts: list[Indices] = []
        self._last: Words | None = None
        self._rows = 0

    def add(self, batch: pa.RecordBatch) -> None:
        words = ordering.key_words(batch)
        if self._last is None or (words[0] != self._last).any():
            self._starts.append(np.array([self._rows]))
        self._starts.append(ordering.key_changes(words) + self._rows)
        self._last, self._rows = words[-1], self._rows + len(batch)

    def lengths(self) -> Indices:
        return np.diff(np.concatenate([*self._starts, [self._rows]]))


def _write_shard(job: GatherJob, path: str, batches: Iterator[pa.RecordBatch], report: Report) -> WrittenShard:
    findings, groups, digest = Findings(), _GroupCounter(), xxhash.xxh3_128()
    columns = ordering.payload(job.sorter.schema) if job.shard.schema is None else job.shard.schema.names
    size = rows = 0
    with contextlib.ExitStack() as side_files, job.claim.create(path, before=side_files.close) as write:
        sides = {
            folder: AnnotationWriter(side_files.enter_context(job.claim.create(side_path(folder, path))), schema)
            for folder, schema in job.beside.items()
        }

        def hashing_write(data: Bytes) -> None:
            nonlocal size
            digest.update(data)
            size += memoryview(data).nbytes
            write(data)

        writer = format_named(job.format).Writer(hashing_write, job.shard, findings)
        with contextlib.closing(_Sources(job.sources)) as sources:
            for batch in batches:
                writer.write(own := (sources.resolved(batch) if job.format == "tar" else batch).select(columns))
                if job.format != "tar":
                    count_labels(findings.labels, own, job.labels)
                elif job.labels:
                    labels = (fields_of(each.as_py()).get(LABEL) for each in own["data"])
                    add_labels(findings.labels, LABEL, Counter(labels))
                beside = arrays.record_batch(side_columns(batch, job.paths))
                for folder, side in sides.items():
                    side.write(conform(beside, job.beside[folder], "The output"))
                if job.grouped:
                    groups.add(batch)
                rows += len(batch)
                report(int(arrays.to_numpy(batch[ordering.SIZE]).sum()))
        staged_bytes = writer.close()
        shard = Shard(path=path, bytes=size, rows=rows, hash=digest.hexdigest(), staged_bytes=staged_bytes)
        if job.grouped:
            lengths = groups.lengths()
            listed = encode_group_lengths(lengths)
            shard = msgspec.structs.replace(
                shard, groups_hash=checksum(listed), staged_bytes=staged_bytes + lengths.nbytes
            )
            job.claim.write(shard.groups_path, listed)
        finished = {folder: side.finish(shard.hash) for folder, side in sides.items()}
        written = WrittenShard(shard, findings.fields, findings.renamed_keys, finished, json.dumps(findings.labels))
        job.claim.record(written)
    return written


class _Sources(dict[int, int]):
    """The descriptors of local tars by their numbers, opened on demand. Only their samples' offsets were spilled."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries

    def __missing__(self, source: int) -> int:
        if len(self) == _OPEN_FILES:
            self._close(next(iter(self)))
        self[source] = os.open(self._entries[source].url, os.O_RDONLY)
        return self[source]

    def _close(self, source: int) -> None:
        descriptor = self.pop(source)
        try:
            check_unchanged(self._entries[source], descriptor)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        """Raises if a source has changed since it was scanned."""
        with contextlib.ExitStack() as closing:
            for source in self:
                closing.callback(self._close, source)

    def resolved(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        offsets = arrays.to_numpy(batch["offset"])
        if (offsets == INLINE).all():
            return batch
        bounds = running_totals(arrays.to_numpy(batch["length"]))
        data = memoryview(pa.allocate_buffer(bounds[-1])).cast("B")
        sources = ordering.source_of(arrays.to_numpy(batch[ordering.ORIGIN]))
        rows = np.flatnonzero(offsets != INLINE)
        # One system call for each sample is all the work, so the loop is left to `map`.
        descriptors = map(self.__getitem__, sources[rows].tolist())
        targets = map(data.__getitem__, map(slice, bounds[rows].tolist(), bounds[rows + 1].tolist()))
        counts = np.fromiter(map(os.preadv, descriptors, zip(targets), offsets[rows].tolist()), np.int64, len(rows))
        for row in rows[counts != np.diff(bounds)[rows]]:
            raise changed(self._entries[sources[row]].url)
        for row in np.flatnonzero(offsets == INLINE).tolist():
            data[bounds[row] : bounds[row + 1]] = batch["data"][row].as_py()
        return batch.set_column(batch.schema.get_field_index("data"), "data", arrays.binary(bounds, data))
