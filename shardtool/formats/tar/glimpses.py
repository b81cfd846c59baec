"""A few neighbouring samples of a tar that is not fetched, from their headers."""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from shardtool.formats.base import Damaged
from shardtool.formats.compression import DECODING_ERRORS, PACKED_HEAD_BYTES, decompressing
from shardtool.formats.tar.headers import BLOCK, FILE, ReadAt, is_header, members, packing_of
from shardtool.formats.tar.samples import field_name, is_unclaimed, split_name
from shardtool.storage import Entry, Storage

_PAGE_BYTES = 2048
_LARGEST_VALUE = 2**16
_FARTHEST_HEADER = 2**20  # Larger samples are taken from the start of the tar, as those of a compressed one are.
_MOST_UNPACKED = 2**24
_MEMBERS_IN_A_SAMPLE = 64  # at most, on average. It ends the walk through a tar that has no samples.


@dataclass
class Glimpse:
    sizes: list[dict[str, int]] = field(default_factory=list)  # of each sample's fields
    values: list[dict[str, bytes]] = field(default_factory=list)  # of those that were asked for
    start: int = 0  # where the walk began
    key_bytes: int = 0
    tar_bytes: int = 0  # that these samples take, with their headers
    unclaimed: int = 0  # files without an extension
    unpacking: float = 0  # If the tar is compressed, the bytes that one of its first bytes unpacks to.


def glimpse(
    storage: Storage, entry: Entry, rows: int, count: int, row: int = 0, is_wanted: Callable[[str], bool] | None = None
) -> Glimpse:
    """At most `count` samples from about `row` of the tar's `rows`, or else from its start. Damage only ends it."""
    pages, found, spacing = _Pages(storage, entry), Glimpse(), entry.size // rows
    read_at: ReadAt = pages.read_at
    row = min(row, rows - count - 2)
    start = _header_after(pages, row * spacing) if row > 0 and spacing < _FARTHEST_HEADER else 0
    found.start = start
    if not start and (compression := packing_of(read_at(_PAGE_BYTES, 0)[:BLOCK])):
        head, found.unpacking = _unpacked_head(pages, compression, (count + 2) * spacing)

        def read_at(size: int, offset: int) -> bytes:
            return head[offset : offset + size]

    def files() -> Iterator[tuple[bytes, str, int, int, int]]:
        total = (len(head) if found.unpacking else entry.size) - start
        with contextlib.suppress(Damaged):
            walk = members(lambda size, offset: read_at(size, start + offset), total, _PAGE_BYTES)
            for kind, name, _, header, offset, size in itertools.islice(walk, _MEMBERS_IN_A_SAMPLE * count):
                if kind == FILE and (parts := split_name(name)):
                    yield parts[0], field_name(parts[1]), start + header, start + offset, size
                found.unclaimed += kind == FILE and is_unclaimed(name, size)

    samples = itertools.groupby(files(), key=lambda file: file[0])
    for key, own in itertools.islice(samples, bool(start), count + bool(start)):  # The first may lack its start.
        sizes, values = {}, {}
        for _, name, header, offset, size in own:
            sizes[name] = size
            found.tar_bytes += offset - header + size + -size % BLOCK
            if size <= _LARGEST_VALUE and is_wanted and is_wanted(name):
                values[name] = read_at(size, offset)
        found.sizes.append(sizes)
        found.values.append(values)
        found.key_bytes += len(key)
    return found


class _Pages:
    """Ranges of a file. It keeps the last one, since a small value follows its header."""

    def __init__(self, storage: Storage, entry: Entry) -> None:
        self._storage, self.entry = storage, entry
        self._start, self._held = 0, b""

    def read_at(self, size: int, offset: int) -> bytes:
        held = self._held[offset - self._start :] if offset >= self._start else b""
        if len(held) < size:
            held += self._storage.read(self.entry, offset + len(held), offset + size)
            self._start, self._held = offset, held
        return held[:size]


def _header_after(pages: _Pages, offset: int) -> int:
    """Where the next header lies, or 0 if none is near."""
    offset, size = offset - offset % BLOCK, _PAGE_BYTES
    while size < _FARTHEST_HEADER and (window := pages.read_at(size, offset)):
        for at in range(0, len(window), BLOCK):
            if window[at + 257 : at + 262] == b"ustar" and is_header(window[at : at + BLOCK]):
                return offset + at
        offset, size = offset + size, 2 * size
    return 0


def _unpacked_head(pages: _Pages, compression: str, size: int) -> tuple[bytes, float]:
    """Also returns the ratio of compression. Some decoders give nothing before the end of a large block."""
    head, size = bytearray(), max(size, 8 * _PAGE_BYTES)
    while True:
        packed = pages.read_at(min(size, PACKED_HEAD_BYTES), 0)
        with contextlib.suppress(OSError, ValueError, *DECODING_ERRORS):
            stream = decompressing(io.BytesIO(packed), compression)
            while len(head) < _MOST_UNPACKED and (piece := stream.read(BLOCK)):
                head += piece
        if head or len(packed) < size:
            return bytes(head), max(1, len(head) / len(packed))
        size *= 8
