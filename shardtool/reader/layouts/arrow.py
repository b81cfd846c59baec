"""Tables that are read in Arrow's own layout: files used in place by `--link`, and those that release 0.1.0 staged.

A row lies in as many places as the table has buffers.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardtool.core.mapping import Mapped
from shardtool.core.runs import Indices, by_value, numbers_in_runs, running_totals
from shardtool.core.samples import Columns
from shardtool.documents.checks import BLOCK_BYTES
from shardtool.documents.records import is_opaque
from shardtool.documents.staged_shards import OpenShard, StagedFile
from shardtool.order.numbering import LazyRuns
from shardtool.reader.files import Files, Ranges
from shardtool.reader.layouts.base import Checks, Form, Rows
from shardtool.reader.layouts.tables import Flags, Items, LocatedTable, read_column


def _open(file: StagedFile) -> tuple[int, list[pa.RecordBatch]]:
    """The file's address and its batches."""
    file.check()
    with open(file.path, "rb", buffering=0) as opened:
        mapped = Mapped(opened.fileno())
    mapped.expect_random_access()
    return mapped.address, mapped.batches()


def _confirm(files: Files, ranges: Ranges, checks_starts: Indices, file_sizes: Indices) -> None:
    """Compare the check of each block that the ranges touch. The last two have an entry for each range."""
    firsts = ranges.starts // BLOCK_BYTES
    counts = ((ranges.starts + ranges.sizes - 1) // BLOCK_BYTES + 1 - firsts) * (ranges.sizes > 0) * (checks_starts > 0)
    owners, blocks = np.repeat(np.arange(len(counts)), counts), numbers_in_runs(firsts, counts)
    starts = blocks * BLOCK_BYTES
    whole = Ranges(ranges.files[owners], starts, np.minimum(BLOCK_BYTES, file_sizes[owners] - starts))
    if len(blocks):
        files.prefetch(whole)
        Checks(files, whole.files // 2, checks_starts[owners], blocks).confirm(files.view(whole).sums(whole.sizes))


class ArrowLayout:
    def __init__(self) -> None:
        self.schema = pa.schema([])
        self.shards: dict[int, OpenShard] = {}
        self._first_rows: dict[int, int] = {}  # counted through all the shards
        self._rows = 0
        self._batches = LazyRuns()

    def note(self, number: int, shard: OpenShard) -> tuple[int, ...]:
        if number in self.shards:  # It was mended, so what was read from it before may be wrong.
            self._batches = LazyRuns()
        first, self._rows = self._rows, self._rows + shard.receipt.rows
        self.shards[number], self._first_rows[number] = shard._replace(small_offsets=None), first
        return first, shard.data.size

    def locate(self, files: Files, rows: Rows) -> "_BatchRows":
        load = functools.partial(self._entries, files)
        entries, places = self._batches.find(rows.shards, rows.notes[:, 0] + rows.numbers, load)
        return _BatchRows(self, files, rows, entries, places)

    def checked_batches(self, files: Files, number: int) -> tuple[int, list[pa.RecordBatch]]:
        """Arrow trusts the headers of a file, so they are checked before it sees them."""
        shard = self.shards[number]
        if shard.receipt.has_checks:
            listed = Ranges(*np.array([[2 * number + 1, *shard.array("headers")]]).T)
            self.confirm(files, number, np.frombuffer(files.fetch(listed), "<i8") * BLOCK_BYTES, 1)
        return _open(shard.data)

    def confirm(self, files: Files, number: int, starts: Indices, sizes: "Indices | int") -> None:
        """Compare the checks of some ranges of one shard."""
        shard, ones = self.shards[number], np.ones_like(starts)
        ranges = Ranges(2 * number * ones, starts, sizes * ones)
        _confirm(files, ranges, shard.checks_start * ones, shard.data.size * ones)

    def _entries(self, files: Files, shard: int) -> Indices:
        """For each record batch: its first row, its number, the bytes of a row, and where each buffer starts."""
        address, batches = self.checked_batches(files, shard)
        first = self._first_rows[shard]
        if sum(map(len, batches)) != self.shards[shard].receipt.rows:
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
    def __init__(self, layout: ArrowLayout, files: Files, rows: Rows, entries: Indices, places: Indices) -> None:
        self.sizes = entries[:, 2]
        self._layout = layout
        self._files = files
        self._rows = rows
        self._entries = entries
        self._places = places

    def prefetch(self, part: slice) -> None:
        """Nothing can be prefetched, because a value's place is known only once its offsets have been read."""

    def _decode(self, part: slice, form: Form) -> Columns:
        buffers = _Buffers(self._files, Rows(*(each[part] for each in self._rows)), iter(self._entries[part, 3:].T))
        top = Items(self._places[part], np.ones_like(self._places[part]), nested=False)
        return {
            field.name: self._through_arrow(field.name, part)
            if is_opaque(field.type)
            else read_column(form, field, buffers, top)
            for field in self._layout.schema
        }

    def _through_arrow(self, name: str, part: slice) -> list[Any]:
        values: list[Any] = [None] * (part.stop - part.start)
        for shard, rows in by_value(self._rows.shards[part]):
            address, batches = self._layout.checked_batches(self._files, shard)
            for number, own in by_value(self._entries[part][rows, 1]):
                # Only Arrow knows where these values lie, so the whole column is checked, before it is trusted.
                column = batches[number][name]
                buffers = [(each.address - address, each.size) for each in column.buffers() if each and each.size]
                self._layout.confirm(self._files, shard, *np.array(buffers, np.int64).reshape(-1, 2).T)
                for row in rows[own].tolist():
                    values[row] = column[self._places[part][row]].as_py()
        return values


class _Buffers:
    def __init__(self, files: Files, rows: Rows, buffer_starts: Iterator[Indices]) -> None:
        self._files = files
        self._rows = rows
        self._buffer_starts = buffer_starts  # 0 where a batch lacks the buffer

    def _read(self, buffer: Indices, starts: Indices, sizes: Indices, *, apart: bool = False) -> Any:
        if ((starts < 0) | (starts > 2**48) | ((buffer == 0) & (sizes != 0))).any():
            raise ValueError("an offset lies outside its buffer")
        ranges = self._rows.in_data(buffer + starts, sizes)
        self._files.prefetch(ranges)
        data = self._files.read_each(ranges, list) if apart else self._files.read(ranges)
        _confirm(self._files, ranges, self._rows.checks_starts, self._rows.notes[:, 1])
        return data

    def pieces(self, items: Items) -> list[bytes]:
        pieces: list[bytes] = self._read(next(self._buffer_starts), items.starts, items.counts, apart=True)
        return pieces

    def texts(self, items: Items, sizes: Indices) -> list[str]:
        return list(map(bytes.decode, self.pieces(items._replace(counts=sizes))))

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
