"""--group-by and --order-by: a group's rows stay together and in order."""

import datetime
import decimal
import itertools
import json
import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from tests.support.cluster import Cluster
from tests.support.data import FORMATS, contents, flat, id_of, read_shards, write_table
from tests.support.guarantees import batch_sizes, check_reading, formats, fresh_folder, node_lists, seeds, spread
from tests.support.series import write_series
from tests.support.workers import reshard_with_workers

ORDERED = {"group_by": "user", "order_by": "time"}


def groups_of(samples):
    """(user, times) for each run of one user's rows."""
    runs = itertools.groupby(samples, lambda sample: int(sample["user"]))
    return [(user, [int(sample["time"]) for sample in run]) for user, run in runs]


def whole_groups(sizes):
    return [(user, list(range(size))) for user, size in enumerate(sizes)]


@given(
    formats,
    st.lists(st.integers(1, 4) | st.integers(1, 25), min_size=9, max_size=16),
    st.integers(1, 4),
    st.integers(1, 2),
    node_lists,
    batch_sizes,
    seeds,
)
def test_groups_stay_whole_and_in_order_on_any_nodes(format, sizes, world, per_rank, ranks, batch_size, seed):
    with fresh_folder() as folder:
        raw = write_series(folder / "raw", sizes, format)
        made = shardtool.reshard(raw, folder / "even", world_size=world, shards=world * per_rank, seed=seed, **ORDERED)
        shards = read_shards(made.dataset)
        assert sorted(flat(map(groups_of, shards))) == whole_groups(sizes)
        loads = [sum(map(len, shards[first : first + per_rank])) for first in range(0, len(shards), per_rank)]
        assert len(loads) == world and all(shards) and made.padding == max(loads) * world - sum(sizes)

        planned = shardtool.plan(made.dataset, output=folder / "plan.json", ranks_per_node=ranks, seed=seed)
        check_reading(planned, folder, batch_size, range(sum(sizes)))
        clients = Cluster(planned.manifest, folder).readers(batch_size, shuffle=False, remainder="keep")
        assert sorted(flat(groups_of(flat(client)) for client in clients)) == whole_groups(sizes)
    assert per_rank > 1 or spread(loads) <= max(sizes)


def test_groups_are_shuffled_by_the_seed_and_balanced_by_rows(tmp_path):
    sizes = sorted(random.Random(0).choices(range(1, 30), k=200))
    raw = write_series(tmp_path / "raw", sizes, "parquet")
    orders = []
    for seed in 0, 1:
        made = shardtool.reshard(raw, tmp_path / f"even-{seed}", nodes=4, seed=seed, **ORDERED)
        shards = read_shards(made.dataset)
        assert spread(map(len, shards)) <= max(sizes)
        orders.append([user for user, _ in groups_of(flat(shards))])
        assert abs(np.corrcoef(orders[-1], range(200))[0, 1]) < 0.2
    assert orders[0] != orders[1]


@pytest.mark.parametrize("format", FORMATS)
def test_a_group_larger_than_memory_is_sorted_and_changes_no_byte(tmp_path, format):
    sizes = [3, 40, 1200, 1, 17, 60, 9]
    raw = write_series(tmp_path / "raw", sizes, format, width=500)
    options = {"nodes": 2, "shards": 4, **ORDERED}
    shardtool.reshard(raw, tmp_path / "tight", memory="200kB", **options)
    reshard_with_workers(raw, tmp_path / "ample", **options)
    assert sorted(flat(map(groups_of, read_shards(tmp_path / "tight")))) == whole_groups(sizes)
    assert contents(tmp_path / "tight") == contents(tmp_path / "ample")
    assert not shardtool.verify(tmp_path / "tight", against=raw).problems


@pytest.mark.parametrize("order_by", [None, "tie"])
def test_rows_that_tie_keep_the_order_of_the_source_at_any_memory(tmp_path, order_by):
    rows = 3000
    table = {"id": range(rows), "user": [n % 2 for n in range(rows)], "tie": [0] * rows, "txt": ["x" * 200] * rows}
    raw = write_table(tmp_path / "raw.parquet", table)
    made = shardtool.reshard(raw, tmp_path / "even", nodes=2, group_by="user", order_by=order_by, memory="200kB")
    found = sorted(list(map(id_of, shard)) for shard in read_shards(made.dataset))
    assert found == [list(range(0, rows, 2)), list(range(1, rows, 2))]


def order_given(tmp_path, source):
    made = shardtool.reshard(source, tmp_path / "even", nodes=1, **ORDERED)
    return list(map(id_of, read_shards(made.dataset)[0]))


@pytest.mark.parametrize(
    "times",
    [
        pa.array([-1e300, -2.5, 0, 9, 10, float("inf")]),
        pa.array(np.array([-2.5, 0, 9, 10], np.float16)),
        pa.array(["10", "9", "a", "é"]),
        pa.array(["a", "b", "c"]).dictionary_encode(),
        pa.array([datetime.datetime(year, 1, 1) for year in (1960, 1999, 2020)], pa.timestamp("ms", "UTC")),
        pa.array(map(decimal.Decimal, ["-1.5", "9.0", "10.0"])),
        pa.array([False, True]),
    ],
    ids=lambda times: str(times.type),
)
def test_a_column_is_ordered_by_its_type(tmp_path, times):
    table = pa.table({"id": range(len(times)), "user": [0] * len(times), "time": times})[::-1]
    assert order_given(tmp_path, write_table(tmp_path / "raw.arrow", table)) == list(range(len(times)))


def test_json_numbers_are_ordered_exactly_and_before_text(tmp_path):
    times = [-1e300, -3, -0.5, 0, 9, 9.5, 10, 2**60, 2**60 + 1, 1e40, 2e300, "10", "9"]
    lines = [json.dumps({"id": n, "user": 0, "time": time}) for n, time in enumerate(times)]
    (tmp_path / "raw.jsonl").write_text("\n".join(reversed(lines)))
    assert order_given(tmp_path, tmp_path / "raw.jsonl") == list(range(len(times)))


def test_files_may_differ_in_the_width_of_their_columns(tmp_path):
    for kind, ids in ("int8", [2, 0]), ("int64", [3, 1]):
        write_table(
            tmp_path / f"raw/{kind}.parquet", {"id": ids, "user": pa.array([7, 7], kind), "time": pa.array(ids, kind)}
        )
    assert order_given(tmp_path, tmp_path / "raw") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"user": [1, None, 2]}, {}, "'user' is null or missing in sample 1"),
        ({"time": [1.0, 2.0, float("nan")]}, {}, "'time' is null or missing in sample 2"),
        ({"time": [[1], [2], [3]]}, {}, "'time' holds list.*, which has no order"),
        ({"time": pa.array([(1, 2, 3)] * 3, pa.month_day_nano_interval())}, {}, "which has no order"),
        ({}, {"order_by": "day"}, "no column 'day'. Choose from: user, time"),
        ({}, {"group_by": None}, "--order-by .* needs --group-by"),
        ({}, {"shuffle": False}, "Leave out --no-shuffle"),
    ],
)
def test_what_cannot_be_grouped_is_refused(tmp_path, columns, options, message):
    raw = write_table(tmp_path / "raw.arrow", {"user": [1, 1, 2], "time": [1, 2, 3], **columns})
    with pytest.raises(shardtool.Error, match=message):
        shardtool.reshard(raw, tmp_path / "even", **{"nodes": 2, **ORDERED, **options})
    assert not contents(tmp_path / "even")


def test_plan_will_not_split_a_group_to_fill_a_rank(tmp_path):
    made = shardtool.reshard(write_series(tmp_path / "raw", [20, 30], "jsonl"), tmp_path / "even", nodes=1, **ORDERED)
    planned = shardtool.plan(made.dataset, output=tmp_path / "three.json", nodes=3)
    assert sorted(node.samples for node in planned.nodes) == [0, 20, 30] and '"mask"' in planned.remainder_advice
    (tmp_path / "even/groups/shard-00000.json").write_text("[25,25]")
    with pytest.raises(shardtool.Error, match=r"shard-00000\.json is damaged"):
        shardtool.plan(made.dataset, output=tmp_path / "plan.json", nodes=2)
