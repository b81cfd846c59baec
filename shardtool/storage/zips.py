"""The files within a zip archive, read where the archive lies."""

import io
import itertools
import lzma
import posixpath
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

from shardtool.core import limits, urls
from shardtool.core.errors import Unreadable
from shardtool.core.urls import Entry, Member
from shardtool.storage.backend import PIECE_BYTES, Sink

Read = Callable[[Entry, int, int], bytes]

_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of the name and the extra field
_DAMAGE = (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError, struct.error, zlib.error, lzma.LZMAError)
_LEAST_REQUEST_BYTES, _MOST_REQUEST_BYTES = 2**17, 16 * 2**20


class _Range(io.RawIOBase):
    """Some bytes of a stored file, as a file of their own."""

    def __init__(self, read: Read, entry: Entry, start: int, stop: int) -> None:
        self._read, self._entry, self._start, self._size = read, entry, start, stop - start
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._size, self._position + len(buffer))
        data = self._read(self._entry, self._start + self._position, self._start + stop)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Directory(_Range):
    """`zipfile` reads the list of members in one piece, whatever length the archive claims for it."""

    def read(self, size: int = -1) -> bytes:
        size = max(0, self._size - self._position if size < 0 else min(size, self._size - self._position))
        if size > limits.ZIP_DIRECTORY_BYTES:
            raise ValueError(f"its list of files is over the limit of {limits.ZIP_DIRECTORY_BYTES:,} bytes")
        return super().read(size) or b""


def contents(read: Read, archive: Entry) -> tuple[dict[str, Entry], list[str]]:
    """An archive's files by their paths, and the paths of the folders that it lists."""
    try:
        with zipfile.ZipFile(_Directory(read, archive, 0, archive.size)) as opened:
            infos, end = sorted(opened.infolist(), key=lambda info: info.header_offset), opened.start_dir
    except _DAMAGE as error:
        raise Unreadable(archive.url, f"it is cut short or is not a zip archive ({error})") from None
    if sum(info.file_size for info in infos) > (limit := limits.unpacked_bytes(archive.size)):
        raise Unreadable(
            archive.url, f"it unpacks to over {limit:,} bytes, the limit for its size (unpack it yourself)"
        )
    files: dict[str, Entry] = {}
    folders = []
    for info, following in itertools.pairwise([*infos, None]):
        assert info
        stop = following.header_offset if following else end
        spelled = _name(info)
        path = posixpath.normpath(spelled).lstrip("/")
        if spelled.endswith("/"):
            folders.append(path)
        elif fault := "is there twice" if path in files else _fault(info, path, stop):
            raise Unreadable(archive.url, f"its file {path!r} {fault}")
        else:
            member = Member(archive, info.header_offset, stop, info.compress_size, info.compress_type, info.CRC)
            files[path] = Entry(urls.join(archive.url, path), info.file_size, f"{archive.version}:{info.CRC}", member)
    return files, folders


def _name(info: zipfile.ZipInfo) -> str:
    """A name that is not marked as UTF-8 is taken as its bytes, like the name of a file on a disk."""
    name = info.filename
    if not info.flag_bits & _UTF8_NAME and name == info.orig_filename:
        name = name.encode("cp437").decode(errors="surrogateescape")
    return name.replace("\\", "/")  # PowerShell writes backslashes.


def _fault(info: zipfile.ZipInfo, path: str, stop: int) -> str | None:
    if path.partition("/")[0] in ("", ".", ".."):
        return "lies outside the archive"
    if info.flag_bits & _ENCRYPTED:
        return "is encrypted (unpack it yourself)"
    if info.compress_type not in _METHODS:
        return f"is packed with method {info.compress_type}, which Python lacks (unpack it yourself)"
    if stat.S_ISLNK(info.external_attr >> 16):
        return "is a link (unpack it yourself)"
    if info.header_offset < 0 or info.header_offset + _LOCAL_HEADER.size + info.compress_size > stop:
        return "overlaps another, or the archive is cut short"
    return None


def receive(read: Read, entry: Entry, start: int, stop: int, sink: Sink) -> None:
    """A member can only be unpacked from its start. Its checksum is compared when the end is reached."""
    member = entry.member
    assert member
    info = zipfile.ZipInfo(urls.name(entry.url))
    info.compress_type, info.compress_size = member.method, member.packed_size
    info.file_size, info.CRC = entry.size, member.checksum
    request = min(member.stop - member.start, max(_LEAST_REQUEST_BYTES, 2 * stop), _MOST_REQUEST_BYTES)
    packed = io.BufferedReader(_Range(read, member.archive, member.start, member.stop), request)
    try:
        signature, *lengths = _LOCAL_HEADER.unpack(packed.read(_LOCAL_HEADER.size))
        if signature != b"PK\3\4":
            raise ValueError("it has no header")
        packed.read(sum(lengths))
        with zipfile.ZipExtFile(packed, "r", info) as unpacked:
            position = 0
            while position < stop:
                if not (piece := unpacked.read(min(PIECE_BYTES, stop - position))):
                    raise EOFError("it is cut short")
                sink(piece[max(0, start - position) :])
                position += len(piece)
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None):  # Only bzip2 reports damage as an OSError, and it gives no number.
            raise
        raise Unreadable(entry.url, f"it is damaged within its archive ({error or 'it is cut short'})") from None
