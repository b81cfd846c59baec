"""Bringing batches to a schema, however deeply their columns are nested."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.runs import running_totals
from shardtool.formats.tables.schemas import child_path, is_list_view, map_types, shown_path

_LARGEST_CATEGORY_LIST = 2**20


class Categories:
    """The values of dictionary columns, by path, in order of first appearance.

    Rows are shuffled decoded. Encoding them against this list again keeps the order of a
    pandas Categorical, and makes the output independent of how the rows were batched.
    """

    def __init__(self, known: Mapping[str, pa.Array | None] | None = None, *, growing: bool = False) -> None:
        self._growing = growing
        self.values: dict[str, pa.Array | None] = dict(known or {})  # None: too many to be categories

    def note(self, path: str, values: pa.Array | None) -> None:
        if values is not None and self.values.get(path, values) is not None:
            values = self._extended(path, values)
            fits = arrays.value_sizes(values).sum() <= _LARGEST_CATEGORY_LIST
            self.values[path] = values if fits else None
        else:
            self.values[path] = None

    def _extended(self, path: str, values: pa.Array) -> pa.Array:
        known = self.values.get(path)
        if known is not None and known.equals(values):
            return known
        return pc.unique(pa.concat_arrays([values] if known is None else [known, values])).drop_null()

    def encode(self, path: str, array: pa.Array, kind: pa.DictionaryType) -> pa.Array:
        if self._growing and path not in self.values and array.null_count == len(array):
            # An Arrow file cannot add to a dictionary that began empty.
            self.values[path] = pa.array(["" if arrays.is_byteslike(array.type) else 0]).cast(array.type)
        values = self.values[path] = self._extended(path, array)
        indices = pc.index_in(array, value_set=values).cast(kind.index_type)
        return pa.DictionaryArray.from_arrays(indices, values, ordered=kind.ordered)

    def fitted(self, schema: pa.Schema) -> pa.Schema:
        """`schema`, with indices wide enough for all files' categories together."""

        def fit(path: str, kind: pa.DataType) -> pa.DataType:
            if not types.is_dictionary(kind) or kind.index_type.bit_width >= 32:
                return kind
            values = self.values.get(path)
            if values is not None and len(values) <= np.iinfo(str(kind.index_type)).max + 1:
                return kind
            return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)

        return map_types(schema, fit)


def conform(
    batch: pa.RecordBatch, schema: pa.Schema, name: str, categories: Categories | None = None
) -> pa.RecordBatch:
    """Missing columns become null, and others are dropped. A value that would change is refused."""
    if batch.schema.equals(schema):
        return batch
    columns = []
    present = set(batch.schema.names)
    for field in schema:
        try:
            column = batch[field.name] if field.name in present else pa.nulls(len(batch))
            columns.append(_cast(field.name, column, field.type, categories))
        except _Lossy as error:
            raise BadInput(f"{name}: {error}. Give it one type in all files.") from None
    return pa.RecordBatch.from_arrays(columns, schema=schema)


class _Lossy(Exception):
    """Names the innermost field whose values would change."""


def _cast(path: str, array: pa.Array, kind: pa.DataType, categories: Categories | None) -> pa.Array:
    try:
        return _converted(path, array, kind, categories)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise _Lossy(f"the column {shown_path(path)!r} cannot become {kind} without loss ({error})") from None


def _converted(path: str, array: pa.Array, kind: pa.DataType, categories: Categories | None) -> pa.Array:
    source = array.type
    if source == kind:
        return array
    if types.is_dictionary(kind):
        return (categories or Categories()).encode(path, _cast(path, array, kind.value_type, None), kind)
    if types.is_null(source):
        return pa.nulls(len(array), kind)
    if types.is_dictionary(source):
        values = _cast(path, array.dictionary, kind, None)
        if categories:
            categories.note(path, values)
        return values.take(array.indices)
    if types.is_run_end_encoded(source):
        return _cast(path, pc.run_end_decode(array), kind, categories)
    if types.is_run_end_encoded(kind):
        return pc.run_end_encode(_cast(path, array, kind.value_type, None), run_end_type=kind.run_end_type)
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, _cast(path, array, kind.storage_type, categories))
    if isinstance(source, pa.BaseExtensionType):
        return _cast(path, array.storage, kind, categories)
    mask = array.is_null() if array.null_count else None
    if types.is_struct(kind) and types.is_struct(source):
        present = {field.name: array.field(number) for number, field in enumerate(source)}
        children = [
            _cast(child_path(path, field.name), present.get(field.name, pa.nulls(len(array))), field.type, categories)
            for field in kind
        ]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=mask)
    if all(arrays.is_listlike(each) or is_list_view(each) for each in (source, kind)):
        if is_list_view(source):
            offsets = running_totals(arrays.to_numpy(array.value_lengths().fill_null(0)))
            items = array.flatten() if offsets[-1] else array.values[:0]  # it cannot build every empty array
        else:
            offsets, items = arrays.list_items(array)
        if types.is_map(kind):  # writers name a map's two fields as they please
            items = pa.StructArray.from_arrays(items.flatten(), names=[field.name for field in kind.field(0).type])
        items = _cast(path, items, kind.field(0).type, categories)
        offsets = offsets.astype(np.int64 if str(kind).startswith("large_") else np.int32)
        if types.is_map(kind):
            return pa.MapArray.from_arrays(arrays.from_numpy(offsets), *items.flatten(), type=kind, mask=mask)
        bounds = [offsets[:-1], np.diff(offsets)] if is_list_view(kind) else [offsets]
        buffers = [None if mask is None else pc.invert(mask).buffers()[1]]
        buffers += [] if types.is_fixed_size_list(kind) else map(pa.py_buffer, bounds)
        return pa.Array.from_buffers(kind, len(array), buffers, children=[items])
    return array.cast(kind)
