"""Arrow IPC, in the file layout or the stream layout."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.mapping import Mapped
from shardtool.core.runs import Indices, running_totals
from shardtool.formats.base import BATCH_BYTES, Damaged, Description, Findings, Seekable, ShardSchema, Write
from shardtool.formats.media import holds_bytes, notice_paths
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables import reading
from shardtool.formats.tables.casting import Categories
from shardtool.formats.tables.index_column import IndexColumn
from shardtool.formats.tables.writing import ArrowSink, TableWriter

_SCHEMA_BYTES = 2**22
_LONGEST_VALUE = 2**20  # that is looked at for a path
_SEAM = b"ARROW1ARROW1\0\0"


def _open(source: OpenFile) -> tuple[Mapped, pa.Schema, Iterator[pa.RecordBatch]]:
    mapped = Mapped(source.seekable().fileno())
    reader = mapped.open_ipc()
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        stored = map(reader.get_batch, range(reader.num_record_batches))
        return mapped, reader.schema, _listed_in_footer(mapped, stored)
    return mapped, reader.schema, _to_the_end(mapped, reader)


def _places(mapped: Mapped, batch: pa.RecordBatch) -> list[int] | None:
    """Where each buffer ends in the file. None if they were compressed, and so are copies."""
    buffers = [buffer for column in batch.columns for buffer in column.buffers() if buffer and buffer.size]
    ends = [buffer.address + buffer.size - mapped.address for buffer in buffers]
    return ends if all(0 < end <= len(mapped.bytes) for end in ends) else None


def _listed_in_footer(mapped: Mapped, stored: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield the batches, and refuse files joined by `cat`, whose last footer may describe only the first file."""
    batch = None
    for batch in stored:
        yield batch
    if batch and (ends := _places(mapped, batch)) and _SEAM in mapped.bytes[max(ends) : max(ends) + 2**20]:
        raise Damaged("it is several Arrow files joined together")


def _to_the_end(mapped: Mapped, stored: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield the batches, and refuse a cut or joined stream. Arrow's reader would stop there without an error."""
    yield from stored
    stream = pa.BufferReader(pa.py_buffer(mapped.bytes))
    last_message = 0
    for _ in pa.ipc.MessageReader.open_stream(stream):
        last_message = stream.tell()
        mapped.release()
    if stream.tell() == last_message:
        raise Damaged("it is cut short, since it lacks the marker that ends an Arrow stream")
    if stream.tell() < stream.size():
        raise Damaged(f"more follows the end of its Arrow stream at byte {stream.tell():,}")


def _index_column(source: OpenFile) -> IndexColumn:
    def count_rows() -> int:
        mapped, _, stored = _open(source)
        rows = 0
        for batch in stored:
            rows += len(batch)
            mapped.release()
        return rows

    def is_uncompressed() -> bool:
        mapped, _, stored = _open(source)
        return all(_places(mapped, batch) is not None for batch in itertools.islice(stored, 1))

    return IndexColumn(source, _open(source)[1], count_rows, is_uncompressed)


def schema_of(source: OpenFile) -> pa.Schema:
    """It is the first message, so the rest of a remote file is not fetched."""
    head = source.read(0, _SCHEMA_BYTES)
    return pa.ipc.open_stream(head.removeprefix(b"ARROW1\0\0")).schema


def describe(source: OpenFile, findings: Findings) -> Description:
    schema = reading.schema_with_constants(source.file, _index_column(source).schema(findings))
    rows = filter(len, batches(source, findings))
    first = list(itertools.islice(rows, 1))
    if first and not holds_bytes(schema):
        cells = zip(first[0].schema.names, first[0][:1].columns, strict=True)
        texts = {name: cell for name, cell in cells if "string" in str(cell.type) and cell.nbytes < _LONGEST_VALUE}
        notice_paths(source, {name: cell[0].as_py() for name, cell in texts.items()}, findings)
    return reading.measure(source.file, schema, itertools.chain(first, rows), findings)


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    mapped, _, stored = _open(source)
    for part in _index_column(source).added_to(part for batch in stored for part in _checked_parts(batch, mapped)):
        yield reading.with_constants(source.file, part)


def _checked_parts(batch: pa.RecordBatch, mapped: Mapped) -> Iterator[pa.RecordBatch]:
    """Validated copies of the batch's parts. Arrow's kernels trust offsets, so a damaged file could crash them."""
    batch.validate()
    # It is cut by the mean size of a row first, since measuring every row of a giant batch at once takes memory.
    length = max(1, len(batch) * BATCH_BYTES // max(1, batch.get_total_buffer_size()))
    for start in range(0, len(batch), length):
        rough = batch.slice(start, length)
        for rows in arrays.slices_by_size(_unchecked_sizes(rough), BATCH_BYTES):
            rough[rows].validate(full=True)
            copy = pa.concat_batches([rough[rows]])
            mapped.release()
            yield copy


def _unchecked_sizes(batch: pa.RecordBatch) -> Indices:
    """A full check would read all the text, so offsets may still be damaged here."""
    try:
        return arrays.row_sizes(batch)
    except (IndexError, ValueError, OverflowError):
        batch.validate(full=True)
        raise


def make_seekable(source: OpenFile, write: Write) -> Seekable:
    """Rewrite the rows as records, which take one read each. Only `--link` uses the Arrow file as it is."""
    mapped, schema, stored = _open(source)
    is_plain = not source.file.compression and not source.file.constants
    if source.reading.references and is_plain and schema.equals(reading.staged_schema(source)):
        counts = []
        for batch in stored:
            if _places(mapped, batch) is None:
                break
            batch.validate(full=True)
            mapped.release()
            counts.append(len(batch))
        else:
            return Seekable(sum(counts), False, {"starts": running_totals(counts)})
    return reading.write_staged(source, batches(source, Findings()), write)


class Writer(TableWriter):
    def __init__(self, write: Write, shard: ShardSchema, findings: Findings) -> None:
        super().__init__(shard.schema, findings)
        # The file layout allows a dictionary to grow but not to be replaced, so one serves the whole shard.
        self._categories = Categories(shard.categories, growing=True)
        self._file = pa.ipc.new_file(
            ArrowSink(write), shard.schema, options=pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
        )

    def _write_group(self, batch: pa.RecordBatch) -> None:
        # A fresh copy has no stray bytes under nulls or past the end of a slice.
        fresh = batch.take(arrays.from_numpy(np.arange(len(batch))))
        self._file.write_batch(self._restored(fresh, self._categories))

    def _finish(self) -> None:
        self._file.close()
