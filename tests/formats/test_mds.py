"""Mosaic's MDS."""

import gzip
import hashlib
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as strategies

from fuzz import tables
from fuzz.mds_folder import index_of, shard_of, uint32
from shardtool.core import limits
from shardtool.core.errors import BadInput
from tests.formats.test_lines import shards_of, verified_as
from tests.support.journeys import problems_of
from tests.support.trees import put, verified, zipped

# MDSWriter and merge_index of mosaicml-streaming 0.13.0 wrote the folders whose names begin with mds.
WRITTEN = Path(__file__).parent / "written"
COLUMNS = {"n": ("uint32", 4), "text": ("str", None)}
ENTRY, SHARD = shard_of(COLUMNS, [(uint32(n), b"text %d" % n) for n in range(3)])
ROWS = [{"n": n, "text": f"text {n}"} for n in range(3)]


def contents_of(name):
    folder = WRITTEN / name
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read(contents, part_bytes=16):
    """Each shard is read whole and in parts."""
    with tables.written(contents) as entries:
        return pa.concat_tables(
            tables.read(file, part_bytes) for file in tables.described("mds", "index.json", entries)
        )


def folder_of(entry=ENTRY, shard=SHARD, **changes):
    return {"index.json": index_of(entry | changes), "a.mds": shard}


def packed(data, compression="gz:9"):
    entry = ENTRY | {"compression": compression, "zip_data": {"basename": "a.mds.gz", "bytes": len(data), "hashes": {}}}
    return {"index.json": index_of(entry), "a.mds.gz": data}


def shaped(array):
    return bytes([array.ndim * 4, *array.shape]) + array.tobytes()


@given(st.data(), st.integers(1, 3), st.integers(1, 200))
def test_any_samples_come_back_however_the_shard_is_cut(data, axes, part_bytes):
    array = strategies.arrays("<i2", strategies.array_shapes(min_dims=axes, max_dims=axes, max_side=3))
    rows = data.draw(st.lists(st.tuples(st.binary(), st.integers(0, 2**32 - 1), st.text(), array), max_size=20))
    columns = {"b": ("bytes", None), "n": ("uint32", 4), "s": ("str", None), "a": ("ndarray:int16", None)}
    shard = shard_of(columns, [(b, uint32(n), s.encode(), shaped(a)) for b, n, s, a in rows])
    expected = [{"b": b, "n": n, "s": s, "a": a.tolist()} for b, n, s, a in rows]
    assert read(folder_of(*shard), part_bytes).to_pylist() == expected


def test_every_encoding_as_mosaic_wrote_it():
    table = read(contents_of("mds-encodings"))
    first, second = table.to_pylist()
    for name in (
        "uint8",
        "uint16",
        "uint32",
        "uint64",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
    ):
        assert (table.schema.field(name).type, first.pop(name)) == (pa.from_numpy_dtype(np.dtype(name)), 7)
    jpeg, pixels = first.pop("jpeg"), {"mode": "L", "width": 2, "height": 1, "pixels": b"\1\2"}
    assert jpeg.startswith(b"\xff\xd8") and jpeg.endswith(b"\xff\xd9") and first.pop("png").startswith(b"\x89PNG")
    assert first == {
        "bytes": b"\0\xff",
        "str": "é",
        "int": -(2**40),
        "str_int": -12,
        "str_float": 1.5e300,
        "str_decimal": "1.10",
        "json": '{"a": [1, null]}',
        "pkl": pickle.dumps({"a": 1}, 4),
        "pil": pixels,
        "list[pil]": [pixels, pixels],
        "list[jpeg]": [jpeg],
        "list[png]": [],
        "jpeg_array": [jpeg, jpeg],
        "ndarray": [[1, 2, 3], [4, 5, 6]],
        "ndarray:int32": [0, 1, 2],
        "ndarray:float32:2,1": [[0.5], [2]],
    }
    assert (second["ndarray"], second["ndarray:int32"]) == ([[9]], list(range(300)))
    assert table["ndarray"].type == pa.list_(pa.list_(pa.int16()))
    assert table["ndarray:float32:2,1"].type == pa.list_(pa.list_(pa.float32(), 1), 2)


def test_a_merged_index_with_every_compression_as_mosaic_wrote_it():
    assert read(contents_of("mds-merged")).to_pylist() == [{"n": n, "text": f"text {n}"} for n in range(15)]
    with tables.written(contents_of("mds-merged")) as entries:
        files = tables.described("mds", "index.json", entries)
        assert {entry for file in files for entry in file.entries} == set(entries.values())


@pytest.mark.parametrize("compression", ["zstd", "gz", "bz2", "br", "snappy"])
def test_a_cut_compressed_shard_is_refused(compression):
    contents, name = contents_of(f"mds-merged/{compression}"), f"shard.00000.mds.{compression}"
    for stop in (0, 30, -1):
        with pytest.raises(BadInput, match=f"{name} cannot be read"):
            read(contents | {name: contents[name][:stop]})


@pytest.mark.parametrize("raw", [SHARD, SHARD[:-1]], ids=["whole", "cut"])
def test_a_raw_copy_beside_the_compressed_one_is_not_read_twice(raw):
    contents = packed(gzip.compress(SHARD)) | {"a.mds": raw}
    assert read(contents).to_pylist() == ROWS
    with tables.written(contents) as entries:
        (file,) = tables.described("mds", "index.json", entries)
        assert sorted(file.entries) == sorted(entries.values())


@pytest.mark.parametrize(
    "index",
    [
        b"",
        b"[1, 2]",
        b'{"chunks": [], "config": {}}',
        b'{"shards": ["a.tar"]}',
        b'{"shards": [{"url": "a.tar"}], "version": 2}',
        index_of(ENTRY | {"format": "json"}),
    ],
    ids=range(6),
)
def test_another_kind_of_index_is_not_taken(index):
    with tables.written({"index.json": index}) as entries:
        assert tables.described("mds", "index.json", entries) is None


def raw(**changes):
    return folder_of(raw_data=ENTRY["raw_data"] | changes)


def of_cells(encoding, *cells):
    return folder_of(*shard_of({"c": (encoding, None)}, [[cell] for cell in cells]))


REFUSED = {
    "index.json cannot be read: it is a damaged MDS index": {"index.json": index_of(ENTRY)[:-9], "a.mds": SHARD},
    "'../a.mds', which is not a file within its folder": raw(basename="../a.mds"),
    "'b/../../a.mds', which is not": raw(basename="b/../../a.mds"),
    "'/a.mds', which is not": raw(basename="/a.mds"),
    "b.mds cannot be read: its index lists it, but it is missing": raw(basename="b.mds"),
    "lists it twice": {"index.json": index_of(ENTRY, ENTRY), "a.mds": SHARD},
    "bytes, but its index says": folder_of(shard=SHARD[:-1]),
    "it has 3 samples, but its index says 2": folder_of(samples=2),
    "offsets of its samples are damaged": folder_of(shard=SHARD[:8] + uint32(0) + SHARD[12:]),
    "its sha1 hash is not": raw(hashes={"sha1": hashlib.sha1(SHARD[:-1] + b"3").hexdigest()}),
    "does not unpack to the": packed(gzip.compress(SHARD + b"more")),
    "it does not unpack": packed(gzip.compress(SHARD[:-1])),
    "'rar', is unknown": packed(b"", "rar"),
    "version 3": folder_of(version=3),
    "the same name": folder_of(column_names=["n", "n"]),
    "a size for each column": folder_of(column_sizes=[4]),
    "limit of 50,000,000": folder_of(samples=10**9),
    "sample 2 .*sizes of its columns do not add up": folder_of(shard=SHARD[:-14] + uint32(7) + SHARD[-10:]),
    "sample 1 .*'c' is not valid as str": of_cells("str", b"a", b"\xff"),
    "sample 0 .*not valid as ndarray:uint8": of_cells("ndarray:uint8", b"\4\3ab", b"\4\1a"),
    "not valid as str_int": of_cells("str_int", b"1.5"),
    "not valid as jpeg_array": of_cells("jpeg_array", uint32(2**31, 1)),
    "1-D arrays of uint8 and 2-D arrays of uint8": of_cells("ndarray:uint8", b"\4\1a", b"\x08\1\1a"),
    "1-D arrays of uint8 and 1-D arrays of int8": of_cells("ndarray", b"\x08\4\1a", b"\x09\4\1a"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_cause(message):
    with pytest.raises(BadInput, match=message):
        read(REFUSED[message])


@pytest.mark.parametrize("name", ["SAMPLE_BYTES", "MDS_SNAPPY_BYTES", "DOCUMENT_BYTES"])
def test_past_a_limit(monkeypatch, name):
    monkeypatch.setattr(limits, name, 10)
    with pytest.raises(BadInput, match=r"limit of 10\b"):
        read(contents_of("mds-merged/snappy"))


def write(folder, contents):
    for name, data in contents.items():
        put(folder / name, data)
    return folder


def test_a_merged_folder_in_every_format(go):
    for format in ("parquet", "arrow", "jsonl", "tar"):
        assert [int(each["n"]) for each in verified_as(go, WRITTEN / "mds-merged", format)] == list(range(15))


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_every_encoding_reaches_the_reader(go, format):
    first, _ = verified_as(go, WRITTEN / "mds-encodings", format)
    assert (first["pkl"], first["pil"]["pixels"]) == (pickle.dumps({"a": 1}, 4), b"\1\2")


def test_folders_without_a_merged_index_and_one_without_samples(go, tmp_path):
    write(tmp_path / "group=1", folder_of())
    zipped(tmp_path / "group=2" / "a.zip", packed(gzip.compress(SHARD)))
    write(tmp_path / "group=3", {"index.json": index_of()})
    assert verified(go, tmp_path) == [row | {"group": group} for group in (1, 2) for row in ROWS]


def test_the_index_alone_names_its_shards(go, tmp_path):
    assert verified(go, write(tmp_path, folder_of()) / "index.json") == ROWS


def test_a_shard_that_the_index_does_not_list_is_refused(go, tmp_path):
    assert "b.mds" in go.refusal(write(tmp_path, folder_of() | {"b.mds": SHARD}))


def test_a_damaged_index_is_blamed_and_not_its_shards(go, tmp_path):
    write(tmp_path, {"index.json": index_of(ENTRY)[:-9], "a.mds": SHARD})
    assert "damaged MDS index" in go.refusal(tmp_path)


def test_bad_samples_and_missing_shards_are_refused_or_skipped(go, tmp_path):
    write(tmp_path / "1", of_cells("ndarray:uint8", b"\4\2a", b"\4\1b", b"", b"\4\2cd"))
    write(tmp_path / "2", {"index.json": index_of(ENTRY)})
    assert "is missing" in go.refusal(tmp_path)
    assert [bytes(list(each["c"])) for each in go.resharded(tmp_path, skip_bad=True)] == [b"b", b"cd"]
    assert len(go.result.skipped) == 3


def test_an_integer_beyond_int64_makes_its_whole_column_text(go, tmp_path):
    write(tmp_path / "1", of_cells("str_int", b"-1"))
    assert verified(go, tmp_path) == [{"c": -1}]
    write(tmp_path / "2", of_cells("str_int", b"2", b"%d" % 2**63))
    assert [each["c"] for each in verified(go, tmp_path)] == ["-1", "2", str(2**63)]


def test_an_unknown_encoding_stays_bytes(go, tmp_path):
    assert verified(go, write(tmp_path, of_cells("wav", b"RIFF"))) == [{"c": b"RIFF"}]
    assert "unknown encoding, 'wav'" in problems_of(tmp_path)


@pytest.mark.slow
def test_workers_share_a_remote_shard(go, tmp_path, s3):
    rows = [{"n": n, "text": "é" * (n % 999)} for n in range(1500)]
    write(tmp_path / "1", folder_of(*shard_of(COLUMNS, [(uint32(row["n"]), row["text"].encode()) for row in rows])))
    write(tmp_path / "2", packed(gzip.compress(SHARD)))
    s3.upload(tmp_path, url := s3.new_bucket())
    assert verified(go, url) == rows + ROWS
    assert shards_of(go, tmp_path, jobs=2) == shards_of(go, tmp_path, skip_bad=True)
