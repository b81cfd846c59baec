"""Writing a table as records, so that the reader gets a row in one read. `documents/records.py` has the layout."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardtool.core import arrays
from shardtool.core.runs import Indices, numbers_in_runs, running_totals
from shardtool.documents.records import RecordLayout, length_type
from shardtool.formats.base import RECEIPT_BYTES, Seekable, Write

START_BYTES = 8  # of a row's entry in the offsets


def _storage(array: pa.Array) -> pa.Array:
    return _storage(array.storage) if isinstance(array.type, pa.BaseExtensionType) else array


def _children(array: pa.Array) -> list[pa.Array]:
    if arrays.is_listlike(array.type):
        return [arrays.list_items(array)[1]]
    return [array.field(number) for number in range(array.type.num_fields)]


def _as_streams(column: pa.Array) -> pa.Array:
    """Each value as an Arrow stream of its own."""
    streams = []
    for row in range(len(column)):
        batch, sink = arrays.record_batch({"": column.take([row])}), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as stream:
            stream.write_batch(batch)
        streams.append(sink.getvalue().to_pybytes())
    return arrays.from_bytes(streams)


class _Records:
    """The records of one batch. Each buffer of each column gives one piece, which has a stretch for every row."""

    def __init__(self, layout: RecordLayout, batch: pa.RecordBatch) -> None:
        self._rows = np.arange(len(batch) + 1)
        self._pieces: list[pa.Array] = []
        self._flags: dict[int, NDArray[np.bool_]] = {}  # for each node with nulls, the rows that have them
        self._nodes = 0
        for dtype, fields in layout.numbers.items():
            columns = [_storage(batch[name]) for name, _ in fields]
            for column in columns:
                self._add_nulls(column, self._rows, nested=False)
            matrix = arrays.transposed(np.stack([arrays.to_numpy(column, dtype) for column in columns]))
            self._add_piece(np.ascontiguousarray(matrix), self._rows * len(columns) * dtype.itemsize)
        for name, _ in layout.others:
            self._add(_as_streams(batch[name]) if name in layout.opaque else batch[name], self._rows, nested=False)
        self.flagged = np.zeros(len(batch), np.bool_)
        if self._flags:
            flags = np.zeros((len(batch), layout.flag_bytes), np.uint8)
            for node, rows in self._flags.items():
                flags[:, node // 8] |= rows.view(np.uint8) << (node % 8)
            self.flagged |= flags.any(axis=1)
            self._add_piece(flags[self.flagged], running_totals(self.flagged * layout.flag_bytes))
            self._pieces.insert(0, self._pieces.pop())

    def joined(self) -> pa.Array:
        nothing = arrays.binary(np.zeros_like(self._rows), b"")
        if len(self._pieces) < 2:
            return self._pieces[0] if self._pieces else nothing
        return pc.binary_join_element_wise(*self._pieces, nothing[0])  # the last is the separator

    def _add_piece(self, data: Any, bounds: Indices) -> None:
        self._pieces.append(arrays.binary(bounds, data))

    def _add_nulls(self, array: pa.Array, bounds: Indices, *, nested: bool) -> None:
        node, self._nodes = self._nodes, self._nodes + 1
        if not array.null_count or pa.types.is_null(array.type):
            return
        nulls = arrays.to_numpy(array.is_null())
        flagged = self._flags[node] = np.diff(running_totals(nulls.astype(np.int64))[bounds]) > 0
        if nested:  # the flag alone cannot tell which of a row's items are null
            counts = np.diff(bounds) * flagged
            self._add_piece(nulls[numbers_in_runs(bounds[:-1], counts)], running_totals(counts))

    def _add(self, array: pa.Array, bounds: Indices, *, nested: bool) -> None:
        """Row n owns the items of `array` from `bounds[n]` up to `bounds[n + 1]`."""
        array = _storage(array)
        kind = array.type
        self._add_nulls(array, bounds, nested=nested)
        if (lengths := length_type(kind)) is not None:
            offsets = arrays.value_offsets(array)
            self._add_piece(np.diff(offsets).astype(lengths), bounds * lengths.itemsize)
            bounds = offsets[bounds] - offsets[0]
        if pa.types.is_fixed_size_list(kind):
            bounds = bounds * kind.list_size
        if arrays.is_byteslike(kind):
            self._add_piece(arrays.value_bytes(array), bounds)
        elif pa.types.is_nested(kind):
            for child in _children(array):
                self._add(child, bounds, nested=True)
        elif pa.types.is_boolean(kind):
            self._add_piece(arrays.to_numpy(array), bounds)
        elif not pa.types.is_null(kind) and len(array) and (width := kind.bit_width // 8):
            self._add_piece(array.buffers()[1].slice(array.offset * width, len(array) * width), bounds * width)


def write_records(schema: pa.Schema, batches: Iterable[pa.RecordBatch], write: Write) -> Seekable:
    layout = RecordLayout(schema.remove_metadata())
    # An entry is twice a record's start, plus 1 if it has null flags. Evenly spaced ones are held as a range.
    entries: list[Indices | range] = []
    size = 0
    for batch in filter(len, batches):
        records = _Records(layout, batch)
        joined = records.joined()
        write(arrays.value_bytes(joined))
        bounds = size + arrays.value_offsets(joined)
        if layout.varies or records.flagged.any() or bounds[-1] == size:
            entries.append(2 * bounds[:-1] + records.flagged)
        else:
            entries.append(range(2 * size, 2 * bounds[-1], 2 * (bounds[1] - size)))
        size = int(bounds[-1])
    offsets = {"schema": np.frombuffer(layout.schema.serialize(), np.uint8)}
    if not all(isinstance(each, range) for each in entries):
        parts = [np.arange(each.start, each.stop, each.step) if isinstance(each, range) else each for each in entries]
        offsets["starts"] = np.concatenate([*parts, [2 * size]])
    return Seekable(sum(map(len, entries)), True, offsets)


def staged_overhead(schema: pa.Schema) -> int:
    """What a staged table takes whatever its rows."""
    return int(RECEIPT_BYTES + schema.remove_metadata().serialize().size)


def _has_nulls(array: pa.Array) -> bool:
    array = _storage(array)
    if pa.types.is_null(array.type):
        return False
    nested = arrays.is_listlike(array.type) or pa.types.is_struct(array.type)
    return bool(array.null_count) or (nested and any(map(_has_nulls, _children(array))))


def row_overhead(layout: RecordLayout, batch: pa.RecordBatch) -> int:
    """About what these rows take when staged, besides their values."""
    with_nulls = [column for column in batch.columns if _has_nulls(column)]
    flagged = min(len(batch), sum(column.null_count for column in with_nulls))
    return flagged * layout.flag_bytes + (START_BYTES * len(batch) if layout.varies or with_nulls else 0)
