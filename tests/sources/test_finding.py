"""Which files a source stands for."""

import os

import pytest

import shardtool
from tests.support.data import id_of, make_source, write_table, write_tar
from tests.support.journeys import problems_of
from tests.support.trees import doubted, doubts, patterns_in, put, tables


def ids(samples):
    return list(map(id_of, samples))


@pytest.mark.parametrize("pattern", ["", "*.jsonl", "**.jsonl", "part-{0..11}.jsonl", "part-{?,1?}.jsonl"])
def test_files_are_taken_in_natural_order(tmp_path, go, pattern):
    assert ids(go.resharded(make_source(tmp_path, [1] * 12, "jsonl") / pattern)) == list(range(12))


def test_several_sources_are_taken_in_the_order_given(tmp_path, go):
    first, second = make_source(tmp_path / "b", [2]), make_source(tmp_path / "a", [1, 1], first=2)
    third = go.reshard(make_source(tmp_path / "c", [1], first=4))
    assert ids(go.resharded(first / "part-0.parquet", second, third)) == [0, 1, 2, 3, 4]


def test_a_file_that_is_named_twice_is_refused(tmp_path, go):
    make_source(tmp_path / "raw", [2, 2])
    (tmp_path / "alias").symlink_to(tmp_path / "raw")
    assert "part-1.parquet is named twice" in go.refusal(tmp_path / "raw", tmp_path / "raw/*1.parquet")
    assert "is named twice" in go.refusal(tmp_path / "raw", tmp_path / "alias")


def test_a_path_that_exists_is_taken_literally(tmp_path, go):
    write_table(tmp_path / "a1.jsonl", {"id": [1]})
    assert ids(go.both(write_table(tmp_path / "a[1].jsonl", {"id": [2]}))) == [2]
    assert ids(go.both(make_source(tmp_path / "run [{1,2}]", [1]))) == [0]
    assert ids(go.resharded(tmp_path / "run [{1,2}]/*.parquet")) == [0]


@pytest.mark.parametrize("pattern", ["", "*.tar", "part-{0..3}.tar", "part-{0,1,3}.tar"])
def test_a_gap_in_the_numbers_is_refused(tmp_path, go, pattern):
    (make_source(tmp_path, [1] * 4, "tar") / "part-2.tar").unlink()
    assert "part-2.tar: " in doubted(go, tmp_path / pattern, "missing")
    assert ids(go.resharded(tmp_path / pattern, accept="missing")) == [0, 1, 3]


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        ("a-0-of-3.jsonl a-1-of-3.jsonl a-2-of-3.jsonl", "a-[02]*"),
        ("a-1-of-3.jsonl", "a-1-of-3.jsonl"),
        ("a-1-of-2.jsonl a-2-of-2.jsonl", ""),
        ("0.jsonl 1.json 2.jsonl", ""),
        ("p=a/part.0.jsonl p=b/part.1.jsonl p=a/part.2.jsonl", ""),
        ("2024-01-05.jsonl 2024-01-08.jsonl 2024-01-09.jsonl", ""),
        ("part-00000-9f3a-c000.json part-00002-9f3a-c000.json", ""),
    ],
)
def test_files_that_nobody_lost_are_not_missed(tmp_path, names, pattern):
    assert doubts(tables(tmp_path, *names.split()) / pattern) == []


def test_two_versions_of_numbered_files_are_refused(tmp_path, go):
    tables(tmp_path, "a-0-of-1.jsonl", "a-0-of-2.jsonl", "a-1-of-2.jsonl")
    assert "count different totals" in doubted(go, tmp_path, "repeated")


@pytest.mark.parametrize(("name", "may_be_sparks"), [("part-1.jsonl.gz", False), ("part-1.jsonl", True)])
def test_a_file_of_no_bytes_is_refused_unless_a_finished_job_wrote_it(tmp_path, go, name, may_be_sparks):
    put(make_source(tmp_path, [2], "jsonl") / name, "")
    assert f"{name}: It has 0 bytes" in doubted(go, tmp_path, "missing")
    assert ids(go.both(tmp_path, accept="missing")) == [0, 1]
    put(tmp_path / "_SUCCESS", "")
    assert doubts(tmp_path) == ([] if may_be_sparks else [("missing", True)])


@pytest.mark.parametrize("ending", ["", "-9f3a{}"])
def test_a_name_that_tells_the_total_reveals_a_missing_last_file(tmp_path, go, ending):
    tables(tmp_path, *(f"train-0000{number}-of-00003{ending.format(number)}.parquet" for number in range(2)))
    assert "train-00002-of-00003" in doubted(go, tmp_path, "missing")


def test_a_mixed_folder_is_refused_and_the_patterns_shown_pick_each_format(tmp_path, go):
    write_table(tmp_path / "00000.parquet", {"id": [1]})
    write_tar(tmp_path / "00000.tar", [("a.id", b"2")])
    write_table(tmp_path / "stats/00000_stats.json", {"id": [3]})
    assert [ids(go.resharded(pattern)) for pattern in patterns_in(go.refused(tmp_path))] == [[1], [2], [3]]


def test_notes_beside_shards_are_skipped_and_counted(tmp_path, go):
    make_source(tmp_path, [1, 1], "tar")
    for name in "README.md", ".gitattributes", "part-0.idx", "download.sh":
        (tmp_path / name).write_text("x")
    assert ids(go.resharded(tmp_path)) == [0, 1]
    assert go.result.ignored == {"files that are not data": 4}
    assert problems_of(tmp_path) == ""


def test_a_shard_whose_name_begins_with_an_underscore_is_not_dropped_unasked(tmp_path, go):
    make_source(tmp_path, [1], "jsonl")
    write_table(tmp_path / "_late.jsonl", {"id": [1]})
    assert "_late.jsonl: Its name marks it as hidden" in doubted(go, tmp_path, "left-out")
    assert ids(go.resharded(tmp_path, accept="left-out")) == [0]
    assert sorted(ids(go.resharded(tmp_path, tmp_path / "_late.jsonl"))) == [0, 1]
    doubted(go, tables(tmp_path / "splits", "train/0.jsonl", "test/0.jsonl", "_late.jsonl"), "left-out")


def test_a_table_with_a_log_of_replaced_files_is_refused(tmp_path, go):
    write_table(make_source(tmp_path, [1]) / "_delta_log/00000.json", {"add": [1]})
    assert "Delta, Iceberg or Hudi" in go.refused(tmp_path)


def test_plain_text_is_not_taken_for_a_column_with_a_header(tmp_path, go):
    (tmp_path / "corpus.txt").write_text("The first line\nThe second line\n")
    assert "corpus.txt is not tar, Parquet, Arrow, JSON or CSV" in go.refusal(tmp_path / "corpus.txt")


def test_nothing_to_read_is_refused(tmp_path, go):
    assert "matches no files" in go.refusal(tmp_path / "*.tar")
    (tmp_path / "README").write_text("x")
    assert "holds no data files" in go.refusal(tmp_path)


def test_a_broken_link_is_refused_or_skipped(tmp_path, go):
    os.symlink(tmp_path / "gone", make_source(tmp_path, [2], "tar") / "part-1.tar")
    assert "part-1.tar cannot be read: it is gone or is a broken link" in go.refused(tmp_path)
    assert ids(go.resharded(tmp_path, skip_bad=True)) == [0, 1]
    assert [each.file for each in go.result.skipped] == [str(tmp_path / "part-1.tar")]


def test_one_inspection_finds_every_problem_with_its_file_and_remedy(tmp_path):
    make_source(tmp_path, [2, 2, 2], "tar")
    (tmp_path / "part-1.tar").write_bytes((tmp_path / "part-1.tar").read_bytes()[:2048])
    write_tar(tmp_path / "part-3.tar", [("a.jpg", b""), ("a.jpg", b"")])
    write_tar(tmp_path / "part-5.tar", [("b.x", b""), ("c.x", b""), ("b.y", b"")])
    (tmp_path / "more.zip").write_bytes(b"PK\x03\x04")
    problems = shardtool.inspect(tmp_path).problems
    assert {os.path.basename(each.file): each.remedy for each in problems} == {
        "more.zip": "reshard refuses it.",
        "part-1.tar": "reshard refuses it, or leaves it out with --skip-bad.",
        "part-3.tar": "reshard refuses it, or leaves it out with --skip-bad.",
        "part-4.tar": "reshard refuses it.",
        "part-5.tar": "reshard regroups them.",
    }


def test_notes_that_cannot_be_read_stop_nothing(tmp_path, go):
    put(tmp_path / "cat/0.jpg", "x")
    for name in "README.md", "classes.txt":
        os.symlink(tmp_path / "gone", tmp_path / name)
    assert len(go.resharded(tmp_path)) == 1
