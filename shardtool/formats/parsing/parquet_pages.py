"""The pages of a Parquet column chunk. A footer gives only the mean size of its rows, which hides the large ones."""

import functools
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from shardtool.formats.parsing import thrift

# Numbers from parquet.thrift.
FILE_ROWS, FILE_GROUPS = 3, 4
GROUP_CHUNKS, GROUP_ROWS = 1, 3
CHUNK_OFFSET, CHUNK_METADATA = 2, 3
CHUNK_CODEC, CHUNK_VALUES, CHUNK_STORED_SIZE, CHUNK_DATA_OFFSET, CHUNK_DICTIONARY_OFFSET = 4, 5, 7, 9, 11
UNCOMPRESSED, _SNAPPY, _GZIP, _BROTLI, _ZSTD, _LZ4_RAW = 0, 1, 2, 4, 6, 7
PAGE_KIND, PAGE_SIZE, PAGE_STORED_SIZE, PAGE_CRC = 1, 2, 3, 4
DATA_V1, DICTIONARY, DATA_V2 = 0, 2, 3
_DETAILS = {DATA_V1: 5, DICTIONARY: 7, DATA_V2: 8}
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8

GIANT_PAGE_BYTES = 32 * 2**20
LENGTH = struct.Struct("<I")
_HEADER_WINDOWS = (2**10, 2**14, 2**24)  # statistics can make a header long. The last is pyarrow's own limit.


class UnparsablePages(Exception):
    """These pages are damaged or of a rare kind. pyarrow reads them as they are, or says what is wrong."""


@dataclass(frozen=True)
class Page:
    header: thrift.Struct
    start: int  # of its body, in the file
    kind: int
    size: int  # once decompressed
    stored_size: int
    values: int  # nulls included
    rows: int | None  # unknown for the first version's pages of lists
    encoding: int

    @property
    def details(self) -> thrift.Struct:
        details: thrift.Struct = self.header[_DETAILS[self.kind]].value
        return details

    @property
    def holds_indices(self) -> bool:
        return self.kind != DICTIONARY and self.encoding in (_PLAIN_DICTIONARY, _RLE_DICTIONARY)

    @property
    def holds_plain_values(self) -> bool:
        return self.kind == DICTIONARY or self.encoding == _PLAIN


def _count(fields: thrift.Struct, number: int) -> int:
    if number not in fields or fields[number].kind not in (thrift.I32, thrift.I64) or fields[number].value < 0:
        raise UnparsablePages
    return int(fields[number].value)


class Extent(NamedTuple):
    """What the footer says of a chunk."""

    start: int
    stop: int
    values: int
    codec: int


@functools.lru_cache(1)  # the tasks that share a large file each need them
def extents(footer: bytes) -> list[list[Extent]]:
    """By row group and column. pyarrow's own account of a chunk aborts the process if the footer is damaged."""
    try:
        groups: list[list[Extent]] = thrift.Decoder(footer, {FILE_GROUPS: _extents}).decode()[FILE_GROUPS].value.value
    except (thrift.Malformed, UnparsablePages, LookupError, TypeError, AttributeError):
        return []
    return groups


def _extents(group: thrift.Struct) -> list[Extent]:
    found = []
    for chunk in group[GROUP_CHUNKS].value.value:
        fields = chunk[CHUNK_METADATA].value
        starts = [_count(fields, number) for number in (CHUNK_DATA_OFFSET, CHUNK_DICTIONARY_OFFSET) if number in fields]
        start = min(filter(None, starts), default=0)
        stop = start + _count(fields, CHUNK_STORED_SIZE)
        found.append(Extent(start, stop, _count(fields, CHUNK_VALUES), _count(fields, CHUNK_CODEC)))
    return found


class Chunk:
    """One column of one row group."""

    def __init__(self, descriptor: int, extent: Extent, column: pq.ColumnSchema) -> None:
        self._descriptor = descriptor
        self._column = column
        self.start, self.stop, self._codec = extent.start, extent.stop, extent.codec
        if self.stop > os.fstat(descriptor).st_size:
            raise UnparsablePages
        self.pages: list[Page] = []
        position, values = self.start, 0
        while values < extent.values:
            page = self._page_at(position)
            position = page.start + page.stored_size
            if position > self.stop:
                raise UnparsablePages
            values += 0 if page.kind == DICTIONARY else page.values
            self.pages.append(page)

    def _header_at(self, position: int) -> tuple[thrift.Struct, int]:
        for window in _HEADER_WINDOWS:
            decoder = thrift.Decoder(os.pread(self._descriptor, window, position))
            try:
                return decoder.decode(), position + decoder.position
            except thrift.Malformed:
                continue
        raise UnparsablePages

    def _page_at(self, position: int) -> Page:
        header, start = self._header_at(position)
        kind = _count(header, PAGE_KIND)
        field = header.get(_DETAILS.get(kind, -1))
        if field is None or field.kind != thrift.STRUCT:
            raise UnparsablePages
        values = _count(field.value, 1)
        rows: int | None
        if kind == DATA_V2:
            rows, encoding = _count(field.value, 3), _count(field.value, 4)
        else:
            rows, encoding = None if self._column.max_repetition_level else values, _count(field.value, 2)
        sizes = _count(header, PAGE_SIZE), _count(header, PAGE_STORED_SIZE)
        return Page(header, start, kind, *sizes, values, rows, encoding)

    def decoded_sizes(self) -> list[tuple[Page, int]]:
        """Each page of data, with the most that its values can take in memory."""
        data = [page for page in self.pages if page.kind != DICTIONARY]
        entry = 8 if self._column.physical_type != "BYTE_ARRAY" else self._entry_bytes()
        return [(page, max(page.size, page.values * entry if page.holds_indices else 0)) for page in data]

    def _entry_bytes(self) -> int:
        """What one index into the dictionary can stand for."""
        dictionary = next((page for page in self.pages if page.kind == DICTIONARY), None)
        if dictionary is None or not dictionary.values:
            return 0
        nothing_repeats = dictionary.values == sum(page.values for page in self.pages if page.holds_indices)
        if nothing_repeats or dictionary.size > GIANT_PAGE_BYTES:
            return dictionary.size // dictionary.values
        body = bytearray(dictionary.size)
        self.decompress(dictionary, os.pread(self._descriptor, dictionary.stored_size, dictionary.start), body)
        return max((length for _, length in plain_values(body, 0)), default=0)

    def decompress(self, page: Page, stored: Any, body: Any) -> None:
        """Fill the buffer `body`, which may be a mapped file."""
        stored, body = memoryview(stored), memoryview(body)
        # The second version never compresses its levels, and may leave its values as they are too.
        levels = _count(page.details, 5) + _count(page.details, 6) if page.kind == DATA_V2 else 0
        if self._codec == UNCOMPRESSED or (page.kind == DATA_V2 and thrift.is_false(page.details.get(7))):
            levels = len(stored)
        if levels > min(len(stored), len(body)):
            raise UnparsablePages
        _copy(stored[:levels], body[:levels])
        if levels < len(body) and _decompressed(self._codec, stored[levels:], body[levels:]) != len(body) - levels:
            raise UnparsablePages

    def levels_size(self, page: Page, body: Any) -> int:
        """The bytes before the first value, which say where nulls and lists are."""
        if page.kind != DATA_V1:
            return 0 if page.kind == DICTIONARY else _count(page.details, 5) + _count(page.details, 6)
        size = 0
        for deepest, encoding in [(self._column.max_repetition_level, 4), (self._column.max_definition_level, 3)]:
            if deepest:
                if _count(page.details, encoding) != _RLE or size + LENGTH.size > len(body):
                    raise UnparsablePages
                size += LENGTH.size + LENGTH.unpack_from(body, size)[0]
        return size


def plain_values(body: Any, position: int) -> Iterator[tuple[int, int]]:
    """The start and length of each byte string, which are stored with their length before them."""
    size, unpack = len(body), LENGTH.unpack_from
    while position + 4 <= size:
        (length,) = unpack(body, position)
        position += 4 + length
        if position > size:
            raise UnparsablePages
        yield position - length, length


def _copy(source: memoryview, target: memoryview) -> None:
    """In parts, so that another thread can release the pages of a map meanwhile."""
    for start in range(0, len(source), 2**20):
        target[start : start + 2**20] = source[start : start + 2**20]


def _decompressed(codec: int, source: memoryview, target: memoryview) -> int:
    """Decompress into `target` with cramjam, because pyarrow can only fill memory that it allocates itself."""
    import cramjam

    decoders: dict[int, Callable[[Any, Any], int]] = {
        _SNAPPY: cramjam.snappy.decompress_raw_into,
        _GZIP: cramjam.gzip.decompress_into,
        _BROTLI: cramjam.brotli.decompress_into,
        _ZSTD: cramjam.zstd.decompress_into,
        _LZ4_RAW: lambda source, target: cramjam.lz4.decompress_block_into(source, target, len(target)),
    }
    try:
        return decoders[codec](source, target)
    except (KeyError, cramjam.DecompressionError):
        raise UnparsablePages from None
