"""Copying the samples of local tars straight from their sources. Only their offsets were shuffled."""

import os
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.runs import running_totals
from shardtool.formats.tar import INLINE
from shardtool.resharding import ordering
from shardtool.storage import Entry
from shardtool.storage.backend import changed
from shardtool.storage.local import check_unchanged

_OPEN_FILES = 128


class Sources(dict[int, int]):
    """The descriptors of sources by their numbers, opened on demand."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries

    def __missing__(self, source: int) -> int:
        if len(self) == _OPEN_FILES:
            self._close(next(iter(self)))
        self[source] = os.open(self._entries[source].url, os.O_RDONLY)
        return self[source]

    def _close(self, source: int) -> None:
        descriptor = self.pop(source)
        try:
            check_unchanged(self._entries[source], descriptor)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        """Raises if a source has changed since it was scanned."""
        try:
            for source in list(self):
                self._close(source)
        finally:
            while self:
                os.close(self.popitem()[1])

    def resolved(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        offsets = arrays.to_numpy(batch["offset"])
        if (offsets == INLINE).all():
            return batch
        bounds = running_totals(arrays.to_numpy(batch["length"]))
        data = memoryview(pa.allocate_buffer(bounds[-1])).cast("B")
        sources = ordering.source_of(arrays.to_numpy(batch[ordering.ORIGIN]))
        rows = np.flatnonzero(offsets != INLINE)
        # One system call for each sample is all the work, so the loop is left to `map`.
        descriptors = map(self.__getitem__, sources[rows].tolist())
        targets = map(data.__getitem__, map(slice, bounds[rows].tolist(), bounds[rows + 1].tolist()))
        counts = np.fromiter(map(os.preadv, descriptors, zip(targets), offsets[rows].tolist()), np.int64, len(rows))
        for row in rows[counts != np.diff(bounds)[rows]]:
            raise changed(self._entries[sources[row]].url)
        for row in np.flatnonzero(offsets == INLINE).tolist():
            data[bounds[row] : bounds[row + 1]] = batch["data"][row].as_py()
        return batch.set_column(batch.schema.get_field_index("data"), "data", arrays.binary(bounds, data))
