"""Splitting JSON text into records, each one line of UTF-8, without re-encoding any value."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

from shardtool.core import limits
from shardtool.core.samples import parse_json
from shardtool.formats.base import BATCH_BYTES, Damaged
from shardtool.formats.ranges import too_long, whole_lines

# Records, and the line on which each begins
Chunk = tuple[list[bytes], Sequence[int]]

_SPACE = re.compile(r"[ \t\r\n]*")
_LINE_BREAK = re.compile(rb"[\r\n][ \t\r\n]*")
# An array of records or an indented record, but not a broken first line of JSON Lines
_SPREAD_OVER_LINES = re.compile(rb"\s*(\[[ \t]*([{\]\r\n]|$)|\{[ \t]*[\r\n](?!\s*\{))")
_TOO_DEEP = f"is nested deeper than the limit of {limits.JSON_DEPTH} levels"


def parse_record(record: bytes) -> dict[str, Any]:
    """Raises ValueError, saying why, unless `record` is one JSON object."""
    try:
        value = parse_json(record)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and "\r" in error.doc[: error.pos]:
            raise ValueError("its records are separated by CR alone (save the file with LF or CRLF)") from None
        near = error.doc[max(0, error.pos - 10) : error.pos + 15]
        raise ValueError(f"it is not valid JSON ({error.msg} at character {error.pos + 1}, near {near!a})") from None
    except RecursionError:
        raise ValueError(f"it {_TOO_DEEP}") from None
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 (save the file as UTF-8)") from None
    if not isinstance(value, dict):
        raise ValueError(f"it holds {record[:30].decode(errors='replace')}, but a sample must be a JSON object")
    has_brackets = len(record) > 2 * limits.JSON_DEPTH and record.count(b"[") + record.count(b"{") > limits.JSON_DEPTH
    if has_brackets and _is_too_deep(value):
        raise ValueError(f"it {_TOO_DEEP}")
    return value


def _is_too_deep(record: dict[str, Any]) -> bool:
    level: list[Any] = [record]
    for _ in range(limits.JSON_DEPTH):
        items = itertools.chain.from_iterable(each.values() if type(each) is dict else each for each in level)
        if not (level := [item for item in items if type(item) in (dict, list)]):
            return False
    return True


class RecordFinder:
    """Reads JSON Lines, a JSON array of records, or indented records one after another."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._pieces = self._utf8_pieces(stream)
        self.verbatim = True  # so far, the file is exactly the records with a newline after each
        self.is_array = False

    def __iter__(self) -> Iterator[Chunk]:
        first = next(self._pieces, b"")
        return self._values(first) if _SPREAD_OVER_LINES.match(first) else self._lines(first)

    def _utf8_pieces(self, stream: IO[bytes]) -> Iterator[bytes]:
        first = stream.read(BATCH_BYTES)
        encoding = json.detect_encoding(first)
        self.verbatim &= encoding == "utf-8"
        pieces = itertools.chain([first], iter(lambda: stream.read(BATCH_BYTES), b""))
        # UTF-8 is checked record by record, so that a bad byte costs only its own line.
        if encoding.startswith("utf-8"):
            yield next(pieces).removeprefix(codecs.BOM_UTF8)
            yield from pieces
        else:
            yield from map(str.encode, codecs.iterdecode(pieces, encoding))

    def _lines(self, first: bytes) -> Iterator[Chunk]:
        number = 1
        blocks = whole_lines(itertools.chain([first], self._pieces), lambda: number)
        for block in blocks:
            lines = block.split(b"\n")
            if not lines[-1]:
                lines.pop()
            yield self._cleaned(block, lines, range(number, number + len(lines)))
            number += len(lines)

    def _cleaned(self, text: bytes, lines: list[bytes], numbers: range) -> Chunk:
        if b"\r" not in text and text[:1] == b"{" and text.count(b"\n{") == len(lines) - 1:
            return lines, numbers
        # Files joined by `cat` have a byte order mark at each seam.
        kept = {n: line.rstrip(b"\r").removeprefix(codecs.BOM_UTF8) for n, line in zip(numbers, lines, strict=True)}
        kept = {n: line for n, line in kept.items() if line.strip()}
        self.verbatim &= list(kept.values()) == lines
        return list(kept.values()), list(kept)

    def _values(self, first: bytes) -> Iterator[Chunk]:
        self.verbatim = False
        text = _TextWindow(first, self._pieces)
        records: list[bytes] = []
        numbers: list[int] = []
        size = 0
        self.is_array = in_array = text.skip("[")
        closed = in_array and text.skip("]")
        while not closed and text.peek():
            numbers.append(text.line)
            records.append(_LINE_BREAK.sub(b"", text.value()))
            if len(records[-1]) > limits.TEXT_RECORD_BYTES:
                raise too_long(numbers[-1])
            size += len(records[-1])
            if size > BATCH_BYTES:
                yield records, numbers
                records, numbers, size = [], [], 0
            if in_array and not text.skip(","):
                closed = text.skip("]")
                break
        if text.peek():
            raise Damaged(f"line {text.line:,} has {text.peek()!r} where the array should go on or the file end")
        if in_array and not closed:
            raise Damaged("it is cut short inside its array")
        yield records, numbers


class _TextWindow:
    """Steps through JSON values with the standard decoder, holding little more than the current one."""

    def __init__(self, first: bytes, rest: Iterator[bytes]) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._scan = json.JSONDecoder().raw_decode
        self._rest = rest
        self._text = self._decoder.decode(first)
        self._at = 0
        self.line = 1

    def _grow(self) -> bool:
        """Double what is held, so that a long value is not parsed over and over."""
        pieces = [self._text[self._at :]]
        for piece in self._rest:
            pieces.append(self._decoder.decode(piece))
            if sum(map(len, pieces[1:])) >= len(pieces[0]):
                break
        if len(pieces) == 1:
            self._decoder.decode(b"", final=True)
            return False
        self._text, self._at = "".join(pieces), 0
        return True

    def _advance(self, stop: int) -> None:
        self.line += self._text.count("\n", self._at, stop)
        self._at = stop

    def peek(self) -> str:
        """The next character that is not a space. Empty at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> bytes:
        while True:
            try:
                stop = self._scan(self._text, self._at)[1]
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                may_go_on = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if may_go_on and len(self._text) - self._at > limits.TEXT_RECORD_BYTES:
                    raise too_long(self.line) from None
                if may_go_on and self._grow():
                    continue
                raise Damaged(f"line {line:,} is not valid JSON ({error.msg})") from None
            except RecursionError:
                raise Damaged(f"line {self.line:,} {_TOO_DEEP}") from None
            except ValueError as error:
                raise Damaged(f"line {self.line:,} is not valid JSON ({error!s:.60})") from None
            record = self._text[self._at : stop]
            self._advance(stop)
            return record.encode()
