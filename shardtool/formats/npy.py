"""A NumPy array with a sample for each index of its first axis."""

import ast
import math
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.format import descr_to_dtype
from numpy.typing import NDArray

from shardtool.core import arrays, limits
from shardtool.formats import ranges
from shardtool.formats.base import Damaged, Description, Findings
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables import reading
from shardtool.formats.tables.numpy_columns import column_of

_MAGIC = b"\x93NUMPY"
# By version: the bytes that hold the length of the header, and its encoding.
_VERSIONS = {b"\1\0": (2, "latin-1"), b"\2\0": (4, "latin-1"), b"\3\0": (4, "utf-8")}
_USUAL_HEADER_BYTES = 4096
_MALFORMED = SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError, MemoryError
_parsing = threading.Lock()  # In some releases of Python, `ast` fails when two threads use it at once.
_FORTRAN_READS_PER_PASS = 8  # Each pass visits the whole file, so it gathers several batches.
_CHEAP_GAP_BYTES = 2**13  # Reading through a gap this short is faster than another call.


@dataclass(frozen=True)
class Header:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_fortran: bool  # the first axis changes fastest, so a row's values lie far apart
    start: int  # of the values
    row_bytes: int
    bytes: int


def _read_header(source: OpenFile) -> Header:
    head = source.read(0, _USUAL_HEADER_BYTES)
    if head.startswith(b"PK"):
        raise Damaged("it is a zip archive such as .npz, not one array (unzip it, and name the .npy files)")
    if not head.startswith(_MAGIC):
        raise Damaged(f"it is not a .npy file, since it begins {head[:24]!r}")
    if head[6:8] not in _VERSIONS:
        raise Damaged("its header is damaged, or of a version after 3.0")
    length_bytes, encoding = _VERSIONS[head[6:8]]
    length = int.from_bytes(head[8 : 8 + length_bytes], "little")
    if length > limits.NPY_HEADER_BYTES:
        raise Damaged(f"its header is over the limit of {limits.NPY_HEADER_BYTES:,} bytes")
    start = 8 + length_bytes + length
    if start > source.size():
        raise Damaged("it is cut short inside its header")
    text = (head if start <= len(head) else source.read(0, start))[start - length : start]
    try:
        header = _parsed(text.decode(encoding), start)
    except _MALFORMED:
        raise Damaged("its header is damaged") from None
    _check(source, header)
    return header


def _parsed(text: str, start: int) -> Header:
    with _parsing:
        try:
            fields = ast.literal_eval(text.strip())
        except SyntaxError:  # Python 2 wrote an L after long integers.
            fields = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text.strip()))
    dtype, shape, is_fortran = descr_to_dtype(fields["descr"]), fields["shape"], fields["fortran_order"]
    is_shape = isinstance(shape, tuple) and all(type(length) is int and 0 <= length < 2**63 for length in shape)
    if not is_shape or not isinstance(is_fortran, bool) or dtype.shape:
        raise ValueError
    row_values, width = math.prod(shape[1:]), dtype.itemsize
    return Header(dtype, shape, is_fortran and row_values > 1, start, row_values * width, math.prod(shape) * width)


def _depth(dtype: np.dtype[Any]) -> int:
    return len(dtype.shape) + max((1 + _depth(dtype.base[name]) for name in dtype.base.names or ()), default=0)


def _has_empty_part(dtype: np.dtype[Any]) -> bool:
    base = dtype.base
    return not dtype.itemsize or base.names == () or any(_has_empty_part(base[name]) for name in base.names or ())


def _check(source: OpenFile, header: Header) -> None:
    if header.dtype.hasobject:
        advice = "pass its rows to shardtool.reshard from Python"
        raise Damaged(f"it holds pickled Python objects, which are never loaded ({advice})")
    if not header.shape:
        raise Damaged("it holds a single value, which has no rows")
    if len(header.shape) + _depth(header.dtype) > limits.ARRAY_DEPTH:
        raise Damaged(f"its axes and fields nest deeper than the limit of {limits.ARRAY_DEPTH} levels")
    if not header.row_bytes or _has_empty_part(header.dtype):
        raise Damaged(f"its rows, or a field of them, have no values (the shape is {header.shape})")
    if header.row_bytes > limits.SAMPLE_BYTES:
        raise Damaged(f"each row has {header.row_bytes:,} bytes, over the limit of {limits.SAMPLE_BYTES:,}")
    size, stop = source.size(), header.start + header.bytes
    if size < stop:
        raise Damaged(f"it is cut short, with {size:,} of the {stop:,} bytes that its shape {header.shape} needs")
    if size > stop and source.read(stop, stop + len(_MAGIC)) == _MAGIC:
        raise Damaged("it holds several arrays in a row (save each to a file of its own)")
    if size > stop:
        raise Damaged(f"it has {size - stop:,} more bytes than its shape {header.shape} explains")


def _batch(rows: NDArray[Any]) -> pa.RecordBatch:
    fields = {name: rows[name] for name in rows.dtype.names} if rows.dtype.names else {"array": rows}
    try:
        return arrays.record_batch({name: column_of(values) for name, values in fields.items()})
    except UnicodeEncodeError:
        raise Damaged("the name of a field is not valid Unicode") from None


def _c_ordered(source: OpenFile, header: Header, first: int, last: int) -> Iterator[NDArray[Any]]:
    start, stop = (header.start + row * header.row_bytes for row in (first, last))
    length = max(1, ranges.READ_BYTES // header.row_bytes) * header.row_bytes
    for data in ranges.read_ranges(source, ranges.intervals(start, stop, length)):
        yield np.frombuffer(data, header.dtype).reshape(-1, *header.shape[1:])


def _fortran_ordered(source: OpenFile, header: Header, first: int, last: int) -> Iterator[NDArray[Any]]:
    """The file is a series of columns, each with one value of every row. A few rows take a little of each."""
    descriptor, width = source.seekable().fileno(), header.dtype.itemsize
    columns, column_bytes = header.row_bytes // width, header.shape[0] * width
    together = max(1, ranges.READ_BYTES // max(1, column_bytes)) if column_bytes <= _CHEAP_GAP_BYTES else 1
    pass_rows = max(1, _FORTRAN_READS_PER_PASS * ranges.READ_BYTES // header.row_bytes)
    for start, stop in ranges.intervals(first, last, pass_rows):
        gathered = np.empty((columns, (stop - start) * width), np.uint8)
        for left, right in ranges.intervals(0, columns, together):
            length = (right - left - 1) * column_bytes + gathered.shape[1]
            data = os.pread(descriptor, length, header.start + left * column_bytes + start * width)
            if len(data) < length:
                raise Damaged("it is cut short")
            gathered[left:right] = np.ndarray((right - left, gathered.shape[1]), np.uint8, data, 0, (column_bytes, 1))
        yield gathered.view(header.dtype).reshape(*header.shape[:0:-1], stop - start).T


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    header = _read_header(source)
    row, last = ranges.wanted_rows(source.file, header.shape[0], header.bytes)
    batch_rows = max(1, min(ranges.MOST_ROWS, ranges.READ_BYTES // header.row_bytes))
    for block in (_fortran_ordered if header.is_fortran else _c_ordered)(source, header, row, last):
        for start, stop in ranges.intervals(0, len(block), batch_rows):
            yield reading.with_constants(source.file, _batch(block[start:stop]))
        row += len(block)
        source.reached(row / header.shape[0])


def describe(source: OpenFile, findings: Findings) -> Description:
    file, header = source.file, _read_header(source)
    schema = reading.schema_with_constants(file, _batch(np.empty((0, *header.shape[1:]), header.dtype)).schema)
    # Fortran order takes too many reads for a store, so one worker fetches such a file whole.
    is_divisible = source.in_place or not header.is_fortran
    parts = ranges.equal_parts(header.shape[0], header.bytes) if is_divisible else []
    return Description(header.shape[0], header.bytes, schema, parts)
