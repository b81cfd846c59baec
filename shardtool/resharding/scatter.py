"""The first pass: read each source once, and spill its samples by range of hash."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa

from shardtool.core import arrays, urls
from shardtool.core.errors import BadInput
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.core.runs import Indices
from shardtool.documents.codec import fingerprint
from shardtool.engines import Engine, Report
from shardtool.formats import FORMATS, Kind
from shardtool.formats.base import DataFile, Findings
from shardtool.formats.tables import schemas
from shardtool.formats.tables.casting import Categories
from shardtool.formats.tables.writing import ROW_GROUP_BYTES
from shardtool.resharding import ordering
from shardtool.resharding.budget import Budget
from shardtool.resharding.options import Options
from shardtool.resharding.spill import Piece, Spill, by_hash, joined
from shardtool.sources import keys
from shardtool.sources.stream import Stream
from shardtool.sources.survey import Survey, in_batches


class Scattered(msgspec.Struct):
    """What some sources came to. It holds no samples, since it returns to the driver."""

    pieces: list[Piece] = []
    schema: str = ""  # of the spill
    rows: dict[int, int] = {}  # by source
    rows_read: int = 0
    size: int = 0
    key_sums: list[tuple[int, int]] = []
    categories: dict[str, bytes | None] = {}
    giant_columns: set[str] = set()
    findings: Findings = msgspec.field(default_factory=Findings)


@dataclass(frozen=True)
class Scattering:
    options: Options
    wanted_keys: keys.KeySet | None
    spill: Spill
    run_bytes: int
    fan_out: int


class Scatterer:
    """Tags batches with their place in the order, and spills them a run at a time."""

    def __init__(self, job: Scattering, name: str) -> None:
        self.result = Scattered()
        self.categories = Categories()
        self._job = job
        self._name = name
        self._schema: pa.Schema | None = None
        self._run: list[pa.RecordBatch] = []
        self._run_bytes = 0

    def add(
        self,
        original: pa.RecordBatch,
        kind: Kind,
        batch: pa.RecordBatch,
        target: Kind,
        file: str,
        source: int,
        first_row: int,
    ) -> None:
        """`original` holds the keys, and `batch` the same samples as they will be written."""
        options = self._job.options
        origin = ordering.origins(source, first_row, len(batch))
        tags = {ordering.ORIGIN: origin, ordering.SIZE: _sizes(original, kind, batch, target)}
        columns = {name: arrays.from_numpy(values) for name, values in tags.items()}
        wanted = None
        if column := options.key_column:
            texts = keys.as_text(keys.column_of(original, kind, column, file, first_row), column, file)
            hashes = keys.hash_keys(texts)
            wanted = self._job.wanted_keys.contains(hashes) if self._job.wanted_keys else None
            self.result.key_sums.append(keys.sum_of(hashes if wanted is None else hashes[wanted]))
            columns[ordering.HASH] = arrays.from_numpy(ordering.keyed_hash(options.seed, hashes))
            columns[ordering.SECOND_HASH] = arrays.from_numpy(hashes[:, 1])
            if options.align_by:
                columns[ordering.KEY] = arrays.from_bytes(texts)
            if options.order_by:
                values = keys.column_of(original, kind, options.order_by, file, first_row)
                columns[ordering.ORDER] = keys.as_sortable(values, options.order_by, file)
        else:
            place = ordering.shuffling_hash(options.seed, origin) if options.shuffle else origin.astype(np.uint64)
            columns[ordering.HASH] = arrays.from_numpy(place)
        for name, values in columns.items():
            if name in batch.schema.names:
                raise BadInput(f"{file} has a column named {name}, which shardtool needs for itself. Rename it.")
            batch = batch.append_column(name, values)
        self.result.rows_read += len(batch)
        self._hold(batch if wanted is None else batch.filter(arrays.from_numpy(wanted)), source, file)

    def _hold(self, batch: pa.RecordBatch, source: int, file: str) -> None:
        if not len(batch):
            return
        try:
            self._schema = batch.schema if self._schema is None else schemas.merge(self._schema, batch.schema)
        except schemas.Conflict as error:
            raise BadInput(
                f"{file}: {error.column!r} has {error.first} and then {error.second}. Give it one type."
            ) from None
        self.result.rows[source] = self.result.rows.get(source, 0) + len(batch)
        sizes = arrays.to_numpy(batch[ordering.SIZE])
        self.result.size += int(sizes.sum())
        if sizes.max() >= ROW_GROUP_BYTES:
            self.result.giant_columns |= {
                name for name in batch.schema.names if arrays.value_sizes(batch[name]).max() >= ROW_GROUP_BYTES
            }
        step = max(1, len(batch) * self._job.run_bytes // (4 * max(1, batch.nbytes)))
        for start in range(0, len(batch), step):
            part = batch.slice(start, step)
            if self._run_bytes + part.nbytes > self._job.run_bytes:
                self._flush()
            self._run.append(part)
            self._run_bytes += part.nbytes

    def _flush(self) -> None:
        if self._run:
            run, self._run_bytes = joined(self._run, self._schema), 0
            name = f"{self._name}-{len(self.result.pieces)}"
            self.result.pieces += self._job.spill.write(name, run, by_hash(run, self._job.fan_out))

    def finish(self) -> Scattered:
        self._flush()
        self.result.schema = "" if self._schema is None else schemas.encode_schema(self._schema)
        self.result.categories = {path: pack_array(values) for path, values in self.categories.values.items()}
        return self.result


def _sizes(original: pa.RecordBatch, kind: Kind, batch: pa.RecordBatch, target: Kind) -> Indices:
    """What each sample will take in a shard, before compression."""
    if target == "lines":
        return np.diff(arrays.value_offsets(batch["line"])) + 1
    if "tar" in (kind, target):  # as a table, a tar gains null columns that depend on the batch
        return arrays.to_numpy((batch if target == "tar" else original)["length"])
    return arrays.row_sizes(batch)


def pack_array(values: pa.Array | None) -> bytes | None:
    if values is None:
        return None
    sink, batch = pa.BufferOutputStream(), arrays.record_batch({"": values})
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    packed: bytes = sink.getvalue().to_pybytes()
    return packed


def unpack_array(packed: bytes | None) -> pa.Array | None:
    return None if packed is None else pa.ipc.open_stream(packed).read_next_batch().column(0)


@dataclass(frozen=True)
class _Task:
    name: str
    is_finished: bool
    files: list[tuple[int, DataFile, int]]  # each with its source number, and its share of that file's bytes


def scatter(
    job: Scattering,
    stream: Stream,
    files: Sequence[DataFile],
    surveyed: Survey | None,
    budget: Budget,
    engine: Engine,
    progress: ProgressCallback | None,
) -> list[Scattered]:
    total = sum(file.entry.size for file in files)
    # Finished tasks survive a kill, so they are kept short.
    target = max(1, min(total // budget.tasks + 1, 8 * budget.run_bytes))
    parts = list(_parts(files, surveyed if not stream.skip_bad else None, target))
    finished = job.spill.finished()
    tasks = []
    for group in in_batches(parts, [size for _, _, size in parts], target):
        name = fingerprint(
            [job.run_bytes, job.fan_out, [(n, file.first_row, str(file.row_groups)) for n, file, _ in group]]
        )
        tasks.append(_Task(name, name in finished, group))
    largest_first = sorted(tasks, key=lambda task: -sum(size for _, _, size in task.files))
    meter = Meter(progress, "Reading", total)
    results = dict(
        zip(
            (task.name for task in largest_first),
            engine.map(_run, (job, stream), largest_first, meter.advance),
            strict=True,
        )
    )
    meter.finish()
    return [results[task.name] for task in tasks]


def _parts(files: Sequence[DataFile], surveyed: Survey | None, target: int) -> Iterator[tuple[int, DataFile, int]]:
    """Several workers can share a large file that has parts, such as Parquet's row groups."""
    for number, file in enumerate(files):
        description = surveyed.descriptions[number] if surveyed else None
        is_seekable = not file.is_packed and (urls.is_local(file.entry.url) or FORMATS[file.format].is_ranged)
        whole = not is_seekable or file.hash or file.entry.size <= target
        if whole or not description or not description.row_groups or not description.rows:
            yield number, file, file.entry.size
            continue
        shares = [rows * file.entry.size // description.rows for rows, _ in description.row_groups]
        first_row = 0
        for groups in in_batches(range(len(shares)), shares, target):
            part = dataclasses.replace(file, row_groups=range(groups[0], groups[-1] + 1), first_row=first_row)
            yield number, part, sum(shares[group] for group in groups)
            first_row += sum(description.row_groups[group][0] for group in groups)


def _run(context: tuple[Scattering, Stream], task: _Task, report: Report) -> Scattered:
    job, stream = context

    def work() -> Scattered:
        scatterer = Scatterer(job, task.name)
        for number, file, size in task.files:
            row = file.first_row
            for batch in stream.batches(file, scatterer.result.findings, scatterer.categories, report):
                converted = stream.converted(batch, file.name, number, row)
                scatterer.add(batch, stream.kind, converted, stream.target, file.name, number, row)
                row += len(batch)
            report(0 if file.row_groups is None else size)
        return scatterer.finish()

    report(sum(size for _, _, size in task.files) if task.is_finished else 0)
    return job.spill.once(task.name, task.is_finished, Scattered, work)
