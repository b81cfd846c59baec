"""Round trips over random Arrow schemas."""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardtool
from tests.support.cases import sampled
from tests.support.data import contents
from tests.support.schemas import random_source


def in_order(rows):
    return list(map(repr, sorted(rows, key=lambda row: row["id"])))


def through_parquet(path):
    """The schema that pyarrow itself gets back, or None if it cannot write these types and read them."""
    table = pa.ipc.open_stream(path).read_all()
    with tempfile.TemporaryDirectory() as folder:
        try:
            pq.write_table(table, Path(folder, "x"))
            read = pq.ParquetFile(Path(folder, "x")).read()
        except (pa.ArrowException, OSError):
            return None
    return read.schema if in_order(read.to_pylist()) == in_order(table.to_pylist()) else None


@sampled("seed", [*range(24), 130], one_in=7, always=[130])
@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_any_schema_survives_and_memory_changes_no_byte(tmp_path, go, seed, format):
    schema, rows = random_source(seed, tmp_path)
    options = {"shuffle": True, "shards": 2, "format": format}
    if format == "parquet" and (schema := through_parquet(tmp_path / "0.arrow")) is None:
        # pyarrow gives no answer to compare with, but the reader must get the rows or reshard must refuse.
        try:
            assert in_order(go.resharded(tmp_path, **options)) == in_order(rows)
        except shardtool.Error as error:
            assert go.result is None and "Use --format arrow" in str(error)
        return
    assert in_order(go.resharded(tmp_path, **options)) == in_order(rows)
    shards = Path(go.result.dataset, "shards")
    tables = [
        (pq.ParquetFile(p).read() if format == "parquet" else pa.ipc.open_file(p).read_all()) for p in shards.iterdir()
    ]
    assert in_order(row for table in tables for row in table.to_pylist()) == in_order(rows)
    assert tables[0].schema.equals(schema) and tables[0].schema.metadata[b"by"] == b"me"
    assert contents(go.reshard(tmp_path, memory="100KB", **options) / "shards") == contents(shards)
    if seed % 12 == 0:
        assert contents(go.reshard(tmp_path, jobs=2, **options) / "shards") == contents(shards)
    assert in_order(go.planned(tmp_path if format == "arrow" else f"{shards}/*")) == in_order(rows)
