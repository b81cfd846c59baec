"""Compression of whole files, told by content."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from typing import IO, Any, cast

from shardtool.core import limits
from shardtool.formats.base import Damaged

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DECODING_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)

# This much of a compressed file is enough to unpack its start. bzip2 yields nothing before the end of a 900 kB block.
PACKED_HEAD_BYTES = 2**21
_PACKED_PIECE_BYTES = 2**16
_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a skippable frame
    "xz": rb"\xfd7zXZ\x00",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "lz4": rb"\x04\x22\x4d\x18",
}
_DECODERS: dict[str, Callable[[], Any]] = {
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    # By default, the window of `zstd --long=31` is refused.
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
}


def compression_of(head: bytes) -> str:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), "")


def decompressing(file: IO[bytes], compression: str) -> IO[bytes]:
    """A stream that leaves `file` open. Files joined by `cat` are read to the end."""
    if compression == "gzip":
        return cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb"))
    if compression in _DECODERS:
        return io.BufferedReader(_Streams(file, _DECODERS[compression]))
    import pyarrow as pa

    return cast(IO[bytes], pa.CompressedInputStream(BoundedReader(file), compression))


def unpacked_head(packed: bytes, compression: str, size: int) -> bytes | None:
    """The first `size` bytes that the start of a compressed file unpacks to, or None if it cannot be unpacked."""
    with contextlib.suppress(OSError, ValueError, *DECODING_ERRORS):
        return decompressing(io.BytesIO(packed), compression).read(size)
    return None


class _Streams(io.RawIOBase):
    """Compressed streams in a row, as pbzip2 writes. `BZ2File` and `LZMAFile` take a damaged one for the end."""

    def __init__(self, file: IO[bytes], decoder: Callable[[], Any]) -> None:
        self._file = file
        self._new_decoder = decoder
        self._decoder = decoder()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            if self._decoder.eof:
                if not (packed := self._next_stream()):
                    return 0
                self._decoder = self._new_decoder()
            elif not self._decoder.needs_input:
                packed = b""
            elif not (packed := self._file.read(_PACKED_PIECE_BYTES)):
                raise EOFError("it is cut short inside its compressed data")
            data = self._decoder.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _next_stream(self) -> bytes:
        """Its first bytes, after any padding."""
        packed: bytes = self._decoder.unused_data
        while not (packed := packed.lstrip(b"\0")) and (packed := self._file.read(_PACKED_PIECE_BYTES)):
            pass
        return packed


class BoundedReader(io.RawIOBase):
    """Reads from a stream without ever closing it, and refuses one that unpacks beyond the limit."""

    def __init__(
        self, stream: IO[bytes], packed_bytes: int | None = None, after_read: Callable[[], None] = lambda: None
    ) -> None:
        self._stream, self._after_read = stream, after_read
        self._limit = None if packed_bytes is None else limits.unpacked_bytes(packed_bytes)
        self._total = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._total += len(data)
        if self._limit is not None and self._total > self._limit:
            raise Damaged(f"it unpacks to over {self._limit:,} bytes, the limit for its size (decompress it yourself)")
        self._after_read()
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)
