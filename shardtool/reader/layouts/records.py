"""Tables that were staged with each row as one record. `documents/records.py` has the layout."""

import os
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

_WORTH_A_THREAD_BYTES = 2**20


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
        layout, records = self._layout, self._records.part(part)
        self._files.prefetch(records)
        if layout.number_bytes * len(records.sizes) >= _WORTH_A_THREAD_BYTES:
            # Collecting numbers is mostly waiting for memory, without Python's lock, so it overlaps with the rest.
            # Without the helper, this thread takes a third longer over a table of 100 floats.
            starts = records.starts + self._flagged[part] * layout.flag_bytes
            numbers = Ranges(records.files, starts, np.full_like(starts, layout.number_bytes))
            self._ahead[os.getpid(), part.start, part.stop] = self._files.in_background(numbers)

    def _decode(self, part: slice, form: Form) -> Columns:
        layout, count, flagged = self._layout, part.stop - part.start, self._flagged[part]
        ahead = self._ahead.pop((os.getpid(), part.start, part.stop), None)
        numbers: Any = ahead and ahead.result()
        sizes = self.sizes[part]
        if layout.number_bytes and not layout.others and not flagged.any() and (sizes == layout.number_bytes).all():
            # The numbers are the whole records, so one copy serves both the check and the columns.
            numbers = numbers if ahead else self._files.read(self._records.part(part))
            view = View(address_of(numbers) + layout.number_bytes * np.arange(count), numbers)
            self._checks.confirm(sums(np.frombuffer(numbers, np.uint8).reshape(count, -1)), part)
            return self._columns(view, part, form, numbers)
        view = self._files.view(self._records.part(part))
        try:
            return self._columns(view, part, form, numbers)
        finally:  # Damage is also the true cause of whatever the decoding has raised.
            self._checks.confirm(of_records(view.hashes(sizes) if layout.varies else view.sums(sizes), flagged), part)

    def _columns(self, view: View, part: slice, form: Form, collected: Any) -> Columns:
        """`collected` holds the numbers of the records, if they have been copied already."""
        layout, count = self._layout, part.stop - part.start
        buffers = _RecordBuffers(view, self.sizes[part])
        buffers.take_flags(self._flagged[part], layout.flag_bytes)
        top = Items(np.zeros(count, np.int64), np.ones(count, np.int64), nested=False)
        columns: Columns = dict.fromkeys(layout.names)
        numbers = buffers.skip(layout.number_bytes)
        if layout.number_bytes:
            data = numbers.items(layout.number_bytes) if collected is None else collected
            columns.update(zip(layout.number_names, _number_columns(layout, data, count), strict=True))
        for place, nulls in buffers.nulls_of_columns(len(layout.number_names)).items():
            name = layout.number_names[place]
            columns[name] = np.ma.MaskedArray(columns[name], nulls)
        for name in layout.number_names if form is Form.PYTHON or layout.extended else ():
            if name in layout.extended:
                field = layout.schema.field(name)
                columns[name] = column_in(form, field, _extension_array(field.type, columns[name]))
            elif form is Form.PYTHON:
                columns[name] = columns[name].tolist()
        for name, kind in layout.others:
            if name in layout.opaque:
                streams = read_column(form, pa.field(name, layout.stored_type(name, kind)), buffers, top)
                columns[name] = _from_streams(streams)
            else:
                columns[name] = read_column(form, layout.schema.field(name), buffers, top)
        buffers.check_end()
        return columns


def _number_columns(layout: RecordLayout, data: Any, count: int) -> list[NDArray[Any]]:
    """`data` holds the numbers of `count` records end to end."""
    records, start = np.frombuffer(data, np.uint8).reshape(count, layout.number_bytes), 0
    columns: list[NDArray[Any]] = []
    for dtype, fields in layout.numbers.items():
        stop = start + len(fields) * dtype.itemsize
        columns.extend(arrays.transposed(records[:, start:stop].view(dtype)))
        start = stop
    return columns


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

    def skip(self, sizes: "Indices | int") -> View:
        """Returns a view of what was skipped."""
        starts, self._at = self._at, self._at + sizes
        if (self._at > self._ends).any():
            raise ValueError("a record is shorter than its values")
        return View(starts, self._view.copied)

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
