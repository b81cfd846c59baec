"""A pandas RangeIndex, which a file holds only in its metadata."""

import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import shardtool
from shardtool.formats.tables import pandas_metadata
from shardtool.resharding import inputs
from tests.support.cluster import Cluster, read_back
from tests.support.data import flat
from tests.support.journeys import problems_of

UNNAMED = "__index_level_0__"
both_formats = pytest.mark.parametrize("format", ["parquet", "arrow"])


def write(path, values, ids, name=None, column="v", **options):
    """A file as pandas writes it. Each value is the id that its row should get."""
    level = {"kind": "range", "name": name, "start": ids.start, "stop": ids.stop, "step": ids.step}
    columns = [{"name": column, "field_name": column, "pandas_type": "int64", "numpy_type": "int64", "metadata": None}]
    metadata = {"pandas": json.dumps({"index_columns": [level], "columns": columns})}
    table = pa.table({column: pa.array(values, pa.int64())}, metadata=metadata)
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=3, **options)
    else:
        pyarrow.feather.write_feather(table, path, chunksize=3, **options)
    return path


def pairs(ids, name):
    return [{"v": n, name: n} for n in ids]


@pytest.fixture(name="without_ids")
def reading_without_ids(monkeypatch):
    """Until `undo`, ranges are ignored and carried along, as release 0.1.0 did."""
    monkeypatch.setattr(pandas_metadata, "range_index", lambda schema: None)
    monkeypatch.setattr(pandas_metadata, "_id_level", lambda schema: None)
    return monkeypatch


@both_formats
@pytest.mark.parametrize(
    ("ids", "name"),
    [(range(101, 108), "id"), (range(7), "id"), (range(0, 14, 2), None), (range(2**63 - 1, -(2**63), -(2**62)), None)],
)
def test_a_named_or_shifted_index_is_a_column(tmp_path, go, format, ids, name):
    write(tmp_path / f"0.{format}", ids, ids, name)
    assert go.both(tmp_path) == pairs(ids, name or UNNAMED)
    assert list(shardtool.inspect(tmp_path).fields) == ["v", name or UNNAMED]
    assert not problems_of(tmp_path)


@both_formats
def test_default_indexes_give_no_column(tmp_path, go, format):
    for part in range(2):
        write(tmp_path / f"{part}.{format}", range(2 * part, 2 * part + 2), range(2))
    assert go.both(tmp_path) == [{"v": value} for value in range(4)]


@both_formats
@pytest.mark.parametrize("names", ["abc", "cab"])
def test_the_first_part_of_a_cut_frame_has_ids_too(tmp_path, go, format, names):
    for name, ids in zip(names, [range(4), range(4, 8), range(8, 10)], strict=True):
        write(tmp_path / f"{name}.{format}", ids, ids)
    assert sorted(go.both(tmp_path), key=lambda sample: sample["v"]) == pairs(range(10), UNNAMED)


def test_workers_that_share_a_file_count_from_their_own_first_row(tmp_path, go, monkeypatch):
    write(tmp_path / "0.parquet", range(5, 45, 2), range(5, 45, 2), "id")
    cut, parts = inputs.file_portions, []
    monkeypatch.setattr(inputs, "file_portions", lambda files, found, _: parts.extend(cut(files, found, 1)) or parts)
    assert go.resharded(tmp_path) == pairs(range(5, 45, 2), "id")
    assert len(parts) == 7


@pytest.mark.parametrize("format", ["arrow", "jsonl", "tar"])
def test_ids_survive_conversion(tmp_path, go, format):
    write(tmp_path / "0.parquet", range(5, 9), range(5, 9), "id")
    samples = go.resharded(tmp_path, format=format, shuffle=True)
    assert sorted((int(each["v"]), int(each["id"])) for each in samples) == [(n, n) for n in range(5, 9)]
    assert not shardtool.verify(go.result.dataset, against=tmp_path).problems


@both_formats
@pytest.mark.parametrize("columns", [None, ["id"], ["v"]])
def test_linked_and_narrowed_files(tmp_path, format, columns):
    options = {"compression": "uncompressed"} if format == "arrow" else {}
    source = write(tmp_path / "raw" / f"0.{format}", range(5, 12), range(5, 12), "id", **options)
    manifest = shardtool.plan(source, output=tmp_path / "plan.json", world_size=1, columns=columns).manifest
    (reader,) = Cluster(manifest, tmp_path, link=True).readers(7, shuffle=False)
    assert flat(reader) == [dict.fromkeys(columns or ["v", "id"], n) for n in range(5, 12)]


def test_an_index_does_not_take_the_name_of_a_column(tmp_path, go):
    write(tmp_path / "p=9" / "0.parquet", [1], range(5, 6), "v")
    write(tmp_path / "p=9" / "1.parquet", [2], range(6, 7), "p")
    assert go.both(tmp_path) == [{"v": 1, UNNAMED: 5, "p": 9}, {"v": 2, UNNAMED: 6, "p": 9}]


def test_verify_notices_other_ids(tmp_path, go):
    output = go.reshard(write(tmp_path / "0.parquet", range(3), range(5, 8), "id"))
    assert shardtool.verify(output, against=write(tmp_path / "1.parquet", range(3), range(6, 9), "id")).problems


@both_formats
def test_a_range_that_does_not_fit_gives_no_ids(tmp_path, go, format):
    write(tmp_path / f"0.{format}", [1, 2, 3, 4], range(5, 7), "id")
    write(tmp_path / f"1.{format}", [5, 6], range(-(2**63), 2**63 - 1), "id")
    assert go.both(tmp_path) == [{"v": n} for n in range(1, 7)]


@pytest.mark.parametrize(
    "metadata",
    [
        b"\xff",
        b"[1]",
        b'{"index_columns": 1, "columns": []}',
        b'{"index_columns": [{"kind": "range", "start": 1, "stop": 2, "step": 0}], "columns": []}',
        b'{"index_columns": [{"kind": "range", "start": "1", "stop": 2, "step": 1}], "columns": []}',
    ],
)
def test_malformed_metadata_gives_no_ids(metadata):
    assert pandas_metadata.range_index(pa.schema([], {"pandas": metadata})) is None


@both_formats
@pytest.mark.parametrize("shards", [1, 2])
def test_shards_that_carry_their_sources_range_get_no_ids(tmp_path, go, without_ids, format, shards):
    write(tmp_path / f"0.{format}", range(5, 13), range(5, 13), "id")
    old = go.reshard(tmp_path, shuffle=True, shards=shards)
    samples = read_back(old / "manifest.json", go.fresh())
    without_ids.undo()
    assert not shardtool.verify(old).problems
    assert read_back(old / "manifest.json", go.fresh()) == samples
    for source, accept in (old, None), (old / "shards", "left-out"):
        assert sorted(each["v"] for each in go.both(source, accept=accept)) == list(range(5, 13))
        assert shardtool.inspect(go.result.dataset).fields.keys() == {"v"}
    assert ("reshard the original files" in problems_of(old / "shards")) == (shards == 1)
    assert go.resharded(tmp_path) == pairs(range(5, 13), "id")


@both_formats
def test_a_file_that_is_named_like_a_shard(tmp_path, go, format):
    path = write(tmp_path / f"shard-00001.{format}", range(5, 9), range(5, 9), "id")
    assert go.resharded(tmp_path) == pairs(range(5, 9), "id")
    write(path, range(5, 9), range(5, 9), "id", compression="zstd" if format == "parquet" else "uncompressed")
    assert "give it another name" in problems_of(tmp_path)
    path.rename(tmp_path / f"part-1.{format}")
    assert go.resharded(tmp_path) == pairs(range(5, 9), "id")


@both_formats
def test_a_plan_that_was_made_without_ids_stays_as_it_is(tmp_path, without_ids, format):
    write(tmp_path / "raw" / f"0.{format}", [1], range(5, 6), "id")
    write(tmp_path / "raw" / f"1.{format}", [2], range(1), column="id")
    manifest = shardtool.plan(tmp_path / "raw", output=tmp_path / "plan.json", world_size=1, accept="mixed").manifest
    samples = read_back(manifest, tmp_path / "before")
    assert {"v": 1, "id": None} in samples
    without_ids.undo()
    assert read_back(manifest, tmp_path / "before") == read_back(manifest, tmp_path / "after") == samples
    assert not shardtool.verify(manifest).problems
    assert not shardtool.verify(manifest, local=tmp_path / "before" / "node-0").problems


@pytest.mark.frameworks
@both_formats
@pytest.mark.parametrize("kind", ["named", "cut", "filtered", "named like a column", "stale"])
def test_pandas_reads_the_right_pairs_from_each_shard(tmp_path, go, format, kind):
    pd = pytest.importorskip("pandas")
    name = {"named": "id", "named like a column": "v", "stale": "id"}.get(kind)
    frame = pd.DataFrame({"v": list("abcdefghijkl")}, index=pd.RangeIndex(101, 113, name=name) if name else None)
    parts = [frame.iloc[:4], frame.iloc[4:8], frame.iloc[8:]]
    if kind == "filtered":  # pandas stores these indexes as columns
        parts = [parts[0], frame.iloc[[4, 5, 7]], frame.iloc[[8, 10, 11]]]
    tables = list(map(pa.Table.from_pandas, parts))
    if kind == "stale":
        tables = [pa.concat_tables(tables)]
    for number, table in enumerate(tables):
        (pq.write_table if format == "parquet" else pyarrow.feather.write_feather)(
            table, tmp_path / f"{number}.{format}"
        )
    shards = sorted((go.reshard(tmp_path, shuffle=True, shards=3) / "shards").iterdir())
    read = pd.concat(map(pd.read_parquet if format == "parquet" else pd.read_feather, shards))
    if kind == "stale":
        assert (read.index.name, list(read.index)) == (None, [0, 1, 2, 3] * 3)
    else:
        pd.testing.assert_frame_equal(read.sort_index(), pd.concat(parts), check_index_type=False)
