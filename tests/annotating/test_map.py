"""`annotate --map`, and what all ways of annotating share."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import shardtool
from shardtool.core.errors import UsageError
from tests.annotating.support import annotations, by_id, dataset, index_of, samples, work_left
from tests.inspection.screens import screen_of
from tests.support.cases import sampled
from tests.support.command_line import invoke, invoke_json
from tests.support.data import FORMATS, contents, id_of, make_source


def double(sample):
    return {"double": 2 * int(sample["id"])}


@pytest.mark.parametrize("format", FORMATS)
def test_columns_lie_row_for_row_and_only_the_index_changes(tmp_path, format):
    ds = dataset(tmp_path, format=format)
    before = contents(ds)
    result = shardtool.annotate(ds, map=double)
    assert (result.samples, result.shards, result.columns) == (40, 4, {"double": "int64"})
    shardtool.annotate(ds, map=lambda sample: {"next": sample["double"] + 1})
    assert by_id(ds, "next") == {n: 2 * n + 1 for n in range(40)}
    assert [name for name, data in before.items() if contents(ds)[name] != data] == ["index.json"]
    assert not work_left(ds) and not shardtool.verify(ds).problems


def test_types_are_the_same_in_all_shards(tmp_path):
    ds = dataset(tmp_path, shuffle=False)

    def uneven(sample):
        n = sample["id"]
        return None if n < 10 else {"x": n if n < 39 else 0.5, "tags": ["a"] * (n > 30), "v": np.ones(2, np.float16)}

    shardtool.annotate(ds, map=uneven)
    table = annotations(ds)
    assert table.schema.types == [pa.float64(), pa.list_(pa.string()), pa.list_(pa.float16())]
    assert table["x"].to_pylist() == [None] * 10 + [*range(10, 39), 0.5]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s: {"x": 1 if s["id"] < 30 else "a"}, "'x' has int64 in .*shard-.* but string in .*shard-"),
        (lambda s: {"x": 1 / (s["id"] - 13)}, "shard-00001.parquet, row 3: .* raised ZeroDivisionError.*return None"),
        (lambda s: 0.5, "row 0: .* returned 0.5. It must return one dict"),
        (lambda s: None, "No sample got a value"),
        (lambda s: {**s, "x": 1}, "already has the column 'id'"),
        (lambda s: {"__row__": 1}, "shardtool's own"),
        (lambda s: {"__place__": 1}, "shardtool's own"),
        (lambda s: {"x": {}}, "Parquet cannot hold the column 'x'"),
    ],
)
def test_a_refusal_leaves_nothing_behind(tmp_path, function, message):
    ds = dataset(tmp_path, shuffle=False)
    before = contents(ds)
    with pytest.raises(shardtool.Error, match=message):
        shardtool.annotate(ds, map=function, overwrite=True)
    assert contents(ds) == before


def test_overwriting_keeps_the_files_of_earlier_manifests(tmp_path):
    ds, factor = dataset(tmp_path), np.ones(1, int)  # No hash sees what is in an array.

    def scaled(sample):
        return {"x": int(sample["id"] * factor[0]), "y": 1}

    shardtool.annotate(ds, map=scaled)
    shardtool.plan(ds, output=tmp_path / "old.json", world_size=1)
    factor[0] = 3
    with pytest.raises(shardtool.Error, match=r"already has the annotation 'x'. Pass --overwrite"):
        shardtool.annotate(ds, map=scaled)
    assert shardtool.annotate(ds, map=scaled, overwrite=True).replaced == ["x", "y"]
    shardtool.annotate(ds, map=lambda sample: {"y": sample["y"] + 1, "z": 0}, columns="y", overwrite=True)
    assert by_id(ds, "x") == {n: 3 * n for n in range(40)} and set(by_id(ds, "y").values()) == {2}
    assert [each.columns for each in index_of(ds)[0].annotations] == [["x"], ["y"]]
    assert not shardtool.verify(tmp_path / "old.json").problems


@pytest.mark.parametrize("options", [{"map": double}, {"join": "raw", "on": "id", "columns": "again=txt"}])
def test_a_changed_shard_is_refused(tmp_path, monkeypatch, options):
    shard = dataset(tmp_path, format="jsonl") / "shards/shard-00002.jsonl"
    shard.write_bytes(shard.read_bytes().replace(b"sample", b"simple", 1))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(shardtool.Error, match=r"shard-00002\.jsonl has changed"):
        shardtool.annotate("ds", **options)


def test_a_saved_index_keeps_its_annotations_beside_itself(tmp_path):
    raw, index = make_source(tmp_path / "raw", (5, 6), "tar"), tmp_path / "meta/raw.json"
    with pytest.raises(shardtool.Error, match=r"has no index.*--save-index"):
        shardtool.annotate(raw, map=double)
    before = contents(raw)
    shardtool.inspect(raw, save_index=index)
    shardtool.annotate(index, map=double)
    shardtool.inspect(raw, save_index=index)
    assert by_id(index, "double") == {n: 2 * n for n in range(11)} and contents(raw) == before
    make_source(raw, (5, 7), "tar")
    with pytest.raises(shardtool.Error, match="annotations of other files, which would be lost"):
        shardtool.inspect(raw, save_index=index)


@pytest.mark.parametrize("place", ["meta/raw.json", "raw/index.json"])
def test_a_run_sees_what_is_added_to_its_saved_index_or_replaced_there(tmp_path, place):
    index, run = tmp_path / place, tmp_path / "run.json"
    shardtool.inspect(make_source(tmp_path / "raw", (5, 6), "tar"), save_index=index)
    shardtool.annotate(index, map=lambda _: {"score": 0}, jobs=1)
    shardtool.plan(index, output=run, world_size=1)
    shardtool.annotate(index, map=lambda each: {"score": id_of(each), "bar": 3}, overwrite=True, jobs=1)
    assert shardtool.inspect(run, batch_size=2, find="score < bar").matches == 3
    assert shardtool.plan(previous=run, output=run, where="score < bar").samples == 3


def test_a_plan_from_before_any_annotation_says_how_to_see_those_of_a_saved_index(tmp_path):
    index, run = tmp_path / "raw.json", tmp_path / "run.json"
    shardtool.inspect(make_source(tmp_path / "raw", (5, 6), "tar"), save_index=index)
    shardtool.plan(index, output=run, world_size=1)
    shardtool.annotate(index, map=double, jobs=1)
    with pytest.raises(shardtool.Error, match="an annotation of a saved index, plan that index afresh"):
        shardtool.plan(previous=run, output=run, where='"double" < 6')
    shardtool.plan(index, output=run, world_size=1, overwrite=True)
    assert shardtool.inspect(run, batch_size=2, find='"double" < 6').matches == 3


def test_annotations_among_raw_files_are_not_taken_for_data(tmp_path):
    raw = make_source(tmp_path / "raw", (5, 6))
    shardtool.inspect(raw, save_index=raw / "index.json")
    shardtool.annotate(raw, map=double)
    (raw / "index.json").unlink()
    assert shardtool.inspect(raw).samples == 11


@sampled("release", ["format-1", "format-2", "format-3"], one_in=3)
def test_datasets_of_earlier_releases_take_annotations(tmp_path, release):
    shutil.copytree(Path(__file__).parents[1] / "spec" / release, tmp_path / "old")
    indexes = sorted((tmp_path / "old").rglob("index.json"))
    assert indexes
    for index in indexes:
        shardtool.annotate(index.parent, map=lambda sample: {"count": len(sample)})
        assert min(annotations(index)["count"].to_pylist()) > 0
        assert not shardtool.verify(index.parent).problems
    with pytest.raises(shardtool.Error, match="from a release that recorded no __file__"):
        shardtool.annotate(index.parent, join=index.parent, on="__file__,__row__")


def test_reshard_again_keeps_the_annotations(tmp_path):
    ds = dataset(tmp_path)
    shardtool.annotate(ds, map=double)
    before = contents(ds)
    (ds / "shards/shard-00001.parquet").unlink()
    for _ in ("a repair", "nothing to do"):
        shardtool.reshard(tmp_path / "raw", ds, world_size=1, shards=4, jobs=1)
        assert contents(ds) == before
    assert shardtool.reshard(tmp_path / "raw", ds, world_size=1, overwrite=True).dropped_annotations == ["double"]


def test_verify_and_inspect_name_a_damaged_file(tmp_path):
    ds = dataset(tmp_path)
    shardtool.annotate(ds, map=double)
    shardtool.plan(ds, output=tmp_path / "m.json", world_size=1)
    first, second, *_ = sorted((ds / index_of(ds)[0].annotations[0].folder).iterdir())
    first.write_bytes(first.read_bytes()[::-1])
    assert f"{first} has changed or been damaged" in shardtool.inspect(ds).problems[0].message
    second.unlink()
    for target in (ds, tmp_path / "m.json"):
        problems = shardtool.verify(target).problems
        assert [(each.file, each.code) for each in problems] == [(str(first), "damaged"), (str(second), "missing")]
    shardtool.annotate(ds, map=double, overwrite=True)
    assert not shardtool.verify(tmp_path / "m.json").problems


def test_inspect_shows_annotations_and_their_spread(tmp_path):
    ds = dataset(tmp_path, shuffle=False)
    shardtool.annotate(ds, map=lambda s: {"<x>": s["id"] / 2 if s["id"] else None, "n": s["id"] % 3, "word": "a"})
    result = shardtool.inspect(ds, show=2, html=tmp_path / "page.html")
    spread = result.annotations["<x>"].spread
    assert (spread.least, spread.median, spread.most, spread.nulls, sum(spread.counts)) == (0.5, 10, 19.5, 1, 39)
    assert result.annotations["n"].spread.counts == [14, 13, 13] and result.fields["word"].type == "string"
    assert [each.fields["<x>"] for each in result.shown] == ["null", "0.5"]
    assert result.next_command.startswith("shardtool plan ")
    page = (tmp_path / "page.html").read_text()
    assert "<x>" not in page and all("0.5 to 19.5, median 10, 1 null" in each for each in (page, screen_of(result)))


def test_inspect_names_the_classes(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.jpg").write_bytes(name.encode())
    assert "Classes: 2 (cat, dog)" in screen_of(shardtool.inspect(tmp_path))


def test_the_command_line(tmp_path, monkeypatch):
    ds = dataset(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "scores.py").write_text("def f(sample): return {'score': sample['id'] / 2}")
    output = invoke("annotate", "ds", "--map", "scores:f").stdout
    assert "Added 1 column" in output and "score: double" in output and "Next: shardtool plan ds" in output
    again = invoke_json("annotate", "ds", "--join", "raw", "--on", "id", "--columns", "again=txt")
    assert again["columns"] == {"again": "string"} and all(each["again"] == each["txt"] for each in samples(ds))


@pytest.mark.parametrize(
    "options",
    [{}, {"join": "t"}, {"on": "id", "map": double}, {"join": "t", "on": "a=,b"}, {"map": double, "media_column": "a"}],
)
def test_wrong_usage(options):
    with pytest.raises(UsageError):
        shardtool.annotate("nowhere", **options)
