"""Reading compressed Arrow batches that are larger than memory. pyarrow would decompress each one whole.

Their buffers are decompressed into a file instead, and the batch's header is patched to point there.
"""

import struct
from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from shardtool.core.mapping import Mapped
from shardtool.formats.opening import OpenFile
from shardtool.storage.backend import PIECE_BYTES

GIANT_BATCH_BYTES = 32 * 2**20

# Numbers of fields in Arrow's Message.fbs and File.fbs.
_MESSAGE_HEADER, _MESSAGE_BODY_SIZE = 2, 3
_BATCH_BUFFERS, _BATCH_COMPRESSION = 2, 3
_FOOTER_BATCHES = 3
_CODECS = ("lz4", "zstd")

_BUFFER, _BLOCK, _SIZE = struct.Struct("<qq"), struct.Struct("<qi4xq"), struct.Struct("<q")
_NOT_COMPRESSED = -1  # stands before a buffer, in place of its decompressed size
_ALIGNMENT = 64


class _Table:
    """A table of a FlatBuffer. Fields are given as their positions in `data`, and 0 stands for an absent one."""

    def __init__(self, data: bytes | bytearray, pointer: int = 0) -> None:
        self._data = data
        self._start = self._follow(pointer)

    def _follow(self, pointer: int) -> int:
        return pointer + int(struct.unpack_from("<I", self._data, pointer)[0])

    def field(self, number: int) -> int:
        directory = self._start - struct.unpack_from("<i", self._data, self._start)[0]
        if 4 + 2 * number >= struct.unpack_from("<H", self._data, directory)[0]:
            return 0
        offset: int = struct.unpack_from("<H", self._data, directory + 4 + 2 * number)[0]
        return offset and self._start + offset

    def table(self, number: int) -> "_Table":
        return _Table(self._data, self.field(number))

    def items(self, number: int, size: int) -> range:
        if not self.field(number):
            return range(0)
        start = self._follow(self.field(number))
        return range(start + 4, start + 4 + size * struct.unpack_from("<I", self._data, start)[0], size)


def messages(mapped: Mapped) -> Iterator[pa.Message]:
    """The messages that hold the batches of a file or stream that pyarrow has opened, and that has no dictionaries."""
    whole = pa.py_buffer(mapped.bytes)
    if mapped.bytes[:6] != b"ARROW1":
        yield from (each for each in pa.ipc.MessageReader.open_stream(whole) if each.type != "schema")
        return
    stop = len(whole) - len(b"sizeARROW1")
    footer = mapped.bytes[stop - int.from_bytes(mapped.bytes[stop : stop + 4], "little") : stop]
    for position in _Table(footer).items(_FOOTER_BATCHES, _BLOCK.size):
        yield pa.ipc.read_message(whole[_BLOCK.unpack_from(footer, position)[0] :])


def is_giant(message: pa.Message) -> bool:
    header = message.metadata.to_pybytes()
    batch = _Table(header).table(_MESSAGE_HEADER)
    if message.type != "record batch" or not batch.field(_BATCH_COMPRESSION):
        return False
    stored = (_stored(message, header, position) for position in batch.items(_BATCH_BUFFERS, _BUFFER.size))
    return sum(_SIZE.unpack_from(each)[0] for each in stored if len(each) >= _SIZE.size) > GIANT_BATCH_BYTES


def _stored(message: pa.Message, header: bytes | bytearray, position: int) -> pa.Buffer:
    start, length = _BUFFER.unpack_from(header, position)
    if not 0 <= start <= start + length <= len(message.body):
        raise pa.ArrowInvalid("a buffer lies outside its batch")
    return message.body.slice(start, length)


def write_decompressed(source: OpenFile, mapped: Mapped, message: pa.Message, file: IO[bytes]) -> None:
    """Write the same batch as a message that pyarrow can read in place."""
    header = bytearray(message.metadata)
    root = _Table(header)
    batch = root.table(_MESSAGE_HEADER)
    codec_position = batch.table(_BATCH_COMPRESSION).field(0)
    codec = _CODECS[bool(codec_position and header[codec_position])]
    header += bytes(-(len(header) + 8) % _ALIGNMENT)
    body_start = end = len(header) + 8
    for position in batch.items(_BATCH_BUFFERS, _BUFFER.size):
        stored, start = _stored(message, header, position), end
        if len(stored) >= _SIZE.size:
            start = end + -(end + _SIZE.size) % _ALIGNMENT
            source.spool(file, _SIZE.pack(_NOT_COMPRESSED), start)
            end = start + _SIZE.size
            for piece in _pieces(stored, codec):
                source.spool(file, piece, end)
                end += len(piece)
                mapped.release()
            _BUFFER.pack_into(header, position, start - body_start, end - start)
        else:
            _BUFFER.pack_into(header, position, 0, len(stored))
    source.spool(file, bytes(-end % 8), end)
    _SIZE.pack_into(header, root.field(_MESSAGE_BODY_SIZE), end + -end % 8 - body_start)
    source.spool(file, struct.pack("<ii", -1, len(header)) + header, 0)


def _pieces(stored: pa.Buffer, codec: str) -> Iterator[bytes]:
    (size,) = _SIZE.unpack_from(stored)
    stream = pa.BufferReader(stored[_SIZE.size :])
    if size == _NOT_COMPRESSED:
        size = stream.size()
    else:
        stream = pa.CompressedInputStream(stream, codec)
    while size >= 0 and (piece := stream.read(PIECE_BYTES)):
        size -= len(piece)
        yield piece
    if size:
        raise pa.ArrowInvalid("a compressed buffer does not have the size that it states")
