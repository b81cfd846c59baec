import json
from urllib.parse import unquote

import pytest

import shardtool
from tests.support.data import flat, read_shards
from tests.support.journeys import problems_of
from tests.support.trees import tree


def test_folders_become_classes_listed_in_the_index(tmp_path, go):
    tree(tmp_path, "dog/1.jpg", "cat/1.JPG", "cat/.DS_Store", "README.md")
    assert go.resharded(tmp_path) == [
        {"__key__": "cat/1", "jpg": b"cat/1.JPG", "cls": b"0"},
        {"__key__": "dog/1", "jpg": b"dog/1.jpg", "cls": b"1"},
    ]
    with open(go.result.index) as index:
        assert json.load(index)["classes"] == shardtool.inspect(tmp_path).classes == ["cat", "dog"]
    assert not shardtool.verify(go.result.dataset, against=tmp_path).problems
    assert problems_of(tmp_path) == ""


@pytest.mark.parametrize("fields", [("jpg", "txt"), ("json", "wav"), ("json", "txt"), ("csv", "png"), ("lab", "xyz")])
def test_files_with_one_stem_are_one_sample(tmp_path, go, fields):
    tree(tmp_path, *(f"{key}.{field}" for key in "12" for field in fields))
    assert go.resharded(tmp_path) == [
        {"__key__": key} | {field: f"{key}.{field}".encode() for field in fields} for key in "12"
    ]


def test_labels_of_their_own_are_kept(tmp_path, go):
    assert go.resharded(tree(tmp_path, "a/1.cls", "a/1.jpg")) == [
        {"__key__": "a/1", "cls": b"a/1.cls", "jpg": b"a/1.jpg"}
    ]


def test_any_name_gets_a_safe_key_that_gives_it_back(tmp_path, go):
    names = ["22.05.png", "22.06.png", "22%2E05.png", "__meta__.png", "_DSC1.png", "größe " * 30 + ".png"]
    samples = flat(read_shards(go.reshard(tree(tmp_path, *names))))
    assert {unquote(sample["__key__"]) + ".png": sample["png"] for sample in samples} == {n: n.encode() for n in names}


def test_two_files_for_one_field_are_refused_or_skipped(tmp_path, go):
    tree(tmp_path, "1.jpg", "1.JPG", "2.jpg")
    assert "1.JPG and 1.jpg hold one field twice" in go.refused(tmp_path)
    assert go.resharded(tmp_path, skip_bad=True) == [{"__key__": "2", "jpg": b"2.jpg"}]


def test_a_broken_link_is_refused_or_skipped(tmp_path, go):
    (tree(tmp_path, "1.jpg") / "2.jpg").symlink_to(tmp_path / "gone")
    assert "2.jpg cannot be read" in go.refused(tmp_path)
    assert len(go.resharded(tmp_path, skip_bad=True)) == len(go.result.skipped) == 1


def test_a_table_of_labels_beside_images_is_not_taken_for_a_sample(tmp_path, go):
    assert "mixed formats" in go.refused(tree(tmp_path, "1.jpg", "2.jpg", "metadata.csv"))


def test_plan_says_to_reshard(tmp_path, go):
    with pytest.raises(shardtool.Error, match=r"loose files, not shards\. Pack them with `shardtool reshard`"):
        go.planned(tree(tmp_path, "1.jpg"))
