"""Noticing quotation marks that are only text, but that pair up and join several rows into one."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from enum import Enum, auto

import numpy as np

from shardtool.formats.base import DataFile, Findings
from shardtool.formats.csv.records import Records

_NUMBER = re.compile(rb"\s*[-+]?\d*[.,]?\d+([eE][-+]?\d+)?\s*")
_ENOUGH_RECORDS = 200  # of those that span lines, wherever in the file they lie
_BYTES_EXAMINED = 2**18  # of each


class _Lines(Enum):
    """What the lines of one record look like."""

    PART_OF_A_CELL = auto()
    AS_WIDE_AS_ROWS = auto()
    ROWS = auto()  # They are as wide as rows, and have numbers in the same column too.


class StrayQuotes:
    """Watches the records that span lines, for those whose lines would each be a row without quoting."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._counts: Counter[_Lines] = Counter()
        self._first_lines: dict[_Lines, tuple[int, int]] = {}
        self._ragged = 0
        self._has_quoted_header: bool | None = None

    def add(self, records: Records, ragged: int) -> None:
        self._ragged += ragged
        if self._has_quoted_header is None:  # The first chunk's data still holds the header, before its records.
            self._has_quoted_header = records.starts[0] > 1 and records.data.startswith(b'\n"')
        for number in np.flatnonzero(np.diff(records.lines) > 1)[: _ENOUGH_RECORDS - self._counts.total()]:
            kind = self._judge(records[number], records.syntax.delimiter.encode())
            self._counts[kind] += 1
            self._first_lines.setdefault(kind, (records.lines[number], records.lines[number + 1] - 1))

    def _judge(self, record: bytes, delimiter: bytes) -> _Lines:
        lines = [line for line in record[:_BYTES_EXAMINED].splitlines() if line]
        if len(record) > _BYTES_EXAMINED:
            lines.pop()
        rows = [row for line in lines if len(row := line.split(delimiter)) == self._width]
        if len(rows) < max(2, 0.9 * len(lines)):
            return _Lines.PART_OF_A_CELL
        columns = [[cell for cell in column if cell not in (b"", b"NA")] for column in zip(*rows, strict=True)]
        if any(len(column) > 1 and all(map(_NUMBER.fullmatch, column)) for column in columns):
            return _Lines.ROWS
        if self._has_quoted_header:
            return _Lines.PART_OF_A_CELL
        # Tabs are rare within cells. Commas are not, so an address or a sentence may have as many as a row by chance.
        may_be_chance = delimiter != b"\t" or self._width == 1
        has_number_once = any(map(_NUMBER.fullmatch, rows[0] + rows[-1]))
        is_prose = delimiter + b" " not in lines[0] and all(delimiter + b" " in line for line in lines[1:])
        if may_be_chance and (has_number_once or is_prose or b'""' in record):
            return _Lines.PART_OF_A_CELL
        return _Lines.AS_WIDE_AS_ROWS

    def report(self, file: DataFile, findings: Findings, split_unquoted: Callable[[], Iterable[Records]]) -> None:
        kind = _Lines.ROWS if self._counts[_Lines.ROWS] else _Lines.AS_WIDE_AS_ROWS
        ordinary = self._counts[_Lines.PART_OF_A_CELL]
        if self._counts.total() - ordinary < max(1, ordinary):
            return
        first, last = self._first_lines[kind]
        cause = f"Quotation marks join lines {first} to {last} into one row, but each line looks like a row by itself."
        advice = "Pass --csv-option quote=none if the marks are only text, or --csv-option 'quote=\"' if they quote."
        if not self._fits_without_quoting(split_unquoted()):
            if kind is not _Lines.ROWS:
                return
            advice += " Other lines have too many or too few cells with quote=none."
        findings.doubt(file, f"{cause} {advice}", "read the lines as one row")

    def _fits_without_quoting(self, chunks: Iterable[Records]) -> bool:
        """Whether no more rows are ragged without quoting than with it."""
        allowed = self._ragged
        for records in chunks:
            for number in np.flatnonzero((records.count_cells() != self._width) & ~records.are_blank()).tolist():
                allowed -= bool(records[number].replace(records.syntax.delimiter.encode(), b"").strip())
                if allowed < 0:
                    return False
        return True
