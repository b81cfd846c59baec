"""Files that are small on disk and larger than the memory once decoded."""

import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

RESHARD = """
import re, sys, shardtool
assert shardtool.reshard(*sys.argv[1:], world_size=2, memory="64MB", jobs=1).samples == 2200
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_row_group_with_over_two_gigabytes_in_a_column_fits_in_the_memory(tmp_path):
    values = pa.array([b"a" * 1_000_000, b"b" * 1_000_000])
    column = pa.DictionaryArray.from_arrays(pa.array([0, 1] * 1100, pa.int32()), values)
    # Without the Arrow schema, it is read back as plain binary.
    pq.write_table(pa.table({"id": range(2200), "data": column}), tmp_path / "x.parquet", store_schema=False)
    assert pq.read_schema(tmp_path / "x.parquet").field("data").type == pa.binary()

    peak_kb = int(subprocess.check_output([sys.executable, "-c", RESHARD, tmp_path / "x.parquet", tmp_path / "even"]))

    assert peak_kb * 1024 < 64e6 + 300e6
    ids = []
    for path in (tmp_path / "even/shards").iterdir():
        for batch in pq.ParquetFile(path).iter_batches(8):
            for number, data in zip(batch["id"].to_pylist(), batch["data"], strict=True):
                assert data == values[number % 2]
                ids.append(number)
    assert sorted(ids) == list(range(2200))
