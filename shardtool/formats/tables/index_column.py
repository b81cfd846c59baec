"""Giving a file's pandas RangeIndex a column, so that each id stays with its row when rows move."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.formats.base import Findings
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables import pandas_metadata


class IndexColumn:
    """Changes nothing for a file that has no range, or whose range is the default one.

    `count_rows` is called only if a range matters. `is_packed_like_a_shard` tells whether the file is compressed as
    `reshard` would have compressed it.
    """

    def __init__(
        self,
        source: OpenFile,
        schema: pa.Schema,
        count_rows: Callable[[], int],
        is_packed_like_a_shard: Callable[[], bool],
    ) -> None:
        self._file = source.file
        self._schema = schema
        self._index = index = pandas_metadata.range_index(schema)
        self._column: str | None = None
        self._doubt = ""
        if index is None:
            return
        column, common = _free_name(index.name, [*schema.names, *source.file.constants]), source.reading.schema
        # The common schema decides where there is one. So a default index gets a column if other files continue it.
        is_wanted = not index.is_default if common is None else pandas_metadata.is_from_range(common, column)
        if is_wanted and index.fits(count_rows()):
            from shardtool.legacy import copied_ranges

            if copied_ranges.has_shard_name(source.file.entry.url) and is_packed_like_a_shard():
                self._doubt = copied_ranges.DOUBT
            else:
                self._column = column

    def schema(self, findings: Findings) -> pa.Schema:
        """A range that gives no ids is removed, or pandas would apply it to any shard of its length."""
        if self._doubt and not self._file.hash:  # With an index, it is surely such a shard.
            findings.doubt(self._file, self._doubt, "leave the ids out", "left-out")
        if self._index and self._column is not None:
            return pandas_metadata.with_index_column(self._schema, self._index, self._column)
        is_stale = self._index and not self._index.is_default
        return pandas_metadata.without_index(self._schema) if is_stale else self._schema

    def added_to(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        row = self._file.first_row
        for batch in batches:
            if self._index and self._column is not None:
                ids = self._index.ids.start + self._index.ids.step * np.arange(row, row + len(batch), dtype=np.int64)
                batch = batch.append_column(self._column, arrays.from_numpy(ids))
                row += len(batch)
            yield batch


def _free_name(name: str | None, taken: list[str]) -> str:
    """As in pandas, an index whose name a column has already is stored like an unnamed one."""
    numbered = (f"__index_level_{number}__" for number in itertools.count())
    return next(each for each in itertools.chain([name], numbered) if each is not None and each not in taken)
