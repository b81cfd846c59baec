"""`verify` finds each way in which a dataset can differ from its index or its source."""

import datetime
import decimal
import os
import shutil

import pyarrow as pa
import pytest

import shardtool
from tests.support.command_line import invoke, invoke_json
from tests.support.data import FORMATS, make_source, write_table, write_tar


def messages(*arguments, **options):
    return [problem.message for problem in shardtool.verify(*arguments, **options).problems]


def write(folder, format, ids, texts=None):
    texts = texts or [f"text {n}" for n in ids]
    if format == "tar":  # a repeated sample goes into a file of its own, to stay one sample
        for place, (n, text) in enumerate(zip(ids, texts, strict=True)):
            write_tar(folder / f"{place}.tar", [(f"{n}.id", b"%d" % n), (f"{n}.txt", text.encode())])
    else:
        write_table(folder / f"a.{format}", {"id": ids, "txt": texts})
    return folder


@pytest.mark.parametrize("source_format", FORMATS)
@pytest.mark.parametrize("format", FORMATS)
def test_a_dataset_is_proved_against_its_source_in_any_format(tmp_path, source_format, format):
    source = make_source(tmp_path / "raw", (30, 11), source_format)
    shardtool.reshard(source, tmp_path / "even", world_size=3, format=format)
    result = shardtool.verify(tmp_path / "even", against=sorted(source.iterdir(), reverse=True))
    assert (result.samples, result.shards, result.problems) == (41, 3, [])
    assert len(result.digest) == 16


@pytest.mark.parametrize("format", FORMATS)
def test_lost_repeated_and_altered_samples_are_found(tmp_path, format):
    shardtool.reshard(write(tmp_path / "raw", format, [1, 2, 3, 3]), tmp_path / "even", world_size=2, accept="repeated")
    for name, (ids, texts, message) in {
        "reordered": ([3, 1, 3, 2], None, None),
        "lost": ([1, 2, 3, 3, 4], None, "has 4 samples, but the source has 5"),
        "repeated": ([1, 2, 3], None, "has 4 samples, but the source has 3"),
        "one for another": ([1, 2, 3, 4], None, "not the same ones"),
        "a pair for a pair": ([1, 2, 4, 4], None, "not the same ones"),
        "values swapped": ([1, 2, 3, 3], ["text 2", "text 1", "text 3", "text 3"], "not the same ones"),
    }.items():
        found = messages(tmp_path / "even", against=write(tmp_path / name, format, ids, texts))
        assert [message in each for each in found] == [True] * bool(message), name


@pytest.mark.parametrize(
    ("kind", "one", "other"),
    [
        (pa.float64(), 0.0, -0.0),
        (pa.float64(), float("nan"), None),
        (pa.int64(), 0, None),
        (pa.bool_(), False, None),
        (pa.string(), "", None),
        (pa.list_(pa.int8()), [], None),
        (pa.list_(pa.int8()), [1, 2], [2, 1]),
        (pa.list_(pa.int8()), [None], []),
        (pa.list_(pa.list_(pa.int8())), [[1], []], [[], [1]]),
        (pa.struct({"a": pa.int8(), "b": pa.int8()}), {"a": 1, "b": 2}, {"a": 2, "b": 1}),
        (pa.struct({"a": pa.int8()}), {"a": None}, None),
        (pa.map_(pa.string(), pa.int8()), [("a", 1)], [("b", 1)]),
        (pa.dictionary(pa.int8(), pa.string()), "a", "b"),
        (pa.decimal128(30, 2), decimal.Decimal("1.01"), decimal.Decimal("1.10")),
        (pa.timestamp("ns"), 1, 2),
        (pa.date32(), datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)),
        (pa.binary(2), b"ab", b"ba"),
    ],
    ids=str,
)
def test_the_digest_tells_apart_values_that_are_nearly_alike(tmp_path, kind, one, other):
    source = write_table(tmp_path / "a.arrow", {"v": pa.array([one, one, other], kind)})
    altered = write_table(tmp_path / "b.arrow", {"v": pa.array([one, other, other], kind)})
    shardtool.reshard(source, tmp_path / "even", world_size=2)
    assert messages(tmp_path / "even", against=source) == []
    assert "not the same ones" in messages(tmp_path / "even", against=altered)[0]


@pytest.mark.parametrize(
    "columns", [{"a": [1, 2]}, {"a": [1, 2], "b": [3, 4], "c": [5, 6]}, {"a": [1.5, 2], "b": [3, 4]}, {"a": ["x", "y"]}]
)
def test_a_source_with_other_columns_is_a_problem(tmp_path, columns):
    shardtool.reshard(write_table(tmp_path / "a.parquet", {"a": [1, 2], "b": [3, 4]}), tmp_path / "even", world_size=1)
    assert len(messages(tmp_path / "even", against=write_table(tmp_path / "b.parquet", columns))) == 1


def test_skipped_samples_and_chosen_keys_are_allowed_for(tmp_path):
    source = tmp_path / "a.jsonl"
    source.write_text('{"id": 1}\nbroken\n{"id": 2}\n{"id": 3}\n')
    (tmp_path / "keys.txt").write_text("1\n3\n")
    options = {"skip_bad": True, "align_by": "id", "only_keys": tmp_path / "keys.txt"}
    shardtool.reshard(source, tmp_path / "even", world_size=1, **options)
    result = shardtool.verify(tmp_path / "even", against=source)
    assert (result.samples, result.skipped, result.problems) == (2, 1, [])
    source.write_text('{"id": 1}\nbroken\nbroken\n{"id": 3}\n')
    assert "has 2 bad samples or files" in messages(tmp_path / "even", against=source)[0]


@pytest.fixture
def even(tmp_path):
    shardtool.reshard(make_source(tmp_path / "raw", (40,), "tar"), tmp_path / "even", nodes=2, shards=4)
    return tmp_path / "even"


def test_every_damaged_shard_is_listed(even):
    flipped, cut, gone, whole = sorted((even / "shards").iterdir())
    flipped.write_bytes(flipped.read_bytes().replace(b"sample", b"simple", 1))
    os.truncate(cut, 2048)
    gone.unlink()
    shutil.copy(whole, even / "shards" / "copy.tar")
    problems = {os.path.basename(each.file): each.message for each in shardtool.verify(even).problems}
    assert len(problems) == 4
    assert problems[flipped.name].endswith("has changed or been damaged since its index was written.")
    assert "it has 2,048 bytes, not 21,504" in problems[cut.name]
    assert "is missing" in problems[gone.name]
    assert "is not in the index" in problems["copy.tar"]
    assert len(messages(even / "manifest.json")) == 4


def test_a_manifest_that_is_missing_or_of_another_dataset_is_a_problem(even, tmp_path):
    shardtool.reshard(tmp_path / "raw", tmp_path / "other", nodes=2, shards=4, seed=1)
    os.replace(tmp_path / "other" / "manifest.json", even / "manifest.json")
    assert "lists other shards than the index" in messages(even)[0]
    assert "manifest.json does not exist" in messages(tmp_path / "other")[0]


def test_a_damaged_list_of_groups_is_a_problem(tmp_path):
    source = write_table(tmp_path / "a.parquet", {"user": [1, 1, 2, 3]})
    shardtool.reshard(source, tmp_path / "even", world_size=1, group_by="user")
    (tmp_path / "even" / "groups" / "shard-00000.json").write_text("[4]")
    assert "shard-00000.json is damaged" in messages(tmp_path / "even")[0]


def test_plain_files_need_a_saved_index(even, tmp_path):
    with pytest.raises(shardtool.Error, match=r"has no index.*--save-index"):
        shardtool.verify(tmp_path / "raw")
    shardtool.inspect(tmp_path / "raw", save_index=tmp_path / "saved.json")
    assert shardtool.verify(tmp_path / "saved.json", against=even).problems == []


def test_the_only_staged_node_is_checked_and_an_unstaged_one_is_a_problem(even, tmp_path):
    shardtool.stage(even, to=tmp_path / "local", node=1)
    result = shardtool.verify(even / "manifest.json", local=tmp_path / "local")
    assert (result.node, result.samples, result.shards, result.problems) == (1, 20, 2, [])
    assert "Node 0 of" in messages(even / "manifest.json", local=tmp_path / "local", node=0)[0]


def test_the_command_exits_1_and_lists_the_problems(even):
    (even / "shards" / "shard-00001.tar").unlink()
    assert len(invoke_json("verify", even, expect=1)["problems"]) == 1
    assert "Give one" in invoke("verify", even, "--against", even, "--local", even, expect=2).stderr
