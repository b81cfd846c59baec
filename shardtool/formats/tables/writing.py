"""What the Parquet and Arrow writers share."""

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.giants import make_room
from shardtool.core.runs import Indices
from shardtool.documents.records import RecordLayout
from shardtool.formats.base import Findings, Write
from shardtool.formats.tables.casting import Categories, conform
from shardtool.formats.tables.records import row_overhead, staged_overhead
from shardtool.formats.tables.schemas import plain

ROW_GROUP_BYTES = 16 * 2**20
_SMALLEST_ROW_BYTES = 16  # so that a group has at most 2**20 rows


class ArrowSink:
    """A write function as the file that pyarrow expects."""

    closed = False

    def __init__(self, write: Write) -> None:
        self._write = write
        self._failed = False

    def write(self, data: bytes) -> None:
        # A writer that is dropped after a failure still tries to add its footer.
        if not self._failed:
            self._failed = True
            self._write(data)
            self._failed = False

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


def count_columns(batch: pa.RecordBatch, findings: Findings) -> int:
    total = 0
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        size = int(arrays.value_sizes(column).sum())
        findings.count_field(name, len(column) - column.null_count, size)
        total += size
    return total


class TableWriter:
    """A shard of plain rows, written group by group with its real types restored."""

    def __init__(self, schema: pa.Schema, findings: Findings) -> None:
        self._schema = schema
        self._findings = findings
        self._layout = RecordLayout(plain(schema))
        self._staged_bytes = staged_overhead(self._layout.schema)
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0

    def write(self, batch: pa.RecordBatch) -> None:
        """Rows are cut into groups by their sizes alone, whatever batches they arrive in."""
        sizes = np.maximum(arrays.row_sizes(batch), _SMALLEST_ROW_BYTES)
        start = 0
        # A giant row is a group of its own, since joining it to others would copy it.
        for giant in np.flatnonzero(sizes >= ROW_GROUP_BYTES).tolist():
            self._add(batch[start:giant], sizes[start:giant])
            self._flush()
            start = giant
        self._add(batch[start:], sizes[start:])

    def close(self) -> int:
        self._flush()
        self._finish()
        return self._staged_bytes

    def _add(self, batch: pa.RecordBatch, sizes: Indices) -> None:
        totals = np.cumsum(sizes)
        while len(totals):
            count = min(len(totals), int(np.searchsorted(totals, ROW_GROUP_BYTES - self._pending_bytes)) + 1)
            self._pending.append(batch.slice(0, count))
            self._pending_bytes += int(totals[count - 1])
            batch, totals = batch.slice(count), totals[count:] - totals[count - 1]
            if self._pending_bytes >= ROW_GROUP_BYTES:
                self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        table, self._pending, self._pending_bytes = pa.Table.from_batches(self._pending), [], 0
        # Page boundaries, and so the bytes written, would otherwise depend on the chunks.
        for batch in table.combine_chunks().to_batches():
            self._staged_bytes += count_columns(batch, self._findings) + row_overhead(self._layout, batch)
            make_room(batch.nbytes)
            self._write_group(batch)

    def _restored(self, batch: pa.RecordBatch, categories: Categories) -> pa.RecordBatch:
        return conform(batch, self._schema, "The output", categories)

    def _write_group(self, batch: pa.RecordBatch) -> None:
        raise NotImplementedError

    def _finish(self) -> None:
        raise NotImplementedError
