"""Reading a row group whose pages are larger than memory.

Writers put a thousand values in a page however large they are, and pyarrow decompresses a page whole. So such pages
are decompressed into a file. pyarrow reads a copy of the row group in which each of their values is replaced by its
place in that file, and the values are put back a few rows at a time.
"""

import contextlib
import mmap
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.giants import released_map
from shardtool.core.runs import Indices, running_totals
from shardtool.formats.base import BATCH_BYTES
from shardtool.formats.opening import OpenFile
from shardtool.formats.parsing import parquet_pages as parquet
from shardtool.formats.parsing import thrift
from shardtool.formats.parsing.parquet_pages import Chunk, Page, UnparsablePages, plain_values
from shardtool.formats.parsing.thrift import I32, I64, LIST, STRUCT, Typed
from shardtool.storage.backend import PIECE_BYTES, Bytes

_MAGIC = b"PAR1"
_PLACE = np.dtype([("start", "<i8"), ("length", "<i8")])

Leaf = tuple[str, int]  # a column's name, and the number of one of its innermost fields


def leaves(kind: pa.DataType) -> list[pa.DataType]:
    """The innermost types, in the order of Parquet's columns."""
    if isinstance(kind, pa.BaseExtensionType):
        return leaves(kind.storage_type)
    if arrays.is_listlike(kind) or pa.types.is_struct(kind):
        return [leaf for number in range(kind.num_fields) for leaf in leaves(kind.field(number).type)]
    return [kind]


class SlimCopy:
    """A Parquet `file` of one row group, in which the chunks named `giants` hold places instead of values."""

    def __init__(self, source: OpenFile, files: contextlib.ExitStack) -> None:
        self._source = source
        self._descriptor = source.seekable().fileno()
        self._original = released_map(self._descriptor, 0)
        self.file = files.enter_context(source.temporary())
        self._values = files.enter_context(source.temporary())
        self._size = self._values_size = 0

    def write(self, footer: thrift.Struct, number: int, chunks: list[Chunk], giants: set[int]) -> None:
        group = footer[parquet.FILE_GROUPS].value.value[number]
        self._append(_MAGIC)
        written = []
        for column, (chunk, described) in enumerate(zip(chunks, group[parquet.GROUP_CHUNKS].value.value, strict=True)):
            start, metadata = self._size, dict(described[parquet.CHUNK_METADATA].value)
            if column in giants:
                for page in chunk.pages:
                    self._append_slim(chunk, page)
                metadata[parquet.CHUNK_CODEC] = Typed(I32, parquet.UNCOMPRESSED)
            else:
                for piece in self._pieces(chunk.start, chunk.stop):
                    self._append(piece)
            metadata.pop(parquet.CHUNK_DICTIONARY_OFFSET, None)  # a dictionary is found as the first page all the same
            metadata |= {
                parquet.CHUNK_DATA_OFFSET: Typed(I64, start),
                parquet.CHUNK_STORED_SIZE: Typed(I64, self._size - start),
            }
            written.append({parquet.CHUNK_OFFSET: Typed(I64, 0), parquet.CHUNK_METADATA: Typed(STRUCT, metadata)})
        group = group | {parquet.GROUP_CHUNKS: Typed(LIST, Typed(STRUCT, written))}
        encoded = thrift.encode(
            footer
            | {parquet.FILE_ROWS: group[parquet.GROUP_ROWS], parquet.FILE_GROUPS: Typed(LIST, Typed(STRUCT, [group]))}
        )
        self._append(encoded + len(encoded).to_bytes(4, "little") + _MAGIC)

    def _append(self, data: Bytes) -> None:
        self._source.spool(self.file, data, self._size)
        self._size += len(data)

    def _pieces(self, start: int, stop: int) -> Iterator[bytes]:
        for position in range(start, stop, PIECE_BYTES):
            yield os.pread(self._descriptor, min(PIECE_BYTES, stop - position), position)

    def _append_slim(self, chunk: Chunk, page: Page) -> None:
        self._check(page)
        base = self._values_size
        body = self._decompressed(chunk, page)
        kept = chunk.levels_size(page, body) if page.holds_plain_values else len(body)
        places = np.fromiter(_releasing(plain_values(body, kept), body), _PLACE)
        places["start"] += base
        entries = np.empty(len(places), [("length", "<u4"), ("place", _PLACE)])
        entries["length"], entries["place"] = _PLACE.itemsize, places
        slim = body[:kept] + entries.tobytes()
        header = page.header | dict.fromkeys([parquet.PAGE_SIZE, parquet.PAGE_STORED_SIZE], Typed(I32, len(slim)))
        header.pop(parquet.PAGE_CRC, None)
        self._append(thrift.encode(header) + slim)

    def _check(self, page: Page) -> None:
        if parquet.PAGE_CRC in page.header:
            crc = 0
            for piece in self._pieces(page.start, page.start + page.stored_size):
                crc = zlib.crc32(piece, crc)
            if page.header[parquet.PAGE_CRC].value not in (crc, crc - 2**32):  # Thrift's numbers are signed
                raise UnparsablePages

    def _decompressed(self, chunk: Chunk, page: Page) -> bytes | mmap.mmap:
        """The page's body, as a map of the next part of the file of values."""
        if not page.size:
            return b""
        base = self._values_size
        self._values_size += page.size + -page.size % mmap.ALLOCATIONGRANULARITY
        # The room is claimed first, since a full disk would kill a process that writes through a map.
        for start in range(0, page.size, PIECE_BYTES):
            self._source.spool(self._values, bytes(min(PIECE_BYTES, page.size - start)), base + start)
        body = released_map(self._values.fileno(), page.size, base, writable=True)
        chunk.decompress(page, memoryview(self._original)[page.start :][: page.stored_size], body)
        return body

    def restored(self, batch: pa.RecordBatch, giants: set[Leaf]) -> Iterator[pa.RecordBatch]:
        """A batch of `file` with its real values, in parts of the usual size."""
        sizes = np.zeros(len(batch), np.int64)
        for name, number in giants:
            leaf, bounds = list(_leaf_arrays(batch[name], np.arange(len(batch) + 1)))[number]
            sizes += np.diff(running_totals(_lengths(leaf))[bounds])
        for rows in arrays.slices_by_size(sizes, BATCH_BYTES):
            part = pa.concat_batches([batch[rows]])  # a copy, so that every array starts at 0
            columns = [self._restored(part[name], name, 0, giants) for name in part.schema.names]
            yield pa.RecordBatch.from_arrays(columns, schema=part.schema)

    def _restored(self, array: pa.Array, name: str, first_leaf: int, giants: set[Leaf]) -> pa.Array:
        kind = array.type
        if giants.isdisjoint((name, first_leaf + number) for number in range(len(leaves(kind)))):
            return array
        if isinstance(kind, pa.BaseExtensionType):
            return pa.ExtensionArray.from_storage(kind, self._restored(array.storage, name, first_leaf, giants))
        if arrays.is_byteslike(kind):
            return self._with_values(array)
        children = []
        for child in [array.values] if arrays.is_listlike(kind) else map(array.field, range(kind.num_fields)):
            children.append(self._restored(child, name, first_leaf, giants))
            first_leaf += len(leaves(child.type))
        return pa.Array.from_buffers(kind, len(array), array.buffers()[: kind.num_buffers], children=children)

    def _with_values(self, leaf: pa.Array) -> pa.Array:
        bounds = running_totals(_lengths(leaf))
        is_large = str(leaf.type).startswith("large_")
        if bounds[-1] >= 2**31 and not is_large:
            raise pa.ArrowCapacityError("one of its rows holds over 2 GiB in one column")
        data = pa.allocate_buffer(bounds[-1])
        view, position = memoryview(data).cast("B"), 0
        for start, length in _places(leaf).tolist():
            position += os.preadv(self._values.fileno(), [view[position : position + length]], start)
        offsets = pa.py_buffer(bounds.astype(np.int64 if is_large else np.int32))
        return pa.Array.from_buffers(leaf.type, len(leaf), [leaf.buffers()[0], offsets, data])


def _releasing(places: Iterator[tuple[int, int]], body: bytes | mmap.mmap) -> Iterator[tuple[int, int]]:
    """Reading a length maps the pages around it too, and that goes faster than the map's own thread releases them."""
    released = 0
    for place in places:
        if place[0] - released > BATCH_BYTES and isinstance(body, mmap.mmap):
            body.madvise(mmap.MADV_DONTNEED)
            released = place[0]
        yield place


def _places(leaf: pa.Array) -> Any:
    """One for each value that is not null."""
    return np.frombuffer(arrays.value_bytes(leaf), _PLACE)


def _lengths(leaf: pa.Array) -> Indices:
    lengths = np.zeros(len(leaf), np.int64)
    lengths[np.diff(arrays.value_offsets(leaf)) > 0] = _places(leaf)["length"]
    return lengths


def _leaf_arrays(array: pa.Array, bounds: Indices) -> Iterator[tuple[pa.Array, Indices]]:
    """Each innermost array, with where each row's items begin in it."""
    if isinstance(array.type, pa.BaseExtensionType):
        yield from _leaf_arrays(array.storage, bounds)
    elif arrays.is_listlike(array.type):
        offsets, items = arrays.list_items(array)
        yield from _leaf_arrays(items, offsets[bounds])
    elif pa.types.is_struct(array.type):
        for number in range(array.type.num_fields):
            yield from _leaf_arrays(array.field(number), bounds)
    else:
        yield array, bounds
