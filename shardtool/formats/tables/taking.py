"""Picking rows. Arrow copies a list item by item, but bytes all at once, which is five times as fast for token ids."""

import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.runs import Indices


def take_rows(batch: pa.RecordBatch, rows: Indices) -> pa.RecordBatch:
    if not any(map(pa.types.is_list, batch.schema.types)):  # One call is much quicker for a wide table.
        return batch.take(arrays.from_numpy(rows))
    return pa.RecordBatch.from_arrays([take_values(each, rows) for each in batch.columns], schema=batch.schema)


def take_values(column: pa.Array, rows: Indices) -> pa.Array:
    places, kind = arrays.from_numpy(rows), column.type
    is_dense = pa.types.is_list(kind) and len(rows) and not (column.null_count or column.values.null_count)
    if not (is_dense and (pa.types.is_integer(kind.value_type) or pa.types.is_floating(kind.value_type))):
        return column.take(places)
    items = arrays.to_numpy(column.values)
    taken = arrays.binary(arrays.value_offsets(column) * items.itemsize, items).take(places)
    offsets = arrays.value_offsets(taken) // items.itemsize
    values = pa.Array.from_buffers(kind.value_type, offsets[-1], [None, taken.buffers()[2]])
    return pa.ListArray.from_arrays(arrays.from_numpy(offsets).cast(pa.int32()), values, type=kind)
