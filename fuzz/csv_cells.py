"""The CSV parser gives the rows, line numbers and refusals that Python's strict `csv` reader gives."""

import csv
import io
import itertools
import re

from shardtool.core.errors import BadInput, Unreadable
from shardtool.documents.dataset import CsvDialect
from shardtool.formats.base import DataFile, Findings, ReadSettings
from shardtool.formats.csv.cells import CsvFile
from shardtool.formats.opening import OpenFile
from shardtool.storage import Entry, Storage

NAMES = ["a", "b", "a b"]
_READING = ReadSettings(Storage(None))

# The first two bytes of an input choose one of these, and the rest is the file.
DIALECTS = [
    CsvDialect(
        encoding="utf-8",
        delimiter=delimiter,
        quote=quote,
        backslashes=backslashes,
        spaced=spaced,
        skip_lines=skip_lines,
        header=header,
        width=width,
        blank_rows=width == 1 and delimiter == ",",
    )
    for delimiter, quote, backslashes, spaced, (skip_lines, header), width in itertools.product(
        ",\t§",
        ['"', "'", ""],
        [False, True],
        [False, True],
        [(0, True), (0, False), (2, True)],
        [2, 3, 1],
    )
    if width > 1 or not spaced
]


def seeds():
    text = 'a,b\n1,"é, ""x""\ny"\n\n , \n2, "z"\n\ufeff"a",b\nshort\n3,5" \\"\0\\\\\n4,"never closed\n'
    for number in range(0, len(DIALECTS), 23):
        written = text.replace(",", DIALECTS[number].delimiter).replace("\n", ["\n", "\r\n", "\r"][number % 3])
        yield number.to_bytes(2, "little") + written.encode()


def expected(text, dialect):
    """The rows, the ragged ones' lines and widths, and the counts of empty rows and headers. Or the broken line."""
    lines = io.StringIO(text, newline="").readlines()[dialect.skip_lines :]
    if dialect.backslashes:
        lines = [
            re.sub(r"""\\(["'\\])""", lambda m: m[1] * (2 if m[1] == dialect.quote else 1), each) for each in lines
        ]
    quoting = {"quotechar": dialect.quote} if dialect.quote else {"quoting": csv.QUOTE_NONE}
    reader = csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=True, **quoting)
    rows, ragged, empty, headers, line = [], [], 0, 0, dialect.skip_lines + 1
    names, is_wide = None, dialect.width > 1
    try:
        for number, row in enumerate(reader):
            if number == 0 and dialect.header:
                names = row
            elif not row and dialect.blank_rows:
                rows.append((None,))
            elif not row or (is_wide and not "".join(row).strip()):
                empty += 1
            elif is_wide and [row[0].lstrip("\ufeff").strip('"'), *row[1:]] == names:
                headers += 1
            elif len(row) == dialect.width:
                rows.append(tuple(row))
            else:
                ragged.append((line, len(row)))
            line = dialect.skip_lines + reader.line_num + 1
    except csv.Error:
        return line
    return rows, ragged, empty, headers


def parsed(content, dialect):
    rows, findings = [], Findings(tolerant=True)
    source = OpenFile(DataFile(Entry("x.csv", len(content)), "csv"), _READING, copy=io.BytesIO(content))
    try:
        for columns in CsvFile(source, dialect, findings).batches():
            rows += zip(*(cells.to_pylist() for cells in columns), strict=True)
    except Unreadable as error:
        return int(re.search(r"quoting of line (\d+)", str(error))[1])
    ragged = [(int(each.place.split()[1]), int(each.reason.split()[2])) for each in findings.skipped]
    return rows, ragged, findings.ignored.get("empty rows", 0), findings.ignored.get("repeated header rows", 0)


def check(data):
    dialect, content = DIALECTS[int.from_bytes(data[:2], "little") % len(DIALECTS)], data[2:]
    if dialect.header:  # A dialect's width is that of its header.
        header = dialect.delimiter.join(NAMES[: dialect.width])
        content = b"title\n" * dialect.skip_lines + f"{header}\n".encode() + content
    is_text = content.decode(errors="ignore").encode() == content
    try:
        found = parsed(content, dialect)
    except BadInput as error:
        assert not is_text and "is not valid utf-8" in str(error)
        return
    if not is_text:
        assert isinstance(found, int)  # Broken quoting stopped it before the bad bytes.
        return
    # Python 3.10 refuses zero bytes, so it is given a character that means nothing to either parser.
    unused = next(chr(code) for code in itertools.count(0xE000) if chr(code).encode() not in content)
    wanted = expected(content.decode("utf-8-sig").replace("\0", unused), dialect)
    if not isinstance(wanted, int):
        wanted[0][:] = [tuple(cell and cell.replace(unused, "\0") for cell in row) for row in wanted[0]]
    assert found == wanted, (content, dialect)
