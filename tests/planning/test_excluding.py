"""plan --exclude"""

import shutil

import numpy as np
import pytest

import shardtool
from tests.history.simulation import as_released
from tests.support.cases import sampled
from tests.support.command_line import invoke
from tests.support.data import flat, ids_of, make_source, write_table
from tests.support.packs import documents_of
from tests.support.selections import ids_read, readers_of, scored


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return scored(tmp_path_factory.mktemp("scored"), 403)


def without(batches, is_gone):
    return [[[n for n in batch if not is_gone(n)] for batch in own] for own in batches]


@sampled("options", [{}, {"cache": "2MB"}, {"repeat": "0.5 + id % 2"}, {"released": True}, {"shared": True}], one_in=4)
@sampled("is_resumed", [True, False], one_in=2)
def test_every_other_sample_keeps_its_step_and_rank_and_the_states_load(data, tmp_path, options, is_resumed):
    path, options = tmp_path / "run.json", dict(options)
    is_released, is_shared = options.pop("released", False), options.pop("shared", False)
    shardtool.plan(data, output=path, nodes=4, **options)
    if is_released:
        as_released(path)
    if is_shared:  # The position then depends on the pace, and any other change would restate it.
        shardtool.plan(previous=path, output=path, nodes=2)
    earlier, state = (ids_read(path, tmp_path, steps=steps, batch_size=7)[1] for steps in (1, 3))
    last = ids_read(path, tmp_path, batch_size=7)[1]
    before = [ids_read(path, tmp_path, each, batch_size=7)[0] for each in (earlier, state, last)]
    for sql in "id % 10 = 3", "id % 10 = 3", "id = 4":
        planned = shardtool.plan(previous=path, output=path, exclude=sql, resume=state if is_resumed else None)
    assert (planned.keeps_order, planned.moved_bytes, planned.datasets[0].excluded_samples) == (True, 0, 41)
    assert [each.changes for each in planned.history[is_shared:]] == [["excluded samples"]] * 2
    after = [ids_read(path, tmp_path, each, batch_size=7)[0] for each in (earlier, state, last)]
    assert after == [without(each, lambda n: n % 10 == 3 or n == 4) for each in before]


def test_exclusions_outlast_later_changes(data, tmp_path):
    path = tmp_path / "run.json"
    shardtool.plan(data, output=path, nodes=3, where="id < 300")
    read, state = ids_read(path, tmp_path, steps=2)
    shardtool.plan(previous=path, output=path, exclude="id % 10 = 3", resume=state)
    shardtool.plan(previous=path, output=path, resume=state, nodes=2, where="true")
    rest = flat(flat(ids_read(path, tmp_path, state)[0]))
    assert sorted(rest) == [n for n in range(403) if n % 10 != 3 and n not in flat(flat(read))]
    assert len(shardtool.inspect(path, step=1, batch_size=8).step_samples) == 24


@pytest.mark.parametrize("remainder", ["even", "pad", "drop", "mask", "keep"])
def test_a_batch_is_never_empty(data, tmp_path, remainder):
    path = tmp_path / "run.json"
    shardtool.plan(data, output=path, nodes=2)
    before = [list(each) for each in readers_of(path, tmp_path, batch_size=2, remainder=remainder)]
    shardtool.plan(previous=path, output=path, exclude="id % 4 > 0")
    for reader, old in zip(readers_of(path, tmp_path, batch_size=2, remainder=remainder), before, strict=True):
        new, kept = list(reader), [[each for each in batch if each["id"] % 4 == 0] for batch in old]
        assert all(new) and all(n % 4 == 0 for n in flat(ids_of(new)))
        if remainder == "keep":
            assert new == list(filter(None, kept))
        elif remainder == "mask":
            real = [[[each for each in batch if not each["__padding__"]] for batch in own] for own in (new, kept)]
            assert real[0] == real[1] and set(map(len, new)) == {2}
        else:
            assert all(one == other or (not other and len(one) == 1) for one, other in zip(new, kept, strict=True))
            assert reader.stats()["padding"] >= kept.count([]) > 0


def test_a_skipped_sample_is_not_replaced_by_an_excluded_one(data, tmp_path):
    shardtool.plan(data, output=tmp_path / "run.json", nodes=1, exclude="id % 2 = 0")
    options = {"remainder": "pad", "transform": lambda sample: sample if sample["id"] % 3 else None}
    assert all(n % 2 and n % 3 for n in flat(flat(ids_read(tmp_path / "run.json", tmp_path, **options)[0])))


def test_a_rank_that_would_have_nothing_is_refused(tmp_path):
    raw = make_source(tmp_path / "raw", [10, 10])
    with pytest.raises(shardtool.Error, match=r"leaves partition \d no sample.*--where"):
        shardtool.plan(raw, output=tmp_path / "run.json", nodes=2, exclude="id < 10")


def test_a_row_takes_its_windows_with_it(tmp_path):
    shardtool.plan(make_source(tmp_path / "raw", [20]), output=tmp_path / "a.json", nodes=1, window=3, exclude="id = 9")
    (reader,) = readers_of(tmp_path / "a.json", tmp_path)
    assert sorted(window["id"][0] for window in flat(reader)) == [n for n in range(18) if n not in (7, 8, 9)]


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    """Each document's tokens are its id plus one. Those that are over 16 long lie in several packs."""
    folder = tmp_path_factory.mktemp("packs")
    tokens = [[n + 1] * (2 + n % 5 + 30 * (n % 50 == 0)) for n in range(200)]
    masks = [None if n % 50 == 0 else [place > 0 for place in range(len(each))] for n, each in enumerate(tokens)]
    write_table(folder / "raw/a.parquet", {"id": range(200), "input_ids": tokens, "loss_mask": masks})
    return shardtool.reshard(folder / "raw", folder / "packs", world_size=2, pack=16, keep="id", jobs=1).dataset


@pytest.mark.parametrize("form", [{}, {"lists": "numpy"}, {"batch_format": "numpy"}], ids=str)
def test_only_that_document_goes(packs, tmp_path, form):
    def read():
        batches = flat(readers_of(path, tmp_path, batch_size=6, with_origin=True, **form))
        if "batch_format" in form:
            assert all(batch["input_ids"].shape == (len(batch["id"]), 16) for batch in batches)
            batches = [[dict(zip(b, row, strict=True)) for row in zip(*b.values(), strict=True)] for b in batches]
        return [[{name: np.asarray(each).tolist() for name, each in p.items()} for p in b] for b in batches]

    def is_kept(number):
        return number % 10 and number != 7

    path = tmp_path / "run.json"
    shardtool.plan(packs, output=path, nodes=2)
    before = read()
    shardtool.plan(previous=path, output=path, exclude="id % 10 = 0")
    shardtool.plan(previous=path, output=path, exclude="__row__ = 7")
    for old, new in zip(before, read(), strict=True):
        assert documents_of(new) == [each for each in documents_of(old) if is_kept(each[0][0] - 1)]
        for pack in new:
            filled = sum(pack["seq_lengths"])
            assert pack["id"] == pack["__row__"] == [ids[0] - 1 for ids, _ in documents_of([pack])] != []
            assert pack["input_ids"][filled:] == pack["loss_mask"][filled:] == [0] * (16 - filled)


def test_any_column_with_a_value_for_each_token_moves_along(packs, tmp_path):
    packs = shutil.copytree(packs, tmp_path / "packs")
    shardtool.annotate(packs, map=lambda pack: {"labels": pack["input_ids"], "pair": [1, 2]})
    shardtool.plan(packs, output=tmp_path / "run.json", nodes=1, exclude="id % 2 = 0")
    read = flat(flat(readers_of(tmp_path / "run.json", tmp_path)))
    for pack in read:
        filled = sum(pack["seq_lengths"])
        assert pack["labels"][:filled] == pack["input_ids"][:filled] and pack["pair"] == [1, 2]
    assert {label for pack in read for label in pack["labels"]} - {0} == {-100, *range(2, 201, 2)}


def test_the_plan_says_if_nothing_matches_or_an_annotation_was_replaced(tmp_path):
    data, path = scored(tmp_path, 100), tmp_path / "run.json"
    shardtool.annotate(data, map=lambda sample: {"risk": 0})
    assert "--exclude matches nothing" in invoke("plan", data, "-o", path, "--nodes", 1, "--exclude", "risk > 1").stdout
    shardtool.annotate(data, map=lambda sample: {"risk": sample["id"] % 3}, overwrite=True)
    printed = invoke("plan", "--from", path, "-o", path, "--exclude", "risk > 1").stdout
    assert "has replaced risk" in printed and "matches nothing" not in printed
    assert {sample["risk"] for sample in flat(flat(readers_of(path, tmp_path)))} == {0, 1}


def test_where_cannot_choose_documents(packs, tmp_path):
    with pytest.raises(shardtool.Error, match=r"--where chooses among the packs.*--exclude"):
        shardtool.plan(packs, output=tmp_path / "run.json", nodes=2, where="id > 5")


def test_the_documents_bounds_must_be_staged(packs, tmp_path):
    with pytest.raises(shardtool.Error, match="--columns has left out seq_lengths"):
        shardtool.plan(packs, output=tmp_path / "run.json", nodes=2, columns="input_ids", exclude="id = 5")
