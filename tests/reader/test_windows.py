"""--window and --stride: samples that are runs of rows."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardtool
from tests.support.cluster import Cluster, read_back
from tests.support.data import FORMATS, flat, write_table
from tests.support.guarantees import batch_sizes, check_reading, formats, fresh_folder, node_lists, seeds, spread
from tests.support.series import write_series

ARRANGEMENTS = {"raw": None, "in order": {"shuffle": False}, "grouped": {"group_by": "user", "order_by": "time"}}


def prepared(folder, sizes, format, arrangement, shards=1):
    raw = write_series(folder / "raw", sizes, format, mixed=arrangement == "grouped")
    if arrangement == "raw":
        return raw
    return shardtool.reshard(raw, folder / "even", nodes=1, shards=shards, **ARRANGEMENTS[arrangement]).dataset


def windows_of(sizes, length, stride=1):
    return [
        tuple(range(first, first + length))
        for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))
        for first in range(start, stop - length + 1, stride)
    ]


def ids_in(window):
    assert all(len(values) == len(window["id"]) for name, values in window.items() if not name.startswith("__"))
    return tuple(map(int, window["id"]))


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@settings(max_examples=settings().max_examples * 2 // 3)
@given(
    formats,
    st.lists(st.integers(1, 24), min_size=1, max_size=6),
    st.integers(1, 7),
    st.integers(1, 4),
    st.integers(1, 12),
    node_lists,
    batch_sizes,
    seeds,
)
def test_windows_are_samples_like_any_other(arrangement, format, sizes, length, stride, shards, ranks, batch, seed):
    expected = windows_of(sizes, length, stride)
    assume(expected)
    with fresh_folder() as folder:
        shards = min(shards, len(sizes) if arrangement == "grouped" else sum(sizes))
        dataset = prepared(folder, sizes, format, arrangement, shards)
        options = {"ranks_per_node": ranks, "seed": seed, "window": length, "stride": stride}
        planned = shardtool.plan(dataset, output=folder / "plan.json", **options)
        assert spread(map(len, check_reading(planned, folder, batch, expected, ids_in))) <= 1
    assert planned.short_groups == sum(size < length for size in sizes)


@pytest.mark.parametrize("format", FORMATS)
def test_a_window_crosses_shards_but_never_source_files(tmp_path, format):
    dataset = prepared(tmp_path, [11, 3, 10], format, "in order", shards=12)
    again = shardtool.reshard(dataset, tmp_path / "again", nodes=1, shards=5, shuffle=False).dataset
    for each in dataset, again:
        shardtool.plan(each, output=tmp_path / "plan.json", nodes=1, window=7, overwrite=True)
        assert list(map(ids_in, read_back(tmp_path / "plan.json", tmp_path))) == windows_of([11, 3, 10], 7)


def test_one_window_on_two_ranks_comes_once_when_masked(tmp_path):
    planned = shardtool.plan(prepared(tmp_path, [9, 8], "jsonl", "raw"), output=tmp_path / "a.json", nodes=2, window=9)
    assert sorted(map(len, check_reading(planned, tmp_path, 2, [tuple(range(9))], ids_in))) == [0, 1]


def test_one_long_series_feeds_every_rank_and_is_stored_once(tmp_path):
    dataset = prepared(tmp_path, [400], "parquet", "in order", shards=16)
    rows = shardtool.plan(dataset, output=tmp_path / "rows.json", nodes=1)
    planned = shardtool.plan(dataset, output=tmp_path / "plan.json", nodes=4, window=21)
    assert [node.samples for node in planned.nodes] == [95] * 4
    assert max(node.shards for node in planned.nodes) <= 6
    assert sum(node.disk_bytes for node in planned.nodes) < 1.5 * rows.nodes[0].disk_bytes


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_numeric_columns_come_as_arrays_also_across_shards(tmp_path, format):
    points = np.arange(24.0).reshape(12, 2) + 0.5
    raw = write_table(tmp_path / f"raw.{format}", {"n": range(12), "point": points.tolist(), "name": ["a"] * 12})
    made = shardtool.reshard(raw, tmp_path / "even", nodes=1, shards=3, shuffle=False)
    shardtool.plan(made.dataset, output=tmp_path / "plan.json", nodes=1, window=3)
    for first, window in enumerate(read_back(tmp_path / "plan.json", tmp_path, lists="numpy")):
        assert window["n"].tolist() == list(range(first, first + 3)) and window["name"] == ["a"] * 3
        assert np.array_equal(window["point"], points[first : first + 3])
    assert first == 9


def test_windows_go_with_columns_pins_and_several_datasets(tmp_path):
    grouped = prepared(tmp_path / "a", [9, 8, 7], "parquet", "grouped", shards=2)
    raw = prepared(tmp_path / "b", [6, 12], "tar", "raw")
    options = {"nodes": 2, "window": 4, "columns": "id", "pin": {"part-1.tar": 0}}
    planned = shardtool.plan(grouped, raw, output=tmp_path / "plan.json", **options)
    expected = [(n, each) for n, sizes in enumerate([[9, 8, 7], [6, 12]]) for each in windows_of(sizes, 4)]
    held = check_reading(planned, tmp_path, 3, expected, lambda window: (window["__dataset__"], ids_in(window)))
    assert set(flat(flat(held))) == {"id", "__key__", "__dataset__", "__padding__"}
    assert all(int(window["id"][0]) < 6 for window in held[1] if window["__dataset__"] == 1)


def test_other_windows_need_no_new_fetch_and_refuse_an_old_state(tmp_path):
    dataset = prepared(tmp_path, [9, 8], "jsonl", "grouped")
    clusters = []
    for stride in 1, 2:
        planned = shardtool.plan(dataset, output=tmp_path / f"{stride}.json", nodes=1, window=3, stride=stride)
        clusters.append(Cluster(planned.manifest, tmp_path))
    assert clusters[1].staged[0].fetched_bytes == 0
    with pytest.raises(shardtool.Error, match="windows"):
        clusters[1].readers(2)[0].load_state_dict(clusters[0].readers(2)[0].state_dict())


@pytest.mark.parametrize("options", [{}, {"align_by": "id"}])
def test_shuffled_rows_make_no_windows_however_they_are_named(tmp_path, options):
    made = shardtool.reshard(prepared(tmp_path, [9, 8], "parquet", "raw"), tmp_path / "even", nodes=2, **options)
    shardtool.reshard(made.dataset, tmp_path / "again", nodes=2, shuffle=False)
    for name, message in [
        ("even", "are shuffled.*--group-by or --no-shuffle"),
        ("again", "are shuffled"),
        ("even/shards", "Plan .*even instead"),
        ("even/shards/*.parquet", "Plan .*even instead"),
    ]:
        with pytest.raises(shardtool.Error, match=message):
            shardtool.plan(tmp_path / name, output=tmp_path / "plan.json", nodes=2, window=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 10}, "No source file of .* has 10 rows, so there are no windows. The longest has 9"),
        ({"window": 0}, "--window must be at least 1"),
        ({"window": 2, "stride": 0}, "--stride must be at least 1"),
        ({"stride": 2}, "needs --window"),
    ],
)
def test_windows_that_cannot_be_had_are_refused(tmp_path, options, message):
    with pytest.raises(shardtool.Error, match=message):
        shardtool.plan(prepared(tmp_path, [9, 8], "jsonl", "raw"), output=tmp_path / "plan.json", nodes=2, **options)
