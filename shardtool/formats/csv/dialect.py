"""Working out how a CSV file is laid out, and refusing to guess where two readings fit."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shardtool.core import limits
from shardtool.core.errors import BadInput
from shardtool.formats.csv.header import FirstRow, judge_first_row, likelier_header

_DELIMITERS = ",\t;|"
_ROWS_EXAMINED = 200


@dataclass(frozen=True)
class Syntax:
    """How lines become cells."""

    delimiter: str
    quote: str
    backslashes: bool  # before a quotation mark within a cell, as Spark writes
    spaced: bool = False  # a space follows each delimiter

    def without_backslashes(self, lines: bytes) -> bytes:
        """Double each escaped quotation mark. A parser's own escaping would also eat the backslashes of C:\\data."""
        if b"\\" not in lines:
            return lines
        lines = lines.replace(b"\\\\", b"\xff")  # This byte never occurs in UTF-8.
        for mark in (b'"', b"'"):
            lines = lines.replace(b"\\" + mark, mark + mark if mark == self.quote.encode() else mark)
        return lines.replace(b"\xff", b"\\")

    def reader(self, lines: Iterable[str]) -> Any:
        """Python's lenient parser, for the few rows that are looked at one by one."""
        csv.field_size_limit(max(csv.field_size_limit(), limits.TEXT_RECORD_BYTES))
        if self.backslashes:
            lines = (self.without_backslashes(line.encode()).decode() for line in lines)
        quoting: dict[str, Any] = {"quoting": csv.QUOTE_NONE} if self.quote == "none" else {"quotechar": self.quote}
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.spaced, **quoting)


@dataclass(frozen=True)
class Dialect:
    syntax: Syntax
    skip_lines: int
    has_header: bool
    names: list[str]  # empty where the header has no name
    header_doubt: str = ""  # if the header may not be one


def detect(head: str, is_whole: bool, name: str, options: Mapping[str, str]) -> Dialect:
    lines = io.StringIO(head, newline="").readlines()
    skip, delimiter = int(options.get("skip_rows", 0)), options.get("delimiter")
    if hint := re.fullmatch(r'"?sep=(.)"?\s*', "".join(lines[skip : skip + 1])):  # Excel's own hint
        skip, delimiter = skip + 1, delimiter or hint[1]

    def syntax_of(candidate: str, spaced: bool = False) -> Syntax:
        return Syntax(candidate, options.get("quote", '"'), "escape" in options, spaced)

    def rows_under(syntax: Syntax) -> list[tuple[int, list[str]]]:
        """Rows that are not empty, each with the number of lines before it."""
        reader = syntax.reader(itertools.islice(lines, skip, None))
        rows, before = [], skip
        for row in itertools.islice(reader, _ROWS_EXAMINED):
            if any(cell.strip() for cell in row):
                rows.append((before, row))
            before = skip + reader.line_num
        return rows[:-1] if len(rows) > 1 and not is_whole else rows

    delimiter = delimiter or _choose_delimiter({each: rows_under(syntax_of(each)) for each in _DELIMITERS}, name)
    rows = rows_under(syntax := syntax_of(delimiter))
    if not rows:
        return Dialect(syntax, skip, False, [])
    if delimiter != " " and (later := rows[0][1][1:]) and all(cell.startswith(" ") for cell in later):
        rows = rows_under(syntax := syntax_of(delimiter, spaced=True))
    before, first = rows[0]
    if options.get("header") == "false":
        # In one column, blank lines above the first value are rows too.
        starts_with_nulls = len(first) == 1 and delimiter not in "".join(lines[skip:before])
        return Dialect(syntax, skip if starts_with_nulls else before, False, [""] * len(first))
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
        return Dialect(syntax, before, True, first, f"The {doubt}")
    return Dialect(syntax, before, True, first, "" if "skip_rows" in options else _title_doubt(rows))


def _title_doubt(rows: list[tuple[int, list[str]]]) -> str:
    """A title that is as wide as the rows may also be a real header."""
    if not (number := likelier_header([row for _, row in rows])):
        return ""
    return (
        f"Line {rows[0][0] + 1} may be a title above the header. Pass --csv-option skip_rows={rows[number][0]} if "
        "it is, or skip_rows=0 if it is the header."
    )


def _usual_width(rows: list[tuple[int, list[str]]]) -> tuple[int, float]:
    width, count = Counter(len(row) for _, row in rows).most_common(1)[0] if rows else (0, 0)
    return width, count / max(1, len(rows))


def _choose_delimiter(candidates: Mapping[str, list[tuple[int, list[str]]]], name: str) -> str:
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


def _refuse_title(rows: list[tuple[int, list[str]]], name: str) -> None:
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
