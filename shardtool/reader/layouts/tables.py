"""What the two layouts of a table share."""

import numpy as np

from shardtool.core.runs import Indices
from shardtool.reader.columns import Columns, merged
from shardtool.reader.layouts.base import Form
from shardtool.reader.layouts.building import Table

_MOST_BYTES = 2**30  # in one Arrow array, whose offsets may have 32 bits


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
