"""`reader.classes`"""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import shardtool
from tests.support.data import write_table


def classes_of(manifest):
    return shardtool.Reader(manifest, local="unused", batch_size=1).classes


def folders(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        (root / name / "1.jpg").write_text(f"{root.name} {name}")
    return shardtool.reshard(root, f"{root}-even", world_size=1, jobs=1) and Path(f"{root}-even")


def test_the_manifest_holds_the_names_of_all_splits(tmp_path):
    even = folders(tmp_path / "raw", "train/dog", "train/ant", "train/cat", "val/cat", "val/dog")
    for split in "train", "val":
        (even / split / "index.json").unlink()
        assert classes_of(even / split) == ["ant", "cat", "dog"]


@pytest.mark.parametrize(("other", "expected"), [("abc", ["a", "b", "c"]), ("bc", [])])
def test_a_mix_has_the_names_that_hold_for_all(tmp_path, other, expected):
    datasets = [folders(tmp_path / "first", "a", "b"), folders(tmp_path / "second", *other)]
    shardtool.plan(datasets, output=tmp_path / "mix.json", world_size=1, accept="classes")
    assert classes_of(tmp_path / "mix.json") == expected


@pytest.mark.parametrize(
    ("labels", "columns", "expected"),
    [("", None, ""), ("x", None, "x"), ("x label", None, "label"), ("x y", None, ""), ("x y", "y,id", "y")],
)
def test_a_class_label_gives_its_names(tmp_path, labels, columns, expected):
    features = {name: {"_type": "ClassLabel", "names": [f"z{name}", f"a{name}"]} for name in labels.split()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    source = write_table(tmp_path / "a.parquet", pa.table(dict.fromkeys(["id", *features], (0, 1)), metadata=metadata))
    shardtool.reshard(source, tmp_path / "even", world_size=1, jobs=1)
    for dataset in source, tmp_path / "even":
        shardtool.plan(dataset, output=tmp_path / "plan.json", world_size=1, columns=columns, overwrite=True)
        assert classes_of(tmp_path / "plan.json") == ([f"z{expected}", f"a{expected}"] if expected else [])


def test_an_earlier_release_left_the_names_in_the_index(tmp_path):
    frozen = Path(__file__).parents[1] / "spec/format-3"
    assert classes_of(frozen / "tar") == []
    copy = shutil.copytree(frozen / "classes", tmp_path / "classes")
    assert classes_of(copy) == json.loads((copy / "index.json").read_text())["classes"] != []
    (copy / "index.json").unlink()
    with pytest.raises(shardtool.Error, match=r"class names .*index.json, which is missing"):
        classes_of(copy)
