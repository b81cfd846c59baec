"""Opening a file so that only the parts that are read are fetched."""

import io
from typing import IO, Any

from shardtool.formats.base import DataFile, ReadSettings
from shardtool.formats.compression import BoundedReader, decompressing
from shardtool.formats.opening import OpenFile
from shardtool.formats.tar.headers import ReadAt
from shardtool.storage import Entry, Storage

LEAST_READ, _MOST_READ = 2**16, 2**23
_PIECE, _PACKED_PIECE = 2**14, 2**12
_ENOUGH_UNPACKED = 2**24  # to tell how well a file is compressed
UNKNOWN_SIZE = 2**62


class _Stream(io.RawIOBase):
    _position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def _deliver(self, data: bytes, buffer: Any) -> int:
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)


class Ranges(_Stream):
    """A file that is fetched only where it is read. Requests grow for as long as it is read straight on."""

    def __init__(self, storage: Storage, entry: Entry, least: int = LEAST_READ, most: int = _MOST_READ) -> None:
        """`least` and `most` bound the size of a request, unless a single read is larger."""
        self.fetched = 0
        self._storage, self._entry, self._least, self._most = storage, entry, least, most
        self._start, self._held = 0, b""

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._entry.size)[whence]
        return self._position

    def read_at(self, count: int, offset: int) -> bytes:
        stop, held_stop = min(offset + count, self._entry.size), self._start + len(self._held)
        if offset < stop and not (self._start <= offset and stop <= held_stop):
            is_near = self._start <= offset <= held_stop + self._most // 8 and not self._entry.is_on_disk
            length = max(self._least, min(self._most, 2 * len(self._held) * is_near))
            kept = self._held[offset - self._start :] if offset >= self._start else b""
            fetched = self._storage.read(self._entry, offset + len(kept), max(stop, offset + length))
            self._start, self._held = offset, kept + fetched
            self.fetched += len(fetched)
        return self._held[offset - self._start : stop - self._start] if offset < stop else b""

    def readinto(self, buffer: Any) -> int:
        return self._deliver(self.read_at(len(buffer), self._position), buffer)


class _Pieces(_Stream):
    """Gives only a small piece for each read, so that whoever reads it cannot run far ahead."""

    def __init__(self, stream: Any, piece: int) -> None:
        self._stream, self._piece = stream, piece

    def readinto(self, buffer: Any) -> int:
        return self._deliver(self._stream.read(min(len(buffer), self._piece)), buffer)


class Unpacking(_Pieces):
    """A file's decompressed bytes, which also tell how many of its own bytes they stand for."""

    def __init__(self, ranges: Ranges, file: DataFile) -> None:
        self._packed = _Pieces(ranges, _PACKED_PIECE) if file.compression else None
        stream: Any = self._packed or ranges
        stream = decompressing(stream, file.compression) if file.compression else stream
        super().__init__(BoundedReader(stream, file.entry.size), _PIECE)
        self._mark = 0, 0  # the packed bytes that were last used up, and what they unpacked to

    def readinto(self, buffer: Any) -> int:
        before = self._packed.tell() if self._packed else 0, self._position
        count = super().readinto(buffer)
        if self._packed and (self._packed.tell() > before[0] or not count):
            self._mark = before
        return count

    def packed_share(self, enough: int = LEAST_READ) -> float:
        """The file's bytes for each decompressed one. It reads on until `enough` of them have been used up."""
        while self._packed and self._mark[0] < enough and self._position < _ENOUGH_UNPACKED and self.read(_PIECE):
            pass
        packed, unpacked = self._mark if self._mark[1] else (self._packed.tell() if self._packed else 0, self._position)
        return packed / unpacked if packed and unpacked else 1


class PartlyFetched(OpenFile):
    """A file whose stream fetches only as far as it is read. An `OpenFile` would fetch all of it first."""

    def __init__(self, file: DataFile, reading: ReadSettings, least: int = LEAST_READ, most: int = _MOST_READ) -> None:
        super().__init__(file, reading)
        self.ranges: Any = Ranges(reading.storage, file.entry, least, most)

    def unpacking(self) -> Unpacking:
        self.ranges.seek(0)
        return Unpacking(self.ranges, self.file)

    def stream(self) -> Any:
        """JSON's parser takes pieces of any size. Behind a buffer, it would take megabytes for one line."""
        return self.unpacking() if self.file.format == "jsonl" else io.BufferedReader(self.unpacking(), LEAST_READ)

    def random_access(self, stream: Unpacking) -> tuple[ReadAt, int]:
        """A way to read the decompressed bytes, and their number, which a compressed file does not tell."""
        if not self.file.compression:
            return self.ranges.read_at, self.file.entry.size
        copy: IO[bytes] = self._cleanup.enter_context(self.temporary())

        def read_at(count: int, offset: int) -> bytes:
            while (size := stream.tell()) < offset + count and (piece := stream.read(_PIECE)):
                self.spool(copy, piece, size)
            copy.seek(offset)
            return copy.read(count)

        return read_at, UNKNOWN_SIZE
