"""A source with splits becomes one dataset for each."""

import json
import shutil

import pytest

import shardtool
from shardtool.sources.split_names import different_splits
from tests.support.command_line import invoke, invoke_json
from tests.support.data import contents, id_of, make_source, write_table
from tests.support.trees import by_split, doubted, doubts, labels, patterns_in, put, tables, tree, verified, zipped


def ids(samples):
    return sorted(map(id_of, samples))


@pytest.mark.parametrize(
    "splits",
    [
        {"train_sft": ["train_sft/0.jsonl"], "test_sft": ["test_sft/0.jsonl"]},
        {"train": ["data/train-0.parquet", "data/train-1.parquet"], "test": ["data/test-0.parquet"]},
        {"train": ["train/0.arrow"], "test": ["test/0.arrow"], "extra": ["extra/0.arrow"]},
        {"train2017": ["train2017/0.parquet"], "val2017": ["val2017/0.parquet"]},
        {"train": ["train_0/0.jsonl", "train_1/0.jsonl"], "dev": ["dev/0.jsonl"]},
        {"train": ["c4_train.jsonl"], "validation": ["c4_validation.jsonl"]},
        {"train": ["train.jsonl"], "test": ["test.parquet"]},
        {"train": ["train/0.jsonl"], "test": ["test.jsonl"]},
        {"train": ["train.jsonl"], "test": ["test.jsonl"], "extra": ["extra.jsonl"]},
        {"train": ["train_part1.jsonl", "train_part2.jsonl"], "test": ["test_part1.jsonl"]},
        {"train": ["train-9f3a.jsonl", "train-c0d1.jsonl"], "test": ["test-77ab.jsonl"]},
        {"train": ["train-00000-of-00001.parquet"], "auxiliary": ["auxiliary-00000-of-00001.parquet"]},
        {"train": ["train.jsonl"], "dev_matched": ["dev_matched.jsonl"], "dev_mismatched": ["dev_mismatched.jsonl"]},
        {
            "train_sft": ["train_sft-00000.jsonl"],
            "train_gen": ["train_gen-00000.jsonl"],
            "test_sft": ["test_sft-0.jsonl"],
        },
        {"train_sft": ["train_sft/train-0.arrow"], "test_sft": ["test_sft/train-0.arrow"]},
        {"train": ["split=train/0.jsonl"], "test": ["split=test/0.jsonl"]},
        {"Training Set": ["Training Set/0.jsonl"], "Test Set": ["Test Set/0.jsonl"]},
        {"TrainSet": ["myTrainSet.jsonl"], "ValSet": ["myValSet.jsonl"]},
        {"trainset": ["trainset.jsonl"], "holdout": ["holdout.jsonl"]},
        {"train-clean-100": ["train-clean-100/0.jsonl"], "dev-other": ["dev-other/0.jsonl"]},
        {"train": ["my_test_run/train/0.jsonl"], "val": ["my_test_run/val/0.jsonl"]},
        {"train": ["de/train/0.jsonl", "en/train/0.jsonl"], "test": ["de/test/0.jsonl", "en/test/0.jsonl"]},
    ],
    ids=lambda splits: " ".join(paths[0] for paths in splits.values()),
)
def test_splits_however_spelled_are_never_merged(tmp_path, go, splits):
    paths = [path for each in splits.values() for path in each]
    tree(tables(tmp_path, *paths), "README.md", "train.py", "eval.sh")
    expected = {name: list(map(paths.index, each)) for name, each in splits.items()}
    assert {name: ids(samples) for name, samples in by_split(go, tmp_path).items()} == expected
    with pytest.raises(shardtool.Error, match="Pick one") as refusal:
        go.planned(tmp_path)
    assert sorted(ids(go.planned(pattern)) for pattern in patterns_in(str(refusal.value))) == sorted(expected.values())


@pytest.mark.parametrize(
    "paths",
    [
        ["train_en.jsonl", "train_de.jsonl"],
        ["contest.jsonl", "trains.jsonl", "devices.jsonl", "values.jsonl"],
        ["env=dev/0.jsonl", "env=test/0.jsonl"],
        ["a-00000-of-00001.jsonl", "b-00000-of-00001.jsonl"],
    ],
)
def test_other_names_make_one_dataset(tmp_path, go, paths):
    assert ids(verified(go, tables(tmp_path, *paths))) == list(range(len(paths)))
    assert doubts(tmp_path) == []


@pytest.mark.parametrize(
    "paths",
    [
        ["test.jsonl", "data.jsonl"],
        ["train/0.jsonl", "other/0.jsonl"],
        ["dev-tools/0.jsonl", "test-kits/0.jsonl", "web/0.jsonl"],
    ],
)
def test_what_only_might_be_splits_is_refused(tmp_path, go, paths):
    doubted(go, tables(tmp_path, *paths), "splits")
    doubted(go, tmp_path / "*", "splits")
    assert ids(verified(go, tmp_path, accept="splits")) == list(range(len(paths)))


@pytest.mark.parametrize(
    "sources",
    ["*.jsonl", "train.jsonl test.jsonl", "data.jsonl test.jsonl", "x/train x/val", "x/*", "x/train/0.jsonl y/dev"],
)
def test_splits_that_the_user_names_are_not_merged_unasked(tmp_path, go, sources):
    tables(tmp_path, "train.jsonl", "test.jsonl", "data.jsonl", "x/train/0.jsonl", "x/val/0.jsonl", "y/dev/0.jsonl")
    named = [tmp_path / each for each in sources.split()]
    assert "--accept splits" in go.refusal(*named)
    assert len(go.resharded(*named, accept="splits")) > 1


def test_datasets_of_different_splits_are_not_merged_unasked(go, resharded):
    assert "--accept splits" in go.refusal(resharded[1] / "train", resharded[1] / "val")


def test_the_same_split_of_several_sources_is_one_dataset(tmp_path, go):
    tables(tmp_path, "a/train/0.jsonl", "b/train/0.jsonl", "dev/c/more/0.jsonl")
    assert ids(go.resharded(tmp_path / "a/train", tmp_path / "b/train", tmp_path / "dev/c/more")) == [0, 1, 2]


def test_splits_that_are_merged_keep_their_classes(tmp_path, go):
    tree(tmp_path, "train/cat/0.jpg", "train/dog/1.jpg", "val/dog/1.jpg")
    for sources in [tmp_path / "train", tmp_path / "val"], [tmp_path / "*"]:
        assert labels(go.resharded(*sources, accept="splits")) == {"train/cat/0": 0, "train/dog/1": 1, "val/dog/1": 1}
        assert "are of the splits train, val" in go.refusal(*sources)


def test_a_saved_dataset_dict_names_its_own_splits(tmp_path, go):
    tables(tmp_path, "fit/data-00000-of-00001.arrow", "check/data-00000-of-00001.arrow")
    put(tmp_path / "dataset_dict.json", json.dumps({"splits": ["fit", "check"]}))
    assert {name: ids(each) for name, each in by_split(go, tmp_path).items()} == {"fit": [0], "check": [1]}


def test_a_file_of_no_split_is_not_dropped(tmp_path, go):
    message = go.refused(tables(tmp_path, "train/0.jsonl", "test/0.jsonl", "0.jsonl"))
    assert "0.jsonl: It belongs to none of the splits train, test" in message
    assert [ids(go.resharded(pattern)) for pattern in patterns_in(message)] == [[0], [1]]


def test_splits_within_a_split_are_refused(tmp_path, go):
    tables(tmp_path, "train/0.jsonl", "eval/dev.jsonl", "eval/test.jsonl")
    assert f"{tmp_path}/eval: It holds splits of its own: dev, test" in go.refused(tmp_path)
    assert by_split(go, tmp_path / "eval").keys() == {"dev", "test"}


@pytest.mark.parametrize(
    "spelling",
    [
        "{split}/{name}/{n}.jpg",
        "seg_{split}/seg_{split}/{name}/{n}.jpg",
        "{name}/{split}/{n}.jpg",
        "set/{split}/{name}/{n}.jpg",
    ],
)
def test_splits_share_one_class_list(tmp_path, go, spelling):
    classes = {"train": ["ant", "bee", "cow"], "val": ["ant", "cow"]}
    tree(
        tmp_path,
        *(spelling.format(split=split, name=name, n=split + name) for split in classes for name in classes[split]),
    )
    train, val = (each for _, each in sorted(by_split(go, tmp_path).items()))
    assert (list(labels(train).values()), list(labels(val).values())) == ([0, 1, 2], [0, 2])
    for split in go.result.splits.values():
        assert shardtool.inspect(split.dataset).classes == ["ant", "bee", "cow"]


@pytest.mark.parametrize("test", ["test/9.jpg", "test/images/9.jpg"])
def test_a_split_without_labels_shifts_none(tmp_path, go, test):
    splits = by_split(go, tree(tmp_path, "train/cat/0.jpg", "train/yak/1.jpg", test))
    assert labels(splits["train"]) == {"cat/0": 0, "yak/1": 1}
    assert list(labels(splits["test"]).values()) == [None]


def test_classes_with_such_words_are_no_splits(tmp_path, go):
    names = ["bullet_train", "bus", "cat", "dog", "test_tube", "train", "yak"]
    assert len(verified(go, tree(tmp_path, *(f"{name}/{name}.jpg" for name in names)))) == 7
    assert (shardtool.inspect(tmp_path).classes, doubts(tmp_path)) == (names, [])


def test_loose_files_may_carry_their_split_in_their_names(tmp_path, go):
    splits = by_split(go, tree(tmp_path, "train_0.jpg", "train_1.jpg", "test_0.jpg"))
    assert {name: list(labels(each)) for name, each in splits.items()} == {
        "train": ["train_0", "train_1"],
        "test": ["test_0"],
    }


def test_numbered_folders_of_a_split_may_use_the_same_names(tmp_path, go):
    splits = by_split(
        go, tree(tmp_path, "train_0/cat/0.jpg", "train_1/cat/0.jpg", "train_1/yak/0.jpg", "val/yak/0.jpg")
    )
    assert labels(splits["train"]) == {"train_0/cat/0": 0, "train_1/cat/0": 0, "train_1/yak/0": 1}
    assert labels(splits["val"]) == {"yak/0": 1}


def test_files_of_one_name_in_two_folders_of_a_split_never_merge(tmp_path, go):
    tree(tmp_path, "train_0/0.jpg", "train_1/0.png", "val/0.jpg")
    assert "train_0/0.jpg and train_1/0.png share a name" in go.refusal(tmp_path)
    assert by_split(go, tmp_path, accept=["ambiguous"])["train"] == [
        {"__key__": "train_0/0", "jpg": b"train_0/0.jpg"},
        {"__key__": "train_1/0", "png": b"train_1/0.png"},
    ]


def test_pairs_within_splits(tmp_path, go):
    tree(tmp_path, "images/train/0.jpg", "images/val/1.jpg", "labels/train/0.txt", "labels/val/1.txt", "data.yaml")
    assert by_split(go, tmp_path) == {
        "train": [{"__key__": "0", "jpg": b"images/train/0.jpg", "txt": b"labels/train/0.txt"}],
        "val": [{"__key__": "1", "jpg": b"images/val/1.jpg", "txt": b"labels/val/1.txt"}],
    }


def test_archives_may_be_the_splits(tmp_path, go):
    zipped(tmp_path / "train.zip", ["cat/0.jpg", "dog/1.jpg"])
    zipped(tmp_path / "test.zip", ["dog/2.jpg"])
    splits = {name: labels(each) for name, each in by_split(go, tmp_path).items()}
    assert splits == {"train": {"cat/0": 0, "dog/1": 1}, "test": {"dog/2": 1}}


@pytest.fixture
def resharded(tmp_path):
    make_source(tmp_path / "raw/train", [5, 7])
    make_source(tmp_path / "raw/val", [4], first=12)
    shardtool.reshard(tmp_path / "raw", tmp_path / "even", world_size=2)
    return tmp_path / "raw", tmp_path / "even"


def test_each_split_is_what_it_would_be_alone(tmp_path, resharded):
    raw, even = resharded
    shardtool.reshard(raw / "val", tmp_path / "alone", world_size=2)
    assert contents(even / "val/shards") == contents(tmp_path / "alone/shards")


def test_verify_finds_a_missing_or_swapped_split_and_a_rerun_mends_it(resharded):
    raw, even = resharded
    for source in raw, raw / "val":
        assert shardtool.verify(even / "val", against=source).digest
    assert shardtool.verify(even / "val", against=raw / "train").problems
    before = contents(even)
    shutil.rmtree(even / "val")
    assert [problem.code for problem in shardtool.verify(even, against=raw).problems] == ["missing"]
    result = shardtool.reshard(raw, even, world_size=2)
    assert (result.splits["train"].rounds, result.reused_shards, contents(even)) == (0, 2, before)
    write_table(raw / "val/part-0.parquet", {"id": [0, 1, 2, 3], "txt": list("abcd")})
    assert (
        "val has as many samples as the source, but not the same"
        in shardtool.verify(even, against=raw).problems[0].message
    )


def test_resharded_splits_are_a_source_again(go, resharded):
    assert {name: ids(each) for name, each in by_split(go, resharded[1]).items()} == {
        "train": list(range(12)),
        "val": [12, 13, 14, 15],
    }


def test_the_folder_of_the_splits_holds_nothing_else(tmp_path, resharded):
    raw, even = resharded
    with pytest.raises(shardtool.Error, match="holds one dataset, and this command writes the splits"):
        shardtool.reshard(raw, even / "val", world_size=2, overwrite=True)
    with pytest.raises(shardtool.Error, match=r"notes\.txt, which belongs to none of the splits"):
        shardtool.reshard(raw, tree(tmp_path / "used", "notes.txt"), world_size=2)


def test_the_commands_show_each_split(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tree(tmp_path / "raw", "train/ant/0.jpg", "train/bee/1.jpg", "val/bee/2.jpg")
    screen = invoke("inspect", "raw", "--world-size", 1).stdout
    assert (
        "Read as: 2 splits, each a dataset of its own: train, val\n  train: 2 samples, 30 B (2 class folders of"
        in screen
    )
    written = invoke(*screen.splitlines()[-1].split()[2:]).stdout
    assert "  val: 1 sample in 1 shard" in written and "stage raw-even/train/manifest.json" in written
    assert invoke_json("verify", "raw-even", "--against", "raw")["splits"]["val"]["samples"] == 1


@pytest.mark.parametrize(
    ("roots", "names"),
    [
        ("/x/train /x/test", "train test"),
        ("s3://b/train.jsonl s3://b/val.jsonl", "train.jsonl val.jsonl"),
        ("/x/train/index.json /y/dev/data", "train dev"),
        ("/x/data.jsonl /x/test.jsonl", "data.jsonl test.jsonl"),
        ("/a/train /b/train /b/wiki", ""),
        ("/a/val /b/validation", ""),
        ("/dev/shm/a /home/dev/b /mnt/c", ""),
    ],
)
def test_roots_are_told_apart_by_their_names(roots, names):
    assert different_splits(roots.split()) == names.split()
