"""Reading chosen rows of a staged Arrow file."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardtool.core.runs import Indices, find_runs
from shardtool.documents.staged import StagedShard
from shardtool.formats.staged.flat_columns import FlatColumn, is_flat
from shardtool.formats.staged.mapping import Mapped
from shardtool.formats.staged.rows import Sample, StagedRows, Unrepresentable
from shardtool.formats.tables import arrays


def open_ipc(mapped: Mapped) -> Any:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    opener = pa.ipc.open_file if mapped.bytes[:6] == b"ARROW1" else pa.ipc.open_stream
    return opener(pa.py_buffer(mapped.bytes), options=options)


class TableRows(StagedRows):
    def __init__(self, shard: StagedShard, as_numpy: bool) -> None:
        super().__init__(shard)
        self._as_numpy = as_numpy
        self._starts = self.array("starts").copy()
        self._file = open_ipc(self._data)
        self._names = self._file.schema.names
        self._batches: dict[int, pa.RecordBatch] = {}
        self._flat = {
            name: FlatColumn(self._data, kind, len(self._starts) - 1)
            for name, kind in zip(self._names, self._file.schema.types, strict=True)
            if is_flat(kind)
        }
        self._nested = [name for name in self._names if name not in self._flat]
        for number, batch in enumerate(self._file) if isinstance(self._file, pa.RecordBatchReader) else ():
            self._note(number, batch)  # a stream has no table of contents

    def _note(self, number: int, batch: pa.RecordBatch) -> None:
        self._batches[number] = batch
        for name, column in self._flat.items():
            column.note(number, batch[name])

    def _locate(self, rows: Indices) -> tuple[Indices, Indices]:
        """The record batch of each row, and its place there."""
        self._check_whole()
        numbers, places = find_runs(self._starts, rows)
        if len(self._batches) < len(self._starts) - 1:
            for number in set(numbers.tolist()).difference(self._batches):
                self._note(number, self._file.get_batch(number))
        return numbers, places

    def _gather(self, names: list[str], numbers: Indices, places: Indices) -> pa.RecordBatch:
        order = np.argsort(numbers, kind="stable")
        numbers, places = numbers[order], places[order]
        indices = arrays.from_numpy(places)
        pieces = []
        # One take for each record batch: a take across batches would first copy whole columns.
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(order)]):
            batch = self._batches[int(numbers[start])].select(names)
            pieces.append(batch.slice(places[start], 1) if stop - start == 1 else batch.take(indices[start:stop]))
        return pieces[0] if len(pieces) == 1 else pa.concat_batches(pieces).take(arrays.from_numpy(np.argsort(order)))

    def _values(self, name: str, column: pa.Array) -> list[Any]:
        try:
            if self._as_numpy and (values := _numpy_lists(column)) is not None:
                return values
            plain: list[Any] = column.to_pylist()
        except (OverflowError, ValueError) as error:
            raise Unrepresentable(
                f"the column {name!r} ({column.type}) has a value that Python cannot hold: {error}"
            ) from None
        return plain

    def take(self, rows: Indices, chunk_size: int) -> Iterator[list[Sample]]:
        for first in range(0, len(rows), chunk_size):
            numbers, places = self._locate(rows[first : first + chunk_size])
            nested = self._gather(self._nested, numbers, places) if self._nested else {}
            blank = dict.fromkeys(self._names)
            samples: list[Sample] = [blank.copy() for _ in range(len(places))]
            for name in self._names:
                flat = self._flat.get(name)
                values = flat.values(numbers, places) if flat else self._values(name, nested[name])
                for sample, value in zip(samples, values, strict=True):
                    sample[name] = value
            yield samples

    def columns(self, rows: Indices) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for name, column in zip(self._names, self._gather(self._names, *self._locate(rows)).columns, strict=True):
            block = _numpy_block(column) if self._as_numpy else None
            columns[name] = self._values(name, column) if block is None else block
        return columns


def _is_list(kind: pa.DataType) -> bool:
    return arrays.is_listlike(kind) and not pa.types.is_map(kind)


def _numpy_block(array: pa.Array) -> NDArray[Any] | None:
    """Numbers, or lists of them that all have one shape, as a single writable array."""
    kind = array.type
    if array.null_count:
        return None
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return arrays.to_numpy(array).copy()
    if _is_list(kind):
        offsets, items = arrays.list_items(array)
        width = int(offsets[-1]) // max(1, len(array))
        if (np.diff(offsets) == width).all() and (block := _numpy_block(items)) is not None:
            return block.reshape(len(array), width, *block.shape[1:])
    return None


def _holds_numbers(kind: pa.DataType) -> bool:
    if _is_list(kind):
        return _holds_numbers(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _numpy_lists(column: pa.Array) -> list[Any] | None:
    """An array for each row of a numeric list column. A row with nulls or of ragged shape stays a list."""
    if not _is_list(column.type) or not _holds_numbers(column.type):
        return None
    offsets, items = arrays.list_items(column)
    bounds = itertools.pairwise(offsets.tolist())
    if not column.null_count and not _is_list(items.type) and (block := _numpy_block(items)) is not None:
        return [block[start:stop] for start, stop in bounds]
    values: list[Any] = []
    for row, (start, stop) in enumerate(bounds):
        block = _numpy_block(items[start:stop]) if column[row].is_valid else None
        values.append(column[row].as_py() if block is None else block)
    return values
