"""Columns whose values have several dimensions."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import shardtool
from tests.support.cluster import Cluster
from tests.support.data import write_table

VALUES = np.arange(3 * 24, dtype=np.int16).reshape(3, 2, 3, 4)
both_layouts = pytest.mark.parametrize("link", [False, True])


def staged(folder, table, link=False):
    source = write_table(folder / "raw" / "0.arrow", table)
    return Cluster(shardtool.plan(source, output=folder / "plan.json", world_size=1).manifest, folder, link=link)


def reader_of(cluster, **options):
    return cluster.readers(3, shuffle=False, **options)[0]


def check(cluster, name, expected):
    """`expected` has an array or None for each row, and is one array if the batch's column should be."""
    (samples,), (batch,) = reader_of(cluster, lists="numpy"), reader_of(cluster, batch_format="numpy")
    assert type(batch[name]) is type(expected)
    for rows in [sample[name] for sample in samples], batch[name]:
        for row, wanted in zip(rows, expected, strict=True):
            assert type(row) is type(wanted)
            if wanted is not None:
                np.testing.assert_array_equal(row, wanted, strict=True)
                assert row.flags.writeable and row.flags.c_contiguous


def tensors(rows, **options):
    kind = pa.fixed_shape_tensor(pa.int16(), [2, 3, 4], **options)
    return kind.wrap_array(pa.array([row if row is None else row.ravel() for row in rows], kind.storage_type))


@both_layouts
def test_tensors_and_fixed_lists_have_their_shape(tmp_path, link):
    fixed = pa.list_(pa.list_(pa.list_(pa.int16(), 4), 3), 2)
    table = {
        "fixed": pa.array(VALUES.tolist(), fixed),
        "tensor": tensors(VALUES),
        "permuted": tensors(VALUES, permutation=[2, 0, 1]),
        "holed": tensors([VALUES[0], None, VALUES[2]]),
        "listed": pa.ListArray.from_arrays([0, 1, 1, 3], tensors(VALUES)),
        "boxes": pa.array([[], [], []], pa.list_(pa.list_(pa.int16(), 4))),
    }
    cluster = staged(tmp_path, table, link)
    check(cluster, "fixed", VALUES)
    check(cluster, "tensor", VALUES)
    check(cluster, "permuted", VALUES.transpose(0, 3, 1, 2))
    check(cluster, "holed", [VALUES[0], None, VALUES[2]])
    check(cluster, "listed", [VALUES[:1], VALUES[:0], VALUES[1:]])
    check(cluster, "boxes", np.empty((3, 0, 4), np.int16))


def test_a_null_within_a_tensor_is_masked_in_its_place(tmp_path):
    kind = pa.fixed_shape_tensor(pa.int8(), [2, 2], permutation=[1, 0])
    cluster = staged(tmp_path, {"x": kind.wrap_array(pa.array([[1, None, 3, 4]] * 3, kind.storage_type))})
    assert reader_of(cluster, batch_format="numpy").batch(0, 0)["x"].tolist() == [[[1, 3], [None, 4]]] * 3
    assert reader_of(cluster, lists="numpy").batch(0, 0)[0]["x"] == [[1, 3], [None, 4]]


BOXES = [np.ones((rows, 4), np.float32) for rows in (2, 0, 1)]
WITHOUT_DATASETS = """
import json, sys, shardtool
samples = shardtool.Reader(sys.argv[1], local=sys.argv[2], batch_size=3, shuffle=False, lists="numpy").batch(0, 0)
assert "datasets" not in sys.modules
print(json.dumps([{name: [row.dtype.name, row.shape] for name, row in sample.items()} for sample in samples]))
"""


@pytest.mark.frameworks
@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_the_arrays_of_datasets_whether_or_not_it_is_imported(tmp_path, format):
    datasets, torch = pytest.importorskip("datasets"), pytest.importorskip("torch")
    columns = {
        "two": (datasets.Array2D((3, 4), "int16"), VALUES[:, 0]),
        "three": (datasets.Array3D((2, 3, 4), "float32"), VALUES.astype(np.float32)),
        "five": (datasets.Array5D((1, 2, 1, 3, 4), "bool"), VALUES.reshape(3, 1, 2, 1, 3, 4) % 3 == 0),
        "listed": (datasets.List(datasets.Array2D((3, 4), "int16")), VALUES),
        "boxes": (datasets.Array2D((None, 4), "float32"), BOXES),
    }
    features = datasets.Features({name: feature for name, (feature, _) in columns.items()})
    rows = {name: [row.tolist() for row in values] for name, (_, values) in columns.items()}
    source = write_table(tmp_path / "raw" / f"0.{format}", datasets.Dataset.from_dict(rows, features).data.table)
    manifest = shardtool.reshard(source, tmp_path / "even", world_size=1, shuffle=False, jobs=1).manifest
    cluster = Cluster(manifest, tmp_path)
    for name, (_, values) in columns.items():
        check(cluster, name, values)
    assert reader_of(cluster).batch(0, 0)[0] == {name: values[0] for name, values in rows.items()}

    def without_boxes(sample):
        return {name: value for name, value in sample.items() if name != "boxes"}

    for options in {"lists": "numpy"}, {"batch_format": "numpy"}:
        (batch,) = shardtool.Loader(reader_of(cluster, transform=without_boxes, **options))
        for name, tensor in batch.items():
            assert isinstance(tensor, torch.Tensor)
            np.testing.assert_array_equal(tensor.numpy(), columns[name][1], strict=True)

    command = [sys.executable, "-c", WITHOUT_DATASETS, str(manifest), str(cluster.folders[0])]
    assert json.loads(subprocess.run(command, check=True, capture_output=True).stdout) == [
        {name: [values[row].dtype.name, list(values[row].shape)] for name, (_, values) in columns.items()}
        for row in range(3)
    ]
