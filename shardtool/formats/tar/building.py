"""Building and renaming tar members, the same way on every machine."""

import io
import re
import tarfile
from collections.abc import Iterator
from zlib import adler32

from shardtool.core.samples import decode_name
from shardtool.formats.tar.headers import BLOCK, END_OF_ARCHIVE, Member, members
from shardtool.formats.tar.samples import field_name

_NAME_BYTES = 100
_TEMPLATE = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
RENAMED = re.compile(rb"(~dup\d+)+$")


def unique_variant(key: bytes, number: int) -> bytes:
    return b"%s~dup%d" % (key, number)


def original_key(key: bytes) -> bytes:
    return RENAMED.sub(b"", key) if b"~dup" in key else key


def padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % BLOCK)


def _with_name(header: bytes, name: bytes) -> bytes:
    front, back = name.ljust(_NAME_BYTES, b"\0") + header[_NAME_BYTES:148], header[156:]
    # Each half sums to under Adler-32's modulus.
    total = sum((adler32(part) & 0xFFFF) - 1 for part in (front, back[:200], back[200:])) + 8 * ord(" ")
    return b"%s%06o\0 %s" % (front, total, back)


def new_member(name: bytes, data: bytes) -> bytes:
    if len(name) <= _NAME_BYTES and name.isascii():
        return _with_name(b"%s%011o%s" % (_TEMPLATE[:124], len(data), _TEMPLATE[135:]), name) + padded(data)
    return _from_info(tarfile.TarInfo(), name, data)


def rebuilt_member(headers: bytes, name: bytes, data: bytes) -> bytes:
    """A regular file with the owner, mode and time that `headers` give."""
    try:
        with tarfile.open(fileobj=io.BytesIO(headers), mode="r:", encoding="utf-8") as archive:
            info = archive.next() or tarfile.TarInfo()
        info.type, info.linkname = tarfile.REGTYPE, ""
        info.pax_headers = {
            key: value for key, value in info.pax_headers.items() if key not in ("path", "linkpath", "size")
        }
        return _from_info(info, name, data)
    except (tarfile.TarError, ValueError, OverflowError):
        return new_member(name, data)  # only metadata that the scan never reads is malformed


def _from_info(info: tarfile.TarInfo, name: bytes, data: bytes) -> bytes:
    info.name, info.size = decode_name(name), len(data)
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8") + padded(data)


def _members_of(sample: bytes) -> Iterator[Member]:
    archive = sample + END_OF_ARCHIVE
    return members(lambda count, offset: archive[offset : offset + count], len(archive))


def fields_of(sample: bytes) -> dict[str, bytes]:
    return {
        field_name(name.rpartition(b"/")[2].partition(b".")[2]): sample[offset : offset + size]
        for _, name, _, _, offset, size in _members_of(sample)
    }


def with_key(sample: bytes, old_key: bytes, key: bytes) -> bytes:
    parts = []
    for _, name, _, start, offset, size in _members_of(sample):
        extensions, header = sample[start : offset - BLOCK], sample[offset - BLOCK : offset]
        new_name, data = key + name[len(old_key) :], sample[offset : offset + size]
        if len(new_name) <= _NAME_BYTES and header.startswith(name + b"\0") and name not in extensions[BLOCK:]:
            parts += [extensions, _with_name(header, new_name), padded(data)]
        else:
            parts.append(rebuilt_member(extensions + header, new_name, data))
    return b"".join(parts)
