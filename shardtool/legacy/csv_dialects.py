"""The dialect of a CSV file whose index or manifest, being from release 0.2.0 or earlier, stores none.

Those releases guessed at every reading. These are their guesses, frozen, for a file that they accepted.
"""

import codecs
import csv
import io
import itertools
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

from shardtool.core import limits
from shardtool.documents.dataset import CsvDialect

Rows = list[tuple[int, list[str]]]  # those that are not empty, each with the number of lines before it

_HEAD_BYTES = 2**20
_ROWS_EXAMINED = 200


def guessed(stream: Callable[[], IO[bytes]], name: str, options: Mapping[str, str], samples: int) -> CsvDialect:
    """`stream` gives the file's bytes from the start. `samples` is what the release counted in it."""
    encoding, quote = _encoding(stream, options.get("encoding")), options.get("quote", '"').replace("none", "")
    skip, delimiter = int(options.get("skip_rows", 0)), options.get("delimiter")

    def text() -> IO[str]:
        raw = stream()
        raw = raw if raw.read(3) == codecs.BOM_UTF8 else stream()
        return io.TextIOWrapper(raw, encoding, errors="replace", newline="")

    def reader(lines: Iterable[str], delimiter: str, spaced: bool = False) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), limits.TEXT_RECORD_BYTES))
        lines = (line.replace("\0", "0") for line in itertools.islice(lines, skip, None))
        if "escape" in options:
            lines = (re.sub(r"""\\(["'\\])""", lambda m: m[1] * (1 + (m[1] == quote)), line) for line in lines)
        quoting: dict[str, Any] = {"quotechar": quote} if quote else {"quoting": csv.QUOTE_NONE}
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, **quoting)

    head = text().read(_HEAD_BYTES).encode()[:_HEAD_BYTES]
    lines = io.StringIO(head.decode(errors="ignore").removeprefix("\ufeff"), newline="").readlines()
    if hint := re.fullmatch(r'"?sep=(.)"?\s*', "".join(lines[skip : skip + 1])):
        skip, delimiter = skip + 1, delimiter or hint[1]

    def rows_under(delimiter: str, spaced: bool = False) -> Rows:
        records, rows, before = reader(lines, delimiter, spaced), [], skip
        for row in itertools.islice(records, _ROWS_EXAMINED):
            if any(cell.strip() for cell in row):
                rows.append((before, row))
            before = skip + records.line_num
        return rows[:-1] if len(rows) > 1 and len(head) == _HEAD_BYTES else rows

    delimiter = delimiter or _delimiter({each: rows_under(each) for each in ",\t;|"}, name)
    later = [cell for _, row in rows_under(delimiter)[:1] for cell in row[1:]]
    spaced = delimiter != " " and bool(later) and all(cell.startswith(" ") for cell in later)
    before, first = next(iter(rows_under(delimiter, spaced)), (skip, []))
    header = options.get("header") != "false"
    if header or len(first) > 1 or delimiter in "".join(lines[skip:before]):
        skip = before
    # Release 0.1.0 skipped every blank line, and later ones only some. The count tells which.
    blank_rows = len(first) == 1 and sum(map(bool, reader(text(), delimiter))) - header != samples
    return CsvDialect(
        encoding=encoding,
        delimiter=delimiter,
        quote=quote,
        backslashes="escape" in options,
        spaced=spaced,
        skip_lines=skip,
        header=header,
        width=len(first),
        blank_rows=blank_rows,
    )


def _encoding(stream: Callable[[], IO[bytes]], option: str | None) -> str:
    """Where the option contradicts the first bytes, release 0.1.0 ignored it, and later ones refused the file."""
    found = json.detect_encoding(stream().read(4))
    given = codecs.lookup(option or found).name.removesuffix("-sig")
    if found == "utf-8-sig" and given != "utf-8":
        try:
            deque(io.TextIOWrapper(stream(), "utf-8"), maxlen=0)
        except UnicodeError:
            return given
    names_byte_order = found.endswith(("-le", "-be")) and given.endswith(("-le", "-be"))
    return given if found == "utf-8" or names_byte_order else found.removesuffix("-sig")


def _delimiter(candidates: Mapping[str, Rows], name: str) -> str:
    scores = {}
    for delimiter, rows in candidates.items():
        for width, count in Counter(len(row) for _, row in rows).most_common(1):
            heads_it, share = len(rows[0][1]) == width, count / len(rows)
            if width > 1 and (heads_it or share > 0.5):
                scores[delimiter] = heads_it, share, not any('"' in cell for _, row in rows[:2] for cell in row)
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if "\t" in best or (not best and ".tsv" in name.lower()):
        return "\t"
    return next(iter(best or [each for each, rows in candidates.items() if rows and len(rows[0][1]) > 1]), ",")
