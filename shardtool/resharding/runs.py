"""A run: the batches that one task holds in memory, in order to take their rows in another order."""

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.runs import Indices
from shardtool.formats.tables.casting import conform
from shardtool.formats.tables.taking import take_rows
from shardtool.resharding import ordering

# With less in a value or in a batch, making a view costs as much as the copy that it saves.
_LONG_VALUE_BYTES, _LONG_COLUMN_BYTES = 64, 2**18
_VIEW_REACH = 2**31


def joined(batches: list[pa.RecordBatch], schema: pa.Schema) -> pa.RecordBatch:
    """Empties `batches`, so that only one copy stays in memory."""
    batches[:] = [conform(batch, schema, "The source") for batch in batches]
    result = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
    batches.clear()
    return result


class Run:
    """Only the short columns are joined. Long text and bytes stay where they are, until their rows are taken."""

    def __init__(self, batches: list[pa.RecordBatch], schema: pa.Schema) -> None:
        """Empties `batches`."""
        batches[:] = [conform(batch, schema, "The source") for batch in batches]
        texts = (name for name in ordering.payload(schema) if arrays.is_byteslike(schema.field(name).type))
        columns = {name: [batch[name] for batch in batches] for name in texts}
        self._schema = schema
        self._long = {name: _Views(parts) for name, parts in columns.items() if _is_worth_views(parts)}
        if self._long:
            batches[:] = [batch.drop_columns(list(self._long)) for batch in batches]
        self.tags = joined(batches, batches[0].schema)  # It has every column of `ordering`, and perhaps others.

    def __len__(self) -> int:
        return len(self.tags)

    def take(self, rows: Indices) -> pa.RecordBatch:
        # One row alone may be a giant, and a slice does not copy it.
        return self._with_long(self.tags.slice(rows[0], 1) if len(rows) == 1 else take_rows(self.tags, rows), rows)

    def whole(self) -> pa.RecordBatch:
        """The run lets go of its parts, so that only one copy stays in memory."""
        self.tags, self._long = self._with_long(self.tags, np.arange(len(self))), {}
        return self.tags

    def _with_long(self, batch: pa.RecordBatch, rows: Indices) -> pa.RecordBatch:
        for name, views in self._long.items():
            batch = batch.add_column(self._schema.get_field_index(name), self._schema.field(name), views.take(rows))
        return batch


def _is_worth_views(parts: list[pa.Array]) -> bool:
    sizes = [part.get_total_buffer_size() for part in parts]
    least = max(_LONG_VALUE_BYTES * sum(map(len, parts)), _LONG_COLUMN_BYTES * len(parts))
    return len(parts) > 1 and sum(sizes) >= least and max(sizes) < _VIEW_REACH


class _Views:
    """Arrow's views of text or bytes: 16 bytes for each value, which say where it lies."""

    def __init__(self, parts: list[pa.Array]) -> None:
        self._type = parts[0].type
        self._view_type = pa.string_view() if "string" in str(self._type) else pa.binary_view()
        views = pa.concat_arrays([part.cast(self._view_type) for part in parts])
        validity, places, *self._values = views.buffers()
        # Arrow cannot take from views, but it can take them as plain bytes.
        self._places = pa.Array.from_buffers(pa.binary(16), len(views), [validity, places])

    def take(self, rows: Indices) -> pa.Array:
        buffers = self._places.take(arrays.from_numpy(rows)).buffers() + self._values
        return pa.Array.from_buffers(self._view_type, len(rows), buffers).cast(self._type)
