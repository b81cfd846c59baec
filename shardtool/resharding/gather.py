"""The last pass: write each shard from the sorted ranges that it overlaps."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from shardtool.core import arrays
from shardtool.core.checksums import checksum
from shardtool.core.permutation import Words
from shardtool.core.progress import Meter
from shardtool.core.runs import Indices, running_totals
from shardtool.documents.dataset import Shard
from shardtool.documents.groups import encode_group_lengths
from shardtool.engines import Engine, Report
from shardtool.formats import shard_format_named
from shardtool.formats.base import Findings, ShardSchema
from shardtool.resharding import ordering
from shardtool.resharding.buckets import Sorter
from shardtool.resharding.claim import Claim, WrittenShard
from shardtool.resharding.references import Sources
from shardtool.resharding.spill import Bucket, rows_of
from shardtool.storage import Entry
from shardtool.storage.backend import Bytes

_BUCKETS_PER_TASK = 8  # a bucket that two tasks share is read twice


@dataclass(frozen=True)
class GatherJob:
    sorter: Sorter
    claim: Claim
    format: str
    shard: ShardSchema
    grouped: bool
    sources: Sequence[Entry]


@dataclass(frozen=True)
class _Task:
    shards: list[tuple[str, int]]  # path and samples
    buckets: list[Bucket]
    start: int  # within the first bucket


def shard_paths(count: int, format_name: str) -> list[str]:
    digits = max(5, len(str(count - 1)))
    return [f"shards/shard-{number:0{digits}d}.{format_name}" for number in range(count)]


def gather(
    job: GatherJob, buckets: list[Bucket], cuts: list[int], todo: list[int], engine: Engine, meter: Meter
) -> list[WrittenShard]:
    """Write the shards numbered `todo`."""
    paths = shard_paths(len(cuts) - 1, job.format)
    starts = running_totals(list(map(rows_of, buckets))).tolist()
    per_task = -(-len(paths) // max(job.sorter.budget.tasks, len(buckets) // _BUCKETS_PER_TASK))
    tasks = []
    for _, neighbours in itertools.groupby(enumerate(todo), lambda pair: (pair[1] - pair[0], pair[1] // per_task)):
        numbers = [number for _, number in neighbours]
        first, last = (
            bisect.bisect_right(starts, cuts[numbers[0]]) - 1,
            bisect.bisect_left(starts, cuts[numbers[-1] + 1]),
        )
        shards = [(paths[number], cuts[number + 1] - cuts[number]) for number in numbers]
        tasks.append(_Task(shards, buckets[first:last], cuts[numbers[0]] - starts[first]))
    return [written for result in engine.map(_run, job, tasks, meter.advance) for written in result]


def _run(job: GatherJob, task: _Task, report: Report) -> list[WrittenShard]:
    # A worker that died on this task may have finished some of its shards.
    written = list(filter(None, itertools.takewhile(bool, (job.claim.finished(path) for path, _ in task.shards))))
    start = task.start + sum(each.shard.rows for each in written)
    if shards := task.shards[len(written) :]:
        counts = [rows for _, rows in shards]
        numbered = _numbered(job.sorter.in_order(task.buckets, start, start + sum(counts)), counts)
        for (path, rows), (_, share) in zip(shards, itertools.groupby(numbered, lambda pair: pair[0]), strict=True):
            written.append(_write_shard(job, path, rows, (batch for _, batch in share), report))
    return written


def _numbered(batches: Iterator[pa.RecordBatch], counts: list[int]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The batches, cut where shards end, each with its shard's place in `counts`."""
    number, room = 0, counts[0]
    for batch in batches:
        while len(batch):
            if not room:
                number, room = number + 1, counts[number + 1]
            head, batch = batch.slice(0, room), batch.slice(min(room, len(batch)))
            room -= len(head)
            yield number, head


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


def _write_shard(
    job: GatherJob, path: str, rows: int, batches: Iterator[pa.RecordBatch], report: Report
) -> WrittenShard:
    findings, groups, digest = Findings(), _GroupCounter(), xxhash.xxh3_128()
    columns = ordering.payload(job.sorter.schema) if job.shard.schema is None else job.shard.schema.names
    size = count = 0
    with job.claim.create(path) as write:

        def hashing_write(data: Bytes) -> None:
            nonlocal size
            digest.update(data)
            size += memoryview(data).nbytes
            write(data)

        writer = shard_format_named(job.format).writer(hashing_write, job.shard, findings)
        with contextlib.closing(Sources(job.sources)) as sources:
            for batch in batches:
                writer.write((sources.resolved(batch) if job.format == "tar" else batch).select(columns))
                if job.grouped:
                    groups.add(batch)
                count += len(batch)
                report(int(arrays.to_numpy(batch[ordering.SIZE]).sum()))
        staged_bytes = writer.close()
        assert count == rows
        shard = Shard(path=path, bytes=size, rows=rows, hash=digest.hexdigest(), staged_bytes=staged_bytes)
        if job.grouped:
            lengths = groups.lengths()
            listed = encode_group_lengths(lengths)
            shard = msgspec.structs.replace(
                shard, groups_hash=checksum(listed), staged_bytes=staged_bytes + lengths.nbytes
            )
            job.claim.write(shard.groups_path, listed)
        written = WrittenShard(shard, findings.fields, findings.renamed_keys)
        job.claim.record(written)
    return written
