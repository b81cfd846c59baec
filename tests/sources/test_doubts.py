"""Leftovers, files that fit two readings, and other loaders' formats. Each piece of advice is followed."""

import gzip
import io
import json
import re
import shutil
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import shardtool
from tests.support.data import id_of, make_source, write_table, write_tar
from tests.support.trees import by_split, doubted, doubts, patterns_in, put, tables, tree, verified

PROSE = "It rained, so we stayed\nShe left, he followed\nWell, that is all\n"


def ids(samples):
    return sorted(map(id_of, samples))


def from_the_manual(name):
    """A function that docs/inputs.md defines."""
    manual = (Path(__file__).parents[2] / "docs/inputs.md").read_text()
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if f"def {name}(" in block]
    exec(code, names := {})
    return names[name]


@pytest.mark.parametrize(("format", "ending"), [("jsonl", ".jsonl.gz"), ("tar", ".tgz"), ("parquet", ".parquet.gz")])
def test_a_shard_beside_its_compressed_form_is_refused(tmp_path, go, format, ending):
    plain = make_source(tmp_path, [2], format) / f"part-0.{format}"
    packed = put(tmp_path / f"part-0{ending}", gzip.compress(plain.read_bytes()))
    assert ids(go.resharded(*patterns_in(go.refused(tmp_path)))) == [0, 1]
    assert "seems to be a copy" in go.refusal(plain, packed)
    assert ids(go.resharded(plain, packed, accept="repeated")) == [0, 0, 1, 1]
    make_source(tmp_path / "more", [1], format, first=2)
    assert patterns_in(doubted(go, tmp_path, "repeated")) == []  # That pattern would now miss a shard.


@pytest.mark.parametrize("format", ["tar", "jsonl", "parquet"])
def test_a_copy_under_any_name_is_refused(tmp_path, go, format):
    shard = make_source(tmp_path, [2], format) / f"part-0.{format}"
    copy = put(tmp_path / f"other/again.{format}", shard.read_bytes())
    assert f"{shard}: It is a copy of {copy}" in doubted(go, tmp_path, "repeated")
    assert ids(go.resharded(tmp_path, accept="repeated")) == [0, 0, 1, 1]
    assert ids(go.resharded(go.result.dataset)) == [0, 0, 1, 1]


def test_a_copy_in_another_split_or_dataset_is_refused(tmp_path, go):
    for split in "train", "test":
        make_source(tmp_path / split, [2], "jsonl")
    assert "It is a copy of" in doubted(go, tmp_path, "repeated")
    index = json.loads((go.reshard(tmp_path, accept="repeated") / "test/index.json").read_text())
    assert index["accepted"] == ["repeated"]
    assert "It is a copy of" in go.refusal(go.reshard(tmp_path / "train"), go.reshard(tmp_path / "train"))


def test_files_that_are_only_alike_are_no_copies(tmp_path, go):
    for number in range(2):
        write_tar(tmp_path / f"tars/{number}.tar", [("0.bin", bytes(200_000) + bytes([number]))])
        write_table(tmp_path / f"hive/p={number}/0.parquet", {"id": [0, 1]})
        write_table(tmp_path / f"hive/p=0/empty-{number}.parquet", pa.table({"id": pa.array([], pa.int64())}))
        put(tmp_path / f"records/{number}.json", '{"id": 0}')
    assert [len(verified(go, tmp_path / name)) for name in ("tars", "hive", "records")] == [2, 4, 2]


def test_two_kinds_of_record_are_not_mixed(tmp_path, go):
    write_table(tmp_path / "recordings.jsonl", {"id": [0, 1], "sources": [["a"], ["b"]]})
    write_table(tmp_path / "texts.jsonl", {"id": [2, 3], "recording_id": [0, 1], "text": ["a", "b"]})
    message = doubted(go, tmp_path, "mixed")
    assert "id, recording_id, text, but those of" in message and "recordings.jsonl have id, sources" in message
    for options in {"format": "parquet"}, {"skip_bad": True}, {"map": dict}:
        assert go.refusal(tmp_path, **options) == message
    assert ids(go.resharded(tmp_path / "texts.jsonl")) == [2, 3]
    assert ids(go.both(tmp_path, accept="mixed")) == [0, 1, 2, 3]


def test_optional_fields_make_no_other_kind_of_record(tmp_path, go):
    put(tmp_path / "json/a.jsonl", '{"id": 0, "a": 1}\n{"id": 1, "b": 1}\n')
    put(tmp_path / "json/b.jsonl", '{"id": 2, "c": 1, "d": 1}\n')
    for number, ending in enumerate(["jpg", "png"]):
        write_tar(tmp_path / f"tars/{number}.tar", [(f"{number}.{ending}", b"x")])
    assert [len(go.both(tmp_path / name)) for name in ("json", "tars")] == [3, 2]


def test_a_saved_index_needs_its_doubts_settled_and_remembers_that(tmp_path, go):
    source, saved = tables(tmp_path / "raw", "0.jsonl", "2.jsonl"), tmp_path / "saved.json"
    refused = shardtool.inspect(source, save_index=saved)
    assert (refused.saved_index, refused.next_command, saved.exists()) == (None, None, False)
    assert "--accept missing" in shardtool.inspect(source, save_index=saved, accept="missing").next_command
    assert ids(go.planned(saved)) == ids(go.resharded(saved)) == [0, 1]


def card(folder, **configs):
    listed = [
        {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}
        for name, splits in configs.items()
    ]
    put(folder / "README.md", f"---\nlicense: mit\nconfigs: {json.dumps(listed)}\n---\n# Rows\n")
    return folder


def test_the_configs_of_a_repository_are_not_mixed(tmp_path, go):
    tables(tmp_path, "data/one/0.parquet", "data/two/0.parquet", "sample/small/0.parquet")
    message = doubted(go, card(tmp_path, default={"train": "data/*/*"}, few={"train": "sample/small/*"}), "mixed")
    assert "default: train" in message and "few: train" in message
    assert [ids(go.resharded(pattern)) for pattern in patterns_in(message)] == [[0, 1], [2]]
    shutil.rmtree(tmp_path / "sample")
    assert doubts(tmp_path) == doubts(card(tmp_path, all={"train": "data/**"}, one={"train": "data/one/*"})) == []


def test_splits_that_only_a_card_names_are_not_merged(tmp_path, go):
    source = card(tables(tmp_path / "a", "x.jsonl", "y.jsonl"), default={"train": "x.jsonl", "test": ["y.jsonl"]})
    assert [ids(go.resharded(pattern)) for pattern in patterns_in(doubted(go, source, "splits"))] == [[0], [1]]
    usual = tables(tmp_path / "b", "data/train-0.jsonl", "data/test-0.jsonl")
    assert doubts(card(usual, default={"train": "data/train-*", "test": "data/test-*"})) == []


@pytest.mark.parametrize("failed", [False, True])
def test_files_of_an_overwritten_or_failed_job_are_refused(tmp_path, go, failed):
    old, new = (f"part-00000-tid-{job}-a-c000.json" for job in (111, 222))
    tables(tmp_path, old, new)
    put(tmp_path / "_started_111", "")
    if not failed:
        put(tmp_path / "_committed_111", json.dumps({"added": [old], "removed": []}))
    put(tmp_path / "_committed_222", json.dumps({"added": [new], "removed": [] if failed else [old]}))
    assert ids(go.resharded(*patterns_in(go.refused(tmp_path)))) == [1]
    (tmp_path / old).unlink()
    assert (ids(go.resharded(tmp_path)), doubts(tmp_path)) == ([1], [])


def test_tables_that_describe_a_robot_dataset_are_no_samples(tmp_path, go):
    tables(
        tmp_path, "data/chunk-000/file-000.parquet", "meta/tasks.parquet", "meta/episodes/0.parquet", "meta/info.json"
    )
    assert ids(verified(go, tmp_path)) == ids(go.resharded(tmp_path / "**/*.parquet")) == [0]
    assert doubts(tmp_path) == [("left-out", False)]
    assert ids(go.resharded(tmp_path, tmp_path / "meta/tasks.parquet")) == [0, 1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("split.yaml", "split_parts:\n  train: [part-0.tar, part-1.tar]\n  val: [part-2.tar]\n  test: []\n"),
        (
            "split.yaml",
            "exclude: []\nsplit_parts:\n  test: []\n  train:\n  - part-{0..1}.tar\n  val:\n  - part-2.tar\n",
        ),
        ("split.json", json.dumps({"split_parts": {"train": ["part-0.tar", "part-1.tar"], "val": ["part-2.tar"]}})),
    ],
)
def test_splits_that_a_side_file_names_are_not_merged(tmp_path, go, name, text):
    put(make_source(tmp_path, [1, 1, 1], "tar") / ".nv-meta" / name, text)
    assert [ids(go.resharded(pattern)) for pattern in patterns_in(go.refused(tmp_path))] == [[0, 1], [2]]
    assert ids(go.resharded(tmp_path, accept="splits")) == [0, 1, 2]
    put(tmp_path / ".nv-meta" / name, json.dumps({"split_parts": {"train": ["part-{0..2}.tar"], "val": []}}))
    assert doubts(tmp_path) == []


def test_shards_that_energon_has_in_no_split_are_doubted(tmp_path, go):
    put(
        make_source(tmp_path, [1, 1, 1], "tar") / ".nv-meta/split.yaml", "split_parts:\n  train:\n  - part-{0..1}.tar\n"
    )
    assert "None of its splits has part-2.tar" in go.refused(tmp_path)
    assert ids(go.resharded(tmp_path / "part-{0..1}.tar")) == [0, 1]
    assert ids(go.resharded(tmp_path, accept="mixed")) == [0, 1, 2]


@pytest.mark.parametrize("ending", [".tmp", ".part", ".4f3aB9c1", "._COPYING_", "_.gstmp"])
def test_a_shard_that_is_still_being_written_is_not_read(tmp_path, go, ending):
    last = make_source(tmp_path, [1, 1, 1], "jsonl") / "part-2.jsonl"
    unfinished = last.rename(f"{last}{ending}")
    assert "still being written" in go.refused(tmp_path)
    assert ids(go.resharded(tmp_path, accept="left-out")) == [0, 1]
    assert ids(go.resharded(unfinished)) == [2]


def test_a_dated_shard_is_data_and_a_list_of_checksums_is_not(tmp_path, go):
    (make_source(tmp_path, [1, 1], "jsonl") / "part-1.jsonl").rename(tmp_path / "part-1.jsonl.20250131")
    put(tmp_path / "SHA256SUMS", "0f  part-0.jsonl\n")
    assert ids(go.resharded(tmp_path)) == [0, 1]


def test_lhotse_shar_is_refused_and_the_manual_joins_it(tmp_path, go):
    for field, ending in ("recording", "wav"), ("features", "llc"):
        write_tar(
            tmp_path / f"{field}.000000.tar",
            [(f"{key}.{end}", key.encode()) for key in "ab" for end in (ending, "json")],
        )
    put(tmp_path / "cuts.000000.jsonl.gz", gzip.compress(b'{"id": "a"}\n{"id": "b"}\n'))
    for source in tmp_path, tmp_path / "*.tar":
        message = go.refused(source)
        assert "Lhotse Shar" in message and "Other loaders" in message and not patterns_in(message)
    assert doubts(tmp_path)[0] == ("unsupported", True)
    samples = go.resharded(from_the_manual("shar_cuts")(tmp_path))
    assert [(json.loads(each["cut"])["id"], each["recording.wav"], each["features.llc"]) for each in samples] == [
        ("a", b"a", b"a"),
        ("b", b"b", b"b"),
    ]


@pytest.mark.parametrize("text", [PROSE, "One, two\nthree\nfour, five, six\n", "Yes; it is so\nNo; it is not\n"])
def test_prose_is_not_taken_for_a_table_or_for_one_sample(tmp_path, go, text):
    corpus = put(tmp_path / "corpus.txt", text)
    for source in corpus, tmp_path:
        assert "--read-as lines" in go.refused(source)
        assert verified(go, source, read_as="lines") == [{"text": line} for line in text.splitlines()]
        assert verified(go, source, read_as="files") == [{"__key__": "corpus", "txt": text.encode()}]
    assert shardtool.inspect(corpus, read_as="lines").read_as == "text, a sample a line"


@pytest.mark.parametrize(
    "text", ["name,age\nAl Bo,3\n", "first name, age\nAl Bo, 3\n", "a b\tc\nx, y\tz\n", "a, b\nx, y\n"]
)
def test_a_table_in_a_text_file_is_still_a_table(tmp_path, go, text):
    (row,) = go.both(put(tmp_path / "table.txt", text))
    assert len(row) == 2 and "--read-as csv" in go.refused(tmp_path)
    assert verified(go, tmp_path, read_as="csv") == [row]


def test_sentences_may_be_a_table_after_all(tmp_path, go):
    assert len(verified(go, put(tmp_path / "pairs.txt", PROSE), read_as="csv")) == 2


@pytest.mark.parametrize(("files", "lines"), [(2, 3), (40, 30)])
def test_small_documents_are_samples(tmp_path, go, files, lines):
    for number in range(files):
        put(tmp_path / f"{('neg', 'pos')[number % 2]}/{number}.txt", f"Line of {number}\n" * lines)
    assert (len(verified(go, tmp_path)), doubts(tmp_path)) == (files, [])


@pytest.mark.parametrize(("files", "lines"), [(2, 500), (3, 20), (300, 250)])
def test_corpora_are_not_taken_for_documents(tmp_path, go, files, lines):
    for number in range(files):
        put(tmp_path / f"{number}.txt", f"Line of {number}\n" * lines)
    assert "--read-as lines" in doubted(go, tmp_path, "ambiguous")
    assert shardtool.inspect(tmp_path, read_as="lines").samples == files * lines
    assert doubts(tmp_path, read_as="files") == []


def test_text_that_may_be_data_is_not_left_out_unasked(tmp_path, go):
    shards, photos = make_source(tmp_path / "a", [2], "jsonl"), tree(tmp_path / "b", "cat/0.jpg", "dog/1.jpg")
    for source in shards, photos:
        put(source / "notes.txt", "cat\ndog\n")
        assert doubts(source) == [("left-out", False)]
    put(shards / "notes.txt", PROSE * 100)
    assert "more than a note" in doubted(go, shards, "left-out")
    captions = put(photos / "notes.txt", "image,caption\ncat/0.jpg,A cat\ndog/1.jpg,A dog\n")
    assert "--read-as csv and --embed" in doubted(go, photos, "left-out")
    assert go.resharded(captions, read_as="csv", embed="image")[1]["image"]["bytes"] == b"dog/1.jpg"


def test_the_listing_of_a_mirrored_web_folder_is_data_only_among_loose_files(tmp_path, go):
    shards = make_source(tmp_path / "shards", [2, 1], "tar")
    put(shards / "index.html", '<a href="part-0.tar">part-0.tar</a>')
    assert ids(go.resharded(shards)) == [0, 1, 2]
    pages = tree(tmp_path / "pages", "index.html", "about.html")
    assert sorted(each["__key__"] for each in go.resharded(pages, read_as="files")) == ["about", "index"]


@pytest.mark.parametrize("format", ["jsonl", "parquet", "tar"])
def test_saved_pages_are_not_taken_for_listings(tmp_path, go, format):
    tree(make_source(tmp_path, [2, 1], format), "news/index.html", "shop/index.html")
    assert "mixed formats" in go.refusal(tmp_path)


def test_text_has_splits_too(tmp_path, go):
    tree(tmp_path, "wiki.train.raw", "wiki.valid.raw", "download.sh")
    assert "--read-as lines" in go.refused(tmp_path)
    assert by_split(go, tmp_path, read_as="lines") == {
        "train": [{"text": "wiki.train.raw"}],
        "valid": [{"text": "wiki.valid.raw"}],
    }


def save(path, array):
    np.save(file := io.BytesIO(), array)
    return put(path, file.getvalue())


@pytest.mark.parametrize("names", [["part-0", "part-1"], ["all"], ["a", "b"]])
def test_arrays_may_be_samples_or_hold_them(tmp_path, go, names):
    for number, name in enumerate(names):
        save(tmp_path / f"{name}.npy", np.full((5, 2), number))
    assert "--read-as rows" in doubted(go, tmp_path, "ambiguous")
    assert len(verified(go, tmp_path, read_as="rows")) == 5 * len(names)
    assert len(verified(go, tmp_path, read_as="files")) == len(names)


def test_arrays_in_class_folders_are_samples(tmp_path):
    assert doubts(tree(tmp_path, "cat/0.npy", "dog/1.npy")) == []


def test_a_reading_that_fits_no_file_is_refused(tmp_path, go):
    assert "--read-as lines does not fit" in go.refusal(make_source(tmp_path, [1]), read_as="lines")
    assert "--read-as must be one of csv, files, lines, pairs, rows" in go.refusal(tmp_path, read_as="text")
    assert "Leave them out for a Python source" in go.refusal([{"id": 0}], read_as="rows")


def test_raw_tokens_are_refused_and_the_manual_cuts_them(tmp_path, go):
    for name in "train", "val":
        put(tmp_path / f"{name}.bin", np.arange(7, dtype=np.uint16).tobytes())
    assert "raw tokens" in go.refused(tmp_path) and "raw tokens" in go.refusal(tmp_path / "train.bin")
    samples = go.resharded(from_the_manual("token_windows")(tmp_path / "train.bin", 3))
    assert [each["input_ids"] for each in samples] == [[0, 1, 2], [3, 4, 5], [6]]


def put_tokens(stem, first=0):
    """Two documents in Megatron's format."""
    put(Path(f"{stem}.bin"), np.arange(first, first + 3, dtype="<u2").tobytes())
    put(Path(f"{stem}.idx"), b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 1, 2, 0, 2, 0, 1, 2))


def test_the_sides_of_a_parallel_corpus_are_not_mixed(tmp_path, go):
    put_tokens(tmp_path / "train.de-en.de")
    put_tokens(tmp_path / "train.de-en.en", first=3)
    sides = patterns_in(doubted(go, tmp_path, "ambiguous"))
    assert [go.resharded(side)[0]["input_ids"] for side in sides] == [[0], [3]]


def test_an_index_that_lacks_several_shards_is_not_taken_for_a_copy_of_itself(tmp_path):
    shards = [
        {"format": "mds", "samples": 1, "raw_data": {"basename": f"shard.{n}.mds", "bytes": 9}, "zip_data": None}
        | {"column_names": ["c"], "column_encodings": ["int"], "column_sizes": [8], "compression": None, "version": 2}
        for n in range(2)
    ]
    put(tmp_path / "index.json", json.dumps({"version": 2, "shards": shards}))
    assert doubts(tmp_path) == [("damaged", True)] * 2


@pytest.mark.parametrize("name", ["*.bin", "text_document.bin"])
def test_tokens_that_have_an_index_are_read_with_it(tmp_path, go, name):
    put_tokens(tmp_path / "text_document")
    assert verified(go, tmp_path / name) == [{"input_ids": [0]}, {"input_ids": [1, 2]}]


@pytest.mark.parametrize("name", ["c4-train.tfrecord-00000-of-00002", "0.tfrecords", "train-00000-of-01024"])
def test_tfrecords_are_refused_by_name(tmp_path, go, name):
    put(tmp_path / name, struct.pack("<QII", 0, 0x07980329, 0xA282EAD8))
    for source in tmp_path, tmp_path / name:
        assert f"{name} is a TFRecord file" in go.refused(source)
        assert doubts(source) == [("unsupported", True)]


def test_a_litdata_folder_is_refused_by_name(tmp_path, go):
    put(tree(tmp_path, "chunk-0-0.bin") / "index.json", json.dumps({"chunks": [{"filename": "chunk-0-0.bin"}]}))
    assert "is a litdata folder" in go.refused(tmp_path)


def test_two_uploads_of_one_shard_are_not_merged(tmp_path, go):
    for number, ending in enumerate(["abc123def4567890", "fff123def4567890"]):
        write_table(tmp_path / f"train-00000-of-00001-{ending}.parquet", {"id": range(2 + number)})
    assert "--accept repeated" in go.refused(tmp_path)
    assert len(go.resharded(tmp_path, accept="repeated")) == 5
