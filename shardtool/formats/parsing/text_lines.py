"""Cutting text in any encoding into lines of UTF-8."""

import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardtool.core import arrays, limits
from shardtool.core.runs import running_totals

# In these the byte 10 is always a newline, and no line depends on those before it.
_SPLITTABLE = re.compile(r"utf-8(-sig)?|ascii|iso8859-\d+|cp(125\d|437|850|866|932|949|950)|koi8-.|gbk|big5|shift_jis")
_MARKING = "shardtool-mark-undecodable"
codecs.register_error(_MARKING, lambda error: ("\udc80", error.end))


class LongLine(Exception):
    """The next line is over the limit."""


@dataclass(frozen=True)
class Lines:
    text: pa.Array  # without their endings
    undecodable: list[int]  # the places of those whose text must not be used


def is_splittable(encoding: str) -> bool:
    """Whether decoding may begin after any newline byte."""
    return bool(_SPLITTABLE.fullmatch(codecs.lookup(encoding).name))


def lines_of(pieces: Iterable[bytes], encoding: str) -> Iterator[Lines]:
    # Bytes that cannot be decoded become lone surrogates, which no valid text holds. That tells which lines are bad.
    # Python's own handler is much faster than ours, but it cannot mark a byte below 128.
    errors = "surrogateescape" if is_splittable(encoding) else _MARKING
    decoded = codecs.iterdecode(pieces, encoding, errors)
    return map(_cut, _whole_lines(text.encode(errors="surrogatepass") for text in decoded))


def _whole_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Blocks that end where a line does."""
    begun: list[bytes | memoryview] = []
    size = 0
    for piece in pieces:
        stop = piece.rfind(b"\n") + 1
        if size + (piece.find(b"\n") if stop else len(piece)) > limits.TEXT_RECORD_BYTES:
            raise LongLine
        if stop:
            block, begun, size = b"".join([*begun, memoryview(piece)[:stop]]), [], 0
            yield block
        begun.append(piece[stop:])
        size += len(piece) - stop
    if size:
        yield b"".join(begun)


def _cut(block: bytes) -> Lines:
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
    return Lines(pa.Array.from_buffers(pa.string(), len(ends), buffers), undecodable)


def first_holding(text: pa.Array, character: bytes) -> int | None:
    """The place of the first line with this ASCII character in it."""
    at = arrays.value_bytes(text).tobytes().find(character)
    offsets = arrays.value_offsets(text)
    return None if at < 0 else int(np.searchsorted(offsets - offsets[0], at, side="right")) - 1
