"""Parquet."""

import contextlib
import functools
import io
import itertools
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardtool.core import arrays, limits
from shardtool.core.errors import BadInput
from shardtool.core.giants import make_room
from shardtool.core.runs import Indices
from shardtool.formats.base import BATCH_BYTES, Damaged, Description, Findings, Seekable, ShardSchema, Write
from shardtool.formats.media import holds_bytes, notice_paths
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables import reading
from shardtool.formats.tables.casting import Categories
from shardtool.formats.tables.index_column import IndexColumn
from shardtool.formats.tables.writing import ArrowSink, TableWriter
from shardtool.storage.backend import PIECE_BYTES

_MAGIC = b"PAR1"
_TRAILER_BYTES = 8
_LONG_VALUE_BYTES = 128
_TELLING_ROWS = 4096  # So many are nearly all different only if there are too many values for a dictionary.
# pyarrow needs about 18 bytes for each list item of a row group, however narrow the items are.
_MOST_ITEMS = 2**22
_MOST_ROWS = 65_536
_MOST_BYTES = 4 * BATCH_BYTES  # in a batch, going by the footer
_LARGE_GROUP_BYTES = 8 * BATCH_BYTES
_CAUTIOUS_BYTES, _CAUTIOUS_BYTES_PER_COLUMN = 2**17, 2**14
_MANY_ROWS = 32_768  # In groups of 10,000 short rows, a look at the dictionaries doubled the time to decode.
_PAGE_VALUES = 1024  # pyarrow's writer looks at the size of a page only after this many values.
_PAGE_COPIES = 2  # as stored and as decompressed, or as decompressed and as a dictionary


def _footer(source: OpenFile) -> pq.ParquetFile:
    size = source.size()
    tail = source.read(max(0, size - min(2**16, max(2048, size // 64))), size)
    if size < len(_MAGIC) + _TRAILER_BYTES or not tail.endswith(_MAGIC):
        cause = "it is encrypted" if tail.endswith(b"PARE") else "it is cut short, since it has no Parquet footer"
        raise Damaged(cause)
    length = int.from_bytes(tail[-_TRAILER_BYTES : -len(_MAGIC)], "little") + _TRAILER_BYTES
    if length > min(size, limits.PARQUET_FOOTER_BYTES):
        raise Damaged(f"its footer claims {length:,} bytes, more than the file or the limit")
    if length > len(tail):
        tail = source.read(size - length, size - len(tail)) + tail
    return pq.ParquetFile(pa.BufferReader(_MAGIC + tail[-length:]))


def _refuse_joined(source: OpenFile, page_bytes: int, footer_bytes: int) -> None:
    """Refuse files joined by `cat`. The last one's footer may fit the first one's pages, and hide all the rest."""
    size, reach = source.size(), 2 * footer_bytes + 2**20
    half_unexplained = 0 < page_bytes < (size - footer_bytes - len(_MAGIC) - _TRAILER_BYTES) // 2
    if half_unexplained and 2 * _MAGIC in source.read(max(0, page_bytes - reach), min(size, page_bytes + reach)):
        raise Damaged("it is several Parquet files joined together")


def index_column(source: OpenFile, file: pq.ParquetFile) -> IndexColumn:
    def count_rows() -> int:
        return sum(max(0, file.metadata.row_group(number).num_rows) for number in range(file.num_row_groups))

    def is_zstd() -> bool:
        has_pages = file.num_row_groups and file.metadata.num_columns
        return bool(has_pages and file.metadata.row_group(0).column(0).compression == "ZSTD")

    return IndexColumn(source, file.schema_arrow, count_rows, is_zstd)


def _least_texts(footer: pq.ParquetFile) -> dict[str, str]:
    """An example of each text column, from the statistics, so that no page is read."""
    group, texts = footer.metadata.row_group(0), {}
    for number in range(group.num_columns):
        leaf = footer.schema.column(number)
        statistics = group.column(number).statistics if leaf.logical_type.type == "STRING" else None
        if statistics and statistics.has_min_max:
            texts[leaf.path.partition(".list.")[0]] = statistics.min_raw.decode(errors="replace")
    columns = set(footer.schema_arrow.names)
    return {name: text for name, text in texts.items() if name in columns}


def schema_of(source: OpenFile) -> pa.Schema:
    return _footer(source).schema_arrow


def describe(source: OpenFile, findings: Findings) -> Description:
    if source.reading.thorough:
        source.packed()  # fetched once, for the footer too
    footer = _footer(source)
    schema = reading.schema_with_constants(source.file, index_column(source, footer).schema(findings))
    groups = map(footer.metadata.row_group, range(footer.num_row_groups))
    sizes = [(max(0, group.num_rows), max(0, group.total_byte_size)) for group in groups]
    total, page_bytes = sum(rows for rows, _ in sizes), sum(size for _, size in sizes)
    _refuse_joined(source, page_bytes, footer.metadata.serialized_size)
    if total != footer.metadata.num_rows:
        message = f"Its footer says {footer.metadata.num_rows:,} rows, but its row groups hold {total:,}."
        if total < footer.metadata.num_rows:
            findings.doubt(source.file, message, "use the rows that are there", "missing")
        else:
            findings.note(source.file, message, "reshard reads them all.")
    if total and not holds_bytes(schema):
        notice_paths(source, _least_texts(footer), findings)
    if source.reading.thorough:
        return reading.measure(source.file, schema, batches(source, findings), findings)
    return Description(total, page_bytes, schema, sizes, held_bytes=_PAGE_COPIES * _largest_page(footer, sizes))


def _largest_page(footer: pq.ParquetFile, sizes: list[tuple[int, int]]) -> int:
    """An estimate, from the rows and bytes of each group. Only text and bytes can make a page large."""
    leaves = map(footer.schema.column, range(footer.metadata.num_columns))
    if not any(leaf.physical_type == "BYTE_ARRAY" for leaf in leaves):
        return 0
    return max((min(size, size * _PAGE_VALUES // rows) for rows, size in sizes if rows), default=0)


def _opened(source: OpenFile, **options: Any) -> pq.ParquetFile:
    # With a buffer and no read-ahead, pages stream through, so a giant row group needs no more memory.
    return pq.ParquetFile(
        source.seekable(), buffer_size=2**20, pre_buffer=False, page_checksum_verification=True, **options
    )


def _longest_entry(source: OpenFile, file: pq.ParquetFile, number: int) -> int:
    """The bytes of the longest value in a group's dictionaries. pyarrow gives those whole with the first row."""
    leaves = enumerate(map(file.schema.column, range(file.metadata.num_columns)))
    texts = [place for place, leaf in leaves if leaf.physical_type == "BYTE_ARRAY" and not leaf.max_repetition_level]
    longest = 0
    # pyarrow cannot read the delta encodings in this way. Any damage is reported when the rows are read.
    with contextlib.suppress(pa.ArrowException, OSError, StopIteration):
        reader = _opened(source, metadata=file.metadata, read_dictionary=texts).reader
        first = next(reader.iter_batches(1, [number], texts, use_threads=False))
        for column in pa.Table.from_batches([first]).flatten().columns:
            if pa.types.is_dictionary(column.type):
                longest = max(longest, int(arrays.value_sizes(column.chunk(0).dictionary).max(initial=0)))
    return longest


def _most_rows(source: OpenFile, file: pq.ParquetFile, number: int, can_be_joined: bool) -> int:
    """How many rows of a group are safe to read at once.

    A footer gives only their mean size, which hides a run of much larger ones. So a large group is read in the
    smallest portions that do not slow pyarrow down, if those can be joined again.
    """
    group, portion = file.metadata.row_group(number), _MOST_BYTES
    if can_be_joined and group.total_byte_size > _LARGE_GROUP_BYTES:
        portion = min(portion, _CAUTIOUS_BYTES + _CAUTIOUS_BYTES_PER_COLUMN * group.num_columns)
    fitting: int = portion * group.num_rows // max(1, group.total_byte_size)
    # The footer counts a value of a dictionary once, however many rows repeat it.
    if group.num_rows > _MANY_ROWS and fitting > _PAGE_VALUES:
        fitting = min(fitting, _MOST_BYTES // max(1, _longest_entry(source, file, number)))
    return max(1, min(_MOST_ROWS, fitting)) if group.num_rows else _MOST_ROWS


def _decoded(source: OpenFile, file: pq.ParquetFile, groups: Sequence[int]) -> Iterator[pa.RecordBatch]:
    """A footer does not tell what rows take once they are decoded, so batches start small and grow."""
    schema, wanted = file.schema_arrow, source.reading.columns
    # pyarrow reads a dotted name as a path, and a file with none of the columns still has rows.
    is_dotted = any("." in name for name in schema.names)
    columns = None if wanted is None or is_dotted else [name for name in schema.names if name in wanted] or None
    # Arrow cannot read nested dictionaries across row groups.
    has_nested_dictionary = any(field.type.num_fields and "dictionary<" in str(field.type) for field in schema)
    can_be_joined = reading.can_be_joined(schema)

    def run_of(number: int) -> int:
        """Small neighbours are read together, which is much faster if they are tiny."""
        is_large = file.metadata.row_group(number).total_byte_size > _LARGE_GROUP_BYTES
        return number if is_large or has_nested_dictionary else -1

    for together in (list(run) for _, run in itertools.groupby(groups, run_of)):
        most_rows = min(_most_rows(source, file, number, can_be_joined) for number in together)
        batch_rows = min(8, most_rows)
        for batch in file.iter_batches(batch_rows, together, columns, use_threads=False):
            row_bytes = max(1, batch.get_total_buffer_size() // max(1, len(batch)))
            batch_rows = max(1, min(4 * batch_rows, BATCH_BYTES // row_bytes, most_rows))
            file.reader.set_batch_size(batch_rows)
            yield batch
        # Otherwise a job would keep the memory of a giant page while others read theirs.
        make_room(file.metadata.row_group(together[0]).total_byte_size)


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    file = _opened(source)
    groups = range(file.num_row_groups) if source.file.row_groups is None else source.file.row_groups
    rows, expected = 0, sum(file.metadata.row_group(number).num_rows for number in groups)
    decoded = reading.with_small_ones_joined(_decoded(source, file, groups))
    for batch in index_column(source, file).added_to(decoded):
        rows += len(batch)
        source.reached(rows / max(1, expected))
        yield reading.with_constants(source.file, batch)
    if rows != expected:
        raise Damaged(f"its footer promises {expected:,} rows, but it holds {rows:,}")


class _Fetched(io.RawIOBase):
    """A file of which only the bytes that pyarrow asks for are fetched."""

    def __init__(self, source: OpenFile) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size())[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._source.read(self._position, self._position + size)
        self._position += len(data)
        return data


def _leaves(footer: pq.ParquetFile, paths: Collection[tuple[str, ...]]) -> list[int]:
    """The stored columns at or below the paths, which lead through structs."""
    stored = enumerate(map(tuple, footer.reader.column_paths))
    return [number for number, leaf in stored if any(leaf[: len(path)] == path for path in paths)]


def column_bytes(source: OpenFile, paths: Collection[tuple[str, ...]]) -> int:
    footer = _footer(source)
    groups, leaves = map(footer.metadata.row_group, range(footer.num_row_groups)), _leaves(footer, paths)
    return sum(group.column(leaf).total_compressed_size for group in groups for leaf in leaves)


def column_batches(source: OpenFile, paths: Collection[tuple[str, ...]]) -> Iterator[pa.RecordBatch]:
    """Some columns or fields of structs, at the cost of only their own bytes."""
    footer = _footer(source)
    options = {"buffer_size": BATCH_BYTES, "pre_buffer": False, "page_checksum_verification": True}
    file, leaves = pq.ParquetFile(_Fetched(source), metadata=footer.metadata, **options), _leaves(footer, paths)

    def decoded(number: int) -> Any:
        group = file.metadata.row_group(number)
        size = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
        rows = max(1, min(_MOST_ROWS, BATCH_BYTES * group.num_rows // max(1, size)))
        return file.reader.iter_batches(rows, [number], leaves, use_threads=False)

    stored = itertools.chain.from_iterable(map(decoded, range(file.num_row_groups)))
    for batch in index_column(source, file).added_to(stored):
        yield reading.with_constants(source.file, batch)


def make_seekable(source: OpenFile, write: Write) -> Seekable:
    return reading.write_staged(source, batches(source, Findings()), write)


def check_writable(schema: pa.Schema) -> None:
    for field in schema:
        try:
            pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([field])).close()
        except (pa.ArrowException, OSError) as error:
            raise BadInput(
                f"Parquet cannot hold the column {field.name!r}, of type {field.type} ({error}).", "Use --format arrow."
            ) from None


def _has_null_fixed_list(array: pa.Array) -> bool:
    if isinstance(array.type, pa.BaseExtensionType):
        return _has_null_fixed_list(array.storage)
    if pa.types.is_struct(array.type):
        return any(map(_has_null_fixed_list, array.flatten()))
    if pa.types.is_fixed_size_list(array.type) and array.null_count:
        return True
    return arrays.is_listlike(array.type) and _has_null_fixed_list(arrays.list_items(array)[1])


@functools.cache
def _reads_null_fixed_lists() -> bool:
    """Whether pyarrow reads nulls among lists of fixed size. Older versions write them but cannot read them back."""
    file = pa.BufferOutputStream()
    try:
        pq.write_table(pa.table({"": pa.array([None, [1]], pa.list_(pa.int8(), 1))}), file)
        pq.ParquetFile(pa.BufferReader(file.getvalue())).read()
    except (pa.ArrowException, OSError):
        return False
    return True


def _list_items(batch: pa.RecordBatch) -> Indices:
    """How many items each row's lists have together."""
    lists = [column for column in batch.columns if arrays.is_listlike(column.type)]
    return sum((np.diff(arrays.list_items(column)[0]) for column in lists), np.zeros(len(batch), np.int64))


def _hardly_repeats(field: pa.Field, column: pa.Array) -> bool:
    """A dictionary of ids or measurements takes longer than compressing them, and makes them larger."""
    kind = field.type
    is_wide = (arrays.is_number(kind) or pa.types.is_timestamp(kind)) and kind.bit_width >= 32
    if len(column) < _TELLING_ROWS or not (is_wide or arrays.is_byteslike(kind)):
        return False
    return len(column[:_TELLING_ROWS].unique()) >= 0.99 * _TELLING_ROWS


class Writer(TableWriter):
    def __init__(self, write: Write, shard: ShardSchema, findings: Findings) -> None:
        super().__init__(shard.schema, findings)
        self._output = ArrowSink(write)
        self._categories = shard.categories
        self._giant_prefixes = tuple(f"{name}." for name in shard.giant_columns)
        self._file: pq.ParquetWriter | None = None
        # pyarrow copies each page that it hands to Python, so a shard with giant pages goes through a real file.
        self._spool = tempfile.TemporaryFile(buffering=0) if shard.giant_columns else None  # noqa: SIM115

    def _open(self, first: pa.RecordBatch) -> pq.ParquetWriter:
        # Dictionaries and statistics of long, all-different values cost time and save nothing.
        long = {
            field.name
            for field, column in zip(self._schema, first.columns, strict=True)
            if arrays.is_byteslike(field.type) and arrays.value_sizes(column).mean() > _LONG_VALUE_BYTES
        }
        empty = pa.BufferOutputStream()
        pq.ParquetWriter(empty, self._schema).close()
        leaves = pq.read_metadata(pa.BufferReader(empty.getvalue())).schema
        paths = (leaves.column(number).path for number in range(len(leaves)))
        # They would also keep several copies of a giant value.
        short = [path for path in paths if path not in long and not f"{path}.".startswith(self._giant_prefixes)]
        sink = pa.OSFile(f"/dev/fd/{self._spool.fileno()}", "wb") if self._spool else self._output
        unique = {each.name for each in self._schema if each.name in short and _hardly_repeats(each, first[each.name])}
        encodings = self._encodings(short, [path for path in short if path not in unique])
        return pq.ParquetWriter(sink, self._schema, compression="zstd", **encodings)

    def _encodings(self, short: list[str], repeating: list[str]) -> dict[str, Any]:
        return {"use_dictionary": repeating, "write_statistics": short}

    def _write_group(self, batch: pa.RecordBatch) -> None:
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if _has_null_fixed_list(column) and not _reads_null_fixed_lists():
                raise BadInput(
                    f"The column {name!r} has nulls among lists of fixed size, which pyarrow {pa.__version__} cannot "
                    "read from Parquet. Use --format arrow, or upgrade pyarrow."
                )
        self._file = self._file or self._open(batch)
        try:
            restored = self._restored(batch, Categories(self._categories))
            for part in arrays.slices_by_size(_list_items(batch), _MOST_ITEMS):
                self._file.write_batch(restored[part], row_group_size=len(batch))
        except pa.ArrowNotImplementedError as error:  # such as string views within a struct
            raise BadInput(f"Parquet cannot hold the type of a column ({error}). Use --format arrow.") from None

    def _finish(self) -> None:
        if self._file:
            self._file.close()
        if self._spool:
            with self._spool:
                self._spool.seek(0)
                shutil.copyfileobj(self._spool, self._output, PIECE_BYTES)
