"""Reading a CSV file of a known dialect as columns of text, without the rows that are not samples."""

import codecs
import contextlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardtool.core import arrays
from shardtool.core.runs import Indices
from shardtool.documents.dataset import CsvDialect
from shardtool.formats.base import Findings
from shardtool.formats.csv.header import repeats_header
from shardtool.formats.csv.records import ZERO, Block, Records, is_plain, python_reader
from shardtool.formats.csv.types import with_nulls
from shardtool.formats.opening import OpenFile

Columns = list[pa.Array]

BATCH_ROWS = 16_384
# Only what `str.strip` removes. In UTF-8, each of these begins with a byte up to 0x20, 0xC2, or 0xE1 to 0xE3.
_BLANK = r"^[\t-\r\x1c-\x20\x85\p{Z}]*$"
_MAY_BEGIN_BLANK = np.isin(np.arange(256), [*range(0x21), 0xC2, 0xE1, 0xE2, 0xE3])


class CsvFile:
    """One reading of a file."""

    def __init__(self, source: OpenFile, dialect: CsvDialect, findings: Findings) -> None:
        self._source, self._findings, self.dialect = source, findings, dialect
        self.records = Records(source, dialect)
        # A name is empty where the header has none.
        self.names: list[str] = next(python_reader([self.records.header], dialect)) or [""] * dialect.width
        self.ragged_rows = 0
        self._gaps: list[int] = []  # how many of the block's rows come before each of its ragged ones

    def batches(self, watch: Callable[[Block], None] = lambda _: None) -> Iterator[Columns]:
        """No batch is empty. `watch` is shown each block."""
        for columns, is_last in marking_last(self._batches(watch)):
            if is_last and self.dialect.totals:
                self._findings.ignore("rows of totals")
                columns = [cells[:-1] for cells in columns]
            if len(columns[0]):
                yield columns

    def _batches(self, watch: Callable[[Block], None]) -> Iterator[Columns]:
        rows = 0
        for block in self.records:
            watch(block)
            columns = self._parsed_by_pyarrow(block) or self._parsed_by_python(block)
            if self.dialect.width > 1:
                columns = self._without(columns, _empty_rows(columns), "empty rows")
                columns = self._without(columns, _repeated_headers(columns, self.names), "repeated header rows")
            elif columns and not self.dialect.blank_rows and columns[0].null_count:
                columns = self._without(columns, np.flatnonzero(arrays.to_numpy(columns[0].is_null())), "empty rows")
            self._findings.gaps += [rows + gap + n for n, gap in enumerate(self._gaps)]
            count = len(columns[0]) if columns else 0
            rows, self._gaps = rows + count + len(self._gaps), []
            for first in range(0, count, BATCH_ROWS):
                yield [cells.slice(first, BATCH_ROWS) for cells in columns]

    def _parsed_by_pyarrow(self, block: Block) -> Columns | None:
        """None if a row is ragged, or if pyarrow cannot be trusted. A blank line is a row of empty cells, or a null."""
        dialect, names = self.dialect, [str(number) for number in range(self.dialect.width)]
        # It can miss a quotation mark that follows a zero byte, and drops a byte order mark that begins a cell.
        is_risky = b"\0" in block.data or block.data.startswith(codecs.BOM_UTF8)
        if is_risky or not names or not is_plain(block.data, dialect):
            return None
        # It may free its input on another thread. If Python owned that, it could abort a process that is exiting.
        buffer = pa.allocate_buffer(len(block.data))
        memoryview(buffer).cast("B")[:] = block.data
        parsing = pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=dialect.quote or False,
            newlines_in_values=True,
            ignore_empty_lines=False,
        )
        converting = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            check_utf8=False,
            null_values=[""],
            strings_can_be_null=len(names) == 1,
            quoted_strings_can_be_null=False,
        )
        reading = pyarrow.csv.ReadOptions(use_threads=False, block_size=buffer.size + 1, column_names=names)
        with contextlib.suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(pa.BufferReader(buffer), reading, parsing, converting)
            if len(table) == len(block):
                columns = [column.chunk(0) for column in table.combine_chunks().columns]
                return [pc.ascii_ltrim(cells, " ") for cells in columns] if dialect.spaced else columns
        return None

    def _parsed_by_python(self, block: Block) -> Columns:
        width, rows = self.dialect.width, []
        for line, row in zip(block.lines, python_reader(block.data.splitlines(keepends=True), self.dialect)):  # noqa: B905
            if width == max(1, len(row)):
                rows.append(row)
            elif not row or (width > 1 and not "".join(row).strip()):
                self._findings.ignore("empty rows")
            else:
                self.ragged_rows += 1
                self._gaps.append(len(rows))
                reason = f"it has {len(row)} cells, not {width}, with --csv-option delimiter={self.dialect.delimiter!r}"
                self._findings.bad_sample(self._source.file, f"line {line}", reason)
        texts = ([row[n].replace(ZERO, "\0").encode() if row else b"" for row in rows] for n in range(width))
        columns = [arrays.from_bytes(cells).cast(pa.string()) for cells in texts]
        return [with_nulls(columns[0], np.array(list(map(bool, rows)), np.bool_))] if width == 1 else columns

    def _without(self, columns: Columns, unwanted: Indices, kind: str) -> Columns:
        if not len(unwanted):
            return columns
        self._findings.ignore(kind, len(unwanted))
        self._gaps = (self._gaps - np.searchsorted(unwanted, self._gaps)).tolist()
        wanted = np.ones(len(columns[0]), np.bool_)
        wanted[unwanted] = False
        mask = arrays.from_numpy(wanted)
        return [cells.filter(mask) for cells in columns]


def marking_last(batches: Iterator[Columns]) -> Iterator[tuple[Columns, bool]]:
    return ((columns, not following) for columns, following in itertools.pairwise(itertools.chain(batches, [[]])))


def _empty_rows(columns: Columns) -> Indices:
    offsets = arrays.value_offsets(columns[0])
    may_be_blank = np.diff(offsets) == 0
    if len(text := np.frombuffer(arrays.value_bytes(columns[0]), np.uint8)):
        may_be_blank |= _MAY_BEGIN_BLANK[text.take(offsets[:-1] - offsets[0], mode="clip")]
    found = np.flatnonzero(may_be_blank)
    for cells in reversed(columns):
        if len(found):
            found = found[arrays.to_numpy(pc.match_substring_regex(cells.take(arrays.from_numpy(found)), _BLANK))]
    return found


def _repeated_headers(columns: Columns, names: list[str]) -> Indices:
    if not (named := next((number for number, name in enumerate(names) if number and name), 0)):
        return np.empty(0, np.int64)
    name = arrays.from_bytes([names[named].encode()]).cast(pa.string())[0]
    found = np.flatnonzero(arrays.to_numpy(pc.equal(columns[named], name)))
    if not len(found):
        return found
    rows = zip(*(cells.take(arrays.from_numpy(found)).to_pylist() for cells in columns), strict=True)
    return np.compress([repeats_header(row, names) for row in rows], found)
