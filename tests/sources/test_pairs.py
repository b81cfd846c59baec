"""Files that belong together are one sample."""

import json
import random
import shutil

import pytest

from tests.support.data import write_table, write_tar
from tests.support.journeys import problems_of
from tests.support.trees import by_split, doubted, doubts, labels, patterns_in, put, tree, verified


def contents(samples):
    return [{field: value.decode() for field, value in each.items() if field != "__key__"} for each in samples]


@pytest.mark.parametrize(
    "fields",
    [
        {"jpg": "images/{}.jpg", "txt": "labels/{}.txt"},
        {"images.png": "images/{}.png", "masks.png": "masks/{}.png"},
        {"jpg": "JPEGImages/{}.jpg", "xml": "Annotations/{}.xml"},
        {"wav": "sound/{}.wav", "json": "about/{}.json"},
        {"png": "a/{}.png", "txt": "b/{}.txt", "npy": "c/{}.npy"},
        {"jpg": "set/images/{}.jpg", "csv": "set/boxes/{}.csv"},
        {"wav": "{}.wav", "normalized.txt": "{}.normalized.txt", "original.txt": "{}.original.txt"},
        {"left.png": "{}.left.png", "right.png": "{}.right.png"},
        {"jpg": "{}.jpg", "jpg.json": "{}.jpg.json"},
        {"nii.gz": "{}.nii.gz", "json": "{}.json"},
        {"wav": "J.Smith{}.wav", "words.txt": "J.Smith{}.words.txt"},
    ],
    ids=lambda fields: " ".join(fields.values()),
)
def test_parts_of_a_sample_are_joined(tmp_path, go, fields):
    expected = [{field: path.format(number) for field, path in fields.items()} for number in range(4)]
    tree(tmp_path, *(path for sample in expected for path in sample.values()))
    assert contents(verified(go, tmp_path)) == expected
    assert doubts(tmp_path) == []


@pytest.mark.parametrize(
    "names",
    [
        ["cat.0.jpg", "cat.1.jpg", "dog.0.jpg", "dog.1.jpg", "cat.jpg"],
        ["a.small.jpg", "b.small.jpg"],
        ["a_jpg.rf.c1.jpg", "a_jpg.rf.d2.jpg", "b_jpg.rf.e3.jpg", "b_jpg.rf.f4.jpg"],
        ["J.Smith.jpg", "J.Jones.jpg", "J.jpg"],
    ],
)
def test_other_dots_belong_to_the_key(tmp_path, go, names):
    assert sorted(sample["jpg"] for sample in contents(verified(go, tree(tmp_path, *names)))) == sorted(names)


def test_a_file_that_may_be_a_part_or_a_sample_is_refused(tmp_path, go):
    tree(tmp_path, "a.png", "a.mask.png", "b.png", "b.mask.png")
    assert (doubts(tmp_path), doubts(tmp_path, read_as="files")) == ([("ambiguous", True)], [])
    assert contents(go.resharded(tmp_path, read_as="files"))[0] == {"png": "a.png", "mask.png": "a.mask.png"}
    for key in "ab":
        (tmp_path / f"{key}.mask.png").rename(tmp_path / f"{key}_mask.png")
    assert len(go.resharded(tmp_path)) == 4


def test_pairs_may_lie_within_classes(tmp_path, go):
    tree(tmp_path, "cat/images/0.jpg", "cat/labels/0.txt", "dog/images/0.jpg", "dog/labels/0.txt")
    assert labels(samples := verified(go, tmp_path)) == {"cat/0": 0, "dog/0": 1}
    assert samples[1]["txt"] == b"dog/labels/0.txt"


def test_a_file_without_its_partner_is_kept_and_named(tmp_path, go):
    tree(tmp_path, *(f"images/{n}.jpg" for n in range(4)), *(f"labels/{n}.txt" for n in range(3)))
    assert contents(verified(go, tmp_path))[3] == {"jpg": "images/3.jpg"}
    assert "images/3.jpg: Its sample has the fields jpg, but 3 of the 4 have jpg, txt" in problems_of(tmp_path)


@pytest.mark.parametrize(
    ("folders", "name"), [(("clean", "noisy"), "{}.png"), (("dry", "wet"), "{}.wav"), (("day", "dusk"), "a_{}_b.png")]
)
def test_folders_that_may_be_classes_or_parts_are_refused(tmp_path, go, folders, name):
    tree(tmp_path, *(f"{folder}/{name.format(n)}" for folder in folders for n in range(3)))
    assert "--read-as pairs" in doubted(go, tmp_path, "ambiguous")
    assert doubts(tmp_path, read_as="pairs") == doubts(tmp_path, read_as="files") == []
    first = {f"{each}.{name[-3:]}": f"{each}/{name.format(0)}" for each in folders}
    assert contents(verified(go, tmp_path, read_as="pairs"))[0] == first
    assert list(labels(verified(go, tmp_path, read_as="files")).values()) == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("are_related", [False, True])
def test_images_that_are_numbered_alike_are_classes_unless_their_sizes_go_together(tmp_path, are_related):
    chance = random.Random(0)
    for number in range(50):
        size = chance.randrange(1000)
        put(tmp_path / f"a/{number}.jpg", bytes(size))
        put(tmp_path / f"b/{number}.jpg", bytes(size // 4 if are_related else chance.randrange(1000)))
    assert doubts(tmp_path) == [("ambiguous", True)] * are_related


@pytest.mark.parametrize("masks", [{"fine.png": "ids"}, {"fine.fine_ids.png": "ids", "fine.fine_color.png": "color"}])
def test_parts_may_differ_in_the_endings_of_their_names(tmp_path, go, masks):
    def files(split, n):
        paths = {field: f"fine/{split}/town/town_{n:06}_fine_{kind}.png" for field, kind in masks.items()}
        return paths | {"left8bit.png": f"left8bit/{split}/town/town_{n:06}_left8bit.png"}

    expected = {split: [files(split, n) for n in range(2)] for split in ("train", "val")}
    tree(tmp_path, *(path for samples in expected.values() for sample in samples for path in sample.values()))
    assert "--read-as pairs" in doubted(go, tmp_path, "ambiguous")
    assert {name: contents(each) for name, each in by_split(go, tmp_path, read_as="pairs").items()} == expected


def test_masks_of_some_samples_are_neither_a_split_nor_a_class(tmp_path, go):
    tree(tmp_path, "train/good/0.png", "test/good/0.png", "test/bent/0.png", "ground_truth/bent/0_mask.png")
    assert "parts of another split's samples" in doubted(go, tmp_path, "ambiguous")
    both = tmp_path / "{test,ground_truth}"
    assert "--read-as pairs" in go.refusal(both, accept="splits")
    assert contents(go.resharded(both, read_as="pairs", accept="splits")) == [
        {"test.png": "test/bent/0.png", "ground_truth.png": "ground_truth/bent/0_mask.png", "cls": "0"},
        {"test.png": "test/good/0.png", "cls": "1"},
    ]


def test_parts_whose_names_do_not_match_are_not_taken_for_classes(tmp_path, go):
    tree(tmp_path, "images/a.jpg", "images/b.jpg", "masks/of_a.png", "masks/of_b.png")
    assert "the names of their files do not match" in go.refused(tmp_path)
    assert "no parallel folders" in go.refusal(tmp_path, read_as="pairs")
    assert len(go.resharded(tmp_path, read_as="files")) == 4
    for key in "ab":
        (tmp_path / f"masks/of_{key}.png").rename(tmp_path / f"masks/{key}.png")
    assert contents(go.resharded(tmp_path))[1] == {"jpg": "images/b.jpg", "png": "masks/of_b.png"}


@pytest.mark.parametrize("count", [5, 500])
def test_dotted_names_in_a_tar_are_refused(tmp_path, go, count):
    names = [f"{kind}.{n}.jpg" for kind in ("cat", "dog") for n in range(count)]
    source = write_tar(tmp_path / "0.tar", [(name, b"x") for name in names])
    assert "Unpack the tar and reshard the folder" in doubted(go, source, "ambiguous")
    shutil.unpack_archive(source, tmp_path / "unpacked")
    assert len(go.resharded(tmp_path / "unpacked")) == len(names)


def test_the_files_of_img2dataset_keep_their_captions_and_get_no_class(tmp_path, go):
    for shard in "00000", "00001":
        tree(tmp_path, *(f"{shard}/{shard}0000.{field}" for field in ("jpg", "txt", "json")))
        write_table(tmp_path / f"{shard}.parquet", {"key": ["0"]})
        put(tmp_path / f"{shard}_stats.json", json.dumps({"count": 1}))
    assert [set(sample) for sample in verified(go, tmp_path)] == [{"__key__", "jpg", "txt", "json"}] * 2


@pytest.mark.parametrize("has_tars", [True, False])
def test_the_shards_of_img2dataset_need_no_flag(tmp_path, go, has_tars):
    for shard in "00000", "00001":
        write_table(tmp_path / f"{shard}.parquet", {"key": [shard]})
        put(tmp_path / f"{shard}_stats.json", json.dumps({"count": 1}))
        if has_tars:
            write_tar(tmp_path / f"{shard}.tar", [(f"{shard}.jpg", b"x")])
    assert [set(sample) for sample in go.both(tmp_path)] == [{"__key__", "jpg"} if has_tars else {"key"}] * 2


def test_the_pattern_for_loose_files_beside_a_table_keeps_every_field(tmp_path, go):
    tree(tmp_path, "all/0.jpg", "all/0.txt", "all/0.json")
    write_table(tmp_path / "summary.json", {"count": [1]})
    (sample,) = go.resharded(patterns_in(go.refused(tmp_path))[0])
    assert sample.keys() >= {"jpg", "txt", "json"}
