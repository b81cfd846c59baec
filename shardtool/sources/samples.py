"""A batch of samples on its way through `reshard`, with the place in the source that each came from."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices
from shardtool.core.samples import KEY, ROW, SEQ_LENGTHS, TOKENS, Sample, parse_json
from shardtool.formats import Kind
from shardtool.formats.records import Misfit, without_arrays
from shardtool.formats.tables.json_values import from_table, holds_json, to_table
from shardtool.formats.tables.labels import marking_changed

ROW_BITS = 40
ORIGINS, ANNOTATIONS = "__shardtool_origins__", "__shardtool_annotations__"  # the groups of columns beside samples


@dataclass(frozen=True)
class Samples:
    file: str
    source: int  # that file's number
    rows: Indices
    parts: Indices  # An operation may make several samples of one row, and these number them.
    data: pa.RecordBatch | list[Sample]
    kind: Kind  # how the source holds its samples
    schema: pa.Schema | None = None  # of the source's table, or of the table that its JSON becomes
    # Each group has a row for each sample. The origins lack a file or a row that `source` and `rows` tell.
    beside: Mapping[str, pa.StructArray] = dataclasses.field(default_factory=dict)
    are_made: bool = False  # Operations made these columns, which are to be treated as their dicts would be.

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
        beside = {group: each.take(arrays.from_numpy(places)) for group, each in self.beside.items()}
        return dataclasses.replace(self, rows=self.rows[places], parts=self.parts[places], data=data, beside=beside)

    def __getitem__(self, part: slice) -> "Samples":
        data, beside = self.data[part], {group: each[part] for group, each in self.beside.items()}
        return dataclasses.replace(self, rows=self.rows[part], parts=self.parts[part], data=data, beside=beside)

    def side(self, group: str) -> dict[str, pa.Array]:
        return arrays.columns_of(self.beside[group]) if group in self.beside else {}

    def beside_with(self, group: str, columns: Mapping[str, pa.Array]) -> "Samples":
        """With these columns added to a group, or in place of those that have their names."""
        joined = arrays.record_batch(self.side(group) | dict(columns)).to_struct_array()
        return dataclasses.replace(self, beside={**self.beside, group: joined})

    def table_columns(self) -> dict[str, pa.Array]:
        return {} if isinstance(self.data, list) or self.kind != "table" else arrays.columns_of(self.data)

    @property
    def are_packs(self) -> bool:
        """Whether each sample's origin is a list of documents."""
        rows = self.side(ORIGINS).get(ROW)
        return rows is not None and arrays.is_listlike(rows.type)

    def rewritten(self, rows: Indices, parts: Indices, records: list[Sample] | pa.RecordBatch) -> "Samples":
        """What operations have made of `rows`. They had the annotations as fields, so only the origins stay beside."""
        places = np.arange(len(rows)) if rows is self.rows else np.searchsorted(self.rows, rows)
        fields = list(self.beside[ANNOTATIONS].type) if ANNOTATIONS in self.beside else []
        schema = pa.schema(fields) if fields else None
        if self.kind == "table" and not isinstance(self.data, list) and isinstance(records, list):
            own = marking_changed(self.data, places.tolist(), records)
            schema = pa.schema([*own, *fields], own.metadata)
        result = dataclasses.replace(self, rows=rows, parts=parts, data=records, schema=schema, beside={})
        result = result if isinstance(records, list) else dataclasses.replace(result, kind="table", are_made=True)
        origins, picked = self.side(ORIGINS), arrays.from_numpy(places)
        if self.are_packs:  # A pack that no longer has the same documents has no known origins.
            pairs = zip(records, origins[TOKENS].take(picked).to_pylist(), strict=True)
            picked = pa.array(places, mask=np.array([_lengths_in(each) != lengths for each, lengths in pairs]))
        else:
            origins.pop(TOKENS, None)
        return (
            result.beside_with(ORIGINS, {name: each.take(picked) for name, each in origins.items()})
            if origins
            else result
        )

    def with_annotations_apart(self) -> "Samples":
        """Results that stay tars or lines put their source's annotations beside them again, to keep their types."""
        if not isinstance(self.data, list) or self.kind == "table" or self.schema is None:
            return self
        from shardtool.formats.conversion import from_records

        names = set(self.schema.names)
        apart = [{name: each[name] for name in self.schema.names if name in each} for each in self.data]
        rest = [{name: value for name, value in each.items() if name not in names} for each in self.data]
        if not any(apart):
            return self
        if any(each.keys() <= {KEY} for each in rest):
            raise Misfit(f"{self.file}: a result has no fields but annotations. Use --format parquet or arrow.")
        annotations = arrays.columns_of(from_records(apart, "table", self.schema, self.file, (), self.rows))
        return dataclasses.replace(self, data=rest).beside_with(ANNOTATIONS, annotations)

    def records(self, as_arrays: Collection[str] = ()) -> list[Sample]:
        """The samples as dicts, with their annotations. Lists of numbers in `as_arrays` come as arrays, for speed."""
        if isinstance(self.data, list):
            return self.data
        records = self._own_records(self.data, as_arrays)
        if annotations := self.side(ANNOTATIONS):
            added = Samples.at(self.file, 0, 0, arrays.record_batch(annotations), "table").records(as_arrays)
            return [own | more for own, more in zip(records, added, strict=True)]
        return records

    def _own_records(self, data: pa.RecordBatch, as_arrays: Collection[str]) -> list[Sample]:
        from shardtool.formats.conversion import to_records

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
        data, columns = self.data, self.table_columns() | self.side(ANNOTATIONS)
        if name not in columns and (isinstance(data, list) or self.kind != "table"):
            if not isinstance(data, list) and (self.kind, name) == ("tar", KEY):
                column: Any = data["key"].to_pylist()
            else:
                column = [record.get(name) for record in self.records()]
            absent = [value is None or (isinstance(value, float) and value != value) for value in column]
        else:
            if name not in columns:
                raise BadInput(f"{self.file} has no column {name!r}. Choose from: {', '.join(columns)}.")
            column = columns[name]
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


def _lengths_in(pack: Sample) -> Any:
    lengths = pack.get(SEQ_LENGTHS)
    return parse_json(lengths) if isinstance(lengths, bytes) else without_arrays(lengths)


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
