"""A run gives the rows that joining its batches would."""

import numpy as np
import pyarrow as pa
import pytest

from shardtool.resharding import ordering
from shardtool.resharding.runs import Run

LONG = [None if n % 7 == 0 else f"é{n}" * (n % 5 * 200) for n in range(900)]


def batches_of(kind):
    """Slices, a batch whose values all fit within their views, and one that lacks a column."""
    parts = [LONG, ["a", None, ""], LONG[::-1]]
    texts = [pa.array(each).cast(kind) for each in parts]
    made = [pa.record_batch({"a": each, "n": range(len(each)), "b": each, ordering.KEY: each}) for each in texts]
    return [made[0][3:], made[1], made[2][:-3].drop_columns(["b"])], made[0].schema


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary(), pa.large_binary()], ids=str)
def test_rows_are_taken_as_from_the_joined_batches(kind):
    batches, schema = batches_of(kind)
    expected = pa.concat_tables([pa.table(each) for each in batches], promote_options="default")
    run = Run(batches, schema)
    assert run.tags.schema.names == ["n", ordering.KEY]
    for rows in np.random.default_rng(0).permutation(len(run)), np.array([5]), np.array([898]), np.arange(897, 900):
        taken = run.take(rows)
        taken.validate(full=True)
        assert pa.table(taken).equals(expected.take(rows))
    assert pa.table(run.whole()).equals(expected)
    assert pa.table(run.take(np.array([9, 2]))).equals(expected.take([9, 2]))


def test_long_text_is_not_copied_before_it_is_taken():
    batch = pa.record_batch({"text": LONG, "n": range(len(LONG))})
    before = pa.total_allocated_bytes()
    run = Run([batch] * 4, batch.schema)
    assert len(run) == 4 * len(batch)
    assert pa.total_allocated_bytes() - before < batch.nbytes / 4
