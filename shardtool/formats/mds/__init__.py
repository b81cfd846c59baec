"""Mosaic's MDS: shards of records, and an index.json that gives their columns."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.formats import ranges
from shardtool.formats.base import Description, Findings
from shardtool.formats.mds.encodings import Integers, MixedArrays, ShapedArrays, as_bytes, decoder_for
from shardtool.formats.mds.index import ListedShard, described_by
from shardtool.formats.mds.shard import Cells, hash_name, read_cells
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables import reading

__all__ = ["batches", "describe", "described_by", "settle"]

_DIGITS = {b"encoding": b"str_int"}  # field metadata, until all shards' schemas are settled together


class _Table:
    """One shard's samples as rows."""

    def __init__(self, source: OpenFile) -> None:
        self._source, self._file = source, source.file
        self._shard: ListedShard = source.file.details
        self._encodings = dict(zip(self._shard.column_names, self._shard.column_encodings, strict=True))
        self._decoders = {name: decoder_for(encoding) or as_bytes for name, encoding in self._encodings.items()}
        for field in source.reading.schema or ():
            if isinstance(decoder := self._decoders.get(field.name), Integers):
                decoder.as_text = field.type == pa.string()

    def learn_array_types(self) -> None:
        """Learn the types of arrays that carry their own shape from the first good sample. The index lacks them."""
        shaped = [decoder for decoder in self._decoders.values() if isinstance(decoder, ShapedArrays)]
        for last in (1, self._shard.samples) if shaped and self._shard.samples else ():
            for cells in read_cells(self._source, self._shard, 0, last):
                if len(self._decoded(cells, Findings(tolerant=True))):
                    return

    def learn_integer_types(self) -> None:
        if any(isinstance(decoder, Integers) for decoder in self._decoders.values()):
            for cells in read_cells(self._source, self._shard, 0, self._shard.samples):
                self._decoded(cells, Findings(tolerant=True))

    def schema(self) -> pa.Schema:
        return pa.schema(
            pa.field(
                name, decode(arrays.from_bytes([])).type, metadata=_DIGITS if isinstance(decode, Integers) else None
            )
            for name, decode in self._decoders.items()
        )

    def batches(self, findings: Findings) -> Iterator[pa.RecordBatch]:
        shard = self._shard
        done, last = ranges.wanted_rows(self._file, shard.samples, shard.raw_data.bytes)
        for cells in read_cells(self._source, shard, done, last):
            done += len(cells.numbers) + len(cells.broken)
            self._source.reached(done / shard.samples)
            yield reading.with_constants(self._file, self._decoded(cells, findings))

    def _decoded(self, cells: Cells, findings: Findings) -> pa.RecordBatch:
        faults = dict.fromkeys(cells.broken.tolist(), "the sizes of its columns do not add up")
        columns = dict(zip(self._decoders, cells.columns, strict=True))
        decoded = {name: self._column(name, column) for name, column in columns.items()}
        for name in [name for name, column in decoded.items() if column is None]:
            reason = f"its column {name!r} is not valid as {self._encodings[name]}"
            for row, number in enumerate(cells.numbers.tolist()):
                if self._column(name, columns[name][row : row + 1]) is None:
                    faults.setdefault(number, reason)
        for number in sorted(faults):
            findings.bad_sample(self._file, f"sample {number} (counting from 0)", faults[number], number)
        if len(faults) > len(cells.broken):
            is_good = arrays.from_numpy(~np.isin(cells.numbers, list(faults)))
            decoded = {name: self._column(name, column.filter(is_good)) for name, column in columns.items()}
        return arrays.record_batch(decoded)

    def _column(self, name: str, cells: pa.Array) -> pa.Array | None:
        """None if any value is bad."""
        try:
            return self._decoders[name](cells)
        except ValueError:
            return None
        except MixedArrays as error:
            raise BadInput(
                f"{self._file.name}: the column {name!r} has both {error}, which no one column can hold. Read it with "
                "Mosaic's library, give the arrays one type, and pass the samples to shardtool.reshard from Python."
            ) from None


def describe(source: OpenFile, findings: Findings) -> Description:
    if source.file.details is None:
        return Description(0, 0)
    file, table = source.file, _Table(source)
    shard: ListedShard = file.details
    for name, encoding in zip(shard.column_names, shard.column_encodings, strict=True):
        if decoder_for(encoding) is None:
            message = f"The column {name!r} has an unknown encoding, {encoding!r:.80}."
            findings.note(file, message, "reshard keeps its values as bytes.", "unsupported")
    table.learn_array_types()
    table.learn_integer_types()
    schema, size = reading.schema_with_constants(file, table.schema()), shard.raw_data.bytes
    is_divisible = not hash_name(shard)  # Only a worker that reads all of a shard can check its hash.
    parts = ranges.equal_parts(shard.samples, size) if is_divisible else []
    return Description(shard.samples, size, schema, parts)


def settle(schemas: Sequence[pa.Schema]) -> list[pa.Schema]:
    """A `str_int` column is text in every shard if it must be in any."""
    texts = {f.name for schema in schemas for f in schema if f.metadata == _DIGITS and f.type == pa.string()}

    def settled(field: pa.Field) -> pa.Field:
        return pa.field(field.name, pa.string() if field.metadata and field.name in texts else field.type)

    return [pa.schema(map(settled, schema)) for schema in schemas]


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    if source.file.details is None:
        return iter(())
    table = _Table(source)
    if source.file.row_groups is not None:
        table.learn_array_types()
    return table.batches(findings)
