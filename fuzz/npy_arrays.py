"""A .npy file is refused, or gives the rows that NumPy finds in it."""

import io

import numpy as np

from fuzz import tables
from shardtool.formats.base import DataFile


def saved(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def seeds():
    numbers = np.arange(24).reshape(4, 3, 2)
    yield from (saved(numbers.astype(dtype)) for dtype in ("?", ">i2", "f2", "c8", "S3", "U2", "M8[D]", "m8[ns]"))
    yield saved(np.asfortranarray(numbers, "u1"), (2, 0))
    yield saved(np.ones(3, np.dtype([("é한", "u1"), ("b", [("c", ">f4", (2,))])], align=True)), (3, 0))


def check(data):
    with tables.written({"a.npy": data}) as entries:
        table = tables.read_or_none(DataFile(entries["a.npy"], "npy"))
    if table is None:
        return
    try:
        array = np.load(io.BytesIO(data))
    except Exception:  # NumPy is stricter about a header's keys and its spacing.
        return
    assert len(table) == len(array)
    if array.dtype.kind in "biuSU" and not array.dtype.names:
        assert table["array"].to_pylist() == array.tolist()
