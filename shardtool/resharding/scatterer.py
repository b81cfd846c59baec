"""Tagging samples with their place in the order, and spilling them by range of hash."""

from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices
from shardtool.formats import Kind
from shardtool.formats.base import Findings
from shardtool.formats.records import rough_size
from shardtool.formats.tables import schemas
from shardtool.formats.tables.casting import Categories
from shardtool.formats.tables.writing import ROW_GROUP_BYTES
from shardtool.resharding import ordering
from shardtool.resharding.options import Options
from shardtool.resharding.spill import Piece, Spill, by_hash, joined
from shardtool.sources import keys
from shardtool.sources.samples import Samples


class ScatterResult(msgspec.Struct):
    """What some sources came to. It holds no samples, since it returns to the driver."""

    pieces: list[Piece] = []
    schema: str = ""  # of the spill
    rows: dict[int, int] = {}  # by source
    rows_read: int = 0  # for all splits
    size: int = 0
    key_sums: list[tuple[int, int]] = []
    categories: dict[str, bytes | None] = {}
    giant_columns: set[str] = set()
    findings: Findings = msgspec.field(default_factory=Findings)
    step_counts: dict[str, dict[str, int]] = {}
    rank_rows: dict[int, int] = {}  # with --rank-by


@dataclass(frozen=True)
class ScatterJob:
    options: Options
    wanted_keys: keys.KeySet | None
    spill: Spill
    target: Kind
    run_bytes: int
    fan_out: int


class Scatterer:
    """It spills a run at a time."""

    def __init__(self, job: ScatterJob, name: str) -> None:
        self.result = ScatterResult()
        self.categories = Categories()
        self._job = job
        self._name = name
        self._schema: pa.Schema | None = None
        self._run: list[pa.RecordBatch] = []
        self._run_bytes = 0

    def add(self, samples: Samples, ranks: Indices | None = None) -> None:
        options, batch = self._job.options, samples.stored(self._job.target)
        tags = {ordering.ORIGIN: samples.origins, ordering.SIZE: _sizes(samples, batch, self._job.target)}
        if isinstance(samples.data, list):
            tags[ordering.PART] = samples.parts
        columns = {name: arrays.from_numpy(values) for name, values in tags.items()}
        wanted = None
        if column := options.key_column:
            texts = keys.as_text(samples.column(column), column, samples.file)
            hashes = keys.hash_keys(texts)
            wanted = self._job.wanted_keys.contains(hashes) if self._job.wanted_keys else None
            self.result.key_sums.append(keys.sum_of(hashes if wanted is None else hashes[wanted]))
            columns[ordering.HASH] = arrays.from_numpy(ordering.keyed_hash(options.seed, hashes))
            columns[ordering.SECOND_HASH] = arrays.from_numpy(hashes[:, 1])
            if options.align_by:
                columns[ordering.KEY] = arrays.from_bytes(texts)
            if options.order_by:
                columns[ordering.ORDER] = keys.as_sortable(
                    samples.column(options.order_by), options.order_by, samples.file
                )
        elif not options.shuffle:
            columns[ordering.HASH] = arrays.from_numpy(samples.origins.astype(np.uint64))
        else:
            places = ordering.shuffling_hash(options.seed, samples.origins, samples.parts)
            if ranks is not None:
                places = ordering.within_ranks(places, ranks, options.topology.world_size)
                columns[ordering.RANK] = arrays.from_numpy(ranks)
                for rank, count in zip(*(each.tolist() for each in np.unique(ranks, return_counts=True)), strict=True):
                    self.result.rank_rows[rank] = self.result.rank_rows.get(rank, 0) + count
            columns[ordering.HASH] = arrays.from_numpy(places)
        for name, values in columns.items():
            if name in batch.schema.names:
                raise BadInput(
                    f"{samples.file} has a column named {name}, which shardtool needs for itself. Rename it."
                )
            batch = batch.append_column(name, values)
        self._hold(batch if wanted is None else batch.filter(arrays.from_numpy(wanted)), samples.source, samples.file)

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

    def finish(self) -> ScatterResult:
        self._flush()
        self.result.schema = "" if self._schema is None else schemas.encode_schema(self._schema)
        self.result.categories = {path: pack_array(values) for path, values in self.categories.values.items()}
        return self.result


def _sizes(samples: Samples, stored: pa.RecordBatch, target: Kind) -> Indices:
    """What each sample will take in a shard, before compression. It may not depend on the sample's batch."""
    if target == "lines":
        return np.diff(arrays.value_offsets(stored["line"])) + 1
    if target == "tar":
        return arrays.to_numpy(stored["length"])
    if isinstance(samples.data, list):
        return np.fromiter(map(rough_size, samples.data), np.int64, len(samples))
    # As a table, a tar gains null columns that depend on the batch.
    return arrays.to_numpy(samples.data["length"]) if samples.kind == "tar" else arrays.row_sizes(stored)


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
