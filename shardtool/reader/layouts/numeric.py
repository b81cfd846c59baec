"""Columns of numbers, and of lists or tensors of numbers, as NumPy arrays."""

import itertools
import json
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardtool.core import arrays
from shardtool.core.samples import Column
from shardtool.documents.records import storage_type
from shardtool.reader.columns import settled

# The declared length of the lists at each depth, or 0 where it varies. It gives an empty list its inner dimensions.
Sizes = tuple[int, ...]

_DATASETS_ARRAY = b"datasets.features.features.Array"  # how the extension names of Array2D to Array5D begin


def _is_list(kind: pa.DataType) -> bool:
    return arrays.is_listlike(kind) and not pa.types.is_map(kind)


def holds_numbers(kind: pa.DataType) -> bool:
    """Whether the type is a number or nested lists of numbers.

    An extension type counts only if it is stored as lists. One that is stored as a single number has a meaning of its
    own.
    """
    stored = storage_type(kind)
    return holds_numbers(stored.value_type) if _is_list(stored) else arrays.is_number(kind)


def numeric_column(field: pa.Field, array: pa.Array) -> Column:
    """One array, or else one for each row. A row of ragged shape stays a list."""
    return _column(array, _sizes(field))


def _column(array: pa.Array, sizes: Sizes) -> Column:
    if (block := _block(array, sizes)) is not None:
        return block
    if isinstance(array.type, pa.BaseExtensionType):
        return [_shaped(array.type, row) for row in _column(array.storage, sizes)]
    offsets, items = arrays.list_items(array)
    flat = _block(items, ()) if arrays.is_number(items.type) else None
    rows: list[Any] = []
    for row, (start, stop) in enumerate(itertools.pairwise(offsets.tolist())):
        if array.null_count and not array[row].is_valid:
            rows.append(None)
        else:
            block = _block(items[start:stop], sizes[1:]) if flat is None else flat[start:stop]
            rows.append(array[row].as_py() if block is None else settled(block))
    return rows


def _block(array: pa.Array, sizes: Sizes) -> NDArray[Any] | None:
    """Numbers, or lists of them that all have one shape, as a single writable array."""
    if arrays.is_number(array.type):
        values = arrays.to_numpy(array)
        values = values if values.flags.writeable else values.copy()
        return np.ma.MaskedArray(values, arrays.to_numpy(array.is_null())) if array.null_count else values
    if array.null_count:
        return None
    if isinstance(array.type, pa.BaseExtensionType):
        return _shaped(array.type, _block(array.storage, sizes))
    offsets, items = arrays.list_items(array)
    width = int(offsets[-1]) // len(array) if len(array) else sizes[0]
    if (np.diff(offsets) == width).all() and (block := _block(items, sizes[1:])) is not None:
        return block.reshape(len(array), width, *block.shape[1:])
    return None


def _shaped(kind: pa.DataType, block: NDArray[Any] | None) -> NDArray[Any] | None:
    """Arrow stores a tensor flat, so the last axis of `block` is unfolded into the tensor's own."""
    if block is None or not isinstance(kind, pa.FixedShapeTensorType):
        return block
    outer = block.ndim - 1
    block = block.reshape(*block.shape[:-1], *kind.shape)
    if not kind.permutation:
        return block
    return block.transpose(*range(outer), *(outer + axis for axis in kind.permutation)).copy()


def _sizes(field: pa.Field) -> Sizes:
    stored = storage_type(field.type)
    if not _is_list(stored):
        return ()
    sizes = (getattr(stored, "list_size", 0), *_sizes(stored.value_field))
    declared = _shape_in_datasets(field)
    return declared if len(declared) == len(sizes) else sizes


def _shape_in_datasets(field: pa.Field) -> Sizes:
    """The shape that a `datasets` array declares. Unless that library is imported, it is in the field's metadata."""
    if isinstance(field.type, pa.ExtensionType):
        name, parameters = field.type.extension_name.encode(), field.type.__arrow_ext_serialize__()
    else:
        metadata = field.metadata or {}
        name, parameters = metadata.get(b"ARROW:extension:name", b""), metadata.get(b"ARROW:extension:metadata", b"")
    if not name.startswith(_DATASETS_ARRAY):
        return ()
    try:
        return tuple(max(0, int(size or 0)) for size in json.loads(parameters)[0])
    except (ValueError, TypeError, LookupError):
        return ()
