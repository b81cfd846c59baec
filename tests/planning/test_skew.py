"""Unshuffled data is planned unless its labels show that ranks or blocks would be badly skewed."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import shardtool
from tests.support.cluster import Cluster
from tests.support.data import FORMATS, flat, make_source, write_table, write_tar
from tests.support.guarantees import fresh_folder

SORTED = np.repeat(range(4), 50).reshape(4, 50)
REFUSAL = r"never shuffled, and its labels show that {}.*`shardtool reshard.*--accept skewed"


def labelled(folder, files, format="parquet", column="label"):
    """`files` has the labels of each file."""
    folder.mkdir()
    for part, labels in enumerate(files):
        path, table = (
            folder / f"part-{part}.{format}",
            {"id": [part * 10**6 + n for n in range(len(labels))], column: labels},
        )
        if format == "tar":
            text = (lambda each: json.dumps({"label": int(each)})) if column == "json" else str
            write_tar(path, [(f"{n}.{column}", text(each).encode()) for n, each in zip(*table.values(), strict=True)])
        else:
            pyarrow.csv.write_csv(pa.table(table), path) if format == "csv" else write_table(path, table)
    return folder


def plan(source, **options):
    with fresh_folder() as folder:
        return shardtool.plan(source, output=folder / "plan.json", **options)


@pytest.mark.parametrize(
    ("format", "column"), [*((each, "label") for each in (*FORMATS, "csv")), ("tar", "cls"), ("tar", "json")]
)
def test_a_class_to_each_rank_is_refused_and_mixed_files_need_no_flag(tmp_path, format, column):
    with pytest.raises(shardtool.Error, match=REFUSAL.format("each rank")):
        plan(labelled(tmp_path / "sorted", SORTED, format, column), world_size=4)
    mixed = labelled(tmp_path / "mixed", SORTED.T.reshape(4, 50), format, column)
    assert plan(mixed, world_size=4, cache="100MB").warnings == []


def test_the_advice_gives_each_rank_every_class(tmp_path):
    even = shardtool.reshard(labelled(tmp_path / "raw", SORTED), tmp_path / "even", world_size=1).dataset
    planned = shardtool.plan(even, output=tmp_path / "plan.json", world_size=4)
    for reader in Cluster(planned.manifest, tmp_path).readers(10):
        assert {sample["label"] for sample in flat(reader)} == {0, 1, 2, 3}


@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_one_sorted_file_is_seen_through_and_chance_is_not_taken_for_skew(tmp_path, classes):
    labels = np.arange(8000) * classes // 8000
    in_order = labelled(tmp_path / "sorted", [labels])
    shuffled = labelled(tmp_path / "shuffled", np.split(np.random.default_rng(0).permutation(labels), [10, 40, 3000]))
    in_turn = labelled(tmp_path / "in-turn", np.split(np.arange(8000) % classes, [1001, 4002]))
    for ranks in 2, 7, 64:
        with pytest.raises(shardtool.Error, match="--accept skewed"):
            plan(in_order, world_size=ranks)
        assert plan(shuffled, world_size=ranks).samples == plan(in_turn, world_size=ranks).samples == 8000


@pytest.mark.parametrize("share", [0.125, 0.02])
def test_a_rare_class_that_some_ranks_would_never_see(tmp_path, share):
    labels = (np.arange(8000) >= 8000 * (1 - share)).astype(int)
    in_order = labelled(tmp_path / "sorted", np.split(labels, 8))
    permuted = (np.random.default_rng(seed).permutation(labels) for seed in range(5))
    mixed = [labelled(tmp_path / f"mixed-{number}", np.split(each, 8)) for number, each in enumerate(permuted)]
    for ranks in 2, 4, 32:
        with pytest.raises(shardtool.Error, match="--accept skewed"):
            plan(in_order, world_size=ranks)
        assert [plan(each, world_size=ranks).samples for each in mixed] == [8000] * 5


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_lists_of_labels(tmp_path, format):
    with pytest.raises(shardtool.Error, match="--accept skewed"):
        plan(labelled(tmp_path / "raw", SORTED[..., None].tolist(), format, "labels"), world_size=4)


def test_what_mixes_well_enough_is_planned(tmp_path):
    one_class_each = labelled(tmp_path / "raw", [[part % 2] * 4 for part in range(120)], "jsonl")
    assert plan(one_class_each, world_size=2).samples == 480
    assert plan(labelled(tmp_path / "sorted", SORTED), world_size=1).samples == 200
    assert plan(tmp_path / "sorted", world_size=2, pin={"part-0*": 0, "part-1*": 0}).samples == 200
    assert plan(make_source(tmp_path / "unlabelled"), world_size=4).warnings == []


def test_blocks_of_one_class_are_refused_even_on_one_rank(tmp_path):
    raw = labelled(tmp_path / "raw", [[part] * 2000 for part in range(8)], "jsonl")
    with pytest.raises(shardtool.Error, match=REFUSAL.format("with this --cache")):
        plan(raw, world_size=1, cache="600kB")
    assert plan(raw, world_size=1, cache="100MB").block_shards[0] >= 8


@pytest.mark.parametrize("kind", ["files", "index", "unshuffled", "windows"])
def test_a_change_to_more_ranks_is_asked_about_once(tmp_path, kind):
    source = labelled(tmp_path / "raw", SORTED)
    if kind == "index":
        source = shardtool.inspect(source, save_index=tmp_path / "saved.json").saved_index
    if kind == "unshuffled":
        source = shardtool.reshard(source, tmp_path / "even", world_size=1, shuffle=False).dataset
    run = shardtool.plan(
        source, output=tmp_path / "run.json", nodes=1, window=5 if kind == "windows" else None
    ).manifest
    if kind != "unshuffled":
        shutil.rmtree(tmp_path / "raw")  # The manifest has all that is needed.
    with pytest.raises(shardtool.Error, match=REFUSAL.format("each rank")):
        shardtool.plan(previous=run, output=run, nodes=2)
    assert shardtool.plan(previous=run, output=run, nodes=2, accept=["skewed"]).world_size == 2
    assert shardtool.plan(previous=run, output=run, nodes=4).world_size == 4
