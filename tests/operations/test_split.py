"""`--split`."""

import json
import re
import shutil

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from shardtool.documents import codec
from shardtool.documents.index import Index, OperationRecord
from tests.failures.stops import KILL, at_every_step, tree
from tests.support import command_line, tokenizers
from tests.support.data import FORMATS, contents, flat, id_of, make_source, read_shards, text_of, write_table, write_tar
from tests.support.guarantees import formats, fresh_folder, seeds
from tests.support.packs import documents_of
from tests.support.trees import put

OLD_VALIDATION = [2, 4, 5, 6, 11]  # of 12 rows, as release 0.2.0 chose them


def split_ids(source, folder, split, **options):
    result = shardtool.reshard(source, folder, **{"world_size": 1, "jobs": 1, **options}, split=split)
    return {name: sorted(map(id_of, flat(read_shards(each.dataset)))) for name, each in result.splits.items()}


@pytest.mark.parametrize("format", FORMATS)
def test_each_sample_is_in_one_split_and_verify_proves_it(tmp_path, format):
    source = make_source(tmp_path / "raw", format=format)
    ids = split_ids(source, tmp_path / "out", {"train": 0.8, "val": 0.15, "test": 0.05}, world_size=2)
    assert sorted(flat(ids.values())) == list(range(1003))
    assert list(map(len, ids.values())) == pytest.approx([802, 150, 50], abs=40)
    verified = shardtool.verify(tmp_path / "out", against=source)
    assert (verified.problems, verified.samples, verified.unchecked) == ([], 1003, []) and verified.digest
    assert "not in the split val" in shardtool.verify(tmp_path / "out/val", against=source).unchecked[0]
    shutil.rmtree(tmp_path / "out/test")
    assert "lacks the split test" in shardtool.verify(tmp_path / "out").problems[0].message


def test_verify_notices_another_source(tmp_path):
    split_ids(make_source(tmp_path / "raw", [200]), tmp_path / "out", "a=0.5,b=0.5")
    assert (
        len(shardtool.verify(tmp_path / "out", against=make_source(tmp_path / "other", [200], first=20)).problems) == 2
    )


def test_it_depends_on_the_seed_alone(tmp_path):
    source = make_source(tmp_path / "raw")
    first = split_ids(source, tmp_path / "a", "train=0.9,val=0.1")
    split_ids(source, tmp_path / "b", "train=0.9,val=0.1", jobs=2, memory="300kB")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert split_ids(source, tmp_path / "c", {"val": 0.1, "train": 0.9}, world_size=3, shuffle=False) == first
    assert split_ids(source, tmp_path / "d", "train=0.9,val=0.1", seed=1) != first
    smaller = split_ids(source, tmp_path / "e", "train=0.2,val=0.1,_=0.7")
    assert smaller["val"] == first["val"] and set(smaller["train"]) < set(first["train"])
    assert "70.0% of the source" in shardtool.verify(tmp_path / "e", against=source).unchecked[0]


def test_the_source_is_read_once_and_what_is_made_of_a_row_stays_together(tmp_path):
    source = ({"id": n} for n in range(300))
    ids = split_ids(
        source, tmp_path / "out", {"a": 1 / 3, "b": 1 / 3, "c": 1 / 3}, map=lambda each: [each, each | {"part": 1}]
    )
    assert sorted(flat(ids.values())) == sorted([*range(300)] * 2)
    assert sum(len(set(each)) for each in ids.values()) == 300


def test_a_group_stays_in_one_split(tmp_path):
    source = write_table(tmp_path / "a.parquet", {"id": range(600), "user": [n % 60 for n in range(600)]})
    ids = split_ids(source, tmp_path / "out", "train=0.7,val=0.3", group_by="user")
    users = [{n % 60 for n in each} for each in ids.values()]
    assert users[0].isdisjoint(users[1]) and sum(map(len, ids.values())) == 600


def test_two_parties_get_the_same_splits_of_their_agreed_keys(tmp_path):
    one = write_table(tmp_path / "a.parquet", {"id": range(300), "x": range(300)})
    other = write_table(tmp_path / "b.jsonl", {"id": [str(n) for n in range(399, 99, -1)]})
    (tmp_path / "keys").write_text("\n".join(map(str, range(100, 300))))
    options = {"align_by": "id", "only_keys": tmp_path / "keys", "world_size": 2}
    ids = split_ids(one, tmp_path / "one", "train=0.8,val=0.2", **options)
    assert ids == split_ids(other, tmp_path / "other", "train=0.8,val=0.2", **options)
    assert sorted(flat(ids.values())) == list(range(100, 300))
    assert not shardtool.verify(tmp_path / "one", against=one).problems
    (tmp_path / "keys").write_text("\n".join(map(str, range(100, 301))))
    with pytest.raises(shardtool.Error, match=r"1 of the keys .* such as '300'"):
        split_ids(one, tmp_path / "again", "train=0.8,val=0.2", **options)


@given(st.integers(150, 1000), st.integers(1, 16), seeds, st.sampled_from([None, "user"]))
def test_a_split_without_a_sample_is_refused_with_fractions_that_do(samples, ranks, seed, group_by):
    with fresh_folder() as folder:
        source = write_table(folder / "a.jsonl", {"id": range(samples), "user": [n * 2 // 3 for n in range(samples)]})
        options = {"world_size": ranks, "seed": seed, "group_by": group_by}
        with pytest.raises(shardtool.Error, match=r"The split val of .* has no samples") as refusal:
            split_ids(source, folder / "out", "train=0.999999,val=0.000001", **options)
        assert not contents(folder / "out")
        (advice,) = re.findall(r"Pass --split (\S+)\.$", str(refusal.value))
        assert sum(map(len, split_ids(source, folder / "out", advice, **options).values())) == samples


@pytest.mark.parametrize(
    ("split", "cause"),
    [
        ("train=0.9,val=0.2", "add up to 1.1"),
        ("train=90,val=10", "add up to 100"),
        ("train=0.9", "drop the rest with --split train=0.9,_=0.1"),
        ("_=1", "drops every sample"),
        ("train", "such as train=0.99,val=0.01"),
        ("train=0.5,val=0", "fractions above 0"),
        ("train=nan", "fractions above 0"),
        ({}, "fractions above 0"),
        ("a=0.5,a=0.5", "twice"),
        ("../up=0.5", "cannot name a folder"),
    ],
)
def test_bad_fractions_are_refused(tmp_path, go, split, cause):
    assert cause in go.refusal(make_source(tmp_path / "raw", [9]), split=split)


def test_a_source_with_its_own_splits_takes_other_steps_but_no_fractions(tmp_path, go):
    for number, name in enumerate(["train", "test"]):
        make_source(tmp_path / "raw" / name, [9], first=9 * number)
    assert "has splits of its own" in go.refusal(tmp_path / "raw", split="a=0.5")
    go.reshard(tmp_path / "raw", map=lambda each: [each] * 2)
    assert [each.samples for each in go.result.splits.values()] == [18, 18]


def write_texts(path, numbers):
    """Equal numbers make equal samples, under different keys in a tar."""
    if path.suffix == ".tar":
        return write_tar(path, [(f"{place}.id", b"%d" % number) for place, number in enumerate(numbers)])
    return write_table(path, {"id": numbers, "txt": [f"text {number}" for number in numbers]})


@given(formats, seeds, st.randoms(use_true_random=False), st.sampled_from([None, dict]))
def test_equal_samples_share_a_split_and_keep_it_when_others_come_and_go(format, seed, random, map):
    with fresh_folder() as folder:
        write_texts(folder / f"raw/b.{format}", [*range(200), *random.sample(range(200), 60)])
        before = split_ids(folder / "raw", folder / "one", "train=0.7,val=0.3", seed=seed)
        assert set(before["train"]).isdisjoint(before["val"]) and len(flat(before.values())) == 260
        kept = random.sample(range(200), 150)
        write_texts(folder / f"raw/b.{format}", kept)
        write_texts(folder / f"raw/a.{format}", list(range(200, 237)))
        after = split_ids(folder / "raw", folder / "two", "train=0.7,val=0.3", seed=seed, map=map)
        assert {each for each in after["val"] if each < 200} == set(before["val"]) & set(kept)


def test_a_sample_keeps_its_split_in_another_format_spelling_or_width(tmp_path):
    rows = [{"id": n, "tags": [n / 2, None], "about": {"big": 2**60 + n, "new": n % 2 == 0}} for n in range(200)]
    narrow = pa.Table.from_pylist(rows)
    narrow = narrow.set_column(0, "id", narrow["id"].cast("int16")).append_column("later", pa.nulls(200, "string"))
    respelled = "".join(json.dumps(row, sort_keys=True, separators=(" , ", " : ")) + "\n" for row in rows)
    sources = rows, write_table(tmp_path / "a.parquet", narrow), put(tmp_path / "a.jsonl", respelled)
    first, *others = (split_ids(each, tmp_path / f"out-{n}", "a=0.5,b=0.5") for n, each in enumerate(sources))
    assert others == [first, first] and 70 < len(first["a"]) < 130


@pytest.mark.parametrize("layout", ["extensions", "metadata", "pandas.parquet", "pandas.csv"])
def test_copies_share_a_split_whatever_their_names_or_row_numbers(tmp_path, layout):
    raw, names = (
        tmp_path / "raw",
        {f"{copy}{n}.{end}": n for n in range(40) for copy, end in (("a", "jpg"), ("b", "jpeg"))},
    )
    if layout.startswith("pandas"):
        frame = pytest.importorskip("pandas").DataFrame({"text": [f"picture {n}" for n in names.values()]})
        raw.mkdir()
        getattr(frame.sample(frac=1, random_state=0), f"to_{layout[7:]}")(raw / layout)
    else:
        for name, number in names.items():
            put(raw / name, f"picture {number}")
        if layout == "metadata":
            write_table(raw / "metadata.jsonl", {"file_name": list(names)})
    splits = shardtool.reshard(raw, tmp_path / "out", world_size=1, split="a=0.5,b=0.5").splits
    first, second = (re.findall(r"picture \d+", str(read_shards(each.dataset))) for each in splits.values())
    assert set(first).isdisjoint(second) and len(first + second) == 80


@pytest.mark.parametrize("map", [None, dict])
def test_a_new_file_that_makes_text_of_a_column_moves_no_sample(tmp_path, map):
    cells = ["7", "-1.50", "", "NA", "2e3"]
    put(tmp_path / "raw/a.csv", "id,x\n" + "".join(f"{n},{cells[n % 5]}\n" for n in range(200)))
    before = split_ids(tmp_path / "raw", tmp_path / "one", "a=0.5,b=0.5")
    put(tmp_path / "raw/b.csv", "id,x\n200,007\n")
    after = split_ids(tmp_path / "raw", tmp_path / "two", "a=0.5,b=0.5", map=map)
    assert {type(each["x"]) for each in flat(read_shards(tmp_path / "two/a"))} == {str}
    assert set(after["a"]) - {200} == set(before["a"])


@pytest.mark.parametrize("split_by", [None, "user"])
def test_a_split_is_split_again_by_its_own_key_and_in_the_fractions_asked_for(tmp_path, split_by):
    source = write_table(tmp_path / "a.jsonl", {"id": range(3000), "user": [n % 1500 for n in range(3000)]})
    samples = 3000
    for depth in range(3):
        ids = split_ids(source, tmp_path / f"{depth}", "train=0.6,val=0.4", split_by=None if depth else split_by)
        assert len(ids["val"]) / samples == pytest.approx(0.4, abs=0.07)
        assert {n % 1500 for n in ids["train"]}.isdisjoint(n % 1500 for n in ids["val"]) == bool(split_by)
        assert shardtool.verify(tmp_path / f"{depth}", against=source).problems == []
        source = shardtool.reshard(tmp_path / f"{depth}/train", tmp_path / f"copy-{depth}", world_size=1).dataset
        samples = len(ids["train"])


def test_samples_that_a_map_makes_equal_share_a_split(tmp_path):
    rows = [{"id": n % 100, "source": n} for n in range(300)]
    ids = split_ids(rows, tmp_path / "out", "train=0.5,val=0.5", map=lambda each: {"id": each["id"]})
    assert set(ids["train"]).isdisjoint(ids["val"]) and len(flat(ids.values())) == 300


@pytest.mark.frameworks
@pytest.mark.parametrize("made_by_map", [False, True])
def test_equal_texts_share_a_split_whatever_their_other_columns(tmp_path, made_by_map):
    pytest.importorskip("transformers")
    rows = [{"id": n, "raw" if made_by_map else "text": f"text {n % 50}"} for n in range(200)]
    options = {"map": lambda each: {"id": each["id"], "text": each["raw"]}} if made_by_map else {}
    tokenizer = tokenizers.bytewise(tmp_path / "tokenizer")
    ids = split_ids(rows, tmp_path / "out", "train=0.7,val=0.3", tokenizer=tokenizer, **options)
    assert {n % 50 for n in ids["train"]}.isdisjoint(n % 50 for n in ids["val"]) and len(flat(ids.values())) == 200


class TestSplitBy:
    @pytest.fixture
    def source(self, tmp_path):
        ids = range(400)
        table = {"id": ids, "user": [n % 40 for n in ids], "input_ids": [[n] * (1 + n % 3) for n in ids]}
        return write_table(tmp_path / "a.parquet", table)

    @pytest.fixture
    def by_user(self, source, tmp_path):
        ids = split_ids(source, tmp_path / "by-user", "train=0.7,val=0.3", split_by="user")
        assert {n % 40 for n in ids["train"]}.isdisjoint(n % 40 for n in ids["val"])
        return ids

    def test_it_works_with_pack_and_is_verified(self, source, by_user, tmp_path):
        options = ["--world-size", 1, "--split", "train=0.7,val=0.3", "--split-by", "user", "--pack", 8]
        assert "by user; 400 in" in command_line.invoke("reshard", source, tmp_path / "out", *options).stdout
        for name, expected in by_user.items():
            documents = documents_of(flat(read_shards(tmp_path / "out" / name)))
            assert sorted(ids[0] for ids, _ in documents) == expected
        assert [shardtool.verify(tmp_path / name, against=source).problems for name in ("out", "by-user")] == [[], []]

    @pytest.mark.parametrize(
        ("column", "map"),
        [("user", lambda each: each.pop("user") * 0 or each), ("own", lambda each: each | {"own": each["user"]})],
    )
    def test_a_map_may_drop_the_column_or_make_it(self, source, by_user, tmp_path, column, map):
        assert split_ids(source, tmp_path / "out", "train=0.7,val=0.3", split_by=column, map=map) == by_user
        assert shardtool.verify(tmp_path / "out", against=source).problems == []

    def test_its_default_is_the_key_that_the_source_records(self, source, by_user, tmp_path):
        shardtool.reshard(source, tmp_path / "grouped", world_size=1, group_by="user")
        shardtool.reshard(tmp_path / "grouped", tmp_path / "again", world_size=2)
        for name in "grouped", "again":
            assert split_ids(tmp_path / name, tmp_path / f"of-{name}", "train=0.7,val=0.3") == by_user

    def test_what_it_cannot_do_is_refused(self, source, go):
        assert "--split-by needs --split" in go.refusal(source, split_by="user")
        assert "has no column 'usr'" in go.refusal(source, split="a=0.5,b=0.5", split_by="usr")


@pytest.mark.parametrize(("first", "second"), [("train=0.9", "val=0.1"), ("train=0.1", "val=0.1"), ("a=0.9", "b=0.1")])
def test_splits_of_two_commands_that_follow_the_advice_keep_apart(tmp_path, go, first, second):
    source, found = make_source(tmp_path / "raw", [300]), {}
    for split in first, second:
        (advice,) = re.findall(r"--split (\S+)\.$", go.refusal(source, split=split))
        found |= split_ids(source, tmp_path / split, advice)
        assert [path.name for path in (tmp_path / split).iterdir()] == [split.partition("=")[0]]
    one, other = found.values()
    assert set(one).isdisjoint(other)


def test_a_split_of_the_last_release_still_verifies_against_its_source(tmp_path):
    """It went by position, and its index does not say so."""
    source, out = make_source(tmp_path / "raw", [12], "jsonl"), tmp_path / "val"
    chosen = write_table(tmp_path / "chosen.jsonl", {"id": OLD_VALIDATION, "txt": list(map(text_of, OLD_VALIDATION))})
    shardtool.reshard(chosen, out, world_size=1)
    index = codec.decode((out / "index.json").read_bytes(), Index, "index")
    index.resharding.steps = [OperationRecord(name="split", settings={"name": "val", "fractions": "train=0.5,val=0.4"})]
    (out / "index.json").write_bytes(codec.encode(index))
    assert shardtool.verify(out, against=source).problems == []


class TestSplitsAreReplacedAsOne:
    def test_a_split_that_is_no_longer_named_goes_too(self, tmp_path):
        source, out = make_source(tmp_path / "raw", [200]), tmp_path / "out"
        split_ids(source, out, "train=0.8,val=0.1,test=0.1")
        with pytest.raises(shardtool.Error, match=r"out/test is from an earlier command.*--overwrite"):
            split_ids(source, out, "train=0.9,val=0.1")
        with pytest.raises(shardtool.Error, match="holds the splits test, train, val"):
            shardtool.reshard(source, out, world_size=1, overwrite=True)
        assert len(flat(split_ids(source, out, "train=0.9,val=0.1", overwrite=True).values())) == 200
        assert sorted(path.name for path in out.iterdir()) == ["train", "val"]

    def test_a_dataset_that_is_no_split_is_never_removed(self, tmp_path):
        source, out = make_source(tmp_path / "raw", [200]), tmp_path / "out"
        shardtool.reshard(source, out / "extra", world_size=1)
        before = contents(out)
        with pytest.raises(shardtool.Error, match=r"out/extra .* move that dataset away"):
            split_ids(source, out, "train=0.9,val=0.1", overwrite=True)
        assert contents(out) == before

    def test_none_of_a_sources_own_splits_is_written_if_a_later_one_is_bad(self, tmp_path, go):
        make_source(tmp_path / "raw/test", [2], "jsonl")
        put(tmp_path / "raw/train/a.jsonl", '{"id": 1}\n' * 50 + "{broken\n")
        assert "train/a.jsonl" in go.refusal(tmp_path / "raw")

    @pytest.mark.parametrize("split", ["train=0.5,val=0.5", None])
    @pytest.mark.slow
    def test_killed_at_any_step_no_new_split_opens_beside_an_old_one(self, tmp_path, split, thorough):
        old, out = tmp_path / "old", tmp_path / "out"
        split_ids(make_source(tmp_path / "earlier", [30], "jsonl"), old, "train=0.4,val=0.3,test=0.3")
        for name, first in ("a" if split else "train", 100), ("b" if split else "val", 110):
            make_source(tmp_path / "raw" / name, [10], "jsonl", first=first)

        def reshard(to=out):
            return shardtool.reshard(tmp_path / "raw", to, world_size=1, jobs=1, split=split, overwrite=True)

        def restore():
            shutil.rmtree(out, ignore_errors=True)
            shutil.copytree(old, out)

        reshard(tmp_path / "whole")
        for step in at_every_step(reshard, KILL, restore, thorough):
            opening = {path.parent for name in ("index", "manifest") for path in out.glob(f"*/{name}.json")}
            assert len({id_of(sample) < 100 for each in opening for sample in flat(read_shards(each))}) <= 1, step
            reshard()
            assert tree(out) == tree(tmp_path / "whole"), step


def test_killed_at_any_step_a_rerun_gives_the_bytes_of_an_unbroken_run(tmp_path, thorough):
    source, out = (
        write_table(tmp_path / "a.jsonl", {"input_ids": [[n] * (1 + n % 5) for n in range(20)]}),
        tmp_path / "out",
    )

    def reshard(to=out):
        return shardtool.reshard(source, to, world_size=1, jobs=1, split="a=0.5,b=0.5", pack=8)

    reshard(tmp_path / "whole")
    for step in at_every_step(reshard, KILL, lambda: shutil.rmtree(out, ignore_errors=True), thorough, stride=7):
        reshard()
        assert tree(out) == tree(tmp_path / "whole"), step
