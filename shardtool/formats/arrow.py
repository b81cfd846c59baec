"""Arrow IPC, in the file layout or the stream layout."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.errors import Unreadable
from shardtool.core.mapping import Mapped
from shardtool.core.runs import running_totals
from shardtool.formats.base import BATCH_BYTES, Description, Findings, Seekable, Write
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables import reading
from shardtool.formats.tables.casting import Categories
from shardtool.formats.tables.writing import Output, TableWriter

_SEAM = b"ARROW1ARROW1\0\0"


def _open(source: OpenFile) -> tuple[Mapped, pa.Schema, Iterator[pa.RecordBatch]]:
    mapped = Mapped(source.seekable().fileno())
    reader = mapped.open_ipc()
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        return mapped, reader.schema, _listed_in_footer(source, mapped, reader)
    return mapped, reader.schema, _to_the_end(source, mapped, reader)


def _places(mapped: Mapped, batch: pa.RecordBatch) -> list[int] | None:
    """Where each buffer ends in the file. None if they were compressed, and so are copies."""
    address = np.frombuffer(mapped.bytes, np.uint8).ctypes.data
    buffers = [buffer for column in batch.columns for buffer in column.buffers() if buffer and buffer.size]
    ends = [buffer.address + buffer.size - address for buffer in buffers]
    return ends if all(0 < end <= len(mapped.bytes) for end in ends) else None


def _listed_in_footer(
    source: OpenFile, mapped: Mapped, reader: pa.ipc.RecordBatchFileReader
) -> Iterator[pa.RecordBatch]:
    """Among files joined by `cat`, the last one's footer may fit the first one's batches, and hide all the rest."""
    batch = None
    for number in range(reader.num_record_batches):
        yield (batch := reader.get_batch(number))
    if batch and (ends := _places(mapped, batch)) and _SEAM in mapped.bytes[max(ends) : max(ends) + 2**20]:
        raise Unreadable(source.file.name, "it is several Arrow files joined together")


def _to_the_end(source: OpenFile, mapped: Mapped, reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    """Arrow's own reader stops without complaint at a cut between batches, and at the seam of two streams."""
    yield from reader
    stream = pa.BufferReader(pa.py_buffer(mapped.bytes))
    last_message = 0
    for _ in pa.ipc.MessageReader.open_stream(stream):
        last_message = stream.tell()
        mapped.release()
    if stream.tell() == last_message:
        raise Unreadable(source.file.name, "it is cut short, since it lacks the marker that ends an Arrow stream")
    if stream.tell() < stream.size():
        raise Unreadable(source.file.name, f"more follows the end of its Arrow stream at byte {stream.tell():,}")


def describe(source: OpenFile, findings: Findings) -> Description:
    schema = reading.schema_with_constants(source.file, _open(source)[1])
    return reading.measure(source.file, schema, batches(source, findings), findings)


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    mapped, _, stored = _open(source)
    for batch in stored:
        batch.validate()
        step = max(1, len(batch) * BATCH_BYTES // max(1, batch.get_total_buffer_size()))
        for start in range(0, len(batch), step):
            piece = _checked_copy(batch.slice(start, step))
            mapped.release()
            yield reading.with_constants(source.file, piece)


def _checked_copy(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Kernels trust offsets and indices, so a damaged file could crash them."""
    batch.validate(full=True)
    return pa.concat_batches([batch])


def make_seekable(source: OpenFile, write: Write) -> Seekable:
    """Only `--link` reads the file as it is, since a row lies there in as many places as it has columns."""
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


class _Writer(TableWriter):
    def __init__(self, write: Write, schema: pa.Schema, categories: Mapping[str, pa.Array], findings: Findings) -> None:
        super().__init__(schema, findings)
        # The file layout allows a dictionary to grow but not to be replaced, so one serves the whole shard.
        self._categories = Categories(categories, growing=True)
        self._file = pa.ipc.new_file(Output(write), schema, options=pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True))

    def _write_group(self, batch: pa.RecordBatch) -> None:
        # A fresh copy has no stray bytes under nulls or past the end of a slice.
        fresh = batch.take(arrays.from_numpy(np.arange(len(batch))))
        self._file.write_batch(self._restored(fresh, self._categories))

    def _finish(self) -> None:
        self._file.close()


writer = _Writer
