"""A table's columns of the type Json convert to the values that they hold."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardtool

VALUES = [{"city": "P", "n": None}, [1, 1.0], 7]


@pytest.mark.parametrize("format", ["jsonl", "tar"])
def test_json_columns_are_written_as_their_values(tmp_path, format):
    whole = pa.array(map(json.dumps, VALUES), pa.json_())
    table = pa.table({"whole": whole, "items": pa.ListArray.from_arrays([0, 1, 2, 3], whole)})
    pq.write_table(table, tmp_path / "rows.parquet")
    made = shardtool.reshard(
        tmp_path / "rows.parquet", tmp_path / "out", world_size=1, jobs=1, format=format, shuffle=False
    )
    shardtool.stage(made.manifest, to=tmp_path / "local")
    (rows,) = shardtool.Reader(made.manifest, local=tmp_path / "local", batch_size=3, shuffle=False)
    if format == "tar":
        rows = [{name: json.loads(row[name]) for name in table.column_names} for row in rows]
    assert json.dumps(rows) == json.dumps([{"whole": each, "items": [each]} for each in VALUES])
