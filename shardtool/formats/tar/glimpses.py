"""A few neighbouring samples of a tar that is not fetched, from their headers."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from shardtool.core.errors import Unreadable
from shardtool.formats.base import Damaged, DataFile, ReadSettings
from shardtool.formats.compression import PACKED_HEAD_BYTES
from shardtool.formats.partial import PartlyFetched, Ranges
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
    pages, found, spacing = Ranges(storage, entry, least=0, most=0), Glimpse(), entry.size // rows
    row = min(row, rows - count - 2)
    found.start = _header_after(pages, row * spacing) if row > 0 and spacing < _FARTHEST_HEADER else 0
    if found.start or not (compression := packing_of(pages.read_at(_PAGE_BYTES, 0)[:BLOCK])):
        _walk(found, pages.read_at, entry.size, count, is_wanted)
        return found
    size, found.unpacking = min(max((count + 2) * spacing, 4 * _PAGE_BYTES), PACKED_HEAD_BYTES), 1
    packed = PartlyFetched(DataFile(entry, "tar", compression), ReadSettings(storage), least=size)
    with contextlib.suppress(Unreadable), packed:
        stream = packed.unpacking()
        _walk(found, packed.random_access(stream)[0], _MOST_UNPACKED, count, is_wanted)
        found.unpacking = max(1, 1 / stream.packed_share(enough=size // 2))
    return found


def _walk(found: Glimpse, read_at: ReadAt, stop: int, count: int, is_wanted: Callable[[str], bool] | None) -> None:
    start = found.start

    def read_headers(size: int, offset: int) -> bytes:
        """Zeros end the walk, since an unfinished download may have gigabytes of them."""
        data = read_at(size, start + offset)
        return data if any(data) else b""

    def files() -> Iterator[tuple[bytes, str, int, int, int]]:
        with contextlib.suppress(Damaged):
            walk = members(read_headers, stop - start, _PAGE_BYTES)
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


def _header_after(pages: Ranges, offset: int) -> int:
    """Where the next header lies, or 0 if none is near."""
    offset, size = offset - offset % BLOCK, _PAGE_BYTES
    while size < _FARTHEST_HEADER and (window := pages.read_at(size, offset)):
        for at in range(0, len(window), BLOCK):
            if window[at + 257 : at + 262] == b"ustar" and is_header(window[at : at + BLOCK]):
                return offset + at
        offset, size = offset + size, 2 * size
    return 0
