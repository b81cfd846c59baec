"""An annotation is a column like any other, from the plan to the batch."""

import os
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import shardtool
from tests.support import caches
from tests.support.annotations import add_annotation
from tests.support.data import FORMATS, files_in, flat, id_of, make_source, text_of, write_table
from tests.support.series import write_series

SHARDS, ROWS = 4, 48


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def scores(sample):
    number = id_of(sample)
    return {"score": number / 4, "caption": f"caption {number}" if number % 5 else None}


def latents(sample, size=3):
    return {"latent": [float(id_of(sample))] * size, "number": id_of(sample)}


def annotated(folder, format="tar", *annotations, shards=SHARDS, **options):
    dataset = Path(caches.resharded(folder, shards, ROWS // SHARDS, format, **{"width": 50, **options}))
    for each in annotations:
        add_annotation(dataset, each)
    return dataset


def planned(folder, *datasets, name="plan.json", **options):
    return shardtool.plan(*datasets, nodes=1, output=folder / name, overwrite=True, **options)


def reader_of(folder, plan, **options):
    if not plan.cache_bytes:
        shardtool.stage(plan.manifest, to=folder / "node")
    return shardtool.Reader(plan.manifest, local=folder / "node", **{"batch_size": 7, **options})


def size_of(*folders):
    return sum(path.stat().st_size for folder in folders for path in files_in(folder))


@pytest.mark.parametrize("format", FORMATS)
def test_each_sample_comes_with_its_own_values_in_every_form(tmp_path, format):
    dataset = annotated(tmp_path, format)
    plain = flat(reader_of(tmp_path, planned(tmp_path, dataset)))
    add_annotation(dataset, scores)
    add_annotation(dataset, latents)
    plan = planned(tmp_path, dataset)
    expected = [{**each, **scores(each), **latents(each)} for each in plain]
    assert flat(reader_of(tmp_path, plan)) == expected
    for sample, own in zip(flat(reader_of(tmp_path, plan, lists="numpy")), expected, strict=True):
        assert {**sample, "latent": sample["latent"].tolist()} == own
    batches = list(reader_of(tmp_path, plan, batch_format="numpy"))
    assert np.concatenate([each["latent"] for each in batches]).tolist() == [each["latent"] for each in expected]
    assert flat(each["caption"] for each in batches) == [each["caption"] for each in expected]
    assert flat(each["txt"] for each in batches) == [each["txt"] for each in expected]


def test_a_mix_has_an_annotation_only_where_its_dataset_does(tmp_path):
    own = [annotated(tmp_path, "parquet", *each, first=n * ROWS) for n, each in enumerate([[scores], [], [latents]])]
    plan = planned(tmp_path, *own)
    added = scores, lambda _: {}, latents
    samples = flat(reader_of(tmp_path, plan))
    assert sorted(map(id_of, samples)) == list(range(3 * ROWS))
    for each in samples:
        number = id_of(each)
        base = {"id": number, "txt": text_of(number, 50), "__dataset__": number // ROWS}
        assert each == {**base, **added[number // ROWS](each)}
    (batch,) = reader_of(tmp_path, plan, batch_size=3 * ROWS, batch_format="numpy")
    assert batch["score"].tolist() == [each.get("score") for each in samples]


@pytest.mark.parametrize("columns", [None, "twice"])
def test_windows_have_a_value_for_each_row(tmp_path, columns):
    write_series(tmp_path / "series", [3, 5] * 6, "parquet")
    dataset = shardtool.reshard(tmp_path / "series", tmp_path / "even", nodes=1, shards=2, group_by="user", jobs=1)
    plain = flat(reader_of(tmp_path, planned(tmp_path, dataset.dataset, window=3)))
    add_annotation(dataset.dataset, lambda row: {"twice": 2 * row["time"]})
    windows = flat(reader_of(tmp_path, planned(tmp_path, dataset.dataset, window=3, columns=columns)))
    assert windows == [{**({} if columns else each), "twice": [2 * t for t in each["time"]]} for each in plain]


@pytest.mark.parametrize(
    ("format", "columns", "delivered"),
    [
        ("tar", "txt,score", {"__key__", "txt", "score"}),
        ("tar", "__key__,number", {"__key__", "number"}),
        ("tar", "id,txt", {"__key__", "id", "txt"}),
        ("jsonl", "id,caption,latent", {"id", "caption", "latent"}),
        ("parquet", "score,number", {"score", "number"}),
    ],
)
def test_columns_keeps_an_annotation_or_leaves_it_out(tmp_path, format, columns, delivered):
    dataset = annotated(tmp_path, format, scores, latents)
    whole = flat(reader_of(tmp_path, planned(tmp_path, dataset)))
    narrow = flat(reader_of(tmp_path, planned(tmp_path, dataset, columns=columns)))
    assert narrow == [{name: each[name] for name in delivered} for each in whole]


def test_a_wrong_column_is_answered_with_the_annotations_too(tmp_path):
    with pytest.raises(shardtool.Error, match="Choose from: __key__, id, txt, score, caption"):
        planned(tmp_path, annotated(tmp_path, "tar", scores), columns="scroe")


@pytest.mark.parametrize("cache", [None, 10**6])
def test_training_on_annotations_alone_needs_no_shard(tmp_path, cache):
    dataset = annotated(tmp_path, "tar", lambda each: latents(each, 500), width=20_000)
    plan = planned(tmp_path, dataset, columns="number", cache=cache)
    shutil.rmtree(dataset / "shards")
    assert sorted(each["number"] for each in flat(reader_of(tmp_path, plan))) == list(range(ROWS))
    assert plan.nodes[0].fetch_bytes == size_of(dataset / "annotations")
    staged = sum(path.stat().st_size for path in files_in(tmp_path / "node") if path.suffix in (".rows", ".idx"))
    assert plan.nodes[0].disk_bytes == pytest.approx(staged, rel=0.2)


def test_an_added_dataset_keeps_the_annotations_that_the_plan_reads(tmp_path):
    first, second = (annotated(tmp_path, "tar", scores, latents, first=n) for n in (0, ROWS))
    old = planned(tmp_path, first, columns="number")
    plan = shardtool.plan(previous=old.manifest, add=second, output=tmp_path / "new.json")
    samples = sorted(flat(reader_of(tmp_path, plan)), key=lambda each: each["number"])
    assert samples == [{"number": n, "__dataset__": n // ROWS} for n in range(2 * ROWS)]


@pytest.mark.parametrize("options", [{}, {"cache": 10**6}, {"columns": "id,txt,score,caption"}])
def test_a_new_annotation_is_all_that_a_node_fetches_and_states_still_load(tmp_path, options):
    dataset = annotated(tmp_path, "tar", width=2000)
    old = planned(tmp_path, dataset, name="old.json", cache=options.get("cache"))
    shardtool.stage(old.manifest, to=tmp_path / "node")
    reader = reader_of(tmp_path, old)
    batches = iter(reader)
    next(batches)
    state, rest = reader.state_dict(), flat(batches)
    files = add_annotation(dataset, scores)
    new = planned(tmp_path, dataset, **options)
    staged = shardtool.stage(new.manifest, to=tmp_path / "node")
    assert (staged.shards, staged.fetched_shards, staged.fetched_bytes) == (SHARDS, 0, size_of(files))
    assert staged.disk_bytes == new.nodes[0].disk_bytes
    reader = reader_of(tmp_path, new)
    reader.load_state_dict(state)
    assert flat(reader) == [{**each, **scores(each)} for each in rest]
    assert "score" not in flat(reader_of(tmp_path, old))[0]


def test_a_plan_with_a_new_annotation_must_be_staged_and_the_old_one_prunes_it(tmp_path):
    dataset, node = annotated(tmp_path), tmp_path / "node"
    old = planned(tmp_path, dataset, name="old.json")
    shardtool.stage(old.manifest, to=node, link=True)
    before = files_in(node)
    add_annotation(dataset, scores)
    new = planned(tmp_path, dataset)
    with pytest.raises(shardtool.Error, match=r"is not staged .* --link"):
        list(shardtool.Reader(new.manifest, local=node, batch_size=7))
    assert shardtool.stage(new.manifest, to=node, link=True, prune=True).warnings == []
    assert all("score" in each for each in flat(shardtool.Reader(new.manifest, local=node, batch_size=7)))
    shardtool.stage(old.manifest, to=node, link=True, prune=True)
    assert files_in(node) == before


def test_remote_files_are_read_with_the_annotations_of_a_local_index(tmp_path, s3):
    s3.upload(make_source(tmp_path / "raw", (5, 4), "tar"), raw := f"{s3.new_bucket()}/raw")
    shardtool.inspect(raw, save_index=tmp_path / "index.json")
    shardtool.annotate(tmp_path / "index.json", map=latents, jobs=1)
    samples = flat(reader_of(tmp_path, planned(tmp_path, tmp_path / "index.json")))
    assert sorted((id_of(each), each["number"]) for each in samples) == [(n, n) for n in range(9)]


def flip(path, place):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, place)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 4]), place)


@pytest.mark.parametrize("cache", [None, 10**6])
def test_damage_to_an_annotation_is_mended_without_its_shard(tmp_path, cache):
    dataset = annotated(tmp_path, "tar", scores, latents)
    plan, chance = planned(tmp_path, dataset, cache=cache), random.Random(0)
    expected = flat(reader_of(tmp_path, plan))
    shutil.rmtree(dataset / "shards")
    records = [path for path in files_in(tmp_path / "node") if path.suffix == ".rows"]
    for path in records:
        flip(path, chance.randrange(path.stat().st_size))
    found = shardtool.verify(plan.manifest, local=tmp_path / "node")
    assert len(found.problems) == 2 * SHARDS
    assert all(".annotation" in each.message for each in found.problems)
    reader = shardtool.Reader(plan.manifest, local=tmp_path / "node", batch_size=7)
    assert flat(reader) == expected
    assert reader.stats()["repaired"] == 2 * SHARDS
    flip(records[0], 0)
    assert len(shardtool.stage(plan.manifest, to=tmp_path / "node", verify=True).damaged) == 1
    assert shardtool.verify(plan.manifest, local=tmp_path / "node").problems == []


def test_a_changed_annotation_is_refused_by_name(tmp_path):
    dataset = annotated(tmp_path)
    path = add_annotation(dataset, scores) / "00002.annotation"
    plan = planned(tmp_path, dataset)
    flip(path, 30)
    with pytest.raises(shardtool.Error, match=f"{path} has changed or been damaged"):
        shardtool.stage(plan.manifest, to=tmp_path / "node")


def test_the_least_cache_holds_fat_annotations_within_its_size(tmp_path, monkeypatch):
    dataset = annotated(tmp_path, "jsonl", scores, lambda each: latents(each, 1000), shards=10)
    plain = planned(tmp_path, dataset, columns="id,txt").nodes[0].disk_bytes
    with pytest.raises(shardtool.Error, match="A node needs"):
        planned(tmp_path, dataset, disk=10 * plain)
    size = caches.least_cache(dataset, nodes=1, output=tmp_path / "least.json")
    plan, fetches = planned(tmp_path, dataset, cache=size), caches.counting_fetches(monkeypatch, tmp_path)
    assert size < plan.nodes[0].disk_bytes / 2
    reader, samples = reader_of(tmp_path, plan, batch_size=5), []
    with caches.Watch(tmp_path / "node") as watch:
        for batch in reader:
            samples += batch
            watch.look()
    assert watch.peak <= size
    assert sorted(map(id_of, samples)) == list(range(120))
    assert all(each == {**each, **scores(each), **latents(each, 1000)} for each in samples)
    assert len(fetches) == 30
    assert sum(fetches.values()) <= 33  # The next epoch's first shard is fetched ahead.


@pytest.mark.parametrize("has_cache", [False, True])
def test_joined_latents_of_100_kb_arrive_whole(tmp_path, has_cache):
    dataset = annotated(tmp_path, shards=8)
    expected = np.random.default_rng(0).random((8 * ROWS // SHARDS, 25_000), np.float32)
    table = pa.table(
        {"id": range(len(expected)), "latent": pa.FixedSizeListArray.from_arrays(expected.ravel(), 25_000)}
    )
    write_table(tmp_path / "latents.parquet", table)
    shardtool.annotate(dataset, join=tmp_path / "latents.parquet", on="id", jobs=1)
    size = caches.least_cache(dataset, nodes=1, output=tmp_path / "least.json") if has_cache else None
    plan, seen = planned(tmp_path, dataset, cache=size), []
    with caches.Watch(tmp_path / "node") as watch:
        for batch in reader_of(tmp_path, plan, lists="numpy"):
            seen += map(id_of, batch)
            assert all(np.array_equal(each["latent"], expected[id_of(each)]) for each in batch)
            watch.look()
    assert sorted(seen) == list(range(len(expected)))
    assert watch.peak <= size < expected.nbytes if size else size_of(tmp_path / "node") < 1.05 * expected.nbytes


def test_a_cleaner_may_delete_any_of_a_shards_files_from_the_cache(tmp_path):
    plan = planned(tmp_path, annotated(tmp_path, "tar", scores, latents), cache=10**6)
    expected, chance = list(reader_of(tmp_path, plan, batch_size=4)), random.Random(0)
    reader = reader_of(tmp_path, plan, batch_size=4)
    for step in range(6):
        caches.settle()
        for path in chance.sample([each for each in files_in(tmp_path / "node") if "-staged." in each.name], 5):
            path.unlink()
        assert reader.batch(0, step) == expected[step]
