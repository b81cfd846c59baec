"""Other projects' sample files give what their reference readers give."""

import csv
import gzip
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardtool
from tests.support.cluster import read_back

REFUSED = {"incorrect_map_schema": "cannot be read", "column_chunk_key_value_metadata": "no samples"}
BEYOND_PYTHON = {"int96_from_spark", "nested_structs.rust"}


def by_webdataset(path):
    from webdataset.tariterators import group_by_keys, tar_file_expander

    with open(path, "rb") as stream:
        samples = group_by_keys(tar_file_expander([{"url": "", "stream": stream}]))
        return [{name: value for name, value in sample.items() if name != "__url__"} for sample in samples]


def serialized(table):
    """Equal for equal values, NaN included."""
    return [column.to_string(window=10**9, container_window=10**9) for column in table.combine_chunks().columns]


@pytest.mark.frameworks
def test_tars_give_what_webdataset_gives(public, go):
    paths = sorted(public.glob("webdataset/*"))
    assert paths
    for path in paths:
        expected = by_webdataset(path)
        assert go.both(path) == expected, path
        shards = sorted((go.reshard(path, shuffle=True) / "shards").iterdir())
        shuffled = [sample for shard in shards for sample in by_webdataset(shard)]
        assert {each["__key__"]: each for each in shuffled} == {each["__key__"]: each for each in expected}
        assert len(shuffled) == len(expected)


@pytest.mark.slow
def test_parquet_files_give_what_pyarrow_gives(public, go):
    paths = sorted(public.glob("parquet-testing/**/*.parquet"))
    assert paths
    for path in paths:
        if path.stem in REFUSED:
            assert REFUSED[path.stem] in go.refusal(path)
            continue
        try:
            expected = pq.ParquetFile(path).read()
        except (pa.ArrowException, OSError):  # of a kind that this version of pyarrow does not know
            assert path.name in go.refusal(path)
            continue
        dataset = go.reshard(path)
        written = pq.read_table(dataset / "shards")
        assert written.schema.equals(expected.schema), path
        assert written.equals(expected) or serialized(written) == serialized(expected), path
        try:
            rows = expected.to_pylist()
        except (OverflowError, ValueError):
            assert path.stem in BEYOND_PYTHON or "alltypes_tiny" in path.stem
            with pytest.raises(shardtool.Error, match="Python cannot hold"):
                read_back(dataset / "manifest.json", go.fresh())
            continue
        for read in read_back(dataset / "manifest.json", go.fresh()), go.planned(path):
            assert read == rows or repr(read) == repr(rows), path


def test_json_lines_give_what_json_gives(public, go):
    paths = sorted(public.glob("lhotse/*"))
    assert paths
    for path in paths:
        assert go.both(path) == list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines()))


def stands_for(value, cell):
    if isinstance(value, float):
        return value == float(cell) or (math.isnan(value) and cell.lower() == "nan")
    return cell in ("", "NA") if value is None else str(value) == cell


@pytest.mark.slow
def test_csv_files_give_what_csv_gives(public, go):
    paths = sorted(public.glob("**/*.csv"))
    assert paths
    for path in paths:
        with open(path, newline="", encoding="utf-8") as file:
            expected = list(csv.DictReader(file))
        for sample, row in zip(go.both(path), expected, strict=True):
            assert list(sample) == list(row), path
            assert all(stands_for(sample[name], cell) for name, cell in row.items()), (path, sample, row)
