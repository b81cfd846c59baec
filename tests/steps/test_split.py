"""`--split`."""

import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from tests.failures.stops import KILL, at_every_step, tree
from tests.support import command_line
from tests.support.data import FORMATS, contents, flat, id_of, make_source, read_shards, write_table
from tests.support.guarantees import fresh_folder, seeds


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
        len(shardtool.verify(tmp_path / "out", against=make_source(tmp_path / "other", [200], first=1)).problems) == 2
    )


def test_it_depends_on_the_seed_alone(tmp_path):
    source = make_source(tmp_path / "raw")
    first = split_ids(source, tmp_path / "a", "train=0.9,val=0.1")
    split_ids(source, tmp_path / "b", "train=0.9,val=0.1", jobs=2, memory="300kB")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert split_ids(source, tmp_path / "c", {"val": 0.1, "train": 0.9}, world_size=3, shuffle=False) == first
    assert split_ids(source, tmp_path / "d", "train=0.9,val=0.1", seed=1) != first
    smaller = split_ids(source, tmp_path / "e", "train=0.2,val=0.1")
    assert smaller["val"] == first["val"] and set(smaller["train"]) < set(first["train"])
    assert "70.0% of the source" in shardtool.verify(tmp_path / "e", against=source).unchecked[0]


def test_the_source_is_read_once_and_split_before_it_is_mapped(tmp_path):
    source = ({"id": n} for n in range(300))
    ids = split_ids(source, tmp_path / "out", {"a": 1 / 3, "b": 1 / 3, "c": 1 / 3}, map=lambda each: [each, each])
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
def test_a_split_that_is_too_small_is_refused_with_fractions_that_do(samples, ranks, seed, group_by):
    with fresh_folder() as folder:
        source = write_table(folder / "a.jsonl", {"id": range(samples), "user": [n * 2 // 3 for n in range(samples)]})
        options = {"world_size": ranks, "seed": seed, "group_by": group_by}
        with pytest.raises(shardtool.Error, match=r"The split val of .* has") as refusal:
            split_ids(source, folder / "out", "train=0.999999,val=0.000001", **options)
        assert not contents(folder / "out")
        (advice,) = re.findall(r"Pass --split (\S+)\.$", str(refusal.value))
        assert sum(map(len, split_ids(source, folder / "out", advice, **options).values())) == samples


@pytest.mark.parametrize(
    ("split", "cause"),
    [
        ("train=0.9,val=0.2", "add up to 1.1"),
        ("train=90,val=10", "add up to 100"),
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


def test_other_fractions_need_overwrite_which_warns_of_a_split_that_is_left_over(tmp_path):
    arguments = "reshard", make_source(tmp_path / "raw", [200]), tmp_path / "out", "--world-size", 1, "--split"
    assert "  val: " in command_line.run(*arguments, "train=0.9,val=0.1").stdout
    assert "--overwrite" in command_line.run(*arguments, "train=0.8,val=0.2", expect=1).stderr
    assert "out/val is from an earlier command" in command_line.run(*arguments, "train=1", "--overwrite").stderr


def test_killed_at_any_step_a_rerun_gives_the_bytes_of_an_unbroken_run(tmp_path):
    source, out = (
        write_table(tmp_path / "a.jsonl", {"input_ids": [[n] * (1 + n % 5) for n in range(20)]}),
        tmp_path / "out",
    )

    def reshard(to=out):
        return shardtool.reshard(source, to, world_size=1, jobs=1, split="a=0.5,b=0.5", pack=8)

    reshard(tmp_path / "whole")
    for step in at_every_step(reshard, KILL, lambda: shutil.rmtree(out, ignore_errors=True), stride=7):
        reshard()
        assert tree(out) == tree(tmp_path / "whole"), step
