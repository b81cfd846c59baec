"""`annotate --join`"""

import datetime
import decimal
import io
import json
import random

import numpy as np
import pyarrow as pa
import pytest

import shardtool
from tests.annotating.support import annotations, by_id, dataset, samples, work_left
from tests.support.cases import sampled
from tests.support.data import contents, write_table, write_tar

IDS = random.Random(0).sample(range(45), 45)


def joined(tmp_path, columns, on="id", name="t.parquet", format="parquet", **options):
    ds = dataset(tmp_path, format=format)
    return ds, shardtool.annotate(ds, join=write_table(tmp_path / name, columns), on=on, **options)


@pytest.mark.parametrize(
    ("format", "on", "name", "keys"),
    [
        ("parquet", "id=k", "t.arrow", pa.array(IDS, pa.uint8())),
        ("arrow", "id=k", "t.jsonl", [f"{n:05}" for n in IDS]),
        ("jsonl", "id=k", "t.parquet", pa.array(IDS, pa.float32())),
        ("tar", "__key__=k", "t.parquet", IDS),
        ("tar", "__key__=k", "t.parquet", pa.array([f"{n:07}" for n in IDS]).dictionary_encode()),
        ("tar", "id=k", "t.parquet", [decimal.Decimal(n).quantize(decimal.Decimal("0.00")) for n in IDS]),
    ],
)
def test_keys_match_whatever_their_types(tmp_path, format, on, name, keys):
    ds, result = joined(tmp_path, {"k": keys, "x": [n / 4 for n in IDS]}, on, name, format)
    assert by_id(ds, "x") == {n: n / 4 for n in range(40)}
    assert (result.columns, result.missing, result.unused) == ({"x": "double"}, 0, 5)


def test_two_texts_match_only_if_they_are_equal(tmp_path):
    shardtool.reshard([{"id": "7"}, {"id": "007"}, {"id": "NA"}], tmp_path / "ds", world_size=1)
    (tmp_path / "t.csv").write_text("ID ,agent\n007,Bond\n7,other\nNA,none\n")
    shardtool.annotate(tmp_path / "ds", join=tmp_path / "t.csv", on="id")
    assert {each["id"]: each["agent"] for each in samples(tmp_path / "ds")} == {
        "7": "other",
        "007": "Bond",
        "NA": "none",
    }


def test_two_texts_do_not_share_the_row_of_one_number(tmp_path):
    shardtool.reshard([{"id": each} for each in ("7", "8", "007", "8")], tmp_path / "ds", world_size=2)
    (tmp_path / "t.csv").write_text('id,v\n"7",a\n"8",b\n')
    with pytest.raises(shardtool.Error, match=r"id = '(7'.*'007|007'.*'7)', since .*t.csv holds its keys as numbers"):
        shardtool.annotate(tmp_path / "ds", join=tmp_path / "t.csv", on="id")
    shardtool.annotate(tmp_path / "ds", join=tmp_path / "t.csv", on="id", accept="repeated")
    assert by_id(tmp_path / "ds", "v") == {7: "a", 8: "b"}


def test_dicts_keep_their_values(tmp_path):
    columns = {"id": IDS[::-1], "k": IDS, "x": [0] * 45, "y": IDS}
    ds = dataset(tmp_path)
    shardtool.annotate(ds, join=write_table(tmp_path / "t.parquet", columns), on={"id": "k"}, columns={"x": "y"})
    assert by_id(ds, "x") == {n: n for n in range(40)}
    with pytest.raises(shardtool.Error, match="no column 'x=y'"):
        shardtool.plan(ds, output=tmp_path / "m.json", world_size=1, columns={"x": "y"})


def test_keys_that_reshard_renamed_are_seen_as_the_source_had_them(tmp_path):
    for part in 0, 1:
        write_tar(tmp_path / f"raw/{part}.tar", [(f"k{n}.id", b"%d" % (3 * part + n)) for n in range(3)])
    ds, plan = tmp_path / "ds", {"output": tmp_path / "m.json", "world_size": 1}
    assert shardtool.reshard(tmp_path / "raw", ds, world_size=1, shards=1).renamed_keys == 3
    keys = ["k0", "k1", "k2", "k0", "k1", "k2~dup5"]  # as in a table that was made from a Reader's samples
    table = write_table(tmp_path / "t.parquet", {"f": ["0.tar"] * 3 + ["1.tar"] * 3, "k": keys, "x": range(6)})
    shardtool.annotate(ds, join=table, on="__file__=f,__key__=k")
    assert by_id(ds, "x") == {n: n for n in range(6)}
    shardtool.reshard(ds, tmp_path / "table", world_size=1, format="parquet")
    for each in ds, tmp_path / "table":
        assert shardtool.plan(each, exclude="__key__ = 'k1'", overwrite=True, **plan).datasets[0].excluded_samples == 2
    with pytest.raises(shardtool.Error, match="without the ~dup5"):
        shardtool.plan(ds, exclude="__key__ = 'k2~dup5'", overwrite=True, **plan)


def test_a_join_on_the_documents_of_packs_names_the_way_to_exclude_them(tmp_path):
    documents = [{"id": n, "input_ids": [5] * 4} for n in range(4)]
    shardtool.reshard(documents, tmp_path / "ds", world_size=1, pack=8, keep="id")
    with pytest.raises(shardtool.Error, match=r'holds packs.*--exclude "id IN'):
        shardtool.annotate(tmp_path / "ds", join=write_table(tmp_path / "t.parquet", {"id": [1], "x": [1]}), on="id")


def test_a_wrong_column_lists_the_right_ones(tmp_path):
    ds, table = dataset(tmp_path), write_table(tmp_path / "t.jsonl", {"id": IDS, "m": [{"a": n} for n in IDS]})
    for way in {"join": table, "on": "id"}, {"map": lambda _: {"id": 1, "m": {"a": 1}}}:
        with pytest.raises(shardtool.Error, match=r"for 'm.a'. --columns takes whole columns, such as: id, m\."):
            shardtool.annotate(ds, columns="x=m.a", **way)


@pytest.mark.parametrize("format", ["tar", "jsonl", "parquet"])
def test_reshard_can_keep_an_annotation(tmp_path, format):
    ds, _ = joined(tmp_path, {"id": IDS, "x": IDS}, format=format)
    shardtool.reshard(ds, tmp_path / "again", world_size=1, keep="x", jobs=1)
    assert by_id(tmp_path / "again", "x") == {n: n for n in range(40)}


@sampled("memory", ["100kB", "1GB"], one_in=2)
def test_no_type_or_value_changes(tmp_path, memory):
    count = 1000
    columns = {
        "half": pa.FixedSizeListArray.from_arrays(np.arange(128 * count).astype(np.uint8).astype(np.float16), 128),
        "large": pa.array([2**64 - 1 - n for n in range(count)], pa.uint64()),
        "time": pa.array(range(count), pa.timestamp("ns", "Asia/Tokyo")),
        "nested": [{"a": [n, None], "b": datetime.date(2020, 1, 1 + n % 9)} if n % 5 else None for n in range(count)],
        "pairs": pa.array([[("k", n)] for n in range(count)], pa.map_(pa.string(), pa.int16())),
    }
    table = pa.table({"id": range(count), **columns})
    write_table(tmp_path / "t.arrow", table.take(np.random.default_rng(0).permutation(count)))
    ds, phases = dataset(tmp_path, (count,), shuffle=False), set()
    shardtool.annotate(ds, join=tmp_path / "t.arrow", on="id", memory=memory, progress=lambda at: phases.add(at.phase))
    assert annotations(ds).equals(table.drop_columns("id"))
    assert ("Sorting" in phases) == (memory == "100kB") and not work_left(ds)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"id": [*IDS, 3], "x": range(46)}, {}, "duplicate key: several rows have id = '3'"),
        ({"id": [*map(str, IDS), "03"], "x": range(46)}, {}, "duplicate key"),
        ({"id": range(1, 40), "x": range(39)}, {}, "1 of the 40 samples.*row .*id = '0'.*--accept missing"),
        ({"id": ["a"], "x": [1]}, {"accept": "missing"}, "40 of the 40 samples.*has id = 'a'. Check --on"),
        ({"id": IDS, "x": IDS}, {"on": "ID2=id"}, "ds has no column 'ID2'. Choose from: id, txt, __file__"),
        ({"key": IDS, "x": IDS}, {}, "has no column 'id'. Choose from: key, x"),
        ({"id": IDS, "x": IDS}, {"columns": "y"}, "has no column 'y'"),
        ({"id": IDS, "txt": IDS}, {"overwrite": True}, "already has the column 'txt'.*--columns"),
        ({"id": [2.0**60], "x": [1]}, {}, "lost digits"),
        ({"id": [[1]], "x": [1]}, {}, "cannot serve as keys"),
        ({"id": IDS}, {}, "no column to add.* --columns NAME=KEY"),
    ],
)
def test_refusals(tmp_path, columns, options, message):
    ds = dataset(tmp_path)
    before = contents(ds)
    with pytest.raises(shardtool.Error, match=message):
        shardtool.annotate(ds, join=write_table(tmp_path / "t.parquet", columns), **{"on": "id"} | options)
    assert contents(ds) == before


def test_accepted_missing_keys_give_nulls_and_null_matches_nothing(tmp_path):
    shardtool.reshard([{"id": n, "k": n or None} for n in range(4)], tmp_path / "ds", world_size=1)
    write_table(tmp_path / "t.parquet", {"k": [None, float("nan"), 1.0, 3.0], "x": list("abcd")})
    result = shardtool.annotate(tmp_path / "ds", join=tmp_path / "t.parquet", on="k", accept="missing")
    assert by_id(tmp_path / "ds", "x") == {0: None, 1: "c", 2: None, 3: "d"}
    assert (result.missing, result.unused) == (2, 2)


def test_samples_may_share_a_key_that_an_annotation_holds(tmp_path):
    ds = dataset(tmp_path)
    shardtool.annotate(ds, map=lambda sample: {"speaker": sample["id"] % 2})
    options = {"join": write_table(tmp_path / "t.jsonl", {"speaker": [1, 0], "name": ["odd", "even"]}), "on": "speaker"}
    assert not shardtool.annotate(ds, **options).already_done
    assert by_id(ds, "name") == {n: ["even", "odd"][n % 2] for n in range(40)}
    assert shardtool.annotate(ds, **options).already_done


def test_tars_that_each_count_from_zero_are_a_doubt(tmp_path):
    for part in "ab":
        write_tar(tmp_path / f"raw/{part}.tar", [("0.bin", part.encode())])
    shardtool.inspect(tmp_path / "raw", save_index=tmp_path / "i.json")
    options = {"join": write_table(tmp_path / "t.parquet", {"__key__": ["0"], "x": [1]}), "on": "__key__"}
    with pytest.raises(shardtool.Error, match=r"dataset has a duplicate key.*--accept repeated"):
        shardtool.annotate(tmp_path / "i.json", **options)
    shardtool.annotate(tmp_path / "i.json", **options, accept="repeated")
    assert annotations(tmp_path / "i.json")["x"].to_pylist() == [1, 1]


def npy(number):
    np.save(file := io.BytesIO(), np.full((2, 3), number, np.float16))
    return file.getvalue()


@pytest.mark.parametrize(("field", "value"), [("txt", lambda n: b"line\nand %d" % n), ("npy", npy)])
def test_loose_captions_and_latents(tmp_path, field, value):
    members = [(f"{'ab'[n % 2]}/{n}", n) for n in range(6)]
    write_tar(tmp_path / "raw.tar", [(f"{key}.{name}", b"%d" % n) for key, n in members for name in ("id", "cls")])
    for key, n in members:
        (path := tmp_path / f"new/{key}.{field}").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(value(n))
    shardtool.reshard(tmp_path / "raw.tar", tmp_path / "ds", world_size=2)
    assert shardtool.annotate(tmp_path / "ds", join=tmp_path / "new", on="__key__").columns == {field: "binary"}
    assert by_id(tmp_path / "ds", field) == {n: value(n) for n in range(6)}


def test_json_keys_that_are_not_chosen_may_have_any_types(tmp_path):
    ds, table = dataset(tmp_path, format="tar"), tmp_path / "t.json"
    table.write_text(json.dumps([{"__key__": f"{n:07}", "x": n, "rest": [n] if n else "none"} for n in IDS]))
    shardtool.annotate(ds, join=table, on="__key__", columns="x")
    assert by_id(ds, "x") == {n: n for n in range(40)}


def test_fields_of_json_are_keys_on_both_sides(tmp_path):
    def members(ids, field):
        for key, n in enumerate(ids):
            yield f"{key}.json", json.dumps({"meta": {"id": n}}).encode()
            yield from [(f"{key}.{field}", b"%d" % n)] * (n != 3 or field == "id")

    shardtool.reshard(write_tar(tmp_path / "raw.tar", members(range(5), "id")), tmp_path / "ds", world_size=1)
    table = write_tar(tmp_path / "t.tar", members([3, 4, 1, 0, 2], "txt"))
    shardtool.annotate(tmp_path / "ds", join=table, on="json.meta.id", columns="caption=txt")
    assert by_id(tmp_path / "ds", "caption") == {0: b"0", 1: b"1", 2: b"2", 3: None, 4: b"4"}


@pytest.mark.parametrize("on", ["__file__,__row__", "__index__"])
def test_predictions_are_joined_back(tmp_path, on):
    ds = dataset(tmp_path)
    shardtool.stage(ds / "manifest.json", to=tmp_path / "nvme")
    reader = shardtool.Reader(
        ds / "manifest.json", local=tmp_path / "nvme", batch_size=8, with_origin=True, with_index=True
    )
    rows = [
        {name: s[name] for name in ("__file__", "__row__", "__index__")} | {"guess": -s["id"]}
        for b in reader
        for s in b
    ]
    result = shardtool.annotate(ds, join=write_table(tmp_path / "t.jsonl", pa.Table.from_pylist(rows)), on=on)
    assert list(result.columns) == ["guess"] and by_id(ds, "guess") == {n: -n for n in range(40)}


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
def test_indexes_from_before_a_reshard_are_refused(tmp_path, name):
    ds = dataset(tmp_path, (20,), shards=1, shuffle=False)
    (file,) = (each.name for each in (tmp_path / "raw").iterdir())
    columns = {"__index__": range(20), "__file__": [file] * 20, "__row__": range(20), "x": range(20)}
    options = {"join": write_table(tmp_path / name, columns), "on": "__index__", "columns": "x", "accept": "missing"}
    shardtool.reshard(ds, tmp_path / "again", world_size=1, jobs=1)
    with pytest.raises(shardtool.Error, match=r"before a reshard. Join with --on __file__,__row__"):
        shardtool.annotate(tmp_path / "again", **options)
    shardtool.annotate(ds, **options)
    assert by_id(ds, "x") == {n: n for n in range(20)}


def test_another_dataset_brings_its_annotations(tmp_path):
    ds, other = dataset(tmp_path / "a"), dataset(tmp_path / "b", format="tar", shards=3, seed=5)
    shardtool.annotate(other, map=lambda sample: {"square": int(sample["id"]) ** 2})
    shardtool.annotate(ds, join=other, on="id", columns="square,raw=txt")
    assert all(each["square"] == each["id"] ** 2 and each["raw"] == each["txt"].encode() for each in samples(ds))
