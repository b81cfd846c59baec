"""Samples that Python code has made, on their way into a format."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices
from shardtool.core.samples import KEY, Sample

if TYPE_CHECKING:
    import pyarrow as pa

ATOMS = frozenset((str, bytes, int, float, bool, type(None)))
# What `decode` makes of a tar's fields with these endings.
DECODED: dict[str, Any] = {
    **dict.fromkeys(("txt", "text", "transcript"), str),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), object),
}


class Misfit(BadInput):
    """A sample does not fit a tar or JSON, though it may fit a table."""


def copied(value: Any) -> Any:
    """In dicts, lists and NumPy's arrays, whatever mappings, tuples and tensors it was made of."""
    if type(value) in ATOMS:
        return value
    if isinstance(value, Mapping):
        return {name: copied(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(value) if ATOMS.issuperset(map(type, value)) else list(map(copied, value))
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        with contextlib.suppress(TypeError, RuntimeError):  # A tensor that NumPy cannot take is refused by its type.
            value = np.asanyarray(value)[()]
    if isinstance(value, np.ndarray):
        return value.copy() if value.ndim == 1 and value.dtype.kind != "O" else list(map(copied, value))
    return bytes(value) if isinstance(value, bytearray) else value


def rough_size(value: Any) -> int:
    """It depends on the value alone, and not on the type that its column will get."""
    if isinstance(value, str | bytes):
        return len(value) + 4
    if isinstance(value, dict):
        return sum(map(rough_size, value.values()))
    if isinstance(value, list):
        return 4 + (8 * len(value) if value and isinstance(value[0], int | float) else sum(map(rough_size, value)))
    return value.nbytes + 4 if isinstance(value, np.ndarray) else 8


def rough_sizes(batch: "pa.RecordBatch") -> Indices:
    """`rough_size` of each row, for columns of text, bytes, numbers, and arrays of numbers."""
    import pyarrow.compute as pc

    sizes = np.zeros(len(batch), np.int64)
    for column in batch.columns:
        own: Any = 8
        if arrays.is_listlike(column.type):
            own = arrays.value_sizes(column)
        elif arrays.is_byteslike(column.type):
            own = arrays.to_numpy((pc.utf8_length if "string" in str(column.type) else pc.binary_length)(column)) + 4
        sizes += np.where(arrays.to_numpy(column.is_valid()), own, 8)
    return sizes


def without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_arrays(item) for name, item in value.items()}
    if isinstance(value, list) and not ATOMS.issuperset(map(type, value)):
        return list(map(without_arrays, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def check_reads_back(records: Sequence[Sample], name: str) -> None:
    """A tar holds only bytes, so any other value fits it only under an ending that `decode` turns back."""
    for record in records:
        for field, value in record.items():
            wanted = str if field == KEY else DECODED.get(str(field).rpartition(".")[2], bytes)
            if not isinstance(value, (bytes, wanted)) or (wanted is int and isinstance(value, bool)):
                raise Misfit(f"{name}: the field {field!r} holds {value!r:.40}, which a tar would give back as bytes.")
