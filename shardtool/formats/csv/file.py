"""Reading one CSV file as batches of text, and reporting what is wrong or doubtful in it."""

import codecs
import contextlib
import dataclasses
import re
from collections.abc import Iterator

import pyarrow as pa

from shardtool.core.errors import BadInput, Unreadable
from shardtool.formats.base import Findings
from shardtool.formats.csv import cells as csv_cells
from shardtool.formats.csv import text as csv_text
from shardtool.formats.csv.blank_lines import BlankLines, is_double_spaced
from shardtool.formats.csv.dialect import Dialect, detect
from shardtool.formats.csv.records import Records
from shardtool.formats.csv.stray_quotes import StrayQuotes
from shardtool.formats.opening import OpenFile

_HEAD_BYTES = 2**20
_BATCH_ROWS = 16_384
_TOTAL = re.compile(r"\s*((?i:(grand )?totals?)|Sum|SUM):?\s*")


class CsvFile:
    def __init__(self, source: OpenFile, findings: Findings) -> None:
        self._source = source
        self._findings = findings
        self._options = source.reading.csv_options
        self._encoding = "utf-8"
        with self._explaining_errors():
            self._encoding = csv_text.encoding_of(source, findings)
            self.dialect = self._detect()
        self._stray_quotes = StrayQuotes(len(self.dialect.names))
        self._total = ""  # the label of a last row that seems to add up the others

    def _detect(self) -> Dialect:
        head = b""
        for piece in csv_text.utf8_pieces(self._source.stream(), self._encoding):
            if len(head := head + piece) >= _HEAD_BYTES:
                break
        text = codecs.getincrementaldecoder("utf-8")().decode(head[:_HEAD_BYTES])
        if "\0" in text:
            raise Unreadable(self._source.file.name, f"it is not text in {self._encoding}, since it holds zero bytes")
        return detect(text, len(head) < _HEAD_BYTES, self._source.file.name, self._options)

    def text_batches(self) -> Iterator[list[pa.Array]]:
        """The cells of each column. No batch is empty."""
        held: list[pa.Array] = []  # Only the next batch shows that one is not the last.
        with self._explaining_errors():
            for columns in self._one_column() if len(self.dialect.names) == 1 else self._columns():
                for first in range(0, len(columns[0]) if columns else 0, _BATCH_ROWS):
                    yield from [held] if held else []
                    held = [cells.slice(first, _BATCH_ROWS) for cells in columns]
        label, *sums = [text for cells in held if (text := cells[-1].as_py())] or [""]
        if _TOTAL.fullmatch(label) and any(cell[-1:].isdigit() for cell in sums):
            self._total = label
            if self._options.get("totals") == "skip":
                self._findings.ignore("rows of totals")
                held = [cells[:-1] for cells in held]
        yield from [held] if held and len(held[0]) else []

    def report_doubts(self) -> None:
        """Call this after the last batch."""
        if self.dialect.header_doubt:
            self._findings.doubt(self._source.file, self.dialect.header_doubt, "take it for the header")
        if self._total and "totals" not in self._options:
            message = (
                f"Its last row begins with {self._total!r}. Pass --csv-option totals=skip if that row only adds up "
                "the others, or totals=keep if not."
            )
            self._findings.doubt(self._source.file, message, "keep it as a sample", "oddity")
        if "quote" not in self._options and "escape" not in self._options:
            with self._explaining_errors():
                self._stray_quotes.report(self._source.file, self._findings, self._split_unquoted)

    def _split_unquoted(self) -> Iterator[Records]:
        syntax = dataclasses.replace(self.dialect.syntax, quote="none")
        return csv_cells.split(self._blocks(), dataclasses.replace(self.dialect, syntax=syntax))

    def _columns(self) -> Iterator[list[pa.Array]]:
        for rows in self._rows():
            if empty := rows.empty + int(rows.are_blank.sum()):
                self._findings.ignore("empty rows", empty)
            if rows.repeated_headers:
                self._findings.ignore("repeated header rows", rows.repeated_headers)
            yield rows.columns

    def _one_column(self) -> Iterator[list[pa.Array]]:
        choice = self._options.get("blank_lines") or ("skip" if self._was_counted_without_blanks() else None)
        double_spaced = choice is None and is_double_spaced(csv_cells.split(self._blocks(), self.dialect))
        blank_lines = BlankLines(self._source.file, self._findings, choice, double_spaced=double_spaced)
        for rows in self._rows():
            yield from ([cells] for cells in blank_lines.restore(rows.columns[0], rows.are_blank))
        yield from ([cells] for cells in blank_lines.finish())

    def _was_counted_without_blanks(self) -> bool:
        """Release 0.1.0 skipped every blank line, and its indexes and manifests must keep their samples."""
        if self._source.file.rows is None:
            return False
        filled = sum(int((~records.are_blank()).sum()) for records in csv_cells.split(self._blocks(), self.dialect))
        return filled - self.dialect.has_header == self._source.file.rows

    def _rows(self) -> Iterator[csv_cells.Rows]:
        width, option = len(self.dialect.names), f"--csv-option delimiter={self.dialect.syntax.delimiter!r}"
        for rows in csv_cells.read(self._blocks(), self.dialect):
            self._source.streamed()
            self._stray_quotes.add(rows.records, len(rows.ragged))
            for line, cells in rows.ragged:
                reason = f"it has {cells} cells, not {width}, with {option}"
                self._findings.bad_sample(self._source.file, f"line {line}", reason)
            yield rows

    def _blocks(self) -> Iterator[bytes]:
        return csv_text.line_blocks(self._source.stream(), self._encoding)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        name = self._source.file.name
        try:
            yield
        except csv_text.BrokenCsv as error:
            raise Unreadable(name, str(error)) from None
        except UnicodeError as error:
            near = b""
            if isinstance(error, UnicodeDecodeError):
                near = error.object[max(0, error.start - 15) : error.end + 10]
            raise BadInput(
                f"{name} is not valid {self._encoding}, near {near!r}. Name its encoding: for a file from Excel "
                "on Windows, that is usually --csv-option encoding=cp1252."
            ) from None
