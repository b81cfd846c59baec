"""Picking rows gives what Arrow gives."""

import numpy as np
import pyarrow as pa
import pytest

from shardtool.formats.tables.taking import take_rows

LISTS = [[1, 2], [], [3], [4, 5, 6], []]
COLUMNS = [
    *(pa.array(LISTS, pa.list_(kind)) for kind in (pa.uint8(), pa.int32(), pa.float64())),
    pa.array(LISTS, pa.list_(pa.field("element", pa.int16(), nullable=False))),
    pa.array(LISTS, pa.large_list(pa.int32())),
    pa.ListArray.from_arrays([1, 3, 3, 4, 7, 7], pa.array(range(10))[2:]),
    pa.array([[]] * 5, pa.list_(pa.int32())),
    pa.array([[1], None, [2], [], [3]]),
    pa.array([[1], [None], [2], [], [3]]),
    pa.array([[True], [False, True], [], [True], []]),
]


@pytest.mark.parametrize("rows", [[], [0], [3, 1, 1, 2, 0]])
@pytest.mark.parametrize("start", [0, 1])
def test_of_lists_of_any_kind(rows, start):
    batch, rows = pa.record_batch(COLUMNS, list(map(str, range(len(COLUMNS)))))[start:], np.array(rows, np.int64)
    taken = take_rows(batch, rows)
    taken.validate(full=True)
    assert taken.equals(batch.take(rows), check_metadata=True)
