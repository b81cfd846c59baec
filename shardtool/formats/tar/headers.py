"""Walking a tar's headers. `tarfile` is 40 times slower, and takes most cut files for whole ones."""

import itertools
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from zlib import adler32

import numpy as np

from shardtool.core import limits
from shardtool.core.runs import Indices
from shardtool.formats.base import Damaged
from shardtool.formats.compression import compression_of

BLOCK = 512
END_OF_ARCHIVE = bytes(2 * BLOCK)

FILE, HARD_LINK, SYMBOLIC_LINK, SPARSE = b"0", b"1", b"2", b"S"
BOUNDARY = b"end"  # yielded between archives that were joined by `cat`

# kind, name, link target, offset of the first header, offset of the data, size of the data
Member = tuple[bytes, bytes, bytes, int, int, int]
ReadAt = Callable[[int, int], bytes]  # (count, offset)

_FIELDS = struct.Struct("100s24x12s12x8sc188xB")  # name, size, checksum, kind, first byte of the prefix
_NAME, _SIZE, _SUM, _KIND, _PREFIX = slice(0, 100), slice(124, 136), slice(148, 156), 156, 345
_ZEROS = bytes(BLOCK)
_EXTENSIONS = (b"x", b"X", b"g", b"L", b"K")
_WITHOUT_DATA = (b"1", b"2", b"3", b"4", b"5", b"6")
_SMALLEST_WINDOW, _LARGEST_WINDOW = 4096, 2**20
_PLAIN_STREAK = 16  # members in a row before the fast path is worth its set-up


def is_header(block: bytes) -> bool:
    if len(block) < BLOCK:
        return False
    rest = block[:148] + b" " * 8 + block[156:BLOCK]
    try:
        # Some old writers summed signed bytes.
        return _number(block[148:156]) in (sum(rest), sum(struct.unpack("512b", rest)))
    except ValueError:
        return False


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's base 256, for sizes over 8 GB
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip() or b"0"
    if not digits.isdigit():
        raise ValueError(field)
    return int(digits, 8)


@dataclass(frozen=True)
class PlainMembers:
    """Regular files in a row, each with one header."""

    names: list[bytes]
    headers: Indices
    sizes: Indices

    def __iter__(self) -> Iterator[Member]:
        columns = self.headers.tolist(), (self.headers + BLOCK).tolist(), self.sizes.tolist()
        return zip(itertools.repeat(FILE), self.names, itertools.repeat(b""), *columns)


def members(read_at: ReadAt, total: int, most_ahead: int = _LARGEST_WINDOW) -> Iterator[Member]:
    """Every member, with its long names and PAX records applied."""
    for each in members_in_bulk(read_at, total, most_ahead):
        yield from each if isinstance(each, PlainMembers) else [each]


def members_in_bulk(read_at: ReadAt, total: int, most_ahead: int = _LARGEST_WINDOW) -> Iterator[Member | PlainMembers]:
    """Like `members`, but many small ones in a row come together."""
    window, window_start, window_stop, window_size = b"", 0, 0, _SMALLEST_WINDOW
    offset = first_header = zero_bytes = 0
    overrides: dict[bytes, bytes] = {}
    unpack = _FIELDS.unpack_from
    plain, streak = None, 0
    while offset < total:
        if offset + BLOCK > window_stop:
            # Read far ahead among small members, but not through large ones.
            near = offset - window_stop < _SMALLEST_WINDOW
            window_size = min(most_ahead, 2 * window_size if near else _SMALLEST_WINDOW)
            window = read_at(window_size, offset)
            window_start, window_stop = offset, offset + len(window)
            plain, streak = None, (streak if near else 0)
            if len(window) < BLOCK:
                if zero_bytes and not any(window):
                    break
                raise Damaged(f"it is cut short inside the header at byte {offset:,}")
        if streak >= _PLAIN_STREAK:
            plain = plain or _PlainHeaders(window, window_start)
            run, stop = plain.run(offset)
            if run:
                yield run
                offset = first_header = stop
                continue
        streak, was_streak = 0, streak
        at = offset - window_start
        block = window[at : at + BLOCK]
        if block == _ZEROS:
            if first_header != offset:
                raise Damaged(f"the extended header at byte {first_header:,} has no member")
            step = len(window) - len(window) % BLOCK if not at and window.count(0) == len(window) else BLOCK
            zero_bytes += step
            offset = first_header = offset + step
            continue
        if zero_bytes:
            if zero_bytes < len(END_OF_ARCHIVE):
                raise Damaged(f"the header at byte {offset - BLOCK:,} has been overwritten with zeros")
            zero_bytes = 0
            yield BOUNDARY, b"", b"", offset, offset, 0

        name, size_field, sum_field, kind, has_prefix = unpack(block)
        try:
            # The low half of Adler-32 is the sum of the bytes, modulo 65,521, at C speed.
            size = int(size_field.rstrip(b"\0"), 8)
            if (adler32(block) & 0xFFFF) - (adler32(sum_field) & 0xFFFF) + 256 != int(sum_field[:6], 8) or size < 0:
                raise ValueError
        except ValueError:
            size = _careful_size(block, offset)
        data = offset + BLOCK
        name = name.partition(b"\0")[0]
        if has_prefix and block[257:263] == b"ustar\0":
            name = block[345:500].partition(b"\0")[0] + b"/" + name
        link = b""
        if kind != FILE or overrides:
            if kind in _EXTENSIONS:
                if data + size - first_header > limits.TAR_HEADER_BYTES:
                    raise Damaged(
                        f"the header at byte {offset:,} is over the limit of {limits.TAR_HEADER_BYTES:,} bytes"
                    )
                body = window[at + BLOCK : at + BLOCK + size] if data + size <= window_stop else read_at(size, data)
                if len(body) < size:
                    raise Damaged(f"it is cut short inside the header at byte {offset:,}")
                stands_alone = kind == b"g" and first_header == offset
                if kind != b"g":
                    overrides |= _extension(kind, body, offset)
                offset = data + size + -size % BLOCK
                if stands_alone:
                    first_header = offset
                continue
            name = overrides.get(b"path", name)
            link = overrides.get(b"linkpath") or block[157:257].partition(b"\0")[0]
            size = int(overrides.get(b"size", size))
            if kind == b"\0" and name.endswith(b"/"):
                kind = b"5"
            if kind in _WITHOUT_DATA:
                size = 0
            if kind == SPARSE or b"sparse" in overrides:
                raise Damaged(f"{show(name)} is stored as a sparse file (pack it again without --sparse)")
            if kind in (b"\0", b"7"):
                kind = FILE
            overrides = {}
        offset = data + size + -size % BLOCK
        if size > limits.SAMPLE_BYTES:
            raise Damaged(f"{show(name)} has {size:,} bytes, over the limit of {limits.SAMPLE_BYTES:,} for a sample")
        if offset > total:
            raise Damaged(f"it is cut short inside {show(name)}")
        yield kind, name, link, first_header, data, size
        streak = was_streak + 1 if kind == FILE and data - first_header == BLOCK else 0
        first_header = offset
    if not zero_bytes:
        raise Damaged("it is cut short, since it lacks the blocks that end an archive")


class _PlainHeaders:
    """The fast path: reads all blocks of a window as headers. Only a walk from a true one tells which are.

    A plain header has the right checksum, a name that needs no prefix, and a regular file that ends in the window.
    """

    def __init__(self, window: bytes, start: int) -> None:
        self._start = start
        self._blocks = blocks = np.frombuffer(window, np.uint8, len(window) // BLOCK * BLOCK).reshape(-1, BLOCK)
        numbers = np.flatnonzero((blocks[:, _KIND] == ord(FILE)) & (blocks[:, _PREFIX] == 0))
        headers = blocks[numbers]
        size, stated = headers[:, _SIZE][:, :11] - np.uint8(48), headers[:, _SUM][:, :6] - np.uint8(48)
        sums = headers.sum(axis=1, dtype=np.int32) - headers[:, _SUM].sum(axis=1, dtype=np.int32) + 8 * ord(" ")
        self._sizes = np.zeros(len(blocks), np.int64)
        self._sizes[numbers] = size @ 8 ** np.arange(10, -1, -1)
        after = numbers + 1 - (-self._sizes[numbers] // BLOCK)
        plain = (size < 8).all(axis=1) & (headers[:, _SIZE][:, 11] == 0) & (after <= len(blocks))
        plain &= (stated < 8).all(axis=1) & (stated @ 8 ** np.arange(5, -1, -1) == sums)
        following = np.zeros(len(blocks) + 1, np.int64)
        following[numbers[plain]] = after[plain]
        self._following: list[int] = following.tolist()

    def run(self, offset: int) -> tuple[PlainMembers | None, int]:
        """The plain members in a row from the header at `offset`, and where they end."""
        numbers, following, number = [], self._following, (offset - self._start) // BLOCK
        while after := following[number]:
            numbers.append(number)
            number = after
        if not numbers:
            return None, offset
        chosen = np.array(numbers)
        padded = self._blocks[chosen, _NAME].view("S100").ravel().tolist()
        names = [name.partition(b"\0")[0] for name in padded] if b"\0" in b"".join(padded) else padded
        return PlainMembers(names, self._start + chosen * BLOCK, self._sizes[chosen]), self._start + number * BLOCK


def _careful_size(block: bytes, offset: int) -> int:
    try:
        if is_header(block):
            return _number(block[124:136])
    except ValueError:
        pass
    raise Damaged(f"the header at byte {offset:,} is damaged")


def _extension(kind: bytes, body: bytes, offset: int) -> dict[bytes, bytes]:
    if kind in (b"L", b"K"):
        return {b"path" if kind == b"L" else b"linkpath": body.partition(b"\0")[0]}
    records = {}
    at = 0
    while at < len(body) and body[at]:
        digits = body[at : at + 12].partition(b" ")[0]
        stop = at + int(digits) if digits.isdigit() else 0
        key, equals, value = body[at + len(digits) + 1 : stop].partition(b"=")
        value = value[:-1]
        if not equals or stop > len(body) or (key == b"size" and not (value.isdigit() and len(value) < 20)):
            raise Damaged(f"the PAX header at byte {offset:,} is damaged")
        if key in (b"path", b"linkpath", b"size"):
            records[key] = value
        elif key.startswith(b"GNU.sparse."):
            records[b"sparse"] = value
        at = stop
    return records


def show(name: bytes) -> str:
    return name[:200].decode("utf-8", "backslashreplace")


def packing_of(head: bytes) -> str:
    """The file's compression, or "". A tar is ruled out first, since its first name could look like any magic."""
    return "" if is_header(head) else compression_of(head)
