"""Reading numbers, text and bytes straight from a mapped Arrow file.

Arrow's `take` costs 20 microseconds for each record batch, and a shuffle wants a row or two from each of many.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardtool.core.runs import Indices
from shardtool.formats.staged.mapping import Mapped
from shardtool.formats.tables import arrays

_NUMBERS = {"float": "<f4", "double": "<f8"} | {
    f"{sign}int{8 * size}": f"<{sign or 'i'}{size}" for sign in ("", "u") for size in (1, 2, 4, 8)
}
_VALIDITY, _VALUES, _DATA = range(3)


def is_flat(kind: pa.DataType) -> bool:
    return str(kind) in _NUMBERS or arrays.is_byteslike(kind)


class FlatColumn:
    def __init__(self, file: Mapped, kind: pa.DataType, batches: int) -> None:
        self._file = file
        self._is_number = str(kind) in _NUMBERS
        self._is_text = str(kind).endswith("string")
        self._stored = np.dtype(_NUMBERS.get(str(kind), "<i8" if str(kind).startswith("large_") else "<i4"))
        self._buffers = np.zeros((batches, 3), np.int64)  # where each batch's buffers lie in the file

    def note(self, batch: int, array: pa.Array) -> None:
        for role, buffer in enumerate(array.buffers()):
            if buffer is not None and buffer.size and (role != _VALIDITY or array.null_count):
                self._buffers[batch, role] = buffer.address - self._file.address

    def _at(self, offsets: Indices, dtype: Any) -> NDArray[Any]:
        """Arrays need not be aligned in the file, so the view has an item at every byte."""
        count = len(self._file.bytes) - np.dtype(dtype).itemsize + 1
        items: NDArray[Any] = np.ndarray((count,), dtype, self._file.bytes, strides=(1,))[offsets]
        return items

    def values(self, batches: Indices, places: Indices) -> list[Any]:
        """Of rows in batches that have been noted."""
        buffers, width = self._buffers[batches], self._stored.itemsize
        slots = buffers[:, _VALUES] + places * width
        nulls = np.empty(0, np.int64)
        if buffers[:, _VALIDITY].any():
            rows = np.flatnonzero(buffers[:, _VALIDITY])
            bits = self._at(buffers[rows, _VALIDITY] + places[rows] // 8, np.uint8) >> (places[rows] % 8)
            nulls = rows[bits % 2 == 0]
        values: list[Any]
        if self._is_number:
            values = self._at(slots, self._stored).tolist()
        else:
            starts, stops = (buffers[:, _DATA] + self._at(slots + step, self._stored) for step in (0, width))
            stops[nulls] = starts[nulls]  # a null may cover any bytes
            self._file.warm(starts, stops)
            data, ranges = self._file.bytes, zip(starts.tolist(), stops.tolist(), strict=True)
            values = [data[a:b].decode() for a, b in ranges] if self._is_text else [data[a:b] for a, b in ranges]
        for row in nulls.tolist():
            values[row] = None
        return values
