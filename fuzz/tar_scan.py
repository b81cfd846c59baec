"""The tar scan refuses a file or lists samples that lie inside it and can be taken apart again."""

import io
import tarfile

from shardtool.formats.base import Damaged
from shardtool.formats.tar.building import fields_of, with_key
from shardtool.formats.tar.headers import BLOCK
from shardtool.formats.tar.samples import list_samples


def seeds():
    long = "folder/" + "n" * 99
    for format in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        for names in (["a.x", "a.y", "b.x"], ["a.x", "é.x", "a.Y", "._a.x"], [long[:-2] + ".x", "link.x", "hard.x"]):
            buffer = io.BytesIO()
            with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
                for name in names:
                    info = tarfile.TarInfo(name)
                    if name in ("link.x", "hard.x"):
                        info.type = tarfile.SYMTYPE if name == "link.x" else tarfile.LNKTYPE
                        info.linkname = names[0][-100:] if format == tarfile.USTAR_FORMAT else names[0]
                    else:
                        info.size = 5
                    archive.addfile(info, io.BytesIO(b"hello"))
                end = archive.offset + 2 * BLOCK
            yield buffer.getvalue()[:end]


def with_right_sums(data):
    """Otherwise nearly every change to a header would end at its checksum."""
    blocks = [data[start : start + BLOCK] for start in range(0, len(data), BLOCK)]
    return b"".join(
        b"%s%06o\0 %s" % (block[:148], sum(block[:148] + b" " * 8 + block[156:]), block[156:])
        if block[257:262] == b"ustar"
        else block
        for block in blocks
    )


def check(data):
    data = with_right_sums(data)
    try:
        listing = list_samples(lambda count, at: data[at : at + count], len(data), lambda place, reason: None)
    except Damaged:
        return
    if not len(listing):
        return
    assert (listing.offsets >= BLOCK).all() and (listing.offsets + listing.sizes <= len(data)).all()
    for number, (start, length, contiguous) in enumerate(zip(*listing.byte_ranges(), strict=True)):
        if contiguous:
            members = range(listing.first_member[number], listing.first_member[number + 1])
            listed = {
                listing.field_names[listing.fields[n]]: data[listing.offsets[n] :][: listing.sizes[n]] for n in members
            }
            sample, key = data[start : start + length], listing.key(number)
            assert len(listed) == len(members)
            assert fields_of(sample) == listed
            assert fields_of(with_key(sample, key, key + b"~dup1")) == listed
