"""Reading a file by ranges of bytes, so that several workers can share it."""

from collections.abc import Callable, Iterable, Iterator

from shardtool.core import limits
from shardtool.core.threads import ahead_in_threads
from shardtool.formats.base import BATCH_BYTES, Damaged, DataFile
from shardtool.formats.opening import OpenFile

PART_BYTES = 2**20  # roughly the least that one worker is given
READ_BYTES = BATCH_BYTES  # a multiple of PART_BYTES
MOST_ROWS = 2**16  # in one batch, since each row costs memory however short it is
_READ_AHEAD = 4


def read_ranges(source: OpenFile, ranges: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    """The bytes of each range in turn. A few requests to a store run ahead, to hide the wait for each."""
    if source.in_place or source.file.is_packed:
        yield from (source.read(start, stop) for start, stop in ranges)
    else:
        yield from ahead_in_threads(lambda span: source.read(*span), ranges, _READ_AHEAD, _is_giant)


def _is_giant(span: tuple[int, int]) -> bool:
    return span[1] - span[0] > 2 * READ_BYTES


def too_long(line: int) -> Damaged:
    return Damaged(f"line {line:,} is over the limit of {limits.TEXT_RECORD_BYTES:,} bytes")


def whole_lines(pieces: Iterable[bytes], next_line: Callable[[], int]) -> Iterator[bytes]:
    """The same bytes, in blocks that end where a line does. The caller counts the lines, and tells the next number."""
    begun: list[bytes | memoryview] = []
    size = 0
    for piece in pieces:
        stop = piece.rfind(b"\n") + 1
        if size + (piece.find(b"\n") if stop else len(piece)) > limits.TEXT_RECORD_BYTES:
            raise too_long(next_line())
        if stop:
            block, begun, size = b"".join([*begun, memoryview(piece)[:stop]]), [], 0
            yield block
        begun.append(piece[stop:])
        size += len(piece) - stop
    if size:
        yield b"".join(begun)


def intervals(start: int, stop: int, length: int) -> Iterator[tuple[int, int]]:
    return ((at, min(stop, at + length)) for at in range(start, stop, length))


def equal_parts(rows: int, size: int) -> list[tuple[int, int]]:
    """The row groups of a file that can be entered at any row."""
    return [(stop - start, (stop - start) * size // rows) for start, stop in intervals(0, rows, _part_rows(rows, size))]


def wanted_rows(file: DataFile, rows: int, size: int) -> tuple[int, int]:
    """Where the file's share of `equal_parts` starts and stops."""
    if file.row_groups is None:
        return 0, rows
    length = _part_rows(rows, size)
    return file.row_groups.start * length, min(rows, file.row_groups.stop * length)


def _part_rows(rows: int, size: int) -> int:
    return max(1, PART_BYTES * rows // max(1, size))
