"""Tables that were staged with each row as one record. `documents/records.py` has the layout."""

import os
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardtool.core import arrays
from shardtool.core.checksums import checksum
from shardtool.core.runs import Indices, numbers_in_runs, running_totals
from shardtool.core.samples import Columns
from shardtool.documents.checks import of_records, sums
from shardtool.documents.records import RecordLayout, storage_type
from shardtool.documents.staged_shards import OpenShard
from shardtool.reader.files import Files, Ranges
from shardtool.reader.layouts.base import Checks, Form, Rows
from shardtool.reader.layouts.tables import Flags, Items, LocatedTable, column_in, read_column
from shardtool.reader.memory import View, address_of
from shardtool.schedule.ranks import dataloader_worker

_WORTH_A_THREAD_BYTES = 2**20
# An earlier `to_pylist` makes a scalar for each item, which takes a microsecond.
_ARROW_LISTS_QUICKLY = int(pa.__version__.partition(".")[0]) >= 26


class RecordsLayout:
    def __init__(self) -> None:
        self._layout: RecordLayout | None = None

    def note(self, number: int, shard: OpenShard) -> tuple[int, ...]:
        """Where the records' starts are listed, or else 0 and the size that all records have."""
        if self._layout is None:
            start, size = shard.array("schema")
            with open(shard.offsets.path, "rb", buffering=0) as file:
                file.seek(start)
                schema = file.read(size)
            if checksum(schema) != shard.receipt.schema_hash:
                raise ValueError("its schema is damaged")
            self._layout = RecordLayout(pa.ipc.read_schema(pa.py_buffer(schema)))
        if "starts" in shard.receipt.arrays:
            return (shard.array("starts")[0],)
        return 0, shard.data.size // max(1, shard.receipt.rows)

    def locate(self, files: Files, rows: Rows) -> "_Records":
        assert self._layout
        starts_at, sizes = rows.notes[:, 0], rows.notes[:, 1].copy()
        starts, flagged = rows.numbers * sizes, np.zeros(len(sizes), np.bool_)
        if len(listed := np.flatnonzero(starts_at)):
            some = rows._replace(shards=rows.shards[listed], numbers=rows.numbers[listed])
            own, following = some.offset_entries(files, starts_at[listed] + 8 * some.numbers, 2).T
            starts[listed], sizes[listed], flagged[listed] = own >> 1, (following >> 1) - (own >> 1), own & 1
        return _Records(self._layout, files, rows.in_data(starts, sizes), flagged, rows.checks(files))


class _Records(LocatedTable):
    def __init__(self, layout: RecordLayout, files: Files, records: Ranges, flagged: Flags, checks: Checks) -> None:
        self.sizes = records.sizes
        self._layout = layout
        self._files = files
        self._records = records
        self._flagged = flagged
        self._checks = checks
        self._ahead: dict[tuple[int, int, int], Future[Any] | None] = {}  # by process, since a fork has no helper

    def prefetch(self, part: slice) -> None:
        records = self._records.part(part)
        self._files.prefetch(records)
        is_large = self._layout.number_bytes * len(records.sizes) >= _WORTH_A_THREAD_BYTES
        if is_large and self._are_only_numbers(part) and not dataloader_worker():
            # NumPy copies and checks them without Python's lock, so that overlaps with the rest. Workers fill the cores
            # without it.
            self._ahead[os.getpid(), part.start, part.stop] = self._files.in_background(records, self._summed_numbers)

    def _are_only_numbers(self, part: slice) -> bool:
        size = self._layout.number_bytes
        return bool(size and not self._layout.others and (self.sizes[part] == size).all())

    def _summed_numbers(self, view: View) -> tuple[Any, Indices]:
        numbers = view.items(self._layout.number_bytes)
        return numbers, sums(np.frombuffer(numbers, np.uint8).reshape(len(view.starts), -1))

    def _decode(self, part: slice, form: Form) -> Columns:
        layout, records, flagged = self._layout, self._records.part(part), self._flagged[part]
        ahead = self._ahead.pop((os.getpid(), part.start, part.stop), None)
        if ahead or self._are_only_numbers(part):  # One copy then serves both the check and the columns.
            numbers, found = ahead.result() if ahead else self._summed_numbers(self._files.view(records))
            self._checks.confirm(of_records(found, flagged), part)
            return self._number_columns(numbers, {}, form)
        view = self._files.view(records)
        if layout.varies and (view := view.packed(records.sizes)).is_packed:  # A copy can be checked first.
            self._checks.confirm(of_records(view.hashes(records.sizes), flagged), part)
            return self._columns(_RecordBuffers(view, records.sizes), flagged, form)
        try:
            return self._columns(_RecordBuffers(view, records.sizes), flagged, form)
        finally:  # Damage is also the true cause of whatever the decoding has raised.
            found = view.hashes(records.sizes) if layout.varies else view.sums(records.sizes)
            self._checks.confirm(of_records(found, flagged), part)

    def _number_columns(self, data: Any, nulls: dict[int, Flags], form: Form) -> Columns:
        """`data` holds the numbers of the records end to end. The other columns are None, to keep their places."""
        layout = self._layout
        columns: Columns = dict.fromkeys(layout.names)
        columns.update(zip(layout.number_names, _transposed_numbers(layout, data), strict=True))
        for place, mask in nulls.items():
            name = layout.number_names[place]
            columns[name] = np.ma.MaskedArray(columns[name], mask)
        for name in layout.number_names if form is Form.PYTHON or layout.extended else ():
            if name in layout.extended:
                field = layout.schema.field(name)
                columns[name] = column_in(form, field, _extension_array(field.type, columns[name]))
            elif form is Form.PYTHON:
                columns[name] = columns[name].tolist()
        return columns

    def _columns(self, buffers: "_RecordBuffers", flagged: Flags, form: Form) -> Columns:
        layout, count = self._layout, len(flagged)
        buffers.take_flags(flagged, layout.flag_bytes)
        numbers = buffers.skip(layout.number_bytes).items(layout.number_bytes) if layout.number_bytes else b""
        columns = self._number_columns(numbers, buffers.nulls_of_columns(len(layout.number_names)), form)
        top = Items(np.zeros(count, np.int64), np.ones(count, np.int64), nested=False)
        for name, kind in layout.others:
            if name in layout.opaque:
                streams = read_column(form, pa.field(name, layout.stored_type(name, kind)), buffers, top)
                columns[name] = _from_streams(streams)
            else:
                columns[name] = read_column(form, layout.schema.field(name), buffers, top)
        buffers.check_end()
        return columns


def _transposed_numbers(layout: RecordLayout, data: Any) -> Iterator[NDArray[Any]]:
    start = 0
    for dtype, fields in layout.numbers.items():
        stop = start + len(fields) * dtype.itemsize
        records = np.frombuffer(data, np.uint8).reshape(-1, layout.number_bytes)
        yield from arrays.transposed(records[:, start:stop].view(dtype))
        start = stop


def _extension_array(kind: pa.DataType, values: NDArray[Any]) -> pa.Array:
    return pa.ExtensionArray.from_storage(kind, pa.array(values, storage_type(kind)))


def _from_streams(streams: list[bytes]) -> list[Any]:
    batches = [pa.ipc.open_stream(stream).read_next_batch() for stream in streams]
    for batch in batches:
        batch.validate(full=True)
    return [batch[0][0].as_py() for batch in batches]


class _RecordBuffers:
    """Moves through many records at once, and takes the next value from each."""

    def __init__(self, view: View, sizes: Indices) -> None:
        self._view = view
        self._at, self._ends = view.starts, view.starts + sizes
        self._most_items = 8 * int(sizes.max())
        self._flags: Flags | None = None
        self._node = 0

    def _take(self, sizes: Indices) -> Any:
        return self.skip(sizes).joined(sizes)

    def pieces(self, items: Items) -> list[bytes]:
        return self.skip(items.counts).pieces(items.counts)

    def texts(self, items: Items, sizes: Indices) -> list[str]:
        view = self.skip(items.counts)
        if not (view.is_packed and _ARROW_LISTS_QUICKLY):
            return list(map(bytes.decode, view.pieces(sizes)))
        # Arrow decodes them where they lie. Every other item of its array is a null, which covers a gap.
        offsets = (view.starts - address_of(view.copied)).repeat(2)
        offsets[1::2] += sizes
        buffers = [pa.py_buffer(each) for each in (b"\x55" * len(sizes), offsets, view.copied)]
        texts: list[str] = pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers).to_pylist()[::2]
        return texts

    def skip(self, sizes: "Indices | int") -> View:
        """Returns a view of what was skipped."""
        starts, self._at = self._at, self._at + sizes
        if (self._at > self._ends).any():
            raise ValueError("a record is shorter than its values")
        return self._view._replace(starts=starts)

    def take_flags(self, flagged: Flags, size: int) -> None:
        if flagged.any():
            flags = np.zeros((len(flagged), size), np.uint8)
            flags[flagged] = np.frombuffer(self._take(flagged * size), np.uint8).reshape(-1, size)
            self._flags = arrays.transposed(np.unpackbits(flags, axis=1, bitorder="little").view(np.bool_))

    def nulls_of_columns(self, count: int) -> dict[int, Flags]:
        """`nulls` for the next `count` columns at once. Only those that have any are listed, by their place."""
        first, self._node = self._node, self._node + count
        if self._flags is None:
            return {}
        flags = self._flags[first : self._node]
        return {place: flags[place] for place in np.flatnonzero(flags.any(axis=1)).tolist()}

    def nulls(self, items: Items) -> Flags | None:
        if (flagged := self.nulls_of_columns(1).get(0)) is None:
            return None
        if not items.nested:
            return flagged
        counts = items.counts * flagged
        stored = np.frombuffer(self._take(counts), np.uint8)
        if (items.counts > self._most_items).any():
            raise ValueError("a list is longer than its record")
        bounds = running_totals(items.counts)
        nulls = np.zeros(bounds[-1], np.bool_)
        nulls[numbers_in_runs(bounds[:-1], counts)] = stored
        return nulls

    def booleans(self, items: Items) -> Flags:
        return np.frombuffer(self._take(items.counts), np.bool_)

    def values(self, items: Items, width: int) -> Any:
        return self._take(items.counts * width)

    def lengths(self, items: Items, dtype: "np.dtype[Any]") -> tuple[Indices, Indices]:
        return np.frombuffer(self.values(items, dtype.itemsize), dtype).astype(np.int64), items.starts

    def check_end(self) -> None:
        if (self._at != self._ends).any():
            raise ValueError("a record is longer than its values")
