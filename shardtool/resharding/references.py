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


class Sources:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._open: dict[int, int] = {}

    def _descriptor(self, source: int) -> int:
        if len(self._open) == _OPEN_FILES:
            self._close(next(iter(self._open)))
        self._open[source] = os.open(self._entries[source].url, os.O_RDONLY)
        return self._open[source]

    def _close(self, source: int) -> None:
        descriptor = self._open.pop(source)
        try:
            check_unchanged(self._entries[source], descriptor)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        """Raises if a source has changed since it was scanned."""
        try:
            for source in list(self._open):
                self._close(source)
        finally:
            while self._open:
                os.close(self._open.popitem()[1])

    def resolved(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        offsets = arrays.to_numpy(batch["offset"])
        if (offsets == INLINE).all():
            return batch
        bounds = running_totals(arrays.to_numpy(batch["length"]))
        data = memoryview(pa.allocate_buffer(bounds[-1])).cast("B")
        sources = ordering.source_of(arrays.to_numpy(batch[ordering.ORIGIN]))
        rows = np.flatnonzero(offsets != INLINE)
        opened = self._open
        for source, offset, start, stop in zip(
            sources[rows].tolist(),
            offsets[rows].tolist(),
            bounds[rows].tolist(),
            bounds[rows + 1].tolist(),
            strict=True,
        ):
            if os.preadv(opened.get(source) or self._descriptor(source), [data[start:stop]], offset) != stop - start:
                raise changed(self._entries[source].url)
        for row in np.flatnonzero(offsets == INLINE).tolist():
            data[bounds[row] : bounds[row + 1]] = batch["data"][row].as_py()
        return batch.set_column(batch.schema.get_field_index("data"), "data", arrays.binary(bounds, data))
