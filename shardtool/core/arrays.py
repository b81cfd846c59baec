"""Moving between Arrow arrays, NumPy and bytes through their buffers.

`pyarrow.array` and `to_numpy` import pandas wherever it is installed, which costs each process 0.4 s and 50 MB.
pyarrow itself is imported on first use, so that staging tars does without it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardtool.core.runs import Indices, running_totals

if TYPE_CHECKING:
    import pyarrow as pa

_FLOATS = {"halffloat": "f2", "float": "f4", "double": "f8"}
_CACHED_BYTES = 2**17


def _arrow() -> Any:
    import pyarrow

    return pyarrow


def from_numpy(values: NDArray[Any]) -> pa.Array:
    arrow = _arrow()
    data = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else np.ascontiguousarray(values)
    return arrow.Array.from_buffers(arrow.from_numpy_dtype(values.dtype), len(values), [None, arrow.py_buffer(data)])


def is_number(kind: pa.DataType) -> bool:
    """Whether the type is an integer, a float or a boolean."""
    types = _arrow().types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def number_type(kind: pa.DataType) -> np.dtype[Any]:
    return np.dtype(_FLOATS.get(str(kind), str(kind)))


def transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    """A copy whose rows are contiguous. It is made in parts, so that each part stays in the CPU's cache."""
    width, height = matrix.shape
    # Rows that lie a multiple of 4,096 bytes apart would compete for the same few places in the cache.
    gap = 64 // matrix.itemsize if width * matrix.itemsize % 4096 == 0 else 0
    result = np.empty((height, width + gap), matrix.dtype)[:, :width]
    long, into = (matrix, result.T) if width > height else (matrix.T, result)
    step = max(64, _CACHED_BYTES // max(1, long.shape[1] * long.itemsize))
    for first in range(0, len(long), step):
        into[first : first + step] = long[first : first + step]
    return result


def to_numpy(array: pa.Array, dtype: Any = None) -> NDArray[Any]:
    """A view of fixed-width values. Slots that are null hold anything."""
    dtype = number_type(array.type) if dtype is None else np.dtype(dtype)
    if not len(array):
        return np.empty(0, dtype)
    if dtype == np.bool_:
        bits = np.unpackbits(
            np.frombuffer(array.buffers()[1], np.uint8), count=array.offset + len(array), bitorder="little"
        )
        return bits[array.offset :].view(np.bool_)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def binary(offsets: Indices, data: Any) -> pa.Array:
    arrow = _arrow()
    buffers = [None, arrow.py_buffer(np.ascontiguousarray(offsets, np.int64)), arrow.py_buffer(data)]
    return arrow.Array.from_buffers(arrow.large_binary(), len(offsets) - 1, buffers)


def from_bytes(values: list[bytes]) -> pa.Array:
    return binary(running_totals(np.fromiter(map(len, values), np.int64, len(values))), b"".join(values))


def from_texts(values: list[str]) -> pa.Array:
    return from_bytes(list(map(str.encode, values))).cast(_arrow().string())


def value_offsets(array: pa.Array) -> Indices:
    """Where each value of a binary, string, list or map array starts, and where the last one ends."""
    if not len(array):
        return np.zeros(1, np.int64)
    dtype = np.dtype(np.int64 if str(array.type).startswith("large_") else np.int32)
    offsets = np.frombuffer(array.buffers()[1], dtype, len(array) + 1, array.offset * dtype.itemsize)
    return offsets.astype(np.int64, copy=False)


def value_bytes(array: pa.Array) -> memoryview:
    """The values of a binary array, end to end."""
    offsets = value_offsets(array)
    return memoryview(array.buffers()[2] or b"").cast("B")[offsets[0] : offsets[-1]]


def list_items(array: pa.Array) -> tuple[Indices, pa.Array]:
    """Offsets from zero, and the items that a slice of a list or map array covers."""
    if _arrow().types.is_fixed_size_list(array.type):
        offsets = np.arange(array.offset, array.offset + len(array) + 1) * array.type.list_size
    else:
        offsets = value_offsets(array)
    return offsets - offsets[0], array.values.slice(offsets[0], offsets[-1] - offsets[0])


def is_listlike(kind: pa.DataType) -> bool:
    types = _arrow().types
    return bool(
        types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind) or types.is_map(kind)
    )


def is_byteslike(kind: pa.DataType) -> bool:
    return str(kind).removeprefix("large_") in ("string", "binary")


def record_batch(columns: Mapping[str, pa.Array]) -> pa.RecordBatch:
    return _arrow().RecordBatch.from_arrays(list(columns.values()), names=list(columns))


def serialized(batch: pa.RecordBatch) -> memoryview:
    """The batch as an Arrow stream."""
    arrow = _arrow()
    counter = arrow.MockOutputStream()
    with arrow.ipc.new_stream(counter, batch.schema) as stream:
        stream.write_batch(batch)
    buffer = arrow.allocate_buffer(counter.size())  # sized first, since a growing buffer copies itself
    with arrow.ipc.new_stream(arrow.FixedSizeBufferWriter(buffer), batch.schema) as stream:
        stream.write_batch(batch)
    return memoryview(buffer).cast("B")


def columns_of(rows: pa.RecordBatch | pa.StructArray) -> dict[str, pa.Array]:
    if isinstance(rows, _arrow().RecordBatch):
        return dict(zip(rows.schema.names, rows.columns, strict=True))
    return {field.name: column for field, column in zip(rows.type, rows.flatten(), strict=True)}


def value_sizes(array: pa.Array) -> Indices:
    """The bytes that each value takes in memory, whichever batch it is in."""
    arrow, kind = _arrow(), array.type
    if isinstance(kind, arrow.BaseExtensionType):
        return value_sizes(array.storage)
    offset_bytes = 8 if str(kind).startswith("large_") else 4
    if is_byteslike(kind):
        return np.diff(value_offsets(array)) + offset_bytes
    if is_listlike(kind):
        offsets, items = list_items(array)
        if arrow.types.is_primitive(items.type) and not arrow.types.is_null(items.type):
            sizes: Indices = np.diff(offsets) * max(1, items.type.bit_width // 8) + offset_bytes
            return sizes
        return np.diff(running_totals(value_sizes(items))[offsets]) + offset_bytes
    if arrow.types.is_struct(kind):
        return sum((value_sizes(array.field(n)) for n in range(kind.num_fields)), np.zeros(len(array), np.int64))
    try:
        return np.full(len(array), max(1, kind.bit_width // 8))
    except ValueError:
        return np.full(len(array), 0 if arrow.types.is_null(kind) else 16)


def row_sizes(batch: pa.RecordBatch) -> Indices:
    return sum(map(value_sizes, batch.columns), np.zeros(len(batch), np.int64))


def slices_by_size(sizes: Indices, limit: int) -> Iterator[slice]:
    """Consecutive slices of about `limit` bytes, and under twice that. A larger item has a slice to itself."""
    cuts = np.flatnonzero((np.diff(running_totals(sizes)[:-1] // limit) != 0) | (sizes[1:] > limit)) + 1
    if len(sizes):
        yield from itertools.starmap(slice, itertools.pairwise([0, *cuts.tolist(), len(sizes)]))
