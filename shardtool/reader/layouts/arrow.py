"""Tables that are read in Arrow's own layout: files used in place by `--link`, and those that release 0.1.0 staged.

A row lies in as many places as the table has buffers.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardtool.core.mapping import Mapped
from shardtool.core.runs import Indices, by_value, numbers_in_runs, running_totals
from shardtool.core.samples import Columns
from shardtool.documents.records import is_opaque
from shardtool.documents.staged_shards import OpenShard, StagedFile
from shardtool.order.numbering import LazyRuns
from shardtool.reader.files import Files, Ranges
from shardtool.reader.layouts.base import Form, Rows
from shardtool.reader.layouts.tables import Flags, Items, LocatedTable, read_column


def _open(file: StagedFile) -> tuple[int, list[pa.RecordBatch]]:
    """The file's address and its batches. Only their headers are read."""
    file.check()
    with open(file.path, "rb", buffering=0) as opened:
        mapped = Mapped(opened.fileno())
    mapped.expect_random_access()
    reader = mapped.open_ipc()
    is_stream = isinstance(reader, pa.RecordBatchReader)
    return mapped.address, list(reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)))


class ArrowLayout:
    def __init__(self) -> None:
        self.schema = pa.schema([])
        self.files: dict[int, StagedFile] = {}
        self._shards: dict[int, tuple[int, int]] = {}  # each one's first row, counted through them all, and its rows
        self._rows = 0
        self._batches = LazyRuns()

    def note(self, number: int, shard: OpenShard) -> tuple[int, ...]:
        first, self._rows = self._rows, self._rows + shard.receipt.rows
        self.files[number], self._shards[number] = shard.data, (first, shard.receipt.rows)
        return (first,)

    def locate(self, files: Files, rows: Rows) -> "_BatchRows":
        entries, places = self._batches.find(rows.shards, rows.notes[:, 0] + rows.numbers, self._entries)
        return _BatchRows(self, files, rows.shards, entries, places)

    def _entries(self, shard: int) -> Indices:
        """For each record batch: its first row, its number, the bytes of a row, and where each buffer starts."""
        address, batches = _open(self.files[shard])
        first, rows = self._shards[shard]
        if sum(map(len, batches)) != rows:
            raise ValueError("its record batches do not add up to its rows")
        self.schema, entries = batches[0].schema, []
        known = [number for number, kind in enumerate(self.schema.types) if not is_opaque(kind)]
        for number, batch in enumerate(batches):
            if len(batch):
                buffers = [each for column in known for each in batch.column(column).buffers()]
                starts = [each.address - address if each is not None and each.size else 0 for each in buffers]
                entries.append([first, number, batch.get_total_buffer_size() // len(batch), *starts])
                first += len(batch)
        return np.array(entries, np.int64)


class _BatchRows(LocatedTable):
    def __init__(self, layout: ArrowLayout, files: Files, shards: Indices, entries: Indices, places: Indices) -> None:
        self.sizes = entries[:, 2]
        self._layout = layout
        self._files = files
        self._shards = shards
        self._entries = entries
        self._places = places

    def prefetch(self, part: slice) -> None:
        """Nothing can be prefetched, because a value's place is known only once its offsets have been read."""

    def _decode(self, part: slice, form: Form) -> Columns:
        buffers = _Buffers(self._files, 2 * self._shards[part], iter(self._entries[part, 3:].T))
        top = Items(self._places[part], np.ones_like(self._places[part]), nested=False)
        return {
            field.name: self._through_arrow(field.name, part)
            if is_opaque(field.type)
            else read_column(form, field, buffers, top)
            for field in self._layout.schema
        }

    def _through_arrow(self, name: str, part: slice) -> list[Any]:
        values: list[Any] = [None] * (part.stop - part.start)
        for shard, rows in by_value(self._shards[part]):
            batches = _open(self._layout.files[shard])[1]
            for row in rows.tolist():
                values[row] = batches[self._entries[part][row, 1]][name][self._places[part][row]].as_py()
        return values


class _Buffers:
    def __init__(self, files: Files, numbers: Indices, buffer_starts: Iterator[Indices]) -> None:
        self._files = files
        self._numbers = numbers
        self._buffer_starts = buffer_starts  # 0 where a batch lacks the buffer

    def _ranges(self, buffer: Indices, starts: Indices, sizes: Indices) -> Ranges:
        if ((starts < 0) | (starts > 2**48) | ((buffer == 0) & (sizes != 0))).any():
            raise ValueError("an offset lies outside its buffer")
        ranges = Ranges(self._numbers, buffer + starts, sizes)
        self._files.prefetch(ranges)
        return ranges

    def _read(self, buffer: Indices, starts: Indices, sizes: Indices) -> Any:
        return self._files.read(self._ranges(buffer, starts, sizes))

    def pieces(self, items: Items) -> list[bytes]:
        return self._files.read_each(self._ranges(next(self._buffer_starts), items.starts, items.counts))

    def _bits(self, buffer: Indices, starts: Indices, counts: Indices) -> Flags:
        sizes = np.where(counts > 0, (starts % 8 + counts + 7) // 8, 0)
        bits = np.unpackbits(np.frombuffer(self._read(buffer, starts // 8, sizes), np.uint8), bitorder="little")
        return bits[numbers_in_runs(8 * running_totals(sizes)[:-1] + starts % 8, counts)].view(np.bool_)

    def nulls(self, items: Items) -> Flags | None:
        if not (buffer := next(self._buffer_starts)).any():
            return None
        counts = items.counts * (buffer > 0)
        valid, bounds = self._bits(buffer, items.starts, counts), running_totals(items.counts)
        nulls = np.zeros(bounds[-1], np.bool_)
        nulls[numbers_in_runs(bounds[:-1], counts)] = ~valid
        return nulls

    def booleans(self, items: Items) -> Flags:
        return self._bits(next(self._buffer_starts), items.starts, items.counts)

    def values(self, items: Items, width: int) -> Any:
        return self._read(next(self._buffer_starts), items.starts * width, items.counts * width)

    def lengths(self, items: Items, dtype: "np.dtype[Any]") -> tuple[Indices, Indices]:
        if not items.nested:
            data = self._read(
                next(self._buffer_starts), items.starts * dtype.itemsize, items.counts * 2 * dtype.itemsize
            )
            starts, stops = np.frombuffer(data, dtype).astype(np.int64).reshape(-1, 2).T
            return stops - starts, starts
        counts = items.counts + (items.counts > 0)  # with the end of the last item
        offsets = np.frombuffer(self.values(items._replace(counts=counts), dtype.itemsize), dtype)
        offsets, firsts = np.append(offsets.astype(np.int64), 0), running_totals(counts)[:-1]
        return np.diff(offsets)[numbers_in_runs(firsts, items.counts)], offsets[firsts] * (counts > 0)
