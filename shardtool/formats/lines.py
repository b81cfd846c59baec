"""Text with a sample on each line.

A part holds the lines that follow the newlines in one stretch of the file, so a worker can find it by itself.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.runs import running_totals
from shardtool.formats import ranges
from shardtool.formats.base import Damaged, DataFile, Description, Findings
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables import reading

# In these the byte 10 is always a newline, and no line depends on those before it.
_SPLITTABLE = re.compile(r"utf-8(-sig)?|ascii|iso8859-\d+|cp(125\d|437|850|866|932|949|950)|koi8-.|gbk|big5|shift_jis")
_MARKING = "shardtool-mark-undecodable"
codecs.register_error(_MARKING, lambda error: ("\udc80", error.end))
_SCHEMA = pa.schema([("text", pa.string())])
_FIRST_SEARCH_BYTES = 2**16
_RETURNS = (
    "It holds {:,} carriage returns with no newline after them. If they end its lines, turn them into newlines with "
    "`tr '\\r' '\\n'`."
)
_ZERO = (
    "Line {} holds a zero byte, so the file may be damaged or not text. For UTF-16, pass --csv-option "
    "encoding=utf-16-le."
)


def _is_splittable(encoding: str) -> bool:
    """Whether decoding may begin after any newline byte."""
    return bool(_SPLITTABLE.fullmatch(codecs.lookup(encoding).name))


def _cut(block: bytes) -> tuple[pa.Array, list[int]]:
    """The lines without their endings, and the places of those that could not be decoded."""
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n")
    codes = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(codes == ord("\n"))
    if not block.endswith(b"\n"):
        ends = np.append(ends, len(block))
    undecodable = []
    if b"\xed" in block:  # a surrogate is this byte and then one of 0xA0 or more
        leads = np.flatnonzero(codes == 0xED)
        undecodable = np.unique(np.searchsorted(ends, leads[codes[leads + 1] >= 0xA0])).tolist()
    offsets = running_totals(np.diff(ends, prepend=-1) - 1).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(block.replace(b"\n", b""))]
    return pa.Array.from_buffers(pa.string(), len(ends), buffers), undecodable


def _encoding(source: OpenFile) -> str:
    if given := source.reading.csv_options.get("encoding"):
        return given
    return json.detect_encoding(source.stream().read(4) if source.file.compression else source.read(0, 4))


def _line_start(source: OpenFile, part: int) -> int:
    at, size, length = part * ranges.PART_BYTES, source.size(), _FIRST_SEARCH_BYTES
    if not at:
        return 0
    while at < size:
        if (found := source.read(at, at + length).find(b"\n")) >= 0:
            return at + found + 1
        at, length = at + length, min(2 * length, ranges.READ_BYTES)
    return size


def _pieces(source: OpenFile, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    if source.file.hash:
        source.packed()  # This checks the hash, and the ranges then come from the checked copy.
    if source.file.compression:
        stream = source.stream()
        yield from iter(lambda: stream.read(ranges.READ_BYTES), b"")
        return
    size = source.size()
    for piece in ranges.read_ranges(source, ranges.intervals(start, size if stop is None else stop, ranges.READ_BYTES)):
        start += len(piece)
        source.reached(start / size)
        yield piece


def _counting_parts(pieces: Iterable[bytes], counts: list[int]) -> Iterator[bytes]:
    """Passes a whole file on, and adds the number of lines in each of its parts to `counts`."""
    piece = b""
    for piece in pieces:
        is_newline = np.frombuffer(piece, np.uint8) == ord("\n")
        counts += (
            int(np.count_nonzero(is_newline[a:b])) for a, b in ranges.intervals(0, len(piece), ranges.PART_BYTES)
        )
        yield piece
    if counts:
        counts[0] += 1
        counts[-1] -= piece.endswith(b"\n")


def _texts(
    file: DataFile, pieces: Iterable[bytes], encoding: str, findings: Findings
) -> Iterator[tuple[int, pa.Array]]:
    """Runs of good lines, each with the number of its first."""
    line = file.first_row + 1
    advice = "name its encoding, as in --csv-option encoding=cp1252"
    # Bytes that cannot be decoded become lone surrogates, which no valid text holds. That tells which lines are bad.
    # Python's own handler is much faster than ours, but it cannot mark a byte below 128.
    decoded = codecs.iterdecode(pieces, encoding, "surrogateescape" if _is_splittable(encoding) else _MARKING)
    blocks = ranges.whole_lines((text.encode(errors="surrogatepass") for text in decoded), lambda: line)
    try:
        for lines, undecodable in map(_cut, blocks):
            start = 0
            for stop in [*undecodable, len(lines)]:
                for first, last in ranges.intervals(start, stop, ranges.MOST_ROWS):
                    yield line + first, lines[first:last]
                if stop < len(lines):
                    reason = f"it is not valid {encoding} ({advice})"
                    findings.bad_sample(file, f"line {line + stop}", reason, line + stop - 1)
                start = stop + 1
            line += len(lines)
    except UnicodeError as error:  # such as UTF-16 without the mark that tells its byte order
        raise Damaged(f"it is not {encoding} ({error}); {advice}") from None


def _batch(file: DataFile, text: pa.Array) -> pa.RecordBatch:
    return reading.with_constants(file, arrays.record_batch({"text": text}))


def _noting_oddities(file: DataFile, texts: Iterable[tuple[int, pa.Array]], findings: Findings) -> Iterator[pa.Array]:
    rows, returns, zero_line = 0, 0, 0
    for line, text in texts:
        codes = np.frombuffer(arrays.value_bytes(text), np.uint8)
        if not zero_line and not codes.min(initial=1):
            zero_line = line + next(place for place, each in enumerate(text.to_pylist()) if "\0" in each)
        returns += int(np.count_nonzero(codes == ord("\r")))
        rows += len(text)
        yield text
    if zero_line:
        findings.doubt(file, _ZERO.format(zero_line), "keep it in the line's text", "oddity")
    if returns > rows:
        findings.doubt(file, _RETURNS.format(returns), "keep them in the text")
    elif returns:
        findings.note(file, _RETURNS.format(returns), "reshard keeps them in the text.")


def describe(source: OpenFile, findings: Findings) -> Description:
    file, encoding = source.file, _encoding(source)
    counts: list[int] = []
    pieces = _pieces(source)
    if _is_splittable(encoding) and not file.compression:
        pieces = _counting_parts(pieces, counts)
    texts = _noting_oddities(file, _texts(file, pieces, encoding, findings), findings)
    schema = reading.schema_with_constants(file, _SCHEMA)
    description = reading.measure(file, schema, (_batch(file, text) for text in texts), findings)
    if sum(counts) == description.rows:  # otherwise some lines are bad, and the parts would be numbered wrongly
        description.row_groups = [(count, ranges.PART_BYTES) for count in counts]
    return description


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    file, encoding = source.file, _encoding(source)
    if file.row_groups is None:
        pieces = _pieces(source)
    else:
        pieces = _pieces(source, _line_start(source, file.row_groups.start), _line_start(source, file.row_groups.stop))
        if file.row_groups.start and codecs.lookup(encoding).name == "utf-8-sig":
            encoding = "utf-8"  # Only the start of the file has a byte order mark. Anywhere else it is text.
    texts = _texts(file, pieces, encoding, findings)
    return reading.with_small_ones_joined(_batch(file, text) for _, text in texts)
