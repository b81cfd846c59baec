"""What Parquet, Arrow and CSV do alike once a file has become record batches."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from shardtool.core.errors import Unreadable
from shardtool.documents.records import RecordLayout
from shardtool.formats.base import BATCH_BYTES, DataFile, Description, Findings, Seekable, Write
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables.casting import conform
from shardtool.formats.tables.records import row_overhead, staged_overhead, write_records
from shardtool.formats.tables.schemas import plain
from shardtool.formats.tables.writing import count_columns

_MOST_JOINED = 256


def schema_with_constants(file: DataFile, schema: pa.Schema) -> pa.Schema:
    if len(set(schema.names)) < len(schema):
        repeated = next(name for name in schema.names if schema.names.count(name) > 1)
        raise Unreadable(file.name, f"two of its columns are named {repeated!r}")
    for name, value in file.constants.items():
        if name not in schema.names:
            schema = schema.append(pa.field(name, pa.scalar(value).type))
    return schema


def with_constants(file: DataFile, batch: pa.RecordBatch) -> pa.RecordBatch:
    for name, value in file.constants.items():
        if name not in batch.schema.names:
            batch = batch.append_column(name, pa.repeat(value, len(batch)))
    return batch


def can_be_joined(schema: pa.Schema) -> bool:
    """Joining batches with dictionaries could change the order of their values."""
    return "dictionary<" not in str(schema.types)


def with_small_ones_joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """A batch of a few short rows costs whoever gets it as much as a full one."""
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        is_small = batch.get_total_buffer_size() < BATCH_BYTES // 2 and can_be_joined(batch.schema)
        if held and (not is_small or size >= BATCH_BYTES // 2 or len(held) == _MOST_JOINED):
            yield pa.concat_batches(held)
            held, size = [], 0
        if is_small and batch.num_columns:
            held.append(batch)
            size += batch.get_total_buffer_size()
        else:
            yield batch
    if held:
        yield pa.concat_batches(held)


def measure(file: DataFile, schema: pa.Schema, batches: Iterable[pa.RecordBatch], findings: Findings) -> Description:
    """Decode a whole file to learn its exact size, which no footer tells."""
    decoded = plain(schema)
    description, layout = Description(0, staged_overhead(decoded), schema), RecordLayout(decoded)
    for batch in batches:
        description.rows += len(batch)
        batch = conform(batch, decoded, file.name)
        description.staged_bytes += count_columns(batch, findings) + row_overhead(layout, batch)
    return description


def staged_schema(source: OpenFile) -> pa.Schema:
    schema, columns = source.reading.schema, source.reading.columns
    assert schema is not None
    return plain(pa.schema([field for field in schema if columns is None or field.name in columns]))


def write_staged(source: OpenFile, batches: Iterator[pa.RecordBatch], write: Write) -> Seekable:
    schema = staged_schema(source)
    return write_records(schema, (conform(batch, schema, source.file.name) for batch in batches), write)
