"""A zip archive is refused, or each file that can be read from it has the size and checksum that `zipfile` lists."""

import contextlib
import io
import zipfile

from shardtool.core.errors import Unreadable
from shardtool.storage import Entry, zips


def seeds():
    for method in zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA:
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, content in ("cat/", b""), ("cat/0.jpg", b"ab" * 99), ("größe.txt", b""):
                archive.writestr(zipfile.ZipInfo(name), content, method)
        yield file.getvalue()


def check(data):
    def read(entry, start, stop):
        return data[start:stop]

    try:
        members, _ = zips.contents(read, Entry("/a.zip", len(data)))
    except Unreadable:
        return
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        infos = {info.header_offset: info for info in archive.infolist()}
    for entry in members.values():
        assert entry.url.startswith("/a.zip/")
        pieces = []
        with contextlib.suppress(Unreadable):
            zips.receive(read, entry, 0, entry.size, pieces.append)
            assert len(content := b"".join(pieces)) == entry.size
            assert not content or zipfile.crc32(content) == infos[entry.member.start].CRC
