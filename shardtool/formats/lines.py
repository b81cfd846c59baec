"""Text with a sample on each line.

A part holds the lines that follow the newlines in one stretch of the file, so a worker can find it by itself.
"""

import codecs
import json
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from shardtool.core import arrays, limits
from shardtool.core.errors import Unreadable
from shardtool.formats.base import DataFile, Description, Findings
from shardtool.formats.opening import OpenFile
from shardtool.formats.parsing import ranges
from shardtool.formats.parsing.text_lines import LongLine, first_holding, is_splittable, lines_of
from shardtool.formats.tables import reading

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
    if source.file.compression:
        stream = source.stream()
        while piece := stream.read(ranges.READ_BYTES):
            source.streamed()
            yield piece
        return
    size = source.size()
    for piece in ranges.read_ranges(source, ranges.steps(start, size if stop is None else stop, ranges.READ_BYTES)):
        start += len(piece)
        source.reached(start / size)
        yield piece


def _counting_parts(pieces: Iterable[bytes], counts: list[int]) -> Iterator[bytes]:
    """Passes a whole file on, and adds the number of lines in each of its parts to `counts`."""
    piece = b""
    for piece in pieces:
        is_newline = np.frombuffer(piece, np.uint8) == ord("\n")
        counts += (int(np.count_nonzero(is_newline[a:b])) for a, b in ranges.steps(0, len(piece), ranges.PART_BYTES))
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
    try:
        for lines in lines_of(pieces, encoding):
            start = 0
            for stop in [*lines.undecodable, len(lines.text)]:
                for first, last in ranges.steps(start, stop, ranges.MOST_ROWS):
                    yield line + first, lines.text[first:last]
                if stop < len(lines.text):
                    findings.bad_sample(file, f"line {line + stop}", f"it is not valid {encoding} ({advice})")
                start = stop + 1
            line += len(lines.text)
    except LongLine:
        raise Unreadable(file.name, f"line {line} is over the limit of {limits.TEXT_RECORD_BYTES:,} bytes") from None
    except UnicodeError as error:  # such as UTF-16 without the mark that tells its byte order
        raise Unreadable(file.name, f"it is not {encoding} ({error}); {advice}") from None


def _batch(file: DataFile, text: pa.Array) -> pa.RecordBatch:
    return reading.with_constants(file, arrays.record_batch({"text": text}))


def _noting_oddities(file: DataFile, texts: Iterable[tuple[int, pa.Array]], findings: Findings) -> Iterator[pa.Array]:
    rows, returns, zero_line = 0, 0, 0
    for line, text in texts:
        if not zero_line and (place := first_holding(text, b"\0")) is not None:
            zero_line = line + place
        returns += int(np.count_nonzero(np.frombuffer(arrays.value_bytes(text), np.uint8) == ord("\r")))
        rows += len(text)
        yield text
    if zero_line:
        findings.doubt(file, _ZERO.format(zero_line), "keep it in the line's text", "oddity")
    if returns > rows:
        findings.doubt(file, _RETURNS.format(returns), "keep them in the text")
    elif returns:
        findings.note(file, _RETURNS.format(returns), "reshard keeps them in the text.")


def describe(source: OpenFile, findings: Findings) -> Description:
    ranges.fetch_if_checked(source)
    file, encoding = source.file, _encoding(source)
    counts: list[int] = []
    pieces = _pieces(source)
    if is_splittable(encoding) and not file.compression:
        pieces = _counting_parts(pieces, counts)
    texts = _noting_oddities(file, _texts(file, pieces, encoding, findings), findings)
    schema = reading.schema_with_constants(file, _SCHEMA)
    description = reading.measure(file, schema, (_batch(file, text) for text in texts), findings)
    if sum(counts) == description.rows:  # otherwise some lines are bad, and the parts would be numbered wrongly
        description.row_groups = [(count, ranges.PART_BYTES) for count in counts]
    return description


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    ranges.fetch_if_checked(source)
    file, encoding = source.file, _encoding(source)
    if file.row_groups is None:
        pieces = _pieces(source)
    else:
        pieces = _pieces(source, _line_start(source, file.row_groups.start), _line_start(source, file.row_groups.stop))
        if file.row_groups.start and codecs.lookup(encoding).name == "utf-8-sig":
            encoding = "utf-8"  # Only the start of the file has a byte order mark. Anywhere else it is text.
    texts = _texts(file, pieces, encoding, findings)
    return reading.with_small_ones_joined(_batch(file, text) for _, text in texts)
