"""Files that are small on disk and larger than the memory once decoded."""

import contextlib
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardtool
from shardtool.formats import format_named, parquet
from shardtool.formats.base import DataFile, Findings, ReadSettings
from shardtool.formats.opening import OpenFile
from shardtool.resharding import inputs
from shardtool.storage import Storage
from tests.support.cases import sampled
from tests.support.schemas import random_source

RESHARD = """
import re, sys, shardtool
shardtool.reshard(*sys.argv[1:], world_size=2, memory="64MB", jobs=1)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
ALLOWED = 64e6 + 300e6
# pyarrow decodes a Parquet page or a compressed Arrow batch whole, and the manual allows three times its size for that.
LOPSIDED_FILES = [
    ("small-pages.parquet", True, {"write_batch_size": 4}, ALLOWED),
    ("plain.arrow", True, {}, ALLOWED),
    ("one-giant-page.parquet", True, {}, ALLOWED + 3 * 320e6),
    ("one-dictionary-entry.parquet", False, {}, ALLOWED),
    ("compressed.arrow", True, {"compression": "lz4"}, ALLOWED + 320e6),
]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def peak_of_reshard(source):
    return 1024 * int(subprocess.check_output([sys.executable, "-c", RESHARD, source, source.parent / "even"]))


def write(table, path, **options):
    if path.suffix == ".parquet":
        pq.write_table(table, path, **options)
    else:
        opener = pa.ipc.new_stream if options.pop("stream", False) else pa.ipc.new_file
        rows = options.pop("rows", None)
        with opener(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as file:
            file.write_table(table, max_chunksize=rows)
    return path


def assert_resharded(table, folder):
    paths = sorted((folder / "even/shards").iterdir())
    shards = [pq.read_table(p) if p.suffix == ".parquet" else pa.ipc.open_file(p).read_all() for p in paths]
    assert pa.concat_tables(shards).sort_by("id").equals(table)


@pytest.mark.slow
@on_linux
def test_one_row_group_with_over_two_gigabytes_in_a_column_fits_in_the_memory(tmp_path):
    values = pa.array([b"a" * 1_000_000, b"b" * 1_000_000])
    column = pa.DictionaryArray.from_arrays(pa.array([0, 1] * 1100, pa.int32()), values)
    # Without the Arrow schema, it is read back as plain binary.
    pq.write_table(pa.table({"id": range(2200), "data": column}), tmp_path / "x.parquet", store_schema=False)
    assert pq.read_schema(tmp_path / "x.parquet").field("data").type == pa.binary()

    assert peak_of_reshard(tmp_path / "x.parquet") < ALLOWED
    ids = []
    for path in (tmp_path / "even/shards").iterdir():
        for batch in pq.ParquetFile(path).iter_batches(8):
            for number, data in zip(batch["id"].to_pylist(), batch["data"], strict=True):
                assert data == values[number % 2]
                ids.append(number)
    assert sorted(ids) == list(range(2200))


@on_linux
@sampled(("name", "distinct", "options", "allowed"), LOPSIDED_FILES, one_in=5)
@pytest.mark.slow
def test_many_tiny_rows_and_then_large_ones_fit_in_the_memory(tmp_path, name, distinct, options, allowed):
    large = [b"%8d" % (number * distinct) * 125_000 for number in range(320)]
    table = pa.table({"id": range(100_320), "data": [b"x"] * 100_000 + large})

    assert peak_of_reshard(write(table, tmp_path / name, **options)) < allowed
    assert_resharded(table, tmp_path)


@on_linux
@sampled("name", ["x.arrow", "x.parquet"], one_in=2)
@pytest.mark.slow
def test_a_sample_larger_than_the_memory_costs_at_most_three_times_its_size(tmp_path, name):
    size = 100_000_000
    values = [b"x"] * 50 + [np.random.default_rng(0).bytes(size)] + [b"y"] * 50
    table = pa.table({"id": range(101), "media": pa.StructArray.from_arrays([values], ["bytes"])})

    # The interpreter and its libraries take about 100 MB, so a fourth copy would not fit.
    assert peak_of_reshard(write(table, tmp_path / name)) < 3 * size + 170e6
    assert_resharded(table, tmp_path)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_large_value_that_a_dictionary_repeats_is_read_in_small_batches(tmp_path, is_nested):
    values = pa.DictionaryArray.from_arrays([None] + [0] * 33_000 + [1] * 80, [b"x", bytes(2**20)]).dictionary_decode()
    table = pa.table({"data": pa.StructArray.from_arrays([values], ["bytes"]) if is_nested else values})
    with opened(write(table, tmp_path / "x.parquet")) as source:
        assert max(batch.nbytes for batch in parquet.batches(source, Findings())) < 17 * 2**20


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_a_long_group_of_text_without_a_dictionary_is_read(tmp_path, encoding):
    table = pa.table({"text": ["x"] * 33_000})
    with opened(write(table, tmp_path / "x.parquet", use_dictionary=False, column_encoding=encoding)) as source:
        assert pa.Table.from_batches(parquet.batches(source, Findings())).equals(table)


class Turns(Exception):
    """Ends a job before it starts any worker."""


@pytest.mark.parametrize(("rows", "memory", "at_once"), [(1000, "520MB", 2), (1000, "9GB", 4), (100, "520MB", 4)])
def test_fewer_jobs_read_at_once_where_a_footer_shows_giant_pages(tmp_path, monkeypatch, rows, memory, at_once):
    table = pa.table({"data": [b"%08d" % number * 5000 for number in range(1000)]})
    path, real = write(table, tmp_path / "x.parquet", row_group_size=rows), inputs._in_turns

    def stop_with_the_turns_of_four_tasks(tasks, *others):
        raise Turns(real([0, 1, 2, 3], *others))

    monkeypatch.setattr(inputs, "_in_turns", stop_with_the_turns_of_four_tasks)
    with pytest.raises(Turns) as caught:
        shardtool.reshard(path, tmp_path / "even", world_size=1, jobs=3, memory=memory)
    assert caught.value.args[0] == [list(range(first, first + at_once)) for first in range(0, 4, at_once)]


def test_fewer_jobs_divide_files_with_giant_pages_for_operations(tmp_path, monkeypatch):
    (tmp_path / "raw").mkdir()
    for part in range(3):
        table = pa.table({"data": [b"%d%07d" % (part, number) * 5000 for number in range(1000)]})
        write(table, tmp_path / "raw" / f"{part}.parquet")

    def stop_with_the_first_turn(portions, *_):
        raise Turns(len(portions))

    monkeypatch.setattr(inputs, "_parked", stop_with_the_first_turn)
    with pytest.raises(Turns, match="2"):
        shardtool.reshard(tmp_path / "raw", tmp_path / "even", world_size=1, jobs=3, memory="520MB", map=dict)


def opened(path, columns=None):
    storage = Storage(None)
    return OpenFile(DataFile(storage.entry(str(path)), path.suffix[1:]), ReadSettings(storage, columns=columns))


def rows_of(path, columns=None):
    with opened(path, columns) as source:
        batches = list(format_named(source.file.format).batches(source, Findings()))
    for batch in batches:
        batch.validate(full=True)
    return [repr(row) for batch in batches for row in batch.to_pylist()]


def nested_table():
    texts = [None if number % 7 == 0 else "é" * (number % 40) for number in range(300)]
    return pa.table(
        {
            "id": range(300),
            "text": texts,
            "large": pa.array(texts, pa.large_string()),
            "media": [
                {"size": len(text), "bytes": text.encode(), "path": text[:3]} if text else None for text in texts
            ],
            "words": [[text, None, ""] if text else None for text in texts],
            "map": pa.array([[(text, text)] if text else [] for text in texts], pa.map_(pa.string(), pa.string())),
        }
    )


@pytest.mark.parametrize("large_group_bytes", [0, 2**30])
def test_row_groups_give_the_same_rows_in_small_portions_as_together(tmp_path, monkeypatch, large_group_bytes):
    monkeypatch.setattr(parquet, "_LARGE_GROUP_BYTES", large_group_bytes)
    monkeypatch.setattr(parquet, "_MOST_BYTES", 1000)
    table, options = nested_table(), {"row_group_size": 200, "data_page_size": 500, "write_batch_size": 30}
    path = write(table, tmp_path / "x.parquet", write_page_checksum=True, dictionary_pagesize_limit=600, **options)
    assert rows_of(path) == list(map(repr, table.to_pylist()))
    assert rows_of(path, ["id", "media"]) == list(map(repr, table.select(["id", "media"]).to_pylist()))


@pytest.mark.slow
def test_files_of_any_schema_give_the_rows_that_pyarrow_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MANY_ROWS", 0)  # Dictionaries are then looked at too.
    for seed in range(60):
        random_source(seed, tmp_path)
        table = pa.ipc.open_stream(tmp_path / "0.arrow").read_all()
        options = {"compression": ["lz4", "zstd"][seed % 2], "stream": seed % 3 or "dictionary" in str(table.schema)}
        expected = {write(table, tmp_path / "x.arrow", **options): table}
        with contextlib.suppress(pa.ArrowException, OSError):  # pyarrow cannot take every type through Parquet
            expected[tmp_path / "x.parquet"] = pq.ParquetFile(write(table, tmp_path / "x.parquet")).read()
        for path, rows in expected.items():
            assert rows_of(path) == list(map(repr, rows.to_pylist())), (seed, path.name)


def test_a_page_with_a_wrong_checksum_is_refused(tmp_path):
    table = pa.table({"text": ["some text"] * 5 + ["needle"]})
    path = write(table, tmp_path / "x.parquet", compression="none", write_page_checksum=True, write_statistics=False)
    path.write_bytes(path.read_bytes().replace(b"needle", b"noodle"))
    with pytest.raises(shardtool.Error, match=r"x\.parquet cannot be read: .*CRC"):
        rows_of(path)


@pytest.mark.parametrize(("name", "compression"), [("x.parquet", "none"), ("x.parquet", "snappy"), ("x.arrow", "zstd")])
def test_damage_is_a_refusal_or_keeps_the_count_of_rows(tmp_path, name, compression, thorough, monkeypatch):
    monkeypatch.setattr(parquet, "_MANY_ROWS", 0)
    path = write(nested_table()[:20], tmp_path / name, compression=compression)
    whole, chance, refusals = path.read_bytes(), random.Random(0), 0
    for _ in range(150 if thorough else 40):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            with opened(path) as source:
                assert sum(map(len, format_named(path.suffix[1:]).batches(source, Findings()))) == 20
        except shardtool.Error:
            refusals += 1
    assert refusals
