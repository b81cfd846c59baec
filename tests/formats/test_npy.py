"""NumPy arrays with a sample for each row."""

import datetime
import gzip
import io
import json
import struct

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as strategies

from fuzz import tables
from fuzz.npy_arrays import saved
from shardtool.core.errors import BadInput
from shardtool.formats.base import DataFile
from tests.formats.test_lines import shards_of, verified_as
from tests.support.trees import put, verified, zipped


def table(data, compression="", part_bytes=16):
    """Read whole and in parts."""
    with tables.written({"a.npy": data}) as entries:
        return tables.read(DataFile(entries["a.npy"], "npy", compression), part_bytes)


def with_header(descr="<i2", shape="(2,)", data=bytes(4)):
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(text)) + text + data


@given(st.data(), st.sampled_from("CF"), st.sampled_from([(1, 0), (2, 0), (3, 0)]), st.integers(1, 40))
@pytest.mark.parametrize("dtype", ["?", "<u8", ">f2", "S3", ">U3"])
def test_any_array_comes_back_however_the_file_is_cut(dtype, data, order, version, part_bytes):
    shape = data.draw(st.tuples(st.integers(0, 20), st.lists(st.integers(1, 3), max_size=3)))
    elements = {"allow_nan": False} if "f" in dtype else {"alphabet": "a\0é😀"} if "U" in dtype else None
    array = data.draw(strategies.arrays(dtype, (shape[0], *shape[1]), elements=elements))
    column = table(saved(np.asarray(array, order=order), version), part_bytes=part_bytes)["array"].combine_chunks()
    for length in array.shape[1:]:
        assert column.type.list_size == length
        column = column.flatten()
    assert column.type == pa.from_numpy_dtype(array.dtype.newbyteorder("="))
    assert column.to_pylist() == array.ravel().tolist()


def test_fortran_order_with_long_columns():
    array = np.asfortranarray(np.arange(3000 * 6).reshape(3000, 2, 3))
    assert table(saved(array), part_bytes=1024)["array"].to_pylist() == array.tolist()


@pytest.mark.parametrize("order", "CF")
def test_each_field_is_a_column(order):
    inner = [("x", ">f4", (2,)), ("name", "U2")]
    array = np.zeros((3, 2), np.dtype([("한", "u1"), (("a title", "id"), ">i8"), ("in", inner)], align=True), order)
    array["id"] = np.arange(6).reshape(3, 2)
    array["in"][2, 1] = [1.5, 2], "é"
    inners = [{"x": [0, 0], "name": ""}, {"x": [1.5, 2], "name": "é"}]
    assert table(saved(array, (3, 0))).to_pylist()[2] == {"한": [0, 0], "id": [4, 5], "in": inners}


@pytest.mark.parametrize(
    ("array", "values"),
    [
        (np.array([1 + 2j], ">c8"), [{"real": 1, "imag": 2}]),
        (np.array(["2020-01-02", "NaT"], ">M8[D]"), [datetime.date(2020, 1, 2), None]),
        (np.array(["NaT", "2020-01-02T03"], "M8[ms]"), [None, datetime.datetime(2020, 1, 2, 3)]),
        (np.array([5], "m8[s]"), [datetime.timedelta(seconds=5)]),
        (np.array([b"a\0", b"\0b"], "V2"), [b"a\0", b"\0b"]),
    ],
    ids=range(5),
)
def test_rarer_types(array, values):
    assert table(saved(array))["array"].to_pylist() == values


def test_a_header_from_python_2():
    assert table(with_header(shape="(1L, 2L)"))["array"].to_pylist() == [[0, 0]]


@pytest.mark.parametrize("order", "CF")
def test_a_compressed_file(order):
    array = np.asarray(np.arange(60).reshape(20, 3), order=order)
    assert table(gzip.compress(saved(array)), "gzip")["array"].to_pylist() == array.tolist()


def npz():
    file = io.BytesIO()
    np.savez(file, np.arange(3))
    return file.getvalue()


GOOD = saved(np.arange(6).reshape(3, 2))
REFUSED = {
    "pickled Python objects": saved(np.array([{}, []], object)),
    "never loaded": saved(np.zeros(2, [("a", "i4"), ("b", "O")])),
    "single value": saved(np.array(1)),
    "have no values": with_header(shape=f"({10**18}, 0)", data=b""),
    "or a field of them": with_header([("a", "<i2"), ("b", "<i2", (10**9, 0))]),
    "cut short, with": GOOD[:-16],
    "cut short inside its header": GOOD[:50],
    "several arrays in a row": GOOD * 2,
    "1 more bytes": GOOD + b"\0",
    "such as .npz": npz(),
    "not a .npy file": b"",
    "version after 3.0": GOOD[:6] + b"\4" + GOOD[7:],
    "header is damaged": with_header(shape="(-2,)"),
    "its header is damaged": with_header(shape="print('run')"),
    "not valid Unicode": with_header("<U1", "(1,)", b"\xff" * 4),
    "convert it to s, ms": saved(np.zeros(1, "M8[Y]")),
    "limit of 262,144 bytes": b"\x93NUMPY\2\0" + struct.pack("<I", 2**31),
    "limit of 32 levels": with_header(shape=str((2, *[1] * 32))),
    "limit of 2,000,000,000": with_header(shape=f"(1, {2**31})"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(message):
    with pytest.raises(BadInput, match=f"a.npy cannot be read: .*{message}"):
        table(REFUSED[message])


def test_a_folder_of_arrays_in_every_format(go, tmp_path):
    array = np.arange(8000, dtype=np.int32).reshape(1000, 8)
    for number in range(2):
        put(tmp_path / f"part-{number}.npy", saved(array[500 * number :][:500]))
    for format in ("parquet", "arrow", "jsonl", "tar"):
        rows = [each["array"] for each in verified_as(go, tmp_path, format, read_as="rows")]
        assert np.array_equal(list(map(json.loads, rows)) if format == "tar" else rows, array)


def test_rarer_types_survive_parquet_in_a_zip_under_a_hive_folder(go, tmp_path):
    fields = [("half", "f2", (2,)), ("flag", "?"), ("name", "U2"), ("raw", "V2"), ("z", "c8"), ("day", "M8[D]")]
    zipped(tmp_path / "run=7" / "a.zip", {"a.npy": saved(np.ones(3, [*fields, ("deep", "u1", (1,) * 30)]))})
    samples = verified(go, tmp_path, read_as="rows")
    assert [(list(each["half"]), each["name"], each["run"]) for each in samples] == [([1, 1], "1", 7)] * 3


def test_a_cut_file_is_refused_or_skipped(go, tmp_path):
    put(tmp_path / "a.npy", GOOD[:-16])
    put(tmp_path / "b.npy", GOOD)
    assert "a.npy cannot be read: it is cut short" in go.refusal(tmp_path, read_as="rows")
    assert len(go.resharded(tmp_path, read_as="rows", skip_bad=True)) == 3


@pytest.mark.parametrize("order", "CF")
def test_a_file_is_read_in_parts_here_or_in_a_store(go, tmp_path, s3, order):
    array = np.asarray(np.arange(300_000, dtype=">i4").reshape(-1, 500), order=order)
    path, url = put(tmp_path / "a.npy", saved(array)), s3.new_bucket() + "/a.npy"
    s3.upload(path, url)
    assert np.array_equal([each["array"] for each in verified(go, url, read_as="rows")], array)
    assert shards_of(go, path, read_as="rows") == shards_of(go, path, read_as="rows", skip_bad=True)
