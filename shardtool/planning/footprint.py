"""What shards take on disk when only some of their columns are staged."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shardtool.documents.index import Field
from shardtool.formats import format_named, jsonl, tar
from shardtool.formats.base import RECEIPT_BYTES, Description, Findings
from shardtool.formats.opening import OpenFile

if TYPE_CHECKING:
    import pyarrow as pa

Fields = Mapping[str, Field]

_SAMPLED_LINES = 2000
_LINE_BYTES = 10  # a line's offset, braces and end, less the comma that its last field lacks
_LONG_KEY_BYTES = 100


@dataclass
class MeasuredRows:
    """The sizes of some rows of a dataset, with all their columns."""

    format: str
    schema: pa.Schema | None = None
    fields: dict[str, Field] = field(default_factory=dict)
    rows: int = 0
    bytes: int = 0  # when staged, without what each shard takes once
    tar_bytes: int = 0


class Footprint:
    """Estimates what a shard takes on disk with only some of its columns.

    Only the sizes of whole shards are known. So if a shard is large for its rows, all its columns of varying width are
    assumed to be larger by the same factor.
    """

    def __init__(self, measured: MeasuredRows, columns: Collection[str]) -> None:
        rows, fields = max(1, measured.rows), measured.fields
        kept = {name: each for name, each in fields.items() if name in columns}
        self._once = self._once_kept = RECEIPT_BYTES
        if measured.format == "tar":  # only payloads are kept, not their headers
            keys = measured.bytes - measured.tar_bytes - _tar_offsets(rows, fields)
            fixed = measured.bytes - _bytes_in(fields)
            fixed_kept = _tar_offsets(rows, kept) + min(max(0, keys), _LONG_KEY_BYTES * rows)
        elif measured.schema is None:
            fixed = fixed_kept = _LINE_BYTES * rows
        else:
            self._once, self._once_kept = (overhead(measured.schema, names) for names in (fields, kept))
            even = {column.name for column in measured.schema if _has_fixed_width(column.type)}
            fixed, fixed_kept = (sum(each[name].bytes for name in even & set(each)) for each in (fields, kept))
            fixed, fixed_kept = fixed + _starts(rows, fields, even), fixed_kept + _starts(rows, kept, even)
            kept = {name: each for name, each in kept.items() if name not in even}
        self._fixed, self._fixed_kept = fixed / rows, fixed_kept / rows
        self._varying_share = _bytes_in(kept) / max(1, measured.bytes - fixed)

    def of(self, rows: int, staged_bytes: int) -> int:
        """The estimate for a shard that takes `staged_bytes` with all its columns."""
        varying = max(0, staged_bytes - self._once - rows * self._fixed)
        return round(self._once_kept + rows * self._fixed_kept + varying * self._varying_share)


def overhead(schema: pa.Schema | None, names: Collection[str]) -> int:
    """What a staged shard takes whatever its rows."""
    if schema is None:
        return RECEIPT_BYTES
    import pyarrow as pa

    from shardtool.formats.tables.records import staged_overhead

    return staged_overhead(pa.schema([column for column in schema if column.name in names]))


def describe_narrowed(columns: Collection[str], source: OpenFile, findings: Findings) -> Description:
    """Describe a file for `survey`, counting only `columns`. Each is measured, since unshuffled files differ widely."""
    description = format_named(source.file.format).describe(source, findings)
    measured = MeasuredRows(source.file.format, description.schema)
    if measured.format == "csv":  # its columns have no types until they are settled
        from shardtool.formats.csv import settle

        (measured.schema,) = settle([description.schema])
    if measured.format == "jsonl":
        sample_lines(source, measured)
    else:
        add_file(source, description, findings.fields, measured)
    description.staged_bytes = Footprint(measured, columns).of(description.rows, description.staged_bytes)
    return description


def add_file(source: OpenFile, description: Description, fields: Fields, measured: MeasuredRows) -> None:
    Findings(fields=measured.fields).add(Findings(fields=dict(fields)))
    measured.rows += description.rows
    measured.bytes += description.staged_bytes - overhead(description.schema, fields)
    measured.tar_bytes += source.size() if measured.format == "tar" else 0


def sample_lines(source: OpenFile, measured: MeasuredRows, unseen: Collection[str] = ()) -> None:
    """Measure the first lines, and the first line that has each of the `unseen` fields."""
    counts, sought = Findings(fields=measured.fields), set(unseen)
    for number, (line, record, _) in enumerate(jsonl.records(source, Findings(tolerant=True))):
        if number < _SAMPLED_LINES or not sought.isdisjoint(record):
            measured.rows += 1
            measured.bytes += len(line) + _LINE_BYTES - 1
            for name, value in record.items():
                counts.count_field(name, 1, len(jsonl.encode({name: value})) - 1)
            sought.difference_update(record)
        elif not sought:
            return


def _bytes_in(fields: Fields) -> int:
    return sum(each.bytes for each in fields.values())


def _starts(rows: int, fields: Fields, even: Collection[str]) -> int:
    """A table's offsets file lists its rows only if they differ in size, as they do with text, lists or nulls."""
    from shardtool.formats.tables.records import START_BYTES

    is_even = all(name in even and each.samples >= rows for name, each in fields.items())
    return 0 if is_even else START_BYTES * rows


def _tar_offsets(rows: int, fields: Fields) -> int:
    return tar.offsets_bytes(rows, sum(each.samples for each in fields.values()), 0) - RECEIPT_BYTES


def _has_fixed_width(kind: pa.DataType) -> bool:
    import pyarrow as pa

    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_fixed_size_list(kind) or pa.types.is_dictionary(kind):
        return _has_fixed_width(kind.value_type)
    try:
        return bool(kind.bit_width)
    except ValueError:
        return False
