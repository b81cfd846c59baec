"""What the two layouts of a table share: building Arrow arrays from chosen rows, and turning them into values."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardtool.core import arrays, limits
from shardtool.core.runs import Indices, running_totals
from shardtool.core.samples import Column, Columns, Sample
from shardtool.documents.records import child_types, length_type
from shardtool.reader.columns import is_masked, merged, rows_of, settled
from shardtool.reader.layouts.base import Form, Unrepresentable
from shardtool.reader.layouts.numeric import holds_numbers, numeric_column

Flags = NDArray[np.bool_]

_MOST_BYTES = 2**30  # in one Arrow array, whose offsets may have 32 bits


class Items(NamedTuple):
    """The items that each row has at one level of a column. At the top that is one, the row's own value."""

    starts: Indices
    counts: Indices
    nested: bool


class Buffers(Protocol):
    """A table's buffers. Each call moves on to the next, in Arrow's order, and gives its contents for some rows."""

    def nulls(self, items: Items) -> Flags | None: ...

    def booleans(self, items: Items) -> Flags: ...

    def values(self, items: Items, width: int) -> Any: ...

    def pieces(self, items: Items) -> list[bytes]:
        """The bytes of each row by themselves."""

    def texts(self, items: Items, sizes: Indices) -> list[str]:
        """As `pieces`, but decoded, and only the first `sizes` bytes of each."""

    def lengths(self, items: Items, dtype: "np.dtype[Any]") -> tuple[Indices, Indices]:
        """The length of each item, and for each row the place where its first item's contents start."""


def _bitmap(flags: Flags) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _checked(lengths: Indices) -> Indices:
    if len(lengths) and not 0 <= lengths.min() <= lengths.max() <= limits.SAMPLE_BYTES * 8:
        raise ValueError("a value has an impossible length")
    return lengths


def read_column(form: Form, field: pa.Field, buffers: Buffers, top: Items) -> Column:
    kind = field.type
    dtype = length_type(kind)
    if dtype is None or not arrays.is_byteslike(kind):
        return column_in(form, field, build(kind, buffers, top))
    # Text and bytes are most of what is read, and an Arrow array would copy them twice more.
    nulls = buffers.nulls(top)
    lengths, starts = buffers.lengths(top, dtype)
    items = Items(starts, _checked(lengths), nested=True)
    sizes = lengths if nulls is None else lengths * ~nulls  # A null may cover any bytes.
    values: list[Any] = buffers.texts(items, sizes) if str(kind).endswith("string") else buffers.pieces(items)
    for row in [] if nulls is None else np.flatnonzero(nulls).tolist():
        values[row] = None
    return values


def build(kind: pa.DataType, buffers: Buffers, items: Items) -> pa.Array:
    """Build an array from the buffers. Arrow does not check offsets, so they are made from checked lengths."""
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, build(kind.storage_type, buffers, items))
    count, nulls = int(items.counts.sum()), buffers.nulls(items)
    if pa.types.is_null(kind):
        return pa.nulls(count)
    own, inner = [None if nulls is None else _bitmap(~nulls)], items._replace(nested=True)
    if (dtype := length_type(kind)) is not None:
        lengths, starts = buffers.lengths(items, dtype)
        offsets = running_totals(_checked(lengths))
        if offsets[-1] > np.iinfo(dtype).max:
            raise ValueError("a value has an impossible length")
        own.append(pa.py_buffer(offsets.astype(dtype)))
        inner = Items(starts, np.diff(offsets[running_totals(items.counts)]) if items.nested else lengths, True)
    elif pa.types.is_fixed_size_list(kind):
        inner = Items(items.starts * kind.list_size, items.counts * kind.list_size, True)
    if pa.types.is_nested(kind):
        children = [build(child, buffers, inner) for child in child_types(kind)]
        if pa.types.is_map(kind) and (children[0].null_count or children[0].field(0).null_count):
            raise ValueError("a map has a null key")  # Arrow would abort the process
        return pa.Array.from_buffers(kind, count, own, children=children)
    if pa.types.is_boolean(kind):
        own.append(_bitmap(buffers.booleans(items)))
    else:
        own.append(pa.py_buffer(buffers.values(inner, kind.bit_width // 8 if dtype is None else 1)))
    return pa.Array.from_buffers(kind, count, own)


def column_in(form: Form, field: pa.Field, array: pa.Array) -> Column:
    if form is not Form.PYTHON and holds_numbers(array.type):
        return numeric_column(field, array)
    try:
        return array.to_pylist()
    except UnicodeDecodeError:
        raise  # Arrow's text is UTF-8, so this is damage
    except (OverflowError, ValueError) as error:
        raise Unrepresentable(
            f"the column {field.name!r} ({array.type}) has a value that Python cannot hold: {error}"
        ) from None


def _without_masks(column: Column) -> Column:
    """Turn rows that hold nulls into lists, because samples use None and not a mask."""
    if isinstance(column, np.ndarray) and not is_masked(column):
        return column
    return [row.tolist() if is_masked(row) else row for row in rows_of(column)]


class Table:
    def __init__(self, columns: Columns, length: int, form: Form) -> None:
        self._columns = columns
        self._length = length
        self._form = form

    def samples(self) -> list[Sample]:
        blank = dict.fromkeys(self._columns)
        samples: list[Sample] = [blank.copy() for _ in range(self._length)]
        for name, column in self._columns.items():
            values = column if self._form is Form.PYTHON else rows_of(_without_masks(column))
            for sample, value in zip(samples, values, strict=True):
                sample[name] = value
        return samples

    def columns(self, start: int, stop: int) -> Columns:
        if self._form is Form.NUMPY and stop - start == self._length:
            return self._columns  # whole columns are settled already
        columns = {name: settled(column[start:stop]) for name, column in self._columns.items()}
        return {name: _without_masks(each) for name, each in columns.items()} if self._form is Form.LISTS else columns


class LocatedTable:
    sizes: Indices

    def read(self, part: slice, form: Form) -> Table:
        return Table(self._read_in_halves(part.start, part.stop, form), part.stop - part.start, form)

    def _read_in_halves(self, start: int, stop: int, form: Form) -> Columns:
        if stop - start == 1 or self.sizes[start:stop].sum() <= _MOST_BYTES:
            return self._decode(slice(start, stop), form)
        middle = (start + stop) // 2
        halves = (start, middle), (middle, stop)
        return merged([(np.arange(a, b) - start, self._read_in_halves(a, b, form)) for a, b in halves], stop - start)

    def _decode(self, part: slice, form: Form) -> Columns:
        raise NotImplementedError
