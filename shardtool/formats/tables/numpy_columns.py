"""NumPy arrays as Arrow arrays, with a value for each index of the first axis."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardtool.core import arrays
from shardtool.core.runs import Indices
from shardtool.formats.base import Damaged

_CLOCK_UNITS = ("s", "ms", "us", "ns")


def column_of(values: NDArray[Any]) -> pa.Array:
    """Further axes become lists of fixed size."""
    column = _flat(values.reshape(-1))
    for axis in reversed(range(1, values.ndim)):
        kind, count = pa.list_(column.type, values.shape[axis]), len(column) // values.shape[axis]
        column = pa.Array.from_buffers(kind, count, [None], children=[column])
    return column


def lists_of(offsets: Indices, items: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(arrays.from_numpy(offsets.astype(np.int32)), items)


def _flat(values: NDArray[Any]) -> pa.Array:
    dtype = values.dtype
    if dtype.names:
        return pa.StructArray.from_arrays([column_of(values[name]) for name in dtype.names], names=dtype.names)
    values = np.require(values, dtype.newbyteorder("="), ["C", "ALIGNED"])
    if dtype.kind in "biuf" and dtype.itemsize <= 8:
        return arrays.from_numpy(values)
    if dtype.kind == "c" and dtype.itemsize <= 16:
        return pa.StructArray.from_arrays([_flat(values.real), _flat(values.imag)], names=["real", "imag"])
    if dtype.kind == "S":
        return arrays.from_bytes(values.tolist()).cast(pa.binary())
    if dtype.kind == "U":
        return _text(values)
    if dtype.kind == "V":
        return pa.Array.from_buffers(pa.binary(dtype.itemsize), len(values), [None, pa.py_buffer(values.view("u1"))])
    if dtype.kind in "Mm":
        return _times(values)
    raise Damaged(f"no column can hold its type, {dtype} (convert it with `astype`)")


def _text(values: NDArray[Any]) -> pa.Array:
    codes = values.view(np.uint32)
    if ((codes > 0x10FFFF) | ((codes >= 0xD800) & (codes < 0xE000))).any():
        raise Damaged("some of its text is not valid Unicode")
    return arrays.from_bytes([text.encode() for text in values.tolist()]).cast(pa.string())


def _times(values: NDArray[Any]) -> pa.Array:
    unit, multiple = np.datetime_data(values.dtype)
    is_known, ticks, is_date = ~np.isnat(values), values.view(np.int64), values.dtype.kind == "M"
    if multiple == 1 and unit in _CLOCK_UNITS:
        kind = pa.timestamp(unit) if is_date else pa.duration(unit)
    elif multiple == 1 and unit == "D" and is_date:
        if (np.abs(ticks[is_known]) >= 2**31).any():
            raise Damaged("one of its dates is millions of years away")
        kind, ticks = pa.date32(), ticks.astype(np.int32)
    else:
        raise Damaged(f"no column can hold its type, {values.dtype} (convert it to s, ms, us or ns with `astype`)")
    return pa.Array.from_buffers(kind, len(values), [arrays.from_numpy(is_known).buffers()[1], pa.py_buffer(ticks)])
