"""Cutting an MDS shard into the bytes of each sample's columns.

A shard holds the number of samples, the offsets of their starts and of the last one's end, a copy of its settings, and
the samples. A sample holds the sizes of those columns that vary in size, and then every column. All counts are uint32.
"""

import hashlib
import io
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pyarrow as pa
import xxhash

from shardtool.core import arrays, limits
from shardtool.core.runs import Indices
from shardtool.formats import ranges
from shardtool.formats.base import Damaged
from shardtool.formats.mds.index import ListedShard
from shardtool.formats.opening import OpenFile

_XXHASHES = ("xxh3_64", "xxh3_128", "xxh128", "xxh64", "xxh32")
_HASHES = (*_XXHASHES, "sha1", "sha256", *sorted(n for n in hashlib.algorithms_guaranteed if "shake" not in n))
_SNAPPY_MOST_GROWTH = 32


@dataclass(frozen=True)
class Cells:
    numbers: Indices  # of the samples whose sizes add up
    broken: Indices  # the numbers of the others
    columns: list[pa.Array]  # of bytes


def hash_name(shard: ListedShard) -> str | None:
    """The fastest of the hashes that the index gives."""
    return next((name for name in _HASHES if name in shard.raw_data.hashes), None)


class _Bytes:
    """A shard's raw bytes. Ranges are asked for in rising order, so a compressed shard needs no copy on disk."""

    def __init__(self, source: OpenFile, shard: ListedShard, is_whole: bool) -> None:
        self._source, self._shard, self._position = source, shard, 0
        self._stream: IO[bytes] | None = None
        if source.file.compression:
            self._stream = self._unsnapped() if source.file.compression == "snappy" else source.stream()
        self._hash_name = hash_name(shard) if is_whole else None
        self._digest: Any = None
        if self._hash_name:
            self._digest = getattr(xxhash if self._hash_name in _XXHASHES else hashlib, self._hash_name)()

    def _unsnapped(self) -> IO[bytes]:
        file, size = self._source.file, self._shard.raw_data.bytes
        if max(size, file.entry.size) > limits.MDS_SNAPPY_BYTES:
            raise Damaged(f"it is over Snappy's limit of {limits.MDS_SNAPPY_BYTES:,} bytes (decompress it yourself)")
        packed = self._source.packed().read()
        # The data begins with its unpacked size, in groups of seven bits. Not every pyarrow checks that.
        groups = next((count for count, byte in enumerate(packed[:5], 1) if byte < 128), 0)
        claimed = sum((byte & 127) << 7 * place for place, byte in enumerate(packed[:groups]))
        if claimed != size or size > _SNAPPY_MOST_GROWTH * len(packed):
            raise self._wrong_size()
        return io.BufferedReader(pa.BufferReader(pa.decompress(packed, size, "snappy")))

    def _wrong_size(self) -> Damaged:
        return Damaged(f"it does not unpack to the {self._shard.raw_data.bytes:,} bytes that its index says")

    def _streamed(self, stream: IO[bytes], start: int, stop: int) -> bytes:
        for left, right in ranges.intervals(self._position, start, ranges.READ_BYTES):
            stream.read(right - left)
        self._position = stop
        if len(data := stream.read(stop - start)) < stop - start:
            raise self._wrong_size()
        return data

    def read(self, spans: Iterable[tuple[int, int]]) -> Iterator[bytes]:
        if (stream := self._stream) is None:
            pieces = ranges.read_ranges(self._source, spans)
        else:
            pieces = (self._streamed(stream, start, stop) for start, stop in spans)
        for piece in pieces:
            if self._digest:
                self._digest.update(piece)
            yield piece

    def check_end(self) -> None:
        """Call this when every byte has been read."""
        if self._stream and self._stream.read(1):
            raise self._wrong_size()
        if self._hash_name and self._digest.hexdigest() != self._shard.raw_data.hashes[self._hash_name]:
            raise Damaged(f"its {self._hash_name} hash is not the one in its index")


def read_cells(source: OpenFile, shard: ListedShard, first: int, last: int) -> Iterator[Cells]:
    """These samples, about a batch at a time."""
    is_whole, table_stop = last - first == shard.samples, 4 * (shard.samples + 2)
    raw = _Bytes(source, shard, is_whole)
    count, table = raw.read([(0, 4), (4 * (first + 1), 4 * (last + 2))])
    if (held := int.from_bytes(count, "little")) != shard.samples:
        raise Damaged(f"it says it has {held:,} samples, but its index says {shard.samples:,}")
    offsets, size = np.frombuffer(table, "<u4"), shard.raw_data.bytes
    is_inside = offsets[0] >= table_stop and (offsets[-1] == size if last == shard.samples else offsets[-1] <= size)
    if not is_inside or (offsets[1:] < offsets[:-1]).any():
        raise Damaged("the offsets of its samples are damaged")
    settings = list(ranges.intervals(table_stop, int(offsets[0]), ranges.READ_BYTES)) if is_whole else []
    blocks, ahead = itertools.tee(_blocks(offsets, first))
    pieces = raw.read(itertools.chain(settings, ((int(bounds[0]), int(bounds[-1])) for _, bounds in ahead)))
    for data, (number, bounds) in zip(itertools.islice(pieces, len(settings), None), blocks, strict=True):
        yield _cut(data, bounds - bounds[0], number, shard.column_sizes)
    if is_whole:
        raw.check_end()


def _blocks(offsets: np.ndarray[Any, Any], first: int) -> Iterator[tuple[int, Indices]]:
    """Runs of samples, each as the number of its first and the offsets around them all."""
    for start, stop in ranges.intervals(0, len(offsets) - 1, ranges.MOST_ROWS):
        bounds = offsets[start : stop + 1].astype(np.int64)
        sizes = np.diff(bounds)
        if sizes.max() > limits.SAMPLE_BYTES:
            raise Damaged(f"a sample has {sizes.max():,} bytes, over the limit of {limits.SAMPLE_BYTES:,}")
        for span in arrays.slices_by_size(sizes, ranges.READ_BYTES):
            yield first + start + span.start, bounds[span.start : span.stop + 1]


def _cut(data: bytes, bounds: Indices, first: int, column_sizes: tuple[int | None, ...]) -> Cells:
    varying = [column for column, size in enumerate(column_sizes) if not size]
    fixed = np.array([size or 0 for size in column_sizes], np.int64)
    head_bytes, lengths = 4 * len(varying), np.diff(bounds)
    rows = np.flatnonzero(lengths >= head_bytes + fixed.sum())
    sizes = np.tile(fixed, (len(rows), 1))
    if varying:
        sizes[:, varying] = np.frombuffer(data, np.uint8)[bounds[rows, None] + np.arange(head_bytes)].view("<u4")
    adds_up = head_bytes + sizes.sum(axis=1) == lengths[rows]
    rows, sizes = rows[adds_up], sizes[adds_up]
    # Each sample gives the start of every column and its own end. So one array spans all cells and the gaps between.
    edges = np.cumsum(np.column_stack([bounds[rows] + head_bytes, sizes]), axis=1)
    cells = arrays.binary(np.append(edges, len(data)), data)
    firsts = np.arange(len(rows)) * edges.shape[1]
    columns = [cells.take(arrays.from_numpy(firsts + column)) for column in range(len(column_sizes))]
    return Cells(first + rows, first + np.delete(np.arange(len(lengths)), rows), columns)
