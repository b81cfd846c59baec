"""Cutting a CSV file into blocks of whole records, and checking their quoting.

pyarrow cannot do that: it knows no line numbers, and makes one row of three after an unclosed quotation mark. The rules
are those of Python's `csv` module in its strict mode, which has the last word.
"""

import codecs
import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardtool.core import arrays, limits
from shardtool.core.allocator import keep_freed_memory
from shardtool.core.errors import BadInput, Unreadable
from shardtool.core.runs import Indices
from shardtool.documents.dataset import CsvDialect
from shardtool.formats.base import BATCH_BYTES
from shardtool.formats.opening import OpenFile

ZERO = "\ud800"  # Python 3.10's `csv` refuses a zero byte, so it is given this, which no valid text holds.
_LF, _CR = b"\n\r"
# Narrow tables get smaller blocks, to bound the memory for short rows. Wide ones pay for each column of each block.
_BLOCK_BYTES_PER_COLUMN = 2**17


def python_reader(lines: Iterable[bytes], dialect: CsvDialect, *, strict: bool = True) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), limits.TEXT_RECORD_BYTES))
    quoting: dict[str, Any] = {"quotechar": dialect.quote} if dialect.quote else {"quoting": csv.QUOTE_NONE}
    text = (line.decode().replace("\0", ZERO) for line in lines)
    return csv.reader(text, delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=strict, **quoting)


def is_plain(data: bytes, dialect: CsvDialect) -> bool:
    """Whether one byte separates the cells and each quoted one begins right after it, as pyarrow demands."""
    delimiter, quote = dialect.delimiter.encode(), dialect.quote.encode()
    if len(delimiter) > 1 or not (dialect.spaced and quote and quote in data):
        return len(delimiter) == 1
    # Spaces are trimmed after parsing, so a quoted cell may not begin with one either.
    starts = (edge + quote + b" " for edge in (delimiter, b"\n", b"\r"))
    return not data.startswith(quote + b" ") and not any(each in data for each in (b" " + quote, *starts))


def _is_utf8(data: bytes) -> bool:
    try:
        arrays.from_bytes([data]).cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


class Text:
    """A file's lines as UTF-8, in which quotation marks are escaped only by doubling them."""

    def __init__(self, source: OpenFile, dialect: CsvDialect) -> None:
        self._name, self._dialect = source.file.name, dialect
        stream = source.stream()
        if dialect.encoding != "utf-8" and stream.peek(3).startswith(codecs.BOM_UTF8):
            stream.read(3)  # The mark is false, and the user has named the real encoding.
        # UTF-8 passes through as Latin-1, byte for byte. Decoding and encoding it cost over a tenth more time.
        self._is_verbatim = dialect.encoding == "utf-8"
        self._text = io.TextIOWrapper(stream, "latin-1" if self._is_verbatim else dialect.encoding, newline="")
        self._mark = codecs.BOM_UTF8

    def read(self, size: int = 0) -> bytes:
        """About `size` bytes and the rest of the line, with its line break. Empty at the end."""
        limit = limits.TEXT_RECORD_BYTES
        try:
            text = self._text.read(size) + self._text.readline(4 * limit if self._is_verbatim else limit)
            lines, self._mark = text.encode("latin-1" if self._is_verbatim else "utf-8").removeprefix(self._mark), b""
            if len(lines) >= limit and len(lines.splitlines(keepends=True)[-1].decode(errors="ignore")) >= limit:
                raise Unreadable(self._name, f"a line is over the limit of {limit:,} characters")
            if not size or not _is_utf8(lines):
                lines.decode()  # Python checks more slowly, but its error shows the bytes at fault.
        except UnicodeError as error:
            raise self._undecodable(error) from None
        if lines and lines[-1] not in (_LF, _CR):
            lines += b"\n"
        return self._without_backslashes(lines) if self._dialect.backslashes and b"\\" in lines else lines

    def _without_backslashes(self, lines: bytes) -> bytes:
        """A parser's own escaping would also eat the backslashes of C:\\data."""
        lines = lines.replace(b"\\\\", b"\xff")  # This byte never occurs in UTF-8.
        for mark in (b'"', b"'"):
            lines = lines.replace(b"\\" + mark, mark + mark if mark == self._dialect.quote.encode() else mark)
        return lines.replace(b"\xff", b"\\")

    def _undecodable(self, error: UnicodeError) -> BadInput:
        near = error.object[max(0, error.start - 15) : error.end + 10] if isinstance(error, UnicodeDecodeError) else b""
        return BadInput(
            f"{self._name} is not valid {self._dialect.encoding}, near {near!r}. Name its encoding: for a file from "
            "Excel on Windows, that is usually --csv-option encoding=cp1252."
        )


@dataclass(frozen=True)
class Block:
    """Whole records whose quoting is sound."""

    data: bytes
    lines: Indices  # the number of each record's first line, and of the line after the last record

    def __len__(self) -> int:
        return len(self.lines) - 1


class Records:
    """Gives the header, and then the other records in blocks."""

    def __init__(self, source: OpenFile, dialect: CsvDialect) -> None:
        self._name, self._dialect, self._text = source.file.name, dialect, Text(source, dialect)
        self._line = 1 + sum(1 for _ in itertools.islice(iter(self._text.read, b""), dialect.skip_lines))
        self.header = self._block(self._text.read()).data if dialect.header else b""

    def __iter__(self) -> Iterator[Block]:
        keep_freed_memory()  # Faulting the pages of each block in again took a sixth of the time.
        while data := self._text.read(min(BATCH_BYTES, _BLOCK_BYTES_PER_COLUMN * max(1, self._dialect.width))):
            yield self._block(data)

    def _block(self, data: bytes) -> Block:
        """Whatever a quick look cannot vouch for goes through `csv`, which also reads the last record to its end."""
        ends, size = _sound_records(data, self._dialect)
        lines = self._line + np.append(0, ends)
        if size < len(data):
            more, starts = self._checked(data[size:].splitlines(keepends=True), int(lines[-1]))
            data, lines = data + more, np.append(lines[:-1], starts)
        self._line = int(lines[-1])
        return Block(data, lines)

    def _checked(self, lines: list[bytes], first: int) -> tuple[bytearray, list[int]]:
        """What had to be read beyond `lines`, and the lines of their records as a block has them."""
        more, starts = bytearray(), [first]

        def further_lines() -> Iterator[bytes]:
            characters = sum(len(line.decode()) for line in lines[starts[-1] - first :])
            for line in iter(self._text.read, b""):
                if (characters := characters + len(line.decode())) >= limits.TEXT_RECORD_BYTES:
                    cause = f"its record goes on past the limit of {limits.TEXT_RECORD_BYTES:,} characters"
                    raise self._broken(starts[-1], cause)
                more.extend(line)
                yield line
            raise self._broken(starts[-1], "a quotation mark is never closed")

        reader = python_reader(itertools.chain(lines, further_lines()), self._dialect)
        try:
            while reader.line_num < len(lines):
                next(reader)
                starts.append(first + reader.line_num)
        except csv.Error:
            raise self._broken(starts[-1], "a cell goes on after its closing quotation mark") from None
        return more, starts

    def _broken(self, line: int, cause: str) -> Unreadable:
        return Unreadable(
            self._name,
            f"the quoting of line {line} is broken ({cause}); pass --csv-option quote=none if its quotation marks are "
            "only text, or --csv-option escape=backslash if Spark wrote it",
        )


def _sound_records(data: bytes, dialect: CsvDialect) -> tuple[Indices, int]:
    """The first records that are surely whole and sound: how many lines have passed after each, and their bytes.

    This is only a short cut. With every record going through `csv`, checking and typing took twice as long.
    """
    text = np.frombuffer(data, np.uint8)
    are_line_ends = text == _LF
    if b"\r" in data:
        returns = np.flatnonzero(text == _CR)
        are_line_ends[returns[text.take(returns + 1, mode="clip") != _LF]] = True
    line_ends = np.flatnonzero(are_line_ends)
    are_record_ends = np.ones(len(line_ends), np.bool_)
    if dialect.quote and dialect.quote.encode() in data:
        edges, doubtful = _quote_edges(text, dialect) if is_plain(data, dialect) else (line_ends, 0)
        are_record_ends = (line_ends < doubtful) & (np.searchsorted(edges, line_ends) % 2 == 0)
    ends = np.flatnonzero(are_record_ends)
    return ends + 1, int(line_ends[ends[-1]]) + 1 if len(ends) else 0


def _quote_edges(text: NDArray[np.uint8], dialect: CsvDialect) -> tuple[Indices, int]:
    """Where quoted text begins and ends in turn, and the first closing mark that does not end its cell, or the end.

    The text ends in a line break, which therefore also stands before its first byte.
    """
    is_separator = np.zeros(256, np.bool_)
    is_separator[[_LF, _CR, ord(dialect.delimiter)]] = True
    marks = np.flatnonzero(text == ord(dialect.quote))
    # In what a CSV writer wrote, the marks simply open and close in turn. A doubled one closes and opens again.
    neighbours = np.concatenate([text[marks[0::2] - 1], text[marks[1::2] + 1]])
    if (is_separator[neighbours] | (neighbours == ord(dialect.quote))).all():
        return marks, len(text)

    # Otherwise each run of marks is judged. One of even length changes nothing. One of odd length closes quoted text
    # if there is any. If there is none, it opens some at the start of a cell, and is only text anywhere else.
    gaps = np.flatnonzero(np.diff(marks) > 1)
    firsts, lasts = marks[np.append(0, gaps + 1)], marks[np.append(gaps, -1)]
    are_odd, start_a_cell = (lasts - firsts) % 2 == 0, is_separator[text[firsts - 1]]
    switches = np.cumsum(are_odd & start_a_cell)
    switches_when_last_closed = np.maximum.accumulate(np.where(are_odd & ~start_a_cell, switches, 0))
    quoted_after = (switches - switches_when_last_closed) % 2 == 1
    quoted_before = np.append(False, quoted_after[:-1])
    closing = lasts[~quoted_after & (quoted_before | start_a_cell)]
    return firsts[quoted_after != quoted_before], int(closing[~is_separator[text[closing + 1]]].min(initial=len(text)))
