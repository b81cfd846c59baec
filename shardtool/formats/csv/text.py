"""Turning the bytes of a CSV file into blocks of whole lines of UTF-8, which is what pyarrow parses."""

import codecs
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow as pa

from shardtool.core import arrays, limits
from shardtool.core.errors import BadInput
from shardtool.formats.base import Findings
from shardtool.formats.opening import OpenFile

_PIECE_BYTES = 2**18
_MARKED = {"utf-8-sig": "UTF-8", "utf-16": "UTF-16", "utf-32": "UTF-32"}


class BrokenCsv(Exception):
    """The file cannot be read past this point. The caller adds its name."""


def long_line() -> BrokenCsv:
    return BrokenCsv(f"a line is over the limit of {limits.TEXT_RECORD_BYTES:,} characters")


def encoding_of(source: OpenFile, findings: Findings) -> str:
    """The user's encoding, or else the one that the first bytes show."""
    start = source.stream().read(4)
    found = json.detect_encoding(start)
    given = source.reading.csv_options.get("encoding", found)
    if found.startswith(codecs.lookup(given).name):
        return found  # It is the same encoding, and also tells the byte order.
    if found in _MARKED and start[: len("".encode(found))].decode(given, "replace") not in ("", "\ufeff"):
        conflict = f"begins with the byte order mark of {_MARKED[found]}, but --csv-option encoding={given} was passed"
        if found != "utf-8-sig" or _is_utf8(source.stream()):
            raise BadInput(
                f"{source.file.name} {conflict}, which would garble it. Leave the option out, or save all the files "
                "in one encoding."
            )
        findings.note(source.file, f"It {conflict}, and it is not valid UTF-8.", f"reshard reads it as {given}.")
    return given


def _is_utf8(stream: IO[bytes]) -> bool:
    try:
        for _ in line_blocks(stream, "utf-8"):
            pass
    except UnicodeError:
        return False
    return True


def utf8_pieces(stream: IO[bytes], encoding: str) -> Iterator[bytes]:
    """UTF-8 is passed on as it is, since pyarrow checks it several times as fast as Python decodes it."""
    pieces = _without_mark(iter(lambda: stream.read(_PIECE_BYTES), b""))
    if codecs.lookup(encoding).name.startswith("utf-8"):
        return pieces
    return _without_mark(map(str.encode, codecs.iterdecode(pieces, encoding)))


def line_blocks(stream: IO[bytes], encoding: str) -> Iterator[bytes]:
    """Each block ends with a line break. Raises UnicodeError if the file is not valid in its encoding."""
    for block in _cut_at_line_ends(utf8_pieces(stream, encoding)):
        try:
            arrays.from_bytes([block]).cast(pa.large_string())
        except pa.ArrowInvalid:
            block.decode()  # Python checks more slowly, but its error shows the bytes at fault.
            raise
        yield block


def _without_mark(pieces: Iterator[bytes]) -> Iterator[bytes]:
    return itertools.chain([next(pieces, b"").removeprefix(codecs.BOM_UTF8)], pieces)


def _cut_at_line_ends(pieces: Iterable[bytes]) -> Iterator[bytes]:
    unfinished: list[bytes] = []
    characters = 0
    for piece in pieces:
        # A carriage return at the very end may be the first half of CRLF.
        cut = max(piece.rfind(b"\n"), piece.rfind(b"\r", 0, -1)) + 1
        if cut:
            yield b"".join([*unfinished, memoryview(piece)[:cut]])
            unfinished, characters = [], 0
        unfinished.append(piece[cut:])
        characters += count_characters(unfinished[-1])
        if characters > limits.TEXT_RECORD_BYTES:
            raise long_line()
    if rest := b"".join(unfinished):
        yield rest + b"\n"


def count_characters(text: bytes) -> int:
    return len(text) if text.isascii() else len(text.decode(errors="ignore"))
