"""Reading Parquet in batches of about the same bytes, however unevenly large its rows are."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from shardtool.core import arrays
from shardtool.formats.base import BATCH_BYTES
from shardtool.formats.opening import OpenFile
from shardtool.formats.parsing import parquet_pages, thrift
from shardtool.formats.parsing.parquet_giants import SlimCopy, leaves
from shardtool.formats.parsing.parquet_pages import Chunk, UnparsablePages

_MOST_ROWS = 65_536
_MOST_BYTES = 4 * BATCH_BYTES
_BLIND_ROWS = 32  # in a batch, where the pages do not tell how large rows are
_WORTH_REPLACING = 256  # bytes in the mean value of a giant page


def _open(file: IO[bytes]) -> pq.ParquetFile:
    # With a buffer and no read-ahead, pages stream through and a giant row group needs no more memory.
    return pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)


class Batches:
    def __init__(self, source: OpenFile) -> None:
        self._source = source
        self.file = _open(source.seekable())
        self._schema = self.file.schema_arrow
        names, wanted = self._schema.names, source.reading.columns
        # pyarrow reads a dotted name as a path, and a file with none of the columns still has rows.
        self._columns = (
            None if wanted is None or any("." in name for name in names) else [n for n in names if n in wanted] or None
        )
        self._leaves = [
            (field.name, number, kind) for field in self._schema for number, kind in enumerate(leaves(field.type))
        ]
        columns = map(self.file.schema.column, range(self.file.metadata.num_columns))
        self._varying = [
            number
            for number, column in enumerate(columns)
            if (column.max_repetition_level or column.physical_type == "BYTE_ARRAY")
            and (self._columns is None or column.path.partition(".")[0] in self._columns)
        ]

    def read(self, groups: Sequence[int]) -> Iterator[pa.RecordBatch]:
        # Arrow cannot read nested dictionaries across row groups.
        nested_dictionary = any(field.type.num_fields and "dictionary<" in str(field.type) for field in self._schema)
        examined = ((number, *self._examine(number)) for number in groups)
        for _, neighbours in itertools.groupby(examined, lambda each: each[0] if each[2] or nested_dictionary else -1):
            numbers, most_rows, giants = zip(*neighbours, strict=True)
            if giants[0]:
                yield from self._through_a_copy(numbers[0], most_rows[0], giants[0])
            else:
                yield from self._growing(self.file, list(numbers), min(most_rows))

    @functools.cached_property
    def _footer(self) -> bytes:
        stop = self._source.size() - 8
        return self._source.read(stop - int.from_bytes(self._source.read(stop, stop + 4), "little"), stop)

    @functools.cached_property
    def _extents(self) -> list[list[parquet_pages.Extent]]:
        return parquet_pages.extents(self._footer)

    def _chunk(self, group: int, column: int) -> Chunk:
        if group >= len(self._extents) or len(self._extents[group]) != len(self.file.schema):
            raise UnparsablePages
        return Chunk(self._source.seekable().fileno(), self._extents[group][column], self.file.schema.column(column))

    def _examine(self, number: int) -> tuple[int, set[int]]:
        """How many rows of a group are safe to read at once, and which of its columns have giant pages."""
        group = self.file.metadata.row_group(number)
        if group.num_rows <= 0:
            return _MOST_ROWS, set()
        most_rows, giants = _MOST_BYTES * group.num_rows // max(1, group.total_byte_size), set()
        for column in self._varying:
            try:
                chunk = self._chunk(number, column)
                sizes = chunk.decoded_sizes()
            except UnparsablePages:
                continue
            if sum(size for _, size in sizes) > _MOST_BYTES:
                safe = (
                    _BLIND_ROWS if page.rows is None else _MOST_BYTES * page.rows // size
                    for page, size in sizes
                    if size and page.rows != 0
                )
                most_rows = min([most_rows, *safe])
            if self._is_giant(chunk, column):
                giants.add(column)
        return max(1, min(_MOST_ROWS, most_rows)), giants

    def _is_giant(self, chunk: Chunk, column: int) -> bool:
        giant_pages = [page for page in chunk.pages if page.size > parquet_pages.GIANT_PAGE_BYTES]
        return (
            any(page.size >= _WORTH_REPLACING * page.values for page in giant_pages)
            and len(self._leaves) == self.file.metadata.num_columns
            and len(set(self._schema.names)) == len(self._schema)
            and arrays.is_byteslike(self._leaves[column][2])
            and all(page.holds_plain_values or page.holds_indices for page in chunk.pages)
        )

    def _through_a_copy(self, number: int, most_rows: int, giants: set[int]) -> Iterator[pa.RecordBatch]:
        with contextlib.ExitStack() as files:
            copy = SlimCopy(self._source, files)
            try:
                chunks = [self._chunk(number, column) for column in range(len(self.file.schema))]
                copy.write(thrift.Decoder(self._footer).decode(), number, chunks, giants)
            except UnparsablePages:
                yield from self._growing(self.file, [number], most_rows)
                return
            for batch in self._growing(_open(copy.file), [0], most_rows):
                yield from copy.restored(batch, {self._leaves[column][:2] for column in giants})

    def _growing(self, file: pq.ParquetFile, groups: list[int], most_rows: int) -> Iterator[pa.RecordBatch]:
        """Pages do not tell all that rows take once decoded, so batches start small and grow."""
        batch_rows = min(8, most_rows)
        for batch in file.iter_batches(batch_rows, groups, self._columns, use_threads=False):
            row_bytes = max(1, batch.get_total_buffer_size() // max(1, len(batch)))
            batch_rows = max(1, min(4 * batch_rows, BATCH_BYTES // row_bytes, most_rows))
            file.reader.set_batch_size(batch_rows)
            yield batch
