"""`with_origin` leads every sample back to its source, and costs nothing unless it is asked for."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import shardtool
from shardtool.documents.staged_shards import StagedShard
from tests.reader.test_annotations import flip, planned, reader_of, scores
from tests.support.annotations import add_annotation
from tests.support.data import FORMATS, files_in, flat, id_of, make_source, write_table

SIZES = (20, 3, 14)


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def resharded(folder, format="tar", sizes=SIZES, **options):
    source = make_source(folder / "raw", sizes, format)
    return Path(shardtool.reshard(source, folder / "even", world_size=1, jobs=1, **{"shards": 3, **options}).dataset)


def places(format, sizes=SIZES):
    """By the sample's number."""
    return [(f"part-{part}.{format}", row) for part, size in enumerate(sizes) for row in range(size)]


def places_of(samples, number=id_of):
    return [(each["__file__"], each["__row__"]) for each in sorted(samples, key=number)]


@pytest.mark.parametrize("cache", [None, 10**6])
@pytest.mark.parametrize("format", FORMATS)
def test_resharded_and_raw_samples_name_their_file_and_row(tmp_path, format, cache):
    for dataset in resharded(tmp_path, format), tmp_path / "raw":
        plan = planned(tmp_path, dataset, cache=cache)
        plain, samples = (flat(reader_of(tmp_path, plan, with_origin=on)) for on in (False, True))
        assert places_of(samples) == places(format)
        assert [{name: each[name] for name in each if name not in ("__file__", "__row__")} for each in samples] == plain
        batches = list(reader_of(tmp_path, plan, with_origin=True, batch_format="numpy"))
        assert flat(each["__file__"] for each in batches) == [each["__file__"] for each in samples]
        assert np.concatenate([each["__row__"] for each in batches]).tolist() == [each["__row__"] for each in samples]


def test_a_mix_of_raw_and_resharded_data_needs_no_store_once_staged(tmp_path):
    other = make_source(tmp_path / "other", (5, 4), "jsonl", first=sum(SIZES))
    plan = planned(tmp_path, dataset := resharded(tmp_path), other)
    shardtool.stage(plan.manifest, to=tmp_path / "node")
    shutil.rmtree(dataset)
    reader = shardtool.Reader(plan.manifest, local=tmp_path / "node", batch_size=7, with_origin=True)
    assert places_of(flat(reader)) == places("tar") + places("jsonl", (5, 4))


def test_annotations_alone_still_have_origins(tmp_path):
    add_annotation(dataset := resharded(tmp_path), scores)
    samples = flat(reader_of(tmp_path, planned(tmp_path, dataset, columns="score"), with_origin=True))
    assert places_of(samples, lambda each: each["score"]) == places("tar")


def test_a_pack_lists_its_documents_with_their_kept_columns(tmp_path):
    tokens = [[n] * (1 + n % 5) for n in range(40)]
    urls = [f"url {n}" if n % 3 else None for n in range(40)]
    write_table(tmp_path / "raw" / "a.parquet", {"input_ids": pa.array(tokens, pa.list_(pa.int32())), "url": urls})
    made = shardtool.reshard(tmp_path / "raw", tmp_path / "even", world_size=1, shards=2, pack=12, keep="url", jobs=1)
    packs = flat(reader_of(tmp_path, planned(tmp_path, made.dataset), with_origin=True))
    assert sorted(flat(each["__row__"] for each in packs)) == list(range(40))
    for each in packs:
        assert set(each) - {"loss_mask"} == {"input_ids", "seq_lengths", "__file__", "__row__", "url"}
        assert each["input_ids"][: sum(each["seq_lengths"])] == flat(tokens[row] for row in each["__row__"])
        assert each["url"] == [urls[row] for row in each["__row__"]]
        assert each["__file__"] == ["a.parquet"] * len(each["__row__"])


def test_origins_that_were_never_recorded_are_refused(tmp_path):
    manifest = next(path for path in sorted(Path("tests/spec/format-3").rglob("*.json")) if path.stem == "manifest")
    with pytest.raises(shardtool.Error, match=r"recorded no origins\. Reshard its source again"):
        shardtool.Reader(manifest, local=tmp_path, batch_size=1, with_origin=True)


@pytest.mark.parametrize("cache", [None, 10**6])
def test_damaged_origins_are_mended(tmp_path, cache):
    sizes = (1000, 1000)  # Smaller offsets files are verified whole when they are opened.
    plan = planned(tmp_path, resharded(tmp_path, "jsonl", sizes, shards=1), cache=cache)
    shardtool.stage(plan.manifest, to=tmp_path / "node")
    (offsets,) = (path for path in files_in(tmp_path / "node") if path.suffix == ".idx")
    start, size = StagedShard(str(offsets.with_suffix("")), ("jsonl",), sum(sizes)).open().array("origins")
    flip(offsets, start + size // 3)
    reader = shardtool.Reader(plan.manifest, local=tmp_path / "node", batch_size=500, with_origin=True)
    assert places_of(flat(reader)) == places("jsonl", sizes)
    assert reader.stats()["repaired"] == 1


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 100), lambda path: flip(path, 30)])
def test_origins_that_are_damaged_in_the_store_are_refused_by_name(tmp_path, harm):
    dataset = resharded(tmp_path)
    harm(path := dataset / "annotations" / "origins" / "00001.annotation")
    with pytest.raises(shardtool.Error, match=str(path)):
        shardtool.stage(dataset, to=tmp_path / "node")


def test_unused_origins_take_no_file_and_no_pyarrow(tmp_path):
    program = (
        "import shardtool, sys; shardtool.stage('even', to='node');"
        "list(shardtool.Reader('even', local='node', batch_size=4)); assert 'pyarrow' not in sys.modules"
    )
    resharded(tmp_path)
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert sorted(path.suffix for path in files_in(tmp_path / "node" / "shards")) == [".idx"] * 3 + [".tar"] * 3
