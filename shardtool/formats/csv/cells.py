"""Parsing CSV records into columns of text with pyarrow, and setting aside the rows that are not samples."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardtool.core import arrays
from shardtool.core.runs import Indices
from shardtool.formats.csv import records as csv_records
from shardtool.formats.csv.dialect import Dialect
from shardtool.formats.csv.header import repeats_header
from shardtool.formats.csv.records import Flags, Records
from shardtool.formats.csv.text import BrokenCsv

# Only what `str.strip` removes. In UTF-8, each of these begins with a byte up to 0x20, 0xC2, or 0xE1 to 0xE3.
_BLANK = r"^[\t-\r\x1c-\x20\x85\p{Z}]*$"
_MAY_BEGIN_BLANK = np.isin(np.arange(256), [*range(0x21), 0xC2, 0xE1, 0xE2, 0xE3])

# pyarrow takes only an ASCII delimiter, and can miss a quotation mark that follows a zero byte. Both are replaced for
# the parse. The bytes 0xFE and 0xFF never occur in UTF-8, so nothing else is changed on the way back.
_STAND_IN_DELIMITER = b"\x1f"
_STAND_IN_ZERO = b"\xfe"
_DISPLACED = b"\xff"


@dataclass
class Rows:
    """What a chunk of records holds."""

    records: Records
    columns: list[pa.Array]
    are_blank: Flags  # for the blank lines and the parsed rows, in order
    ragged: list[tuple[int, int]]  # the line of each, and its number of cells
    empty: int  # rows of blank cells, apart from blank lines
    repeated_headers: int = 0


def split(blocks: Iterable[bytes], dialect: Dialect) -> Iterator[Records]:
    """The records from the header on, in the form that pyarrow parses."""
    syntax = dialect.syntax
    if syntax.backslashes:
        blocks = map(syntax.without_backslashes, blocks)
    if not syntax.delimiter.isascii():
        wide = syntax.delimiter.encode()
        blocks = (block.replace(_STAND_IN_DELIMITER, _DISPLACED).replace(wide, _STAND_IN_DELIMITER) for block in blocks)
        syntax = dataclasses.replace(syntax, delimiter=_STAND_IN_DELIMITER.decode())
    blocks = (block.replace(b"\0", _STAND_IN_ZERO) if b"\0" in block else block for block in blocks)
    syntax = dataclasses.replace(syntax, backslashes=False)
    return csv_records.split(blocks, syntax, dialect.skip_lines, len(dialect.names))


def read(blocks: Iterable[bytes], dialect: Dialect) -> Iterator[Rows]:
    for number, records in enumerate(split(blocks, dialect)):
        rows = _parse(records.without_first() if number == 0 and dialect.has_header else records, dialect)
        if len(dialect.names) > 1:
            rows.empty += _drop(rows, _empty_rows(rows.columns))
            rows.repeated_headers = _drop(rows, _repeated_headers(rows.columns, dialect))
        yield rows


def _parse(records: Records, dialect: Dialect) -> Rows:
    width, are_blank = len(dialect.names), records.are_blank()
    are_ragged = np.zeros(len(records), np.bool_)
    try:
        return Rows(records, _columns(records, dialect, are_blank, are_ragged), are_blank, [], 0)
    except pa.ArrowInvalid:
        counts = records.count_cells()  # Counting takes time, so it waits until pyarrow has met a ragged row.
    are_ragged = (counts != width) & ~are_blank
    ragged = [
        (int(records.lines[number]), int(counts[number]))
        for number in np.flatnonzero(are_ragged).tolist()
        if width < 2 or not _is_empty(records[number], records, dialect)
    ]
    columns = _columns(records, dialect, are_blank, are_ragged)
    return Rows(records, columns, are_blank[~are_ragged], ragged, int(are_ragged.sum()) - len(ragged))


def _is_empty(record: bytes, records: Records, dialect: Dialect) -> bool:
    for stand_in, original in _stand_ins(records, dialect):
        record = record.replace(stand_in, original)
    syntax = dataclasses.replace(dialect.syntax, backslashes=False)
    # A zero byte is no blank, and Python 3.10 would refuse to parse it.
    return b"\0" not in record and not "".join(next(syntax.reader([record.decode()]))).strip()


def _stand_ins(records: Records, dialect: Dialect) -> list[tuple[bytes, bytes]]:
    pairs = [(_STAND_IN_ZERO, b"\0")] if _STAND_IN_ZERO in records.data else []
    if not dialect.syntax.delimiter.isascii():
        pairs += [(_STAND_IN_DELIMITER, dialect.syntax.delimiter.encode()), (_DISPLACED, _STAND_IN_DELIMITER)]
    return pairs


def _columns(records: Records, dialect: Dialect, are_blank: Flags, are_ragged: Flags) -> list[pa.Array]:
    names = [str(number) for number in range(len(dialect.names))]
    count = int(np.count_nonzero(~are_blank & ~are_ragged))
    if not count:
        return [pa.nulls(0, pa.string())] * len(names)
    if not names:
        raise pa.ArrowInvalid("a table without columns has no rows")
    text, syntax = _text_to_parse(records, are_ragged), records.syntax
    table = pyarrow.csv.read_csv(
        pa.BufferReader(text),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=text.size + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=syntax.delimiter, quote_char=syntax.quote != "none" and syntax.quote, newlines_in_values=True
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    if len(table) != count:
        raise BrokenCsv(f"pyarrow finds {len(table):,} rows in the {count:,} records from line {records.lines[0]} on")
    columns = [column.chunk(0) for column in table.combine_chunks().columns]
    for stand_in, original in _stand_ins(records, dialect):
        columns = [pc.replace_substring(cells, stand_in, original) for cells in columns]
    return columns


def _text_to_parse(records: Records, are_ragged: Flags) -> pa.Buffer:
    # The line break before the first record stays, or else pyarrow would drop a byte order mark that begins a cell.
    span = slice(records.starts[0] - 1, records.starts[-1])
    text = records.text[span]
    if are_ragged.any() or records.syntax.spaced:
        wanted = _outside(records.starts[:-1][are_ragged], records.starts[1:][are_ragged], len(records.data))
        if records.syntax.spaced:
            wanted &= _outside(*records.padding(), len(records.data))
        text = text[wanted[span]]
    # pyarrow may free its input on another thread. If Python owned it, that could abort a process that is exiting.
    buffer = pa.allocate_buffer(len(text))
    np.frombuffer(buffer, np.uint8)[:] = text
    return buffer


def _outside(starts: Indices, stops: Indices, size: int) -> Flags:
    lengths = np.diff(np.column_stack([starts, stops]).ravel(), prepend=0, append=size)
    return np.repeat((np.arange(len(lengths)) & 1) == 0, lengths)


def _empty_rows(columns: list[pa.Array]) -> Indices:
    offsets = arrays.value_offsets(columns[0])
    may_be_blank = np.diff(offsets) == 0
    if len(text := np.frombuffer(arrays.value_bytes(columns[0]), np.uint8)):
        may_be_blank |= _MAY_BEGIN_BLANK[text.take(offsets[:-1] - offsets[0], mode="clip")]
    found = np.flatnonzero(may_be_blank)
    for cells in reversed(columns):
        if len(found):
            found = found[arrays.to_numpy(pc.match_substring_regex(cells.take(arrays.from_numpy(found)), _BLANK))]
    return found


def _repeated_headers(columns: list[pa.Array], dialect: Dialect) -> Indices:
    if not dialect.has_header or not any(dialect.names[1:]):
        return np.empty(0, np.int64)
    named = next(number for number, name in enumerate(dialect.names) if number and name)
    name = arrays.from_bytes([dialect.names[named].encode()]).cast(pa.string())[0]
    found = np.flatnonzero(arrays.to_numpy(pc.equal(columns[named], name)))
    if not len(found):
        return found
    rows = zip(*(cells.take(arrays.from_numpy(found)).to_pylist() for cells in columns), strict=True)
    return np.compress([repeats_header(row, dialect.names) for row in rows], found)


def _drop(rows: Rows, unwanted: Indices) -> int:
    if len(unwanted):
        wanted = np.ones(len(rows.columns[0]), np.bool_)
        wanted[unwanted] = False
        mask = arrays.from_numpy(wanted)
        rows.columns = [cells.filter(mask) for cells in rows.columns]
    return len(unwanted)
