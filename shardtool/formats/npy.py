"""A NumPy array with a sample for each index of its first axis."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardtool.core import arrays
from shardtool.core.errors import Unreadable
from shardtool.formats.base import DataFile, Description, Findings
from shardtool.formats.opening import OpenFile
from shardtool.formats.parsing import ranges
from shardtool.formats.parsing.npy_header import Header, read_header
from shardtool.formats.parsing.numpy_columns import UnsupportedArray, column_of
from shardtool.formats.tables import reading

_FORTRAN_READS_PER_PASS = 8  # Each pass visits the whole file, so it gathers several batches.
_CHEAP_GAP_BYTES = 2**13  # Reading through a gap this short is faster than another call.


def _batch(file: DataFile, rows: NDArray[Any]) -> pa.RecordBatch:
    fields = {name: rows[name] for name in rows.dtype.names} if rows.dtype.names else {"array": rows}
    try:
        return arrays.record_batch({name: column_of(values) for name, values in fields.items()})
    except UnsupportedArray as error:
        raise Unreadable(file.name, str(error)) from None
    except UnicodeEncodeError:
        raise Unreadable(file.name, "the name of a field is not valid Unicode") from None


def _batch_rows(header: Header) -> int:
    return max(1, min(ranges.MOST_ROWS, ranges.READ_BYTES // header.row_bytes))


def _c_ordered(source: OpenFile, header: Header, first: int, last: int) -> Iterator[NDArray[Any]]:
    start, stop = (header.start + row * header.row_bytes for row in (first, last))
    length = max(1, ranges.READ_BYTES // header.row_bytes) * header.row_bytes
    for data in ranges.read_ranges(source, ranges.steps(start, stop, length)):
        yield np.frombuffer(data, header.dtype).reshape(-1, *header.shape[1:])


def _fortran_ordered(source: OpenFile, header: Header, first: int, last: int) -> Iterator[NDArray[Any]]:
    """The file is a series of columns, each with one value of every row. A few rows take a little of each."""
    descriptor, width = source.seekable().fileno(), header.dtype.itemsize
    columns, column_bytes = header.row_bytes // width, header.rows * width
    together = max(1, ranges.READ_BYTES // max(1, column_bytes)) if column_bytes <= _CHEAP_GAP_BYTES else 1
    pass_rows = max(1, _FORTRAN_READS_PER_PASS * ranges.READ_BYTES // header.row_bytes)
    for start, stop in ranges.steps(first, last, pass_rows):
        gathered = np.empty((columns, (stop - start) * width), np.uint8)
        for left, right in ranges.steps(0, columns, together):
            length = (right - left - 1) * column_bytes + gathered.shape[1]
            data = os.pread(descriptor, length, header.start + left * column_bytes + start * width)
            if len(data) < length:
                raise Unreadable(source.file.name, "it is cut short")
            gathered[left:right] = np.ndarray((right - left, gathered.shape[1]), np.uint8, data, 0, (column_bytes, 1))
        yield gathered.view(header.dtype).reshape(*header.shape[:0:-1], stop - start).T


def _batches(source: OpenFile, header: Header) -> Iterator[pa.RecordBatch]:
    row, last = ranges.wanted_rows(source.file, header.rows, header.bytes)
    for block in (_fortran_ordered if header.is_fortran else _c_ordered)(source, header, row, last):
        for start, stop in ranges.steps(0, len(block), _batch_rows(header)):
            yield reading.with_constants(source.file, _batch(source.file, block[start:stop]))
        row += len(block)
        source.reached(row / header.rows)


def describe(source: OpenFile, findings: Findings) -> Description:
    ranges.fetch_if_checked(source)
    file, header = source.file, read_header(source)
    schema = reading.schema_with_constants(file, _batch(file, np.empty((0, *header.shape[1:]), header.dtype)).schema)
    if source.reading.thorough:
        return reading.measure(file, schema, _batches(source, header), findings)
    # Fortran order takes too many reads for a store, so one worker fetches such a file whole.
    is_divisible = source.in_place or not header.is_fortran
    parts = ranges.equal_parts(header.rows, header.bytes) if is_divisible else []
    return Description(header.rows, header.bytes, schema, parts)


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    ranges.fetch_if_checked(source)
    return _batches(source, read_header(source))
