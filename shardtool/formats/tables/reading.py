"""What Parquet, Arrow and CSV do alike once a file has become record batches."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from shardtool.core.errors import Unreadable
from shardtool.core.runs import running_totals
from shardtool.formats.base import DataFile, Description, Findings, Seekable, Write
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables.casting import conform
from shardtool.formats.tables.schemas import plain
from shardtool.formats.tables.writing import Output, RowGroups, count_columns, staged_overhead

# Large, because the reader pays once for each record batch that it takes rows from.
_STAGED_BATCH_BYTES = 16 * 2**20


def check_columns(file: DataFile, schema: pa.Schema) -> None:
    if len(set(schema.names)) < len(schema):
        repeated = next(name for name in schema.names if schema.names.count(name) > 1)
        raise Unreadable(file.name, f"two of its columns are named {repeated!r}")


def schema_with_constants(file: DataFile, schema: pa.Schema) -> pa.Schema:
    check_columns(file, schema)
    for name, value in file.constants.items():
        if name not in schema.names:
            schema = schema.append(pa.field(name, pa.scalar(value).type))
    return schema


def with_constants(file: DataFile, batch: pa.RecordBatch) -> pa.RecordBatch:
    for name, value in file.constants.items():
        if name not in batch.schema.names:
            batch = batch.append_column(name, pa.repeat(value, len(batch)))
    return batch


def measure(file: DataFile, schema: pa.Schema, batches: Iterable[pa.RecordBatch], findings: Findings) -> Description:
    """Decode a whole file to learn its exact size, which no footer tells."""
    description = Description(0, staged_overhead(schema), schema)
    decoded = plain(schema)
    for batch in batches:
        description.rows += len(batch)
        description.staged_bytes += count_columns(conform(batch, decoded, file.name), findings)
    return description


def staged_schema(source: OpenFile) -> pa.Schema:
    schema, columns = source.reading.schema, source.reading.columns
    assert schema is not None
    return plain(pa.schema([field for field in schema if columns is None or field.name in columns]))


def write_staged(source: OpenFile, batches: Iterator[pa.RecordBatch], write: Write) -> Seekable:
    """Uncompressed Arrow, which the reader can map."""
    schema = staged_schema(source)
    counts = []
    with pa.ipc.new_file(Output(write), schema) as file:

        def emit(table: pa.Table) -> None:
            for batch in table.combine_chunks().to_batches():
                file.write_batch(batch)
                counts.append(len(batch))

        groups = RowGroups(emit, _STAGED_BATCH_BYTES)
        for batch in batches:
            groups.add(conform(batch, schema, source.file.name))
        groups.flush()
    return Seekable(sum(counts), True, {"starts": running_totals(counts)})
