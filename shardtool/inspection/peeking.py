"""Reading a few rows of one file, and as little else of it as its format allows."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from shardtool.core import limits
from shardtool.core.samples import KEY, Sample, decode_name
from shardtool.formats import KINDS, format_named, jsonl, parquet
from shardtool.formats.base import DataFile, Findings, ReadSettings
from shardtool.formats.conversion import to_records
from shardtool.formats.opening import OpenFile
from shardtool.formats.partial import LEAST_READ, PartlyFetched
from shardtool.formats.tables import pandas_metadata
from shardtool.formats.tables.reading import with_constants
from shardtool.formats.tar.headers import FILE, members
from shardtool.formats.tar.samples import field_name, split_name

_BATCH_ROWS = 16


def read_rows(file: DataFile, reading: ReadSettings, rows: Sequence[int], is_regular: bool) -> dict[int, Sample]:
    """The wanted rows that the file has. `is_regular` says that a tar's samples are sound and lie in one piece each."""
    wanted = sorted(set(rows))
    if len(file.loose) > 1:  # Each sample is read as a bundle of its own, so that the others are not fetched.
        bundles = {row: dataclasses.replace(file, loose=file.loose[row : row + 1]) for row in wanted}
        return {row: sample for row, one in bundles.items() for sample in read_rows(one, reading, [0], False).values()}
    source = PartlyFetched(file, reading)
    with source:
        if file.format == "tar" and is_regular:
            return _tar_rows(source, wanted)
        if file.format == "jsonl":  # A batch would take megabytes.
            records = itertools.islice(jsonl.records(source, Findings(tolerant=True)), wanted[-1] + 1)
            own = set(wanted)
            return {row: record for row, (_, record, _) in enumerate(records) if row in own}
        if file.format == "parquet" and not file.is_packed:
            return _parquet_rows(source, wanted)
        batches = _remote_arrow(source) or format_named(file.format).batches(source, Findings(tolerant=True))
        return _picked(file, batches, wanted)


def _picked(file: DataFile, batches: Iterable[pa.RecordBatch], rows: list[int], first: int = 0) -> dict[int, Sample]:
    found = {}
    for batch in batches:
        for row in (row for row in rows if first <= row < first + len(batch)):
            found[row] = _record(batch.slice(row - first, 1), file)
        first += len(batch)
        if first > rows[-1]:
            break
    return found


def _record(row: pa.RecordBatch, file: DataFile) -> Sample:
    if KINDS[file.format] != "table":
        return to_records(row, KINDS[file.format])[0]
    row.validate(full=True)  # A damaged offset could crash the conversion.
    record = {}
    for name, column in zip(row.schema.names, row.columns, strict=True):
        try:
            record[name] = column[0].as_py()
        except (ValueError, OverflowError, pa.ArrowException):  # Python has no type for some times.
            record[name] = f"a value of the type {column.type}"
    return record


def _parquet_rows(source: PartlyFetched, rows: list[int]) -> dict[int, Sample]:
    import pyarrow.parquet as pq

    file = pq.ParquetFile(source.ranges, buffer_size=LEAST_READ, pre_buffer=False, page_checksum_verification=True)
    found: dict[int, Sample] = {}
    first = 0
    for group in range(file.num_row_groups):
        stop = first + file.metadata.row_group(group).num_rows
        if own := [row for row in rows if first <= row < stop]:
            part = OpenFile(dataclasses.replace(source.file, first_row=first), source.reading)
            stored = file.iter_batches(max(_BATCH_ROWS, (own[0] - first) // 256), [group], use_threads=False)
            batches = (with_constants(source.file, each) for each in parquet.index_column(part, file).added_to(stored))
            found |= _picked(source.file, batches, own, first)
        first = stop
    return found


def _remote_arrow(source: PartlyFetched) -> Iterator[pa.RecordBatch] | None:
    """None if the format's own reader serves better: it maps a local file, and knows pandas' index."""
    if source.file.format != "arrow" or source.file.entry.is_on_disk or source.file.is_packed:
        return None
    is_file = source.read(0, 6) == b"ARROW1"
    reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source.ranges)
    if (index := pandas_metadata.range_index(reader.schema)) and not index.is_default:
        return None
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
    return (with_constants(source.file, batch) for batch in batches)


def _tar_rows(source: PartlyFetched, rows: list[int]) -> dict[int, Sample]:
    """A tar has no index, so its headers are walked up to the last of the rows."""
    found: dict[int, Sample] = {}
    wanted = set(rows)
    read_at, total = source.random_access(source.unpacking())
    named = ((split_name(name), at, size) for kind, name, _, _, at, size in members(read_at, total) if kind == FILE)
    files = ((*parts, at, size) for parts, at, size in named if parts)
    for row, (key, own) in zip(range(rows[-1] + 1), itertools.groupby(files, lambda f: f[0]), strict=False):
        if row in wanted:
            fields = {field_name(name): read_at(min(size, limits.SAMPLE_BYTES), at) for _, name, at, size in own}
            found[row] = {KEY: decode_name(key), **fields}
    return found
