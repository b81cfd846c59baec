"""Class labels are those of torchvision's ImageFolder."""

import json

import pytest

import shardtool
from tests.support.journeys import problems_of
from tests.support.trees import doubts, labels, put, tables, tree, verified


def test_classes_are_the_top_level_folders(tmp_path, go):
    tree(tmp_path, "cat/0.jpg", "cat/more/1.jpg", "dog/2.jpg")
    assert labels(verified(go, tmp_path)) == {"cat/0": 0, "cat/more/1": 0, "dog/2": 1}
    assert shardtool.inspect(tmp_path).read_as == "2 class folders of images"


@pytest.mark.parametrize("clutter", [[], ["bee/.DS_Store"]])
def test_an_empty_class_keeps_its_number(tmp_path, go, clutter):
    tree(tmp_path, "ant/0.jpg", "cow/1.jpg", *clutter)
    for name in "bee", ".ipynb_checkpoints":
        (tmp_path / name).mkdir(exist_ok=True)
    assert labels(verified(go, tmp_path)) == {"ant/0": 0, "cow/1": 2}
    assert doubts(tmp_path) == [("classes", False)]


def test_a_folder_that_a_pattern_leaves_out_is_no_class(tmp_path, go):
    tree(tmp_path, "annotations/all.json", "cat/0.jpg", "dog/1.jpg")
    assert labels(verified(go, tmp_path / "**/*.jpg")) == {"cat/0": 0, "dog/1": 1}


def test_folders_that_only_wrap_the_classes_are_passed_over(tmp_path, go):
    tree(tmp_path, "pets/v1/cat/0.jpg", "pets/v1/dog/deep/1.jpg")
    assert labels(verified(go, tmp_path)) == {"pets/v1/cat/0": 0, "pets/v1/dog/deep/1": 1}


def test_files_beside_the_classes_shift_no_label(tmp_path, go):
    tree(tmp_path, "cat/0.jpg", "dog/1.jpg", "cover.jpg", "classes.txt")
    assert labels(verified(go, tmp_path)) == {"cat/0": 0, "dog/1": 1, "cover": None}
    assert doubts(tmp_path) == [("left-out", False), ("mixed", False)]
    assert labels(go.resharded(tmp_path, read_as="files"))["classes"] is None


@pytest.fixture
def animals(tmp_path):
    return tree(
        tmp_path / "raw", "train/ant/0.jpg", "train/bee/1.jpg", "train/cow/2.jpg", "val/ant/3.jpg", "val/cow/4.jpg"
    )


def test_one_split_alone_warns_if_its_siblings_have_other_classes(go, animals):
    assert labels(go.resharded(animals / "val")) == {"ant/3": 0, "cow/4": 1}
    assert f"differ from those of {animals}/train, such as in 'bee'" in go.result.warnings[0]
    assert problems_of(tree(animals, "val/bee/5.jpg") / "val") == ""


def test_classes_may_come_from_elsewhere(tmp_path, go, animals):
    origins = [
        go.reshard(animals / "train"),
        go.reshard(animals / "train") / "index.json",
        go.reshard(animals),
        animals / "train",
        put(tmp_path / "names.txt", "ant\nbee\ncow\n"),
        put(tmp_path / "windows.txt", "ant\r\nbee \r\ncow\r\n\r\n".encode("utf-16")),
        put(tmp_path / "names.json", json.dumps(["ant", "bee", "cow"])),
        ["ant", "bee", "cow"],
    ]
    for origin in origins:
        assert labels(verified(go, animals / "val", classes=origin)) == {"ant/3": 0, "cow/4": 2}
        assert (go.result.warnings, shardtool.inspect(go.result.dataset).classes) == ([], ["ant", "bee", "cow"])


def test_given_classes_keep_their_order_in_every_split(go, animals):
    output = go.reshard(animals, classes=["cow", "yak", "bee", "ant"])
    assert labels(go.resharded(output / "val")) == {"ant/3": 3, "cow/4": 0}
    assert shardtool.verify(output, against=animals).digest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ant\nbee\n", "the class 'cow', which --classes does not list"),
        ("ant\ncow\nant\n", "'ant' twice"),
        ("ant\n\ncow", "no empty line"),
        ("", "does not list classes"),
    ],
)
def test_a_list_that_does_not_fit_is_refused(tmp_path, go, animals, text, message):
    assert message in go.refusal(animals / "val", classes=put(tmp_path / "names.txt", text))


def test_classes_need_class_folders(tmp_path, go):
    assert "--classes numbers class folders" in go.refusal(tables(tmp_path, "0.jsonl"), classes=["a"])
    assert "does not exist" in go.refusal(tmp_path, classes=tmp_path / "gone")


def test_other_labels_are_another_job(tmp_path, animals):
    shardtool.reshard(animals / "val", tmp_path / "even", world_size=1)
    with pytest.raises(shardtool.Error, match="other inputs or options"):
        shardtool.reshard(animals / "val", tmp_path / "even", world_size=1, classes=animals / "train")
    (animals / "val/bee").mkdir()
    with pytest.raises(shardtool.Error, match="other inputs or options"):
        shardtool.reshard(animals / "val", tmp_path / "even", world_size=1)
