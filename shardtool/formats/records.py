"""Samples that Python code has made, on their way into a format."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices
from shardtool.core.samples import KEY, Sample
from shardtool.formats import Kind

_ATOMS = frozenset((str, bytes, int, float, bool, type(None)))
# What `decode` makes of a tar's fields with these endings.
_DECODED: dict[str, Any] = {
    **dict.fromkeys(("txt", "text", "transcript"), str),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), object),
}


class Misfit(BadInput):
    """A sample does not fit a tar or JSON, though it may fit a table."""


def copied(value: Any) -> Any:
    """In dicts, lists and NumPy's arrays, whatever mappings, tuples and tensors it was made of."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, Mapping):
        return {name: copied(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(value) if _ATOMS.issuperset(map(type, value)) else list(map(copied, value))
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


def without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_arrays(item) for name, item in value.items()}
    if isinstance(value, list) and not _ATOMS.issuperset(map(type, value)):
        return list(map(without_arrays, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def check_reads_back(records: Sequence[Sample], name: str) -> None:
    """A tar holds only bytes, so any other value fits it only under an ending that `decode` turns back."""
    for record in records:
        for field, value in record.items():
            wanted = str if field == KEY else _DECODED.get(str(field).rpartition(".")[2], bytes)
            if not isinstance(value, (bytes, wanted)) or (wanted is int and isinstance(value, bool)):
                raise Misfit(f"{name}: the field {field!r} holds {value!r:.40}, which a tar would give back as bytes.")


def store(
    records: list[Sample], target: Kind, known: pa.Schema | None, name: str, keys: Sequence[str], rows: Indices
) -> pa.RecordBatch:
    """A column keeps the type that it has in `known` for as long as its values are of that type."""
    from shardtool.formats.conversion import to_lines, to_tar
    from shardtool.formats.tables.labels import with_marks_of
    from shardtool.formats.tables.shapes import Shape, to_batch

    if target != "table":
        try:
            plain = list(map(without_arrays, records))
            return to_lines(plain, name) if target == "lines" else to_tar(plain, name, keys)
        except BadInput as error:
            raise Misfit(str(error)) from None
    names = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    typed = (field for field in known or () if field.name in names)
    kept = {field.name: _as_type([each.get(field.name) for each in records], field.type) for field in typed}
    columns = {field: array for field, array in kept.items() if array is not None}
    if len(columns) < len(names):
        shape = Shape()
        for record, row in zip(records, rows.tolist(), strict=True):
            shape.add_record({key: value for key, value in record.items() if key not in columns}, f"{name}, row {row}")
        inferred = to_batch(records, shape.schema(), name)
        columns |= dict(zip(inferred.schema.names, inferred.columns, strict=True))
    batch = arrays.record_batch({field: columns[field] for field in names})
    return batch if known is None else with_marks_of(known, batch)


def _as_type(values: list[Any], kind: pa.DataType) -> pa.Array | None:
    """Nulls alone show no type, and the other batches may have another one."""
    storage = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        if any(value is not None for value in values) and _are_of(values, storage):
            array = pa.array([_with_pairs(value) for value in values] if "map<" in str(kind) else values, storage)
            return array if storage is kind else pa.ExtensionArray.from_storage(kind, array)
    return None


def _with_pairs(value: Any) -> Any:
    """pyarrow gives the entries of a map as tuples and wants them so, but `copied` has made lists of them."""
    if isinstance(value, dict):
        return {name: _with_pairs(item) for name, item in value.items()}
    return tuple(map(_with_pairs, value)) if isinstance(value, list) else value


def _are_of(given: list[Any], kind: pa.DataType) -> bool:
    """pyarrow alone would turn 2.0 into 2, text into bytes and 0.1 into the nearest float32 without a word."""
    values = [value for value in given if value is not None]
    found = set(map(type, values))
    if types.is_struct(kind):
        names = {field.name for field in kind}
        are_alike = found <= {dict} and all(value.keys() == names for value in values)
        return are_alike and all(_are_of([value[field.name] for value in values], field.type) for field in kind)
    if arrays.is_listlike(kind):
        items = list(itertools.chain.from_iterable(values)) if found <= {list} else None
        if items is None or not types.is_map(kind):
            return items is not None and _are_of(items, kind.value_type)
        return _are_of([key for key, _ in items], kind.key_type) and _are_of(
            [item for _, item in items], kind.item_type
        )
    if types.is_floating(kind):
        with np.errstate(over="ignore"):
            return found <= {float} and np.array_equal(np.array(values, arrays.number_type(kind)), values, True)
    for is_kind, python_type in (types.is_boolean, bool), (types.is_integer, int):
        if is_kind(kind):
            return found <= {python_type}
    if "string" in str(kind) or "binary" in str(kind):
        return found <= {str if "string" in str(kind) else bytes}
    return found.isdisjoint(_ATOMS) and pa.array(values, kind).to_pylist() == values
