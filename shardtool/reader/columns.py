"""Batches as columns. A column is an array, a masked array if it has nulls, or else a list.

The form of a column depends only on the batch's own samples, never on what was read along with them.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardtool.core.runs import Indices
from shardtool.core.samples import Column, Columns, Sample

_LARGEST_EXACT_FLOAT = 2**53


def is_masked(column: Column) -> bool:
    """Whether it is a masked array. Plain arrays are ruled out first, because using `np.ma` imports it."""
    return type(column) is not np.ndarray and isinstance(column, np.ndarray) and np.ma.isMaskedArray(column)


def settled(column: Column) -> Column:
    """Give a slice of a column the form that it would have had by itself.

    A mask that hides nothing is dropped, and rows of one shape are stacked into one array.
    """
    if type(column) is np.ndarray:
        return column
    if is_masked(column):
        return column if np.ma.is_masked(column) else column.data
    if not column or not isinstance(first := column[0], np.ndarray):
        return column
    if all(isinstance(row, np.ndarray) and (row.shape, row.dtype) == (first.shape, first.dtype) for row in column):
        return np.ma.stack(column) if any(map(is_masked, column)) else np.stack(column)
    return column


def rows_of(column: Column) -> list[Any]:
    """A Python value for each row, or an array where the row is one."""
    if not isinstance(column, np.ndarray):
        return column.tolist() if getattr(column, "ndim", 0) == 1 else list(column)
    return column.tolist() if column.ndim == 1 else list(map(settled, column))


def samples_of(batch: Mapping[str, Column]) -> list[Sample]:
    return [dict(zip(batch, values, strict=True)) for values in zip(*map(rows_of, batch.values()), strict=True)]


def as_samples(batch: Any) -> list[Any]:
    """A batch of either format as a list of samples."""
    return samples_of(batch) if isinstance(batch, Mapping) else batch


def column_of(values: list[Any]) -> Column:
    """Python's values as a column. They stay a list if an array would change one of them."""
    kinds = set(map(type, values))
    has_nulls, kinds = type(None) in kinds, kinds - {type(None)}
    if kinds == {list}:
        items = column_of([item for row in values for item in row or ()])
        if isinstance(items, list):
            return values
        bounds = itertools.pairwise(itertools.accumulate((len(row or ()) for row in values), initial=0))
        return settled(
            [None if row is None else settled(items[a:b]) for row, (a, b) in zip(values, bounds, strict=True)]
        )
    if kinds != {bool} and not (kinds and kinds <= {int, float}):
        return values
    filled = [False if value is None else value for value in values] if has_nulls else values
    array = np.array(filled)
    if array.dtype.kind not in "biu" and any(type(n) is int and abs(n) > _LARGEST_EXACT_FLOAT for n in filled):
        return values
    return np.ma.MaskedArray(array, [value is None for value in values]) if has_nulls else array


def merged(parts: Sequence[tuple[Indices, Columns]], length: int) -> Columns:
    """The columns of a batch whose parts, each given with its places, come from different kinds of shard."""
    parts = sorted(parts, key=lambda part: part[0][0])
    names = dict.fromkeys(name for _, columns in parts for name in columns)
    return {name: _merged([(at, each[name]) for at, each in parts if name in each], length) for name in names}


def _merged(parts: list[tuple[Indices, Column]], length: int) -> Column:
    parts = [(at, part) for at, part in parts if not isinstance(part, list) or any(row is not None for row in part)]
    is_whole = sum(len(at) for at, _ in parts) == length
    dtype = _common_type([part for _, part in parts])
    if dtype is not None and (is_whole or parts[0][1].ndim == 1):
        shape = length, *parts[0][1].shape[1:]
        has_nulls = not is_whole or any(is_masked(part) for _, part in parts)
        array = np.ma.MaskedArray(np.zeros(shape, dtype), True) if has_nulls else np.empty(shape, dtype)
        for at, part in parts:
            array[at] = part
        return array
    values: list[Any] = [None] * length
    for at, part in parts:
        for place, value in zip(at.tolist(), rows_of(part), strict=True):
            values[place] = value
    return values


def _common_type(parts: list[Column]) -> "np.dtype[Any] | None":
    """A type that holds every value exactly. None unless the parts are arrays with rows of one shape."""
    if not all(isinstance(part, np.ndarray) for part in parts):
        return None
    if len({(part.shape[1:], part.dtype.kind == "b") for part in parts}) != 1:
        return None
    dtype = np.result_type(*(part.dtype for part in parts))
    integers = [part for part in parts if part.dtype.kind in "iu" and part.dtype.itemsize == 8]
    is_rounded = dtype.kind == "f" and any((abs(part.astype(float)) >= _LARGEST_EXACT_FLOAT).any() for part in integers)
    return None if is_rounded else dtype


def windows_of(column: Column, length: int) -> Column:
    """A column of rows as a column of windows."""
    if isinstance(column, np.ndarray):
        return column.reshape(len(column) // length, length, *column.shape[1:])
    return [settled(column[first : first + length]) for first in range(0, len(column), length)]
