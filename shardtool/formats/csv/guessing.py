"""Deciding a CSV file's dialect, once, and refusing to guess where two readings fit."""

import codecs
import contextlib
import io
import itertools
import json
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from shardtool.core import arrays
from shardtool.core.errors import BadInput, Unreadable
from shardtool.documents.dataset import CsvDialect
from shardtool.formats import ranges
from shardtool.formats.base import Findings
from shardtool.formats.csv.cells import BATCH_ROWS, Columns, CsvFile, marking_last
from shardtool.formats.csv.header import FirstRow, judge_first_row, likelier_header
from shardtool.formats.csv.records import Text, python_reader
from shardtool.formats.csv.stray_quotes import StrayQuotes
from shardtool.formats.opening import OpenFile

Rows = list[tuple[int, list[str]]]  # those that are not empty, each with the number of lines before it

_DELIMITERS = ",\t;|"
_HEAD_CHARACTERS = 2**20
_ROWS_EXAMINED = 200
_MARKED = {"utf-8-sig": "UTF-8", "utf-16": "UTF-16", "utf-32": "UTF-32"}
_TOTAL = re.compile(r"\s*((?i:(grand )?totals?)|Sum|SUM):?\s*")
_SURELY_LAYOUT = 8  # blank lines, if every second line is one


class FirstReading:
    """Reads a file whose dialect is not known yet. Its head tells most of that, and the last batch the rest."""

    def __init__(self, source: OpenFile, findings: Findings) -> None:
        self._source, self._findings, self._options = source, findings, source.reading.csv_options
        self.dialect = _from_head(source, findings)
        self._file = CsvFile(source, replace(self.dialect, blank_rows=True), findings)
        self.names = self._file.names

    def batches(self) -> Iterator[Columns]:
        """The rows that a `CsvFile` will give, except that the nulls of a single column come last."""
        stray_quotes = StrayQuotes(self._source, self._file)
        batches = self._file.batches(stray_quotes.watch)
        yield from self._deciding_blank_lines(batches) if self.dialect.width == 1 else self._deciding_totals(batches)
        if "quote" not in self._options and "escape" not in self._options:
            stray_quotes.report(self._findings)

    def _deciding_totals(self, batches: Iterator[Columns]) -> Iterator[Columns]:
        for columns, is_last in marking_last(batches):
            label, *sums = [text for cells in columns if is_last and (text := cells[-1].as_py())] or [""]
            if _TOTAL.fullmatch(label) and any(cell[-1:].isdigit() for cell in sums):
                if "totals" not in self._options:
                    message = (
                        f"Its last row begins with {label!r}. Pass --csv-option totals=skip if that row only adds up "
                        "the others, or totals=keep if not."
                    )
                    self._findings.doubt(self._source.file, message, "keep it as a sample", "oddity")
                elif self._options["totals"] == "skip":
                    self._findings.ignore("rows of totals")
                    self.dialect, columns = replace(self.dialect, totals=True), [cells[:-1] for cells in columns]
            if len(columns[0]):
                yield columns

    def _deciding_blank_lines(self, batches: Iterator[Columns]) -> Iterator[Columns]:
        """In one column, a blank line is how pyarrow, DuckDB and spreadsheets write a null. But it may be layout."""
        lines = filled = up_to_last_value = int(self.dialect.header)
        alternate = True
        for (cells,) in batches:
            if len(places := lines + np.flatnonzero(arrays.to_numpy(cells.is_valid()))):
                alternate &= not (places % 2).any()
                filled, up_to_last_value = filled + len(places), int(places[-1]) + 1
                yield [cells.drop_null()]
            lines += len(cells)
        if not (blank := lines - filled):
            return
        choice, is_double_spaced = self._options.get("blank_lines"), alternate and filled > 1
        are_rows = choice == "null" if choice else up_to_last_value > filled and not is_double_spaced
        if not choice and (is_double_spaced or up_to_last_value < lines):
            doubt = f"ends in blank lines ({lines - up_to_last_value:,})"
            message = (
                f"It has one column, and {'every second line is blank' if is_double_spaced else doubt}. Pass "
                "--csv-option blank_lines=null if each is a row without a value, or blank_lines=skip if not."
            )
            # Editors leave one blank line at the end, and missing values do not alternate with others for long.
            if not are_rows and (blank >= _SURELY_LAYOUT if is_double_spaced else blank == 1):
                self._findings.note(self._source.file, message, "reshard skips the blank lines.", "ambiguous")
            else:
                self._findings.doubt(self._source.file, message, "read them as nulls" if are_rows else "skip them")
        if are_rows:
            self.dialect = replace(self.dialect, blank_rows=True)
            yield from ([pa.nulls(stop - start, pa.string())] for start, stop in ranges.intervals(0, blank, BATCH_ROWS))
        else:
            self._findings.ignore("empty rows", blank)


def _encoding(source: OpenFile, findings: Findings) -> str:
    """The user's encoding, or else the one that the first bytes show."""
    start = source.stream().read(4)
    found = json.detect_encoding(start)
    given = source.reading.csv_options.get("encoding", found)
    if found.startswith(codecs.lookup(given).name):
        return found  # It is the same encoding, and also tells the byte order.
    if found in _MARKED and start[: len("".encode(found))].decode(given, "replace") not in ("", "\ufeff"):
        conflict = f"begins with the byte order mark of {_MARKED[found]}, but --csv-option encoding={given} was passed"
        with contextlib.suppress(UnicodeError):
            if found == "utf-8-sig":  # Programs also put this mark before text that is not UTF-8.
                deque(io.TextIOWrapper(source.stream(), "utf-8"), maxlen=0)
            raise BadInput(
                f"{source.file.name} {conflict}, which would garble it. Leave the option out, or save all the files "
                "in one encoding."
            )
        findings.note(source.file, f"It {conflict}, and it is not valid UTF-8.", f"reshard reads it as {given}.")
    return given


def _from_head(source: OpenFile, findings: Findings) -> CsvDialect:
    name, options, encoding = source.file.name, source.reading.csv_options, _encoding(source, findings)
    dialect = CsvDialect(
        encoding="utf-8" if codecs.lookup(encoding).name.startswith("utf-8") else encoding,
        delimiter=",",
        quote=options.get("quote", '"').replace("none", ""),
        backslashes="escape" in options,
        skip_lines=int(options.get("skip_rows", 0)),
    )
    head = Text(source, dialect).read(_HEAD_CHARACTERS)
    if b"\0" in head[:_HEAD_CHARACTERS]:
        raise Unreadable(name, f"it is not text in {encoding}, since it holds zero bytes")
    lines, delimiter = head.splitlines(keepends=True)[dialect.skip_lines :], options.get("delimiter")
    if lines and (hint := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', lines[0].decode())):  # Excel's own hint
        lines, delimiter, dialect = lines[1:], delimiter or hint[1], replace(dialect, skip_lines=dialect.skip_lines + 1)

    def rows_under(candidate: CsvDialect) -> Rows:
        reader, rows, before = python_reader(lines, candidate, strict=False), [], 0
        for row in itertools.islice(reader, _ROWS_EXAMINED):
            if any(cell.strip() for cell in row):
                rows.append((candidate.skip_lines + before, row))
            before = reader.line_num
        return rows[:-1] if len(rows) > 1 and len(head) >= _HEAD_CHARACTERS else rows  # The last may be cut.

    if not delimiter:
        delimiter = _choose_delimiter(
            {each: rows_under(replace(dialect, delimiter=each)) for each in _DELIMITERS}, name
        )
    if not (rows := rows_under(dialect := replace(dialect, delimiter=delimiter))):
        return dialect
    if delimiter != " " and (later := rows[0][1][1:]) and all(cell.startswith(" ") for cell in later):
        rows = rows_under(dialect := replace(dialect, spaced=True))
    before, first = rows[0]
    if options.get("header") != "false":
        _check_header(source, rows, delimiter, findings)
    elif len(first) == 1 and delimiter.encode() not in b"".join(lines[: before - dialect.skip_lines]):
        before = dialect.skip_lines  # In one column, blank lines above the first value may be rows too.
    return replace(dialect, skip_lines=before, header=options.get("header") != "false", width=len(first))


def _check_header(source: OpenFile, rows: Rows, delimiter: str, findings: Findings) -> None:
    name, options, (before, first) = source.file.name, source.reading.csv_options, rows[0]
    if "skip_rows" not in options:
        _refuse_title(rows, name)
    verdict = FirstRow.NAMES if "header" in options else judge_first_row([row for _, row in rows])
    doubt = (
        f"first row, {delimiter.join(first)!r:.60}, looks like data and not column names. "
        "Pass --csv-option header=false, or header=true if it is a header."
    )
    if verdict is FirstRow.DATA:
        raise BadInput(f"{name}: the {doubt}")
    named = [cell for cell in first if cell]
    if len(set(named)) < len(named):
        raise BadInput(
            f"{name}: two columns are named {Counter(named).most_common(1)[0][0]!r}. Rename one, or number the "
            f"columns with --csv-option skip_rows={before + 1} --csv-option header=false. If that row is data, "
            "pass only --csv-option header=false."
        )
    if verdict is FirstRow.DOUBTFUL:
        findings.doubt(source.file, f"The {doubt}", "take it for the header")
    elif "skip_rows" not in options and (number := likelier_header([row for _, row in rows])):
        message = (  # A title that is as wide as the rows may also be a real header.
            f"Line {before + 1} may be a title above the header. Pass --csv-option skip_rows={rows[number][0]} if "
            "it is, or skip_rows=0 if it is the header."
        )
        findings.doubt(source.file, message, "take it for the header")


def _usual_width(rows: Rows) -> tuple[int, float]:
    width, count = Counter(len(row) for _, row in rows).most_common(1)[0] if rows else (0, 0)
    return width, count / max(1, len(rows))


def _choose_delimiter(candidates: Mapping[str, Rows], name: str) -> str:
    scores = {}
    for delimiter, rows in candidates.items():
        width, share = _usual_width(rows)
        heads_it = bool(rows) and len(rows[0][1]) == width
        if width > 1 and (heads_it or share > 0.5):
            # Quotation marks left inside cells show that the cut fell within quoted ones.
            clean = not any('"' in cell for _, row in rows[:2] for cell in row)
            scores[delimiter] = (heads_it, share, clean)
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if "\t" in best or (not best and ".tsv" in name.lower()):
        return "\t"
    if len(best) > 1:
        raise BadInput(
            f"{name}: both {best[0]!r} and {best[1]!r} could separate its columns. "
            f"Pass --csv-option 'delimiter={best[0]}' or 'delimiter={best[1]}'."
        )
    if best:
        return best[0]
    return next((each for each, rows in candidates.items() if rows and len(rows[0][1]) > 1), ",")


def _refuse_title(rows: Rows, name: str) -> None:
    width = _usual_width(rows[1:] or rows)[0]

    def is_title(row: list[str]) -> bool:
        return width > 1 and (len(row) < width or (bool(row[0]) and not any(row[1:])))

    header = next(((before, row) for before, row in rows if not is_title(row)), None)
    # A short header above longer rows is a ragged file, which is reported line by line.
    if header and header != rows[0] and (len(rows) > 2 or not any(rows[0][1][1:])):
        is_one_cell = len(rows[0][1]) == 1
        otherwise = "delimiter=tab if the file has one column" if is_one_cell else "skip_rows=0 if it is the header"
        raise BadInput(
            f"{name}: line {rows[0][0] + 1}, {rows[0][1][0]!r:.60}, looks like a title above the header, since later "
            f"rows have {width} cells. Pass --csv-option skip_rows={header[0]}, or {otherwise}."
        )
