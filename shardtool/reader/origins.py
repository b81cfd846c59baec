"""Each sample's place in its source. A shard's origins lie packed in its offsets file until one is asked for."""

from collections.abc import Hashable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardtool.core import arrays
from shardtool.core.checksums import checksum
from shardtool.core.runs import Indices, by_value
from shardtool.core.samples import FILE, ROW, Columns, printable
from shardtool.documents.shard_files import ShardFile
from shardtool.documents.staged_shards import OpenShard
from shardtool.reader.files import Files, Ranges
from shardtool.reader.layouts.base import Form
from shardtool.reader.layouts.tables import LocatedTable, column_in


class _Taken(LocatedTable):
    def __init__(self, table: pa.Table) -> None:
        self.sizes = np.full(len(table), table.nbytes // len(table))
        self._columns = [column.combine_chunks() for column in table.columns]
        self._schema = table.schema

    def prefetch(self, part: slice) -> None:
        """They are in memory already."""

    def _decode(self, part: slice, form: Form) -> Columns:
        pairs = zip(self._schema, self._columns, strict=True)
        return {field.name: column_in(form, field, column[part]) for field, column in pairs}


class Origins:
    """It keeps those of each open shard in memory, from the first that is asked for."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._noted: dict[int, tuple[ShardFile, tuple[int, int] | None]] = {}  # with their place in the offsets file
        self._tables: dict[int, pa.Table] = {}

    def note(self, number: int, stored: ShardFile, opened: OpenShard) -> Hashable:
        """Returns a key that is equal for all shards whose origins can be located together."""
        origins = stored.dataset.origins
        self._noted[number] = stored, opened.array("origins") if origins else None
        return origins and (origins.schema, *origins.columns)

    def close(self, shard: int) -> None:
        self._tables.pop(shard, None)

    def locate(self, shards: Indices, rows: Indices) -> _Taken:
        if self._noted[int(shards[0])][1] is None:
            return _Taken(self._in_place(shards, rows))
        taken = [self._table(shard).take(arrays.from_numpy(rows[places])) for shard, places in by_value(shards)]
        if pa.types.is_dictionary(taken[0][FILE].type):
            # Joining the shards' dictionaries would take time for every source file, however few the rows.
            place = taken[0].schema.get_field_index(FILE)
            taken = [each.set_column(place, FILE, each[FILE].chunk(0).dictionary_decode()) for each in taken]
        order = np.argsort(np.argsort(shards, kind="stable"))
        return _Taken(pa.concat_tables(taken).take(arrays.from_numpy(order)))

    def _in_place(self, shards: Indices, rows: Indices) -> pa.Table:
        """The shards of files that were never resharded are the source."""
        own, which = np.unique(shards, return_inverse=True)
        files = [self._noted[shard][0] for shard in own.tolist()]
        paths = arrays.from_bytes([printable(each.dataset.shards[each.number].path).encode() for each in files])
        names = paths.cast(pa.large_string()).take(arrays.from_numpy(which))
        return pa.Table.from_batches([arrays.record_batch({FILE: names, ROW: arrays.from_numpy(rows)})])

    def _table(self, shard: int) -> pa.Table:
        if shard not in self._tables:
            stored, place = self._noted[shard]
            origins = stored.dataset.origins
            assert origins and place
            data = bytes(self._files.fetch(Ranges(*np.array([[2 * shard + 1, *place]]).T)))
            if checksum(data) != origins.hashes[stored.number]:
                raise ValueError("its origins are damaged")
            file = pq.ParquetFile(pa.BufferReader(data))
            table = file.read(use_threads=False).select(stored.dataset.origin_columns)
            if not arrays.is_listlike(table[FILE].type):  # A name in every row would take most of the memory.
                table = table.set_column(table.schema.get_field_index(FILE), FILE, table[FILE].dictionary_encode())
            self._tables[shard] = table.combine_chunks()
        return self._tables[shard]


def described(stored: ShardFile, opened: OpenShard, row: int) -> str:
    """One sample's file and row, whether or not the reader delivers origins. A pack has those of many documents."""
    files = Files(2)
    files.add(1, opened.offsets, opened.small_offsets, watched=False)
    origins = Origins(files)
    origins.note(0, stored, opened)
    (origin,) = origins.locate(np.array([0]), np.array([row])).read(slice(0, 1), Form.PYTHON).samples()
    files.remove(1)
    return f"{origin[FILE]} row {origin[ROW]}" if isinstance(origin[FILE], str) else ""
