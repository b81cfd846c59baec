"""Noticing quotation marks that are only text, but that pair up and join several rows into one."""

import itertools
import re
from collections import Counter
from enum import Enum, auto

import numpy as np
from msgspec.structs import replace

from shardtool.formats.base import Findings
from shardtool.formats.csv.cells import CsvFile
from shardtool.formats.csv.records import Block, Records
from shardtool.formats.opening import OpenFile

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

    def __init__(self, source: OpenFile, file: CsvFile) -> None:
        self._source, self._file = source, file
        self._width, self._delimiter = file.dialect.width, file.dialect.delimiter.encode()
        self._counts: Counter[_Lines] = Counter()
        self._first_lines: dict[_Lines, tuple[int, int]] = {}

    def watch(self, block: Block) -> None:
        spanning = np.flatnonzero(np.diff(block.lines) > 1)[: _ENOUGH_RECORDS - self._counts.total()]
        lines = block.data.splitlines(keepends=True) if len(spanning) else []
        for first, stop in zip(block.lines[spanning], block.lines[spanning + 1], strict=True):
            kind = self._judge(b"".join(lines[first - block.lines[0] : stop - block.lines[0]]))
            self._counts[kind] += 1
            self._first_lines.setdefault(kind, (first, stop - 1))

    def _judge(self, record: bytes) -> _Lines:
        delimiter = self._delimiter
        lines = [line for line in record[:_BYTES_EXAMINED].splitlines() if line]
        if len(record) > _BYTES_EXAMINED:
            lines.pop()
        rows = [row for line in lines if len(row := line.split(delimiter)) == self._width]
        if len(rows) < max(2, 0.9 * len(lines)):
            return _Lines.PART_OF_A_CELL
        columns = [[cell for cell in column if cell not in (b"", b"NA")] for column in zip(*rows, strict=True)]
        if any(len(column) > 1 and all(map(_NUMBER.fullmatch, column)) for column in columns):
            return _Lines.ROWS
        if self._file.records.header.startswith(b'"'):
            return _Lines.PART_OF_A_CELL
        # Tabs are rare within cells. Commas are not, so an address or a sentence may have as many as a row by chance.
        may_be_chance = delimiter != b"\t" or self._width == 1
        has_number_once = any(map(_NUMBER.fullmatch, rows[0] + rows[-1]))
        is_prose = delimiter + b" " not in lines[0] and all(delimiter + b" " in line for line in lines[1:])
        if may_be_chance and (has_number_once or is_prose or b'""' in record):
            return _Lines.PART_OF_A_CELL
        return _Lines.AS_WIDE_AS_ROWS

    def report(self, findings: Findings) -> None:
        kind = _Lines.ROWS if self._counts[_Lines.ROWS] else _Lines.AS_WIDE_AS_ROWS
        ordinary = self._counts[_Lines.PART_OF_A_CELL]
        if self._counts.total() - ordinary < max(1, ordinary):
            return
        first, last = self._first_lines[kind]
        cause = f"Quotation marks join lines {first} to {last} into one row, but each line looks like a row by itself."
        advice = "Pass --csv-option quote=none if the marks are only text, or --csv-option 'quote=\"' if they quote."
        if not self._fits_without_quoting():
            if kind is not _Lines.ROWS:
                return
            advice += " Other lines have too many or too few cells with quote=none."
        findings.doubt(self._source.file, f"{cause} {advice}", "read the lines as one row")

    def _fits_without_quoting(self) -> bool:
        """Whether no more rows are ragged without quoting than with it."""
        blocks = Records(self._source, replace(self._file.dialect, quote=""))
        lines, delimiter = (line for block in blocks for line in block.data.splitlines()), self._delimiter
        ragged = (
            line for line in lines if line.count(delimiter) + 1 != self._width and line.replace(delimiter, b"").strip()
        )
        return not any(itertools.islice(ragged, self._file.ragged_rows, None))
