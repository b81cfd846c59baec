"""Parquet and Arrow."""

import decimal
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import shardtool
from tests.support.data import write_table
from tests.support.journeys import problems_of

TABLE = pa.table({"id": range(6), "txt": list("abcdef")})
MERGES = {
    "null": (pa.nulls(1), pa.array(["x"]), pa.string()),
    "null in a list": (pa.array([[None]]), pa.array([[1]]), pa.list_(pa.int64())),
    "null in a struct": (pa.array([{"a": None}]), pa.array([{"a": 1.5}]), pa.struct({"a": pa.float64()})),
    "null for a struct": (pa.nulls(1), pa.array([{"a": [1]}]), pa.struct({"a": pa.list_(pa.int64())})),
    "integers": (pa.array([1], pa.int32()), pa.array([2**40]), pa.int64()),
    "signs": (pa.array([-1], pa.int8()), pa.array([255], pa.uint8()), pa.int16()),
    "fractions": (pa.array([2**24 + 1], pa.int32()), pa.array([0.5], pa.float32()), pa.float64()),
    "lists": (pa.array([[1]]), pa.array([[2]], pa.large_list(pa.int32())), pa.large_list(pa.int64())),
    "maps": (
        pa.array([None], pa.map_(pa.string(), pa.int8())),
        pa.array([[("a", 300)]], pa.map_(pa.string(), pa.int16())),
        pa.map_(pa.string(), pa.int16()),
    ),
    "strings": (pa.array(["a"]), pa.array(["b"], pa.large_string()), pa.large_string()),
    "categories": (pa.array(["a"]).dictionary_encode(), pa.array(["b"]), pa.string()),
    "times": (pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("us")), pa.timestamp("us")),
    "decimals": (pa.array([decimal.Decimal("10.5")]), pa.array([decimal.Decimal("0.25")]), pa.decimal128(4, 2)),
}


def labelled(names):
    features = {"label": {"_type": "ClassLabel", "names": names}}
    return pa.table({"label": [0, 1]}, metadata={"huggingface": json.dumps({"info": {"features": features}})})


def write_stream(path, table, **options):
    with pa.ipc.new_stream(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as stream:
        stream.write_table(table, max_chunksize=2)
    return path


@pytest.mark.parametrize(("format", "order"), [("parquet", [0, 1]), ("parquet", [1, 0]), ("arrow", [0, 1])])
def test_types_that_differ_by_file_are_widened(tmp_path, go, format, order):
    """Each case is a column."""
    for number, side in enumerate(order):
        write_table(tmp_path / f"{number}.{format}", {name: case[side] for name, case in MERGES.items()})
    assert go.both(tmp_path) == [{name: case[side][0].as_py() for name, case in MERGES.items()} for side in order]
    shard = f"{go.result.dataset}/shards/shard-00000.{format}"
    schema = pq.read_schema(shard) if format == "parquet" else pa.ipc.open_file(shard).schema
    assert {field.name: field.type for field in schema} == {name: common for name, (_, _, common) in MERGES.items()}
    assert "reshard widens" in problems_of(tmp_path)


def test_late_and_swapped_columns_are_matched_by_name(tmp_path, go):
    required = pa.schema([pa.field("a", pa.int64(), False), ("s", pa.struct({"x": pa.int64()}))])
    write_table(tmp_path / "0.parquet", pa.table({"a": [1], "s": [{"x": 2}]}, required))
    write_table(tmp_path / "1.parquet", {"c": ["late"], "s": [{"y": 4, "x": 3}]})
    assert go.both(tmp_path) == [
        {"a": 1, "s": {"x": 2, "y": None}, "c": None},
        {"a": None, "s": {"x": 3, "y": 4}, "c": "late"},
    ]


@pytest.mark.parametrize(("first", "second"), [([1], ["1"]), ([True], [1]), ([b"a"], ["a"]), ([[1]], [1])])
def test_types_that_conflict_are_refused_with_both_files(tmp_path, go, first, second):
    write_table(tmp_path / "0.parquet", {"other": [0]})
    write_table(tmp_path / "1.parquet", {"price": first})
    write_table(tmp_path / "2.parquet", {"price": second})
    message = go.refused(tmp_path)
    assert "'price'" in message and "1.parquet" in message and "2.parquet" in message


def test_widening_that_would_change_a_value_is_refused(tmp_path, go):
    write_table(tmp_path / "0.parquet", {"x": [2**53 + 1]})
    write_table(tmp_path / "1.parquet", {"x": [0.5]})
    assert "0.parquet: the column 'x' cannot become double without loss" in go.refusal(tmp_path)
    with pytest.raises(shardtool.Error, match="cannot become double without loss"):
        shardtool.plan(tmp_path, output=go.fresh() / "manifest.json", world_size=1)


def test_thousands_of_one_row_groups_become_one(tmp_path, go):
    pq.write_table(pa.table({"id": range(5000)}), tmp_path / "x.parquet", row_group_size=1)
    shard = pq.ParquetFile(go.reshard(tmp_path, memory="1MB") / "shards/shard-00000.parquet")
    assert shard.num_row_groups == 1
    assert shard.read()["id"].to_pylist() == list(range(5000))


def test_hive_folders_become_columns_and_the_rest_is_skipped(tmp_path, go):
    write_table(tmp_path / "p=1/city=S%C3%A3o Paulo/a.parquet", {"id": [1]})
    write_table(tmp_path / "p=2/city=__HIVE_DEFAULT_PARTITION__/b.parquet", {"id": [2]})
    write_table(tmp_path / "p=3/city=x/empty.parquet", {"id": pa.array([], pa.string())})
    for name in "_SUCCESS", "p=1/.a.crc", "_metadata", "_committed_123":
        (tmp_path / name).write_bytes(b"PAR1\0")
    assert go.both(tmp_path) == [{"id": 1, "p": 1, "city": "São Paulo"}, {"id": 2, "p": 2, "city": None}]
    assert go.result.ignored == {"files that are not data": 4}
    assert "empty.parquet: It has no samples" in problems_of(tmp_path)


def test_label_lists_that_conflict_are_refused(tmp_path, go):
    write_table(tmp_path / "0.parquet", labelled(["cat", "dog"]))
    write_table(tmp_path / "1.parquet", labelled(["dog", "cat"]))
    assert "'label' has the labels ['cat', 'dog'] in" in go.refused(tmp_path)


def test_row_groups_are_trusted_over_the_footers_total(tmp_path, go):
    source = tmp_path / "x.parquet"
    pq.write_table(TABLE, source, row_group_size=3)
    total = b"\x16\x0c\x19\x2c"  # in Thrift: 6 rows, then a list of 2 row groups
    source.write_bytes(source.read_bytes().replace(total, b"\x16\x00\x19\x2c"))
    assert pq.read_metadata(source).num_rows == 0
    assert go.both(source) == TABLE.to_pylist()
    assert "Its footer says 0 rows, but its row groups hold 6" in problems_of(source)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_table(path, TABLE),
        lambda path: write_stream(path, TABLE),
        lambda path: write_stream(path, TABLE, compression="zstd"),
        lambda path: pyarrow.feather.write_feather(TABLE, path),
        lambda path: path.write_bytes(gzip.compress(write_stream(path, TABLE).read_bytes())),
        lambda path: pq.write_table(TABLE, path),
    ],
    ids=["file", "stream", "zstd buffers", "feather", "gzip", "really Parquet"],
)
def test_every_arrow_layout_is_read(tmp_path, go, write):
    write(tmp_path / "x.arrow")
    assert go.both(tmp_path) == TABLE.to_pylist()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda data: data[:-8], "cut short"), (lambda data: data[:-30], ""), (lambda data: data * 2, "more follows")],
)
def test_a_damaged_arrow_stream_is_refused(tmp_path, go, damage, cause):
    source = write_stream(tmp_path / "x.arrow", TABLE)
    source.write_bytes(damage(source.read_bytes()))
    message = go.refused(source)
    assert "x.arrow cannot be read" in message and cause in message


@pytest.mark.parametrize("format", ["parquet", "arrow"])
@pytest.mark.parametrize("size", [0, 5, -3])
def test_a_cut_table_is_refused_or_skipped(tmp_path, go, format, size):
    write_table(tmp_path / f"a.{format}", TABLE)
    cut = write_table(tmp_path / f"b.{format}", TABLE)
    cut.write_bytes(cut.read_bytes()[:size])
    assert f"b.{format} cannot be read" in go.refused(tmp_path)
    assert go.resharded(tmp_path, skip_bad=True) == TABLE.to_pylist()
    assert [each.file for each in go.result.skipped] == [str(cut)]


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_tables_joined_by_cat_are_not_taken_for_the_first(tmp_path, go, format):
    source = tmp_path / f"x.{format}"
    source.write_bytes(b"".join([write_table(source, {"id": [number]}).read_bytes() for number in range(2)]))
    assert "files joined together" in go.refused(source)


def test_null_lists_of_fixed_size_are_written_only_if_pyarrow_can_read_them_back(tmp_path, go):
    table = pa.table({"x": pa.array([None, [1, 2]], pa.list_(pa.int8(), 2))})
    source = write_table(tmp_path / "x.arrow", table)
    try:
        pq.read_table(write_table(tmp_path / "x.parquet", table))
    except (pa.ArrowException, OSError):
        assert "'x' has nulls among lists of fixed size" in go.refusal(source, format="parquet")
    else:
        assert go.resharded(source, format="parquet") == table.to_pylist()


def test_a_dictionary_too_large_for_categories_may_begin_with_nulls(tmp_path, go):
    names = [None, "a" * 2_000_000, "b"]
    columns = {"name": pa.array(names).dictionary_encode(), "fills a group": [bytes(2**24), b"", b""]}
    assert [row["name"] for row in go.resharded(write_table(tmp_path / "x.arrow", columns))] == names


def test_a_file_with_a_damaged_page_is_left_out_whole(tmp_path, go):
    write_table(tmp_path / "a.parquet", TABLE)
    damaged = tmp_path / "b.parquet"
    pq.write_table(pa.table({"id": np.arange(9000)}), damaged, row_group_size=1000, write_page_checksum=True)
    data = bytearray(damaged.read_bytes())
    data[len(data) // 2] ^= 1
    damaged.write_bytes(data)
    assert "b.parquet cannot be read" in go.refusal(tmp_path)
    assert go.resharded(tmp_path, skip_bad=True) == TABLE.to_pylist()


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_two_columns_with_one_name_are_refused(tmp_path, go, format):
    source = write_table(tmp_path / f"x.{format}", TABLE.rename_columns(["a", "a"]))
    assert "two of its columns are named 'a'" in go.refused(source)


@pytest.mark.frameworks
@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_a_pandas_frame_comes_back_with_its_categories_and_index(tmp_path, go, format):
    pd = pytest.importorskip("pandas")
    sizes = pd.Categorical(["large", "small", None, "large"] * 50, ["small", "unused", "large"], ordered=True)
    frame = pd.DataFrame({"size": sizes, "count": pd.array([1, None] * 100, "Int64")}, index=range(7, 207))
    frame.to_parquet(tmp_path / "x.parquet", index=True, row_group_size=30)
    shards = sorted((go.reshard(tmp_path, shuffle=True, shards=4, format=format) / "shards").iterdir())
    read = pd.concat(map(pd.read_parquet if format == "parquet" else pd.read_feather, shards))
    pd.testing.assert_frame_equal(read.sort_index(), frame, check_index_type=False)


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_categories_of_many_files_get_indices_that_hold_them_all(tmp_path, go, format):
    names = [f"name {number}" for number in range(300)]
    for part in range(3):
        column = pa.array(names[100 * part : 100 * part + 100], pa.dictionary(pa.int8(), pa.string()))
        write_table(tmp_path / f"{part}.arrow", {"x": column})
    assert [sample["x"] for sample in go.resharded(tmp_path, format=format)] == names


def test_only_columns_whose_values_repeat_get_a_dictionary(tmp_path):
    ids = range(5000)
    unique = {"id": ids, "score": [n / 7 for n in ids], "url": [f"u{n}" for n in ids]}
    repeating = {"label": [n % 1000 for n in ids], "lang": ["en", "de"] * 2500, "lists": [[n] for n in ids]}
    table = pa.table(unique | repeating | {"category": pa.array(map(str, ids)).dictionary_encode()})
    pq.write_table(table, tmp_path / "raw.parquet")
    shardtool.reshard(tmp_path / "raw.parquet", tmp_path / "out", world_size=1, shuffle=False)
    file = pq.ParquetFile(tmp_path / "out/shards/shard-00000.parquet")
    columns = list(map(file.metadata.row_group(0).column, range(table.num_columns)))
    assert [each.path_in_schema for each in columns if not each.has_dictionary_page] == list(unique)
    assert all(each.statistics.has_min_max for each in columns)
    assert file.read().to_pylist() == table.to_pylist()
