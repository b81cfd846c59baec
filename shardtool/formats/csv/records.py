"""Finding where CSV records begin and end, and checking their quoting, without looking at each cell.

pyarrow accepts broken quoting and knows no line numbers, so both are worked out here, with NumPy. The rules are those
of Python's `csv` module in its strict mode.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardtool.core import limits
from shardtool.core.runs import Indices
from shardtool.formats.base import BATCH_BYTES
from shardtool.formats.csv.dialect import Syntax
from shardtool.formats.csv.text import BrokenCsv, count_characters, long_line

Text = NDArray[np.uint8]
Flags = NDArray[np.bool_]

_LF, _CR, _SPACE = b"\n\r "
_NOWHERE: Indices = np.empty(0, np.int64)
# Narrow tables get smaller chunks, to bound the memory for short rows. Wide ones pay for each column of each chunk.
_CHUNK_BYTES_PER_COLUMN = 2**17


@dataclass(frozen=True)
class Records:
    """A chunk of whole records."""

    data: bytes  # A line break comes before the first record.
    syntax: Syntax
    starts: Indices  # of each record in `data`, and of what follows the last one
    lines: Indices  # the line number at each of `starts`
    quote_edges: Indices  # Quoted text begins and ends at these places in turn.

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, number: int) -> bytes:
        return self.data[self.starts[number] : self.starts[number + 1]]

    @property
    def text(self) -> Text:
        return np.frombuffer(self.data, np.uint8)

    def without_first(self) -> "Records":
        return dataclasses.replace(self, starts=self.starts[1:], lines=self.lines[1:])

    def are_blank(self) -> Flags:
        return _are_line_breaks(self.text[self.starts[:-1]])

    def count_cells(self) -> Indices:
        delimiters = np.flatnonzero(self.text == ord(self.syntax.delimiter))
        return np.diff(np.searchsorted(delimiters[_are_unquoted(delimiters, self.quote_edges)], self.starts)) + 1

    def padding(self) -> tuple[Indices, Indices]:
        """Where each run of spaces before a cell starts and stops. A line of spaces alone is not padding."""
        starts, stops = _leading_spaces(self.text, self.syntax)
        fill_a_line = _are_line_breaks(self.text[starts - 1]) & _are_line_breaks(self.text[stops])
        wanted = _are_unquoted(starts, self.quote_edges) & ~fill_a_line
        return starts[wanted], stops[wanted]


def split(blocks: Iterable[bytes], syntax: Syntax, skip_lines: int, width: int) -> Iterator[Records]:
    """`blocks` hold whole lines, and the delimiter is one byte. Raises BrokenCsv after the last sound record."""
    chunk_bytes = min(BATCH_BYTES, _CHUNK_BYTES_PER_COLUMN * max(1, width))
    blocks = _after_lines(blocks, skip_lines)
    unfinished, line = b"", skip_lines + 1
    # Doubling what is held keeps a long record from being scanned over and over.
    while more := _take(blocks, max(chunk_bytes, min(len(unfinished), limits.TEXT_RECORD_BYTES // 4))):
        records, is_broken = _scan(b"".join([b"\n", unfinished, *more]), syntax, line)
        for number in np.flatnonzero(np.diff(records.starts) >= limits.TEXT_RECORD_BYTES).tolist():
            _check_length(records[number], *records.lines[number : number + 2])
        if len(records):
            yield records
        unfinished, line = records.data[records.starts[-1] :], int(records.lines[-1])
        if is_broken:
            raise _broken_quoting(line, "a cell goes on after its closing quotation mark")
        _check_length(unfinished, line, None)
    if unfinished:
        raise _broken_quoting(line, "a quotation mark is never closed")


def _take(blocks: Iterator[bytes], size: int) -> list[bytes]:
    taken = []
    while size > 0 and (block := next(blocks, None)) is not None:
        taken.append(block)
        size -= len(block)
    return taken


def _after_lines(blocks: Iterable[bytes], count: int) -> Iterator[bytes]:
    for block in blocks:
        if count:
            ends = _line_ends(block)[:count]
            block, count = block[ends[-1] + 1 :], count - len(ends)
        if block:
            yield block


def _check_length(record: bytes, line: int, next_line: int | None) -> None:
    limit = limits.TEXT_RECORD_BYTES
    if len(record) >= limit and count_characters(record) >= limit:
        if next_line == line + 1:
            raise long_line()
        raise _broken_quoting(line, f"its record goes on past the limit of {limit:,} characters")


def _broken_quoting(line: int, cause: str) -> BrokenCsv:
    return BrokenCsv(
        f"the quoting of line {line} is broken ({cause}); pass --csv-option quote=none if its quotation marks are "
        "only text, or --csv-option escape=backslash if Spark wrote it"
    )


def _scan(data: bytes, syntax: Syntax, first_line: int) -> tuple[Records, bool]:
    """The whole records before any broken quoting, and whether there is some."""
    line_ends = _line_ends(data)
    edges, broken = _NOWHERE, _NOWHERE
    if syntax.quote != "none" and syntax.quote.encode() in data:
        edges, broken = _quote_edges(np.frombuffer(data, np.uint8), syntax)
    if len(broken):
        line_ends = line_ends[line_ends < broken[0]]
    numbers = np.flatnonzero(_are_unquoted(line_ends, edges))
    return Records(data, syntax, line_ends[numbers] + 1, numbers + first_line, edges), bool(len(broken))


def _line_ends(data: bytes) -> Indices:
    """The last byte of each LF, CRLF or CR."""
    text = np.frombuffer(data, np.uint8)
    are_ends = text == _LF
    if b"\r" in data:
        returns = np.flatnonzero(text == _CR)
        are_ends[returns[text.take(returns + 1, mode="clip") != _LF]] = True
    return np.flatnonzero(are_ends)


def _quote_edges(text: Text, syntax: Syntax) -> tuple[Indices, Indices]:
    """Where quoted text begins and ends in turn, and the closing marks that do not end their cell."""
    marks = np.flatnonzero(text == ord(syntax.quote))
    # In what a CSV writer wrote, the marks simply open and close in turn. A doubled one closes and opens again.
    neighbours = np.concatenate([text[marks[0::2] - 1], text[marks[1::2] + 1]])
    if (_are_separators(neighbours, syntax) | (neighbours == ord(syntax.quote))).all():
        return marks, _NOWHERE

    # Otherwise each run of marks is judged. One of even length changes nothing. One of odd length closes quoted text
    # if there is any. If there is none, it opens some at the start of a cell, and is only text anywhere else.
    gaps = np.flatnonzero(np.diff(marks) > 1)
    firsts, lasts = marks[np.append(0, gaps + 1)], marks[np.append(gaps, -1)]
    are_odd = ((lasts - firsts) & 1) == 0
    start_a_cell = _are_separators(text[firsts - 1], syntax)
    if syntax.spaced:
        follows_padding = np.zeros(len(text), np.bool_)
        follows_padding[_leading_spaces(text, syntax)[1]] = True
        start_a_cell |= follows_padding[firsts]
    switches = np.cumsum(are_odd & start_a_cell)
    switches_when_last_closed = np.maximum.accumulate(np.where(are_odd & ~start_a_cell, switches, 0))
    quoted_after = ((switches - switches_when_last_closed) & 1) == 1
    quoted_before = np.append(False, quoted_after[:-1])
    closing = lasts[~quoted_after & (quoted_before | start_a_cell)]
    return firsts[quoted_after != quoted_before], closing[~_are_separators(text[closing + 1], syntax)]


def _leading_spaces(text: Text, syntax: Syntax) -> tuple[Indices, Indices]:
    """Where each run of spaces after a delimiter or a line break starts and stops."""
    are_spaces = text == _SPACE
    starts = np.flatnonzero(_are_separators(text[:-1], syntax) & are_spaces[1:]) + 1
    stops = starts + 1
    if (are_longer := are_spaces[stops]).any():
        long_stops = np.flatnonzero(are_spaces[:-2] & are_spaces[1:-1] & ~are_spaces[2:]) + 2
        stops[are_longer] = long_stops[np.searchsorted(long_stops, starts[are_longer])]
    return starts, stops


def _are_unquoted(places: Indices, quote_edges: Indices) -> Flags:
    flags: Flags = (np.searchsorted(quote_edges, places) & 1) == 0
    return flags


def _are_line_breaks(text: Text) -> Flags:
    flags: Flags = (text == _LF) | (text == _CR)
    return flags


def _are_separators(text: Text, syntax: Syntax) -> Flags:
    flags: Flags = _are_line_breaks(text) | (text == ord(syntax.delimiter))
    return flags
