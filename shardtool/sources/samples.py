"""A batch of samples on its way through `reshard`, with the place in the source that each came from."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices
from shardtool.core.samples import KEY, Sample
from shardtool.formats import Kind
from shardtool.formats.tables.json_values import from_table, holds_json, to_table
from shardtool.formats.tables.labels import marking_changed

ROW_BITS = 40


@dataclass(frozen=True)
class Samples:
    file: str
    source: int  # that file's number
    rows: Indices
    parts: Indices  # An operation may make several samples of one row, and these number them.
    data: pa.RecordBatch | list[Sample]
    kind: Kind  # how the source holds its samples
    schema: pa.Schema | None = None  # of the source's table, or of the table that its JSON becomes

    @classmethod
    def at(cls, file: str, source: int, first_row: int, data: Any, kind: Kind, schema: Any = None) -> "Samples":
        rows = np.arange(first_row, first_row + len(data))
        return cls(file, source, rows, np.zeros_like(rows), data, kind, schema)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def origins(self) -> Indices:
        """One number for each row of all sources."""
        return self.rows + (self.source << ROW_BITS)

    def take(self, places: Indices) -> "Samples":
        if len(places) == len(self):
            return self
        data = self.data
        data = [data[n] for n in places.tolist()] if isinstance(data, list) else data.take(arrays.from_numpy(places))
        return dataclasses.replace(self, rows=self.rows[places], parts=self.parts[places], data=data)

    def rewritten(self, rows: Indices, parts: Indices, records: list[Sample]) -> "Samples":
        schema = None
        if self.kind == "table" and not isinstance(self.data, list):
            schema = marking_changed(self.data, np.searchsorted(self.rows, rows).tolist(), records)
        return dataclasses.replace(self, rows=rows, parts=parts, data=records, schema=schema)

    def records(self, as_arrays: Collection[str] = ()) -> list[Sample]:
        """The samples as dicts. Lists of numbers in the columns `as_arrays` come as arrays, which is faster."""
        from shardtool.formats.conversion import to_records

        data = self.data
        if isinstance(data, list):
            return data
        fast = [name for name in as_arrays if self.kind == "table" and _is_dense_lists(data, name)]
        try:
            records = to_records(data.drop_columns(fast) if fast else data, self.kind)
        except (ValueError, OverflowError, pa.ArrowException) as error:
            raise BadInput(f"{self.file} holds a value that Python has no type for ({error}). Convert it.") from None
        records = records or [{} for _ in self.rows]
        for name in fast:
            offsets, items = arrays.list_items(data[name])
            for record, value in zip(records, np.split(arrays.to_numpy(items), offsets[1:-1]), strict=True):
                record[name] = value
        for field in filter(holds_json, data.schema):
            for record in records:
                record[field.name] = from_table(record[field.name], field)
        return records

    def column(self, name: str) -> "pa.Array | list[Any]":
        """The values of one field. A sample that has none is refused."""
        data = self.data
        if isinstance(data, list) or self.kind != "table":
            if not isinstance(data, list) and (self.kind, name) == ("tar", KEY):
                column: Any = data["key"].to_pylist()
            else:
                column = [record.get(name) for record in self.records()]
            absent = [value is None or (isinstance(value, float) and value != value) for value in column]
        else:
            if name not in data.schema.names:
                raise BadInput(f"{self.file} has no column {name!r}. Choose from: {', '.join(data.schema.names)}.")
            column = data[name]
            # pandas writes a missing number as NaN.
            may_lack = column.null_count or pa.types.is_floating(column.type)
            values = column.cast(pa.float32()) if pa.types.is_float16(column.type) else column  # for older pyarrow
            gaps = values.is_null(nan_is_null=True) if may_lack else None
            absent = gaps.to_pylist() if gaps is not None and gaps.true_count else []
        if any(absent):
            hint = f" For a tar, the key is {KEY}." if self.kind == "tar" else ""
            raise BadInput(
                f"{self.file}: {name!r} is null or missing in sample {self.rows[absent.index(True)]} (counting "
                f"from 0). Every sample needs a value there.{hint}"
            )
        return column

    def stored(self, target: Kind) -> pa.RecordBatch:
        """The samples as a batch of the kind `target`."""
        if not isinstance(self.data, list) and self.kind == target:
            return self.data
        from shardtool.formats import conversion

        keys = spare_keys(self.source, self.rows.tolist(), self.parts.tolist()) if target == "tar" else []
        if isinstance(self.data, list):
            data = _with_json_put_back(self.data, self.schema) if target == "table" and self.schema else self.data
            return conversion.from_records(data, target, self.schema, self.file, keys, self.rows)
        return conversion.convert(self.data, self.kind, target, self.schema, self.file, keys)


def spare_keys(source: int, rows: Iterable[int], parts: Iterable[int] = ()) -> list[str]:
    """Keys for samples that go into a tar and have none of their own."""
    places = itertools.zip_longest(rows, parts)
    return [f"{source:05d}-{row:09d}" + (f"-{part}" if part else "") for row, part in places]


def _with_json_put_back(records: list[Sample], schema: pa.Schema) -> list[Sample]:
    fields = list(filter(holds_json, schema))
    return [
        record | {field.name: to_table(record[field.name], field) for field in fields if field.name in record}
        for record in records
    ]


def _is_dense_lists(batch: pa.RecordBatch, name: str) -> bool:
    if name not in batch.schema.names or batch[name].null_count or not arrays.is_listlike(batch[name].type):
        return False
    items = arrays.list_items(batch[name])[1]
    return arrays.is_number(items.type) and not items.null_count
