"""Leftovers, files that fit two readings, and other loaders' formats. Each piece of advice is followed."""

import gzip
import io
import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest

import shardtool
from tests.support.data import id_of, make_source, write_tar
from tests.support.trees import by_split, doubts, labels, patterns_in, put, tables, tree, verified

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
    assert ids(go.resharded(plain, packed)) == [0, 0, 1, 1]
    assert "seems to be a copy" in go.result.warnings[0]


@pytest.mark.parametrize("name", ["part-0 (1).jsonl", "part-0 - Copy.jsonl", "part-0 copy.jsonl"])
def test_a_copy_that_a_file_manager_made_is_refused(tmp_path, go, name):
    put(tmp_path / name, (make_source(tmp_path, [2], "jsonl") / "part-0.jsonl").read_bytes())
    assert f"{name}: It seems to be a copy" in go.refused(tmp_path)
    put(tmp_path / name, '{"id": 2}\n')
    assert ids(go.resharded(tmp_path)) == [0, 1, 2]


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
    assert "Its folder describes the samples in data/" in go.result.warnings[0]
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
    put(tmp_path / ".nv-meta" / name, "split_parts:\n  train: [part-{0..2}.tar]\n  val: []\n")
    assert doubts(tmp_path) == []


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
    assert [each.code for each in shardtool.inspect(tmp_path).problems if each.fatal] == ["unsupported"]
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


def test_small_documents_are_samples_with_a_warning(tmp_path, go):
    for name in "neg/a.txt", "pos/b.txt":
        put(tmp_path / name, PROSE)
    assert (labels(verified(go, tmp_path)), doubts(tmp_path)) == ({"neg/a": 0, "pos/b": 1}, [("ambiguous", False)])
    assert doubts(tmp_path, read_as="files") == doubts(tree(tmp_path, "neg/a.txt", "pos/b.txt")) == []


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


@pytest.mark.parametrize(("names", "is_refused"), [(["part-0", "part-1"], True), (["all"], True), (["a", "b"], False)])
def test_arrays_may_be_samples_or_hold_them(tmp_path, go, names, is_refused):
    for name in names:
        save(tmp_path / f"{name}.npy", np.zeros((5, 2)))
    assert doubts(tmp_path) == [("ambiguous", is_refused)]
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


@pytest.mark.parametrize("name", ["*.bin", "text_document.bin"])
def test_tokens_that_have_an_index_are_read_with_it(tmp_path, go, name):
    put(tmp_path / "text_document.bin", np.arange(3, dtype="<u2").tobytes())
    put(tmp_path / "text_document.idx", b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 1, 2, 0, 2, 0, 1, 2))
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
