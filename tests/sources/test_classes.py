"""Class labels are those of torchvision's ImageFolder."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardtool
from tests.support.data import write_table
from tests.support.trees import by_split, doubted, doubts, labels, patterns_in, put, tables, tree, verified, zipped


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


@pytest.mark.parametrize(
    ("spelling", "alone"),
    [
        ("{split}/{name}", "val"),
        ("{split}/{name}", "val/*/*.jpg"),
        ("pets_{split}/pets_{split}/{name}", "pets_val"),
        ("pets_{split}/pets_{split}/{name}", "pets_val/pets_val"),
        ("{name}/{split}", "*/val"),
    ],
)
def test_one_split_alone_is_numbered_as_the_whole_would_be(tmp_path, go, spelling, alone):
    for split, names in {"train": "ant bee cow", "val": "ant cow", "test": "ape"}.items():
        for name in [*names.split(), "ant"]:
            tree(tmp_path, f"{spelling.format(split=split, name=name)}/{split}_{name}.jpg")
    assert list(labels(verified(go, tmp_path / alone)).values()) == [0, 3]
    assert shardtool.inspect(go.result.dataset).classes == shardtool.inspect(tmp_path).classes
    assert doubts(tmp_path / alone) == []


def test_one_split_of_pairs_or_of_several_trees_is_numbered_as_the_whole_would_be(tmp_path, go):
    for split, names in {"train": ["ant", "bee", "cow"], "val": ["ant", "cow"]}.items():
        tree(tmp_path / "a" / split, *(f"{part}/{name}/{name}.jpg" for part in ("images", "masks") for name in names))
        for folder in "bc":
            tree(tmp_path / folder / split, *(f"{name}/{folder}{name}.jpg" for name in names))
    assert list(labels(go.resharded(tmp_path / "a/val")).values()) == [0, 2]
    assert list(labels(go.resharded(tmp_path / "b/val", tmp_path / "c/val")).values()) == [0, 2, 0, 2]


def test_an_archive_of_one_split_is_numbered_as_the_whole_would_be(tmp_path, go):
    zipped(tmp_path / "train.zip", ["ant/0.jpg", "bee/1.jpg", "cow/2.jpg"])
    assert labels(verified(go, zipped(tmp_path / "val.zip", ["ant/3.jpg", "cow/4.jpg"]))) == {"ant/3": 0, "cow/4": 2}


def test_other_datasets_beside_a_split_shift_none_of_its_labels(tmp_path, go):
    tree(tmp_path, "pets_val/cat/0.jpg", "pets_val/dog/1.jpg", "farm_train/ant/2.jpg", "farm_train/cat/3.jpg")
    assert labels(go.resharded(tmp_path / "pets_val")) == {"cat/0": 0, "dog/1": 1}


def test_a_split_with_a_class_of_its_own_does_not_lose_its_labels_unasked(tmp_path, go):
    tree(tmp_path, "train/cat/0.jpg", "train/dog/1.jpg", "test/bird/2.jpg")
    assert "list it in --classes" in doubted(go, tmp_path, "classes")
    assert labels(by_split(go, tmp_path, classes=["bird", "cat", "dog"])["test"]) == {"bird/2": 0}


def test_trees_that_are_named_together_share_their_classes(tmp_path, go):
    tree(tmp_path, "A/cat/0.jpg", "A/dog/1.jpg", "B/v1/ant/2.jpg", "B/v1/cat/3.jpg")
    for sources in ["A", "B"], ["*"], ["A/**/*.jpg", "B/**/*.jpg"], ["A/*/*.jpg", "B/v1/*/*.jpg"]:
        samples = go.resharded(*(tmp_path / each for each in sources))
        assert labels(samples) == {"A/cat/0": 1, "A/dog/1": 2, "B/v1/ant/2": 0, "B/v1/cat/3": 1}


def test_archives_that_are_named_together_share_their_classes(tmp_path, go):
    archives = (
        zipped(tmp_path / "A.zip", ["A/cat/0.jpg", "A/dog/1.jpg"]),
        zipped(tmp_path / "B.zip", ["B/ant/2.jpg", "B/cat/3.jpg"]),
    )
    assert list(labels(go.resharded(*archives)).values()) == [1, 2, 0, 1]


def test_class_folders_may_be_named_one_by_one(tmp_path, go):
    tree(tmp_path, "cat/images/0.jpg", "dog/images/1.jpg", "ant/2.jpg", "bee/3.jpg")
    for pattern in "{cat,dog}", "{ant,bee}":
        assert list(labels(go.resharded(tmp_path / pattern)).values()) == [0, 1]


def test_named_folders_with_no_class_in_common_may_be_classes_themselves(tmp_path, go):
    tree(tmp_path, "cat/manx/0.jpg", "cat/rex/1.jpg", "dog/akita/2.jpg", "dog/pug/3.jpg")
    assert "name the folder that holds them" in doubted(go, tmp_path / "*", "classes")
    assert list(labels(go.resharded(tmp_path / "*", accept="classes")).values()) == [1, 3, 0, 2]
    assert list(labels(go.resharded(tmp_path)).values()) == [0, 0, 1, 1]


def test_folders_that_hold_the_same_folders_may_be_trees_of_classes(tmp_path, go):
    tree(tmp_path, "photo/cat/0.jpg", "photo/dog/1.jpg", "sketch/cat/2.jpg", "sketch/dog/3.jpg")
    (pattern,) = patterns_in(doubted(go, tmp_path, "classes"))
    assert list(labels(go.resharded(pattern)).values()) == [0, 1, 0, 1]
    assert list(labels(go.resharded(tmp_path, accept="classes")).values()) == [0, 0, 1, 1]


def labelled(numbers, names):
    features = {"label": {"_type": "ClassLabel", "names": names}, "id": {"_type": "Value", "dtype": "int64"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table({"label": numbers, "id": range(len(numbers))}, metadata=metadata)


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_the_tables_of_two_splits_must_name_their_labels_alike(tmp_path, go, format):
    write_table(tmp_path / f"train.{format}", labelled([0, 1, 1], ["cat", "dog"]))
    write_table(tmp_path / f"test.{format}", labelled([0, 1], ["ant", "cat", "dog"]))
    assert "one number would mean two classes" in doubted(go, tmp_path, "classes")
    write_table(tmp_path / f"test.{format}", labelled([0, 1], ["cat", "dog"]))
    assert doubts(tmp_path) == []


@pytest.mark.parametrize(("shift", "kept"), [(0, ["id", "label"]), (-1, ["id"]), (2, ["id"]), (5, ["id"])])
def test_labels_that_a_map_moves_lose_their_names(tmp_path, go, shift, kept):
    for number in range(3):
        write_table(tmp_path / f"{number}.parquet", labelled([number], ["bad", "fair", "good"]))
    output = go.reshard(tmp_path, map=lambda sample: sample | {"label": sample["label"] + shift})
    table = pq.read_table(output / "shards")
    assert table["label"].to_pylist() == [shift, shift + 1, shift + 2] and not table.field("label").metadata
    assert sorted(json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]) == kept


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
        shardtool.reshard(animals / "val", tmp_path / "even", world_size=1, classes=["cow", "ant"])
    (animals / "train/ape").mkdir()
    with pytest.raises(shardtool.Error, match="other inputs or options"):
        shardtool.reshard(animals / "val", tmp_path / "even", world_size=1)
