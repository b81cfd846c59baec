"""The CSV parser gives the rows, line numbers and refusals that Python's strict `csv` reader gives."""

import csv
import io
import itertools
import re

from shardtool.formats.csv import cells as csv_cells
from shardtool.formats.csv.dialect import Dialect, Syntax
from shardtool.formats.csv.text import BrokenCsv, line_blocks

# The first two bytes of an input choose one of these, and the rest is the file.
DIALECTS = [
    Dialect(Syntax(delimiter, quote, backslashes, spaced), skip_lines, has_header, names)
    for delimiter, quote, backslashes, spaced, (skip_lines, has_header), names in itertools.product(
        ",\t§",
        ['"', "'", "none"],
        [False, True],
        [False, True],
        [(0, True), (0, False), (2, True)],
        [["a", "b"], ["a", "b", "a b"], ["a"]],
    )
    if len(names) > 1 or not spaced
]


def seeds():
    text = 'a,b\n1,"é, ""x""\ny"\n\n , \n2, "z"\n\ufeff"a",b\nshort\n3,5" \\"\0\\\\\n4,"never closed\n'
    for number in range(0, len(DIALECTS), 23):
        written = text.replace(",", DIALECTS[number].syntax.delimiter).replace("\n", ["\n", "\r\n", "\r"][number % 3])
        yield number.to_bytes(2, "little") + written.encode()


def expected(text, dialect):
    """The rows, the ragged ones' lines and widths, the counts of empty rows and headers, and the broken line."""
    syntax, names = dialect.syntax, dialect.names
    lines = io.StringIO(text, newline="").readlines()[dialect.skip_lines :]
    if syntax.backslashes:
        lines = [re.sub(r"""\\(["'\\])""", lambda m: m[1] * (2 if m[1] == syntax.quote else 1), each) for each in lines]
    quoting = {"quoting": csv.QUOTE_NONE} if syntax.quote == "none" else {"quotechar": syntax.quote}
    reader = csv.reader(lines, delimiter=syntax.delimiter, skipinitialspace=syntax.spaced, strict=True, **quoting)
    rows, ragged, empty, headers, line = [], [], 0, 0, dialect.skip_lines + 1
    try:
        for number, row in enumerate(reader):
            if number == 0 and dialect.has_header:
                pass
            elif not row or (len(names) > 1 and not "".join(row).strip()):
                empty += 1
            elif dialect.has_header and len(names) > 1 and [row[0].lstrip("\ufeff").strip('"'), *row[1:]] == names:
                headers += 1
            elif len(row) == len(names):
                rows.append(tuple(row))
            else:
                ragged.append((line, len(row)))
            line = dialect.skip_lines + reader.line_num + 1
    except csv.Error:
        return rows, ragged, empty, headers, line
    return rows, ragged, empty, headers, None


def parsed(content, dialect):
    rows, ragged, empty, headers = [], [], 0, 0
    try:
        for chunk in csv_cells.read(line_blocks(io.BytesIO(content), "utf-8"), dialect):
            rows += zip(*(cells.to_pylist() for cells in chunk.columns), strict=True)
            ragged += chunk.ragged
            empty += chunk.empty + chunk.are_blank.sum()
            headers += chunk.repeated_headers
    except BrokenCsv as error:
        return rows, ragged, empty, headers, int(re.search(r"quoting of line (\d+)", str(error))[1])
    return rows, ragged, empty, headers, None


def check(data):
    dialect, content = DIALECTS[int.from_bytes(data[:2], "little") % len(DIALECTS)], data[2:]
    try:
        found = parsed(content, dialect)
    except UnicodeDecodeError:  # the caller reports it, and names the option
        assert content.decode(errors="ignore").encode() != content
        return
    if found[-1] is not None and content.decode(errors="ignore").encode() != content:
        return  # Broken quoting stopped it before the bad bytes.
    # Python 3.10 refuses zero bytes, so it is given a character that means nothing to either parser.
    unused = next(chr(code) for code in itertools.count(0xE000) if chr(code).encode() not in content)
    rows, *rest = expected(content.decode("utf-8-sig").replace("\0", unused), dialect)
    rows = [tuple(cell.replace(unused, "\0") for cell in row) for row in rows]
    assert found == (rows, *rest), (content, dialect)
