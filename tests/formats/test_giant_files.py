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
from shardtool.formats import format_named
from shardtool.formats.base import DataFile, Findings, ReadSettings
from shardtool.formats.opening import OpenFile
from shardtool.formats.parsing import arrow_giants, parquet_batches, parquet_giants, parquet_pages
from shardtool.storage import Storage
from tests.support.cases import sampled
from tests.support.schemas import random_source

RESHARD = """
import re, sys, shardtool
shardtool.reshard(*sys.argv[1:], world_size=2, memory="64MB", jobs=1)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
ALLOWED = 64e6 + 300e6
LOPSIDED_FILES = [
    ("one-giant-page.parquet", True, {}),
    ("small-pages.parquet", True, {"write_batch_size": 4}),
    ("one-dictionary-entry.parquet", False, {}),
    ("plain.arrow", True, {}),
    ("compressed.arrow", True, {"compression": "lz4"}),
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
@sampled(("name", "distinct", "options"), LOPSIDED_FILES, one_in=5)
def test_many_tiny_rows_and_then_large_ones_fit_in_the_memory(tmp_path, name, distinct, options):
    large = [b"%8d" % (number * distinct) * 125_000 for number in range(320)]
    table = pa.table({"id": range(100_320), "data": [b"x"] * 100_000 + large})

    assert peak_of_reshard(write(table, tmp_path / name, **options)) < ALLOWED
    assert_resharded(table, tmp_path)


@on_linux
@sampled("name", ["x.arrow", "x.parquet"], one_in=2)
def test_a_sample_larger_than_the_memory_costs_at_most_three_times_its_size(tmp_path, name):
    size = 200_000_000
    values = [b"x"] * 50 + [np.random.default_rng(0).bytes(size)] + [b"y"] * 50
    table = pa.table({"id": range(101), "media": pa.StructArray.from_arrays([values], ["bytes"])})

    # The interpreter and its libraries take about 100 MB, so a fourth copy would not fit.
    assert peak_of_reshard(write(table, tmp_path / name)) < 3 * size + 180e6
    assert_resharded(table, tmp_path)


@pytest.fixture
def all_giant(monkeypatch):
    """Sends every page and batch the way of the giant ones. Gives a list that grows whenever that way succeeds."""
    monkeypatch.setattr(parquet_pages, "GIANT_PAGE_BYTES", 0)
    monkeypatch.setattr(parquet_batches, "_WORTH_REPLACING", 0)
    monkeypatch.setattr(parquet_giants, "BATCH_BYTES", 300)
    monkeypatch.setattr(arrow_giants, "GIANT_BATCH_BYTES", 0)
    detours = []
    for owner, name in [(parquet_giants.SlimCopy, "write"), (arrow_giants, "write_decompressed")]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments, real=real: detours.append(real(*arguments)))
    return detours


def rows_of(path, columns=None):
    storage, format = Storage(None), path.suffix[1:]
    with OpenFile(DataFile(storage.entry(str(path)), format), ReadSettings(storage, columns=columns)) as source:
        batches = list(format_named(format).batches(source, Findings()))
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


@sampled("compression", ["none", "gzip", "brotli", "snappy", "zstd", "lz4"], one_in=3)
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("dictionary", [True, False])
def test_giant_pages_of_every_kind_give_the_same_rows(tmp_path, all_giant, compression, version, dictionary):
    table, options = nested_table(), {"row_group_size": 200, "data_page_size": 500, "write_batch_size": 30}
    options |= {"compression": compression, "data_page_version": version, "use_dictionary": dictionary}
    path = write(table, tmp_path / "x.parquet", write_page_checksum=True, dictionary_pagesize_limit=600, **options)
    assert rows_of(path) == list(map(repr, table.to_pylist()))
    assert rows_of(path, ["id", "media"]) == list(map(repr, table.select(["id", "media"]).to_pylist()))
    assert len(all_giant) == 4


def test_giant_pages_and_batches_of_any_schema_give_the_same_rows(tmp_path, all_giant):
    detours = {".parquet": 0, ".arrow": 0}
    for seed in range(60):
        random_source(seed, tmp_path)
        table = pa.ipc.open_stream(tmp_path / "0.arrow").read_all()
        options = {"compression": ["lz4", "zstd"][seed % 2], "stream": seed % 3 or "dictionary" in str(table.schema)}
        expected = {write(table, tmp_path / "x.arrow", **options): table}
        with contextlib.suppress(pa.ArrowException, OSError):  # pyarrow cannot take every type through Parquet
            expected[tmp_path / "x.parquet"] = pq.ParquetFile(write(table, tmp_path / "x.parquet")).read()
        for path, rows in expected.items():
            all_giant.clear()
            assert rows_of(path) == list(map(repr, rows.to_pylist())), (seed, path.name)
            detours[path.suffix] += bool(all_giant)
    assert min(detours.values()) >= 10, detours


def test_a_giant_page_with_a_wrong_checksum_is_refused(tmp_path, all_giant):
    table = pa.table({"text": ["some text"] * 5 + ["needle"]})
    path = write(table, tmp_path / "x.parquet", compression="none", write_page_checksum=True, write_statistics=False)
    path.write_bytes(path.read_bytes().replace(b"needle", b"noodle"))
    with pytest.raises(shardtool.Error, match=r"x\.parquet cannot be read: .*CRC"):
        rows_of(path)


@pytest.mark.parametrize(("name", "compression"), [("x.parquet", "none"), ("x.parquet", "snappy"), ("x.arrow", "zstd")])
def test_damage_among_giant_pages_is_a_refusal_or_keeps_the_count_of_rows(
    tmp_path, all_giant, name, compression, thorough
):
    path = write(nested_table()[:20], tmp_path / name, compression=compression)
    whole, chance, refusals = path.read_bytes(), random.Random(0), 0
    for _ in range(150 if thorough else 40):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        path.write_bytes(damaged)
        storage = Storage(None)
        try:
            with OpenFile(DataFile(storage.entry(str(path)), path.suffix[1:]), ReadSettings(storage)) as source:
                assert sum(map(len, format_named(path.suffix[1:]).batches(source, Findings()))) == 20
        except shardtool.Error:
            refusals += 1
    assert refusals and all_giant
