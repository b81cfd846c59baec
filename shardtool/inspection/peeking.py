"""Reading a few rows of one file, and as little else of it as its format allows."""

import contextlib
import dataclasses
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import pyarrow as pa

from shardtool.core import limits
from shardtool.core.samples import KEY, Sample, decode_name
from shardtool.formats import KINDS, format_named, parquet
from shardtool.formats.base import DataFile, Findings, ReadSettings
from shardtool.formats.compression import BoundedReader, decompressing
from shardtool.formats.conversion import to_records
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables import pandas_metadata
from shardtool.formats.tables.reading import with_constants
from shardtool.formats.tar.headers import FILE, members
from shardtool.formats.tar.samples import field_name, split_name

_LEAST_READ, _MOST_READ = 2**16, 2**23
_BATCH_ROWS = 16


class _Ranges(io.RawIOBase):
    """A file that is fetched only where it is read. Requests grow for as long as it is read straight on."""

    def __init__(self, file: DataFile, reading: ReadSettings) -> None:
        self._entry, self._storage = file.entry, reading.storage
        self._position = self._start = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._entry.size)[whence]
        return self._position

    def read_at(self, count: int, offset: int) -> bytes:
        stop, held_stop = min(offset + count, self._entry.size), self._start + len(self._held)
        if offset < stop and not (self._start <= offset and stop <= held_stop):
            is_near = self._start <= offset <= held_stop + _MOST_READ // 8 and not self._entry.is_on_disk
            length = min(_MOST_READ, max(_LEAST_READ, 2 * len(self._held) * is_near))
            kept = self._held[offset - self._start :] if offset >= self._start else b""
            fetched = self._storage.read(self._entry, offset + len(kept), max(stop, offset + length))
            self._start, self._held = offset, kept + fetched
        return self._held[offset - self._start : stop - self._start] if offset < stop else b""

    def readinto(self, buffer: Any) -> int:
        data = self.read_at(len(buffer), self._position)
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Glimpse(OpenFile):
    """A file whose stream fetches only as far as it is read. An `OpenFile` would fetch all of it first."""

    def ranges(self) -> Any:
        return _Ranges(self.file, self.reading)

    def stream(self) -> io.BufferedReader:
        stream = self.ranges()
        if self.file.compression:
            stream = decompressing(stream, self.file.compression)
        return io.BufferedReader(BoundedReader(stream, self.file.entry.size), _LEAST_READ)


def read_rows(file: DataFile, reading: ReadSettings, rows: Sequence[int], is_regular: bool) -> dict[int, Sample]:
    """The wanted rows that the file has. `is_regular` says that a tar's samples are sound and lie in one piece each."""
    wanted = sorted(set(rows))
    if len(file.loose) > 1:  # Each sample is read as a bundle of its own, so that the others are not fetched.
        bundles = {row: dataclasses.replace(file, loose=file.loose[row : row + 1]) for row in wanted}
        return {row: sample for row, one in bundles.items() for sample in read_rows(one, reading, [0], False).values()}
    source = _Glimpse(file, reading)
    with source:
        if file.format == "tar" and is_regular:
            return _tar_rows(source, wanted)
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


def _parquet_rows(source: _Glimpse, rows: list[int]) -> dict[int, Sample]:
    import pyarrow.parquet as pq

    file = pq.ParquetFile(source.ranges(), buffer_size=_LEAST_READ, pre_buffer=False, page_checksum_verification=True)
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


def _remote_arrow(source: _Glimpse) -> Iterator[pa.RecordBatch] | None:
    """None if the format's own reader serves better: it maps a local file, and knows pandas' index."""
    if source.file.format != "arrow" or source.file.entry.is_on_disk or source.file.is_packed:
        return None
    is_file = source.read(0, 6) == b"ARROW1"
    reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source.ranges())
    if (index := pandas_metadata.range_index(reader.schema)) and not index.is_default:
        return None
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
    return (with_constants(source.file, batch) for batch in batches)


class _Unpacked:
    """Random access to the start of a compressed file, which is unpacked only as far as it is read."""

    def __init__(self, source: OpenFile, copy: IO[bytes]) -> None:
        self._source, self._stream, self._copy = source, source.stream(), copy
        self._size = 0

    def read_at(self, count: int, offset: int) -> bytes:
        while self._size < offset + count and (piece := self._stream.read(_LEAST_READ)):
            self._source.spool(self._copy, piece, self._size)
            self._size += len(piece)
        self._copy.seek(offset)
        return self._copy.read(count)


def _tar_rows(source: _Glimpse, rows: list[int]) -> dict[int, Sample]:
    """A tar has no index, so its headers are walked up to the last of the rows."""
    found: dict[int, Sample] = {}
    wanted = set(rows)
    with contextlib.ExitStack() as held:
        read_at, total = source.ranges().read_at, source.file.entry.size
        if source.file.compression:
            read_at, total = _Unpacked(source, held.enter_context(source.temporary())).read_at, 2**62
        named = ((split_name(name), at, size) for kind, name, _, _, at, size in members(read_at, total) if kind == FILE)
        files = ((*parts, at, size) for parts, at, size in named if parts)
        for row, (key, own) in zip(range(rows[-1] + 1), itertools.groupby(files, lambda f: f[0]), strict=False):
            if row in wanted:
                fields = {field_name(name): read_at(min(size, limits.SAMPLE_BYTES), at) for _, name, at, size in own}
                found[row] = {KEY: decode_name(key), **fields}
    return found
