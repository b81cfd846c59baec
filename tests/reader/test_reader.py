import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import shardtool
from tests.support.cases import sampled
from tests.support.cluster import Cluster, read_back, real
from tests.support.data import FORMATS, flat, id_of, ids_of, make_source, text_of, write_table


@pytest.fixture
def five_values(tmp_path):
    write_table(tmp_path / "raw/five.parquet", {"id": [1, 2, 3, 4, 5]})
    return Cluster(shardtool.reshard(tmp_path / "raw", tmp_path / "even", world_size=2).manifest, tmp_path)


def test_five_values_on_two_ranks_come_once_each_in_two_steps(five_values):
    ranks = [ids_of(reader) for reader in five_values.readers(2)]
    assert sorted(list(map(len, batches)) for batches in ranks) == [[1, 1], [1, 2]]
    assert sorted(flat(flat(ranks))) == [1, 2, 3, 4, 5]


def test_five_values_on_two_ranks_pad_to_two_steps_each(five_values):
    ranks = [ids_of(reader) for reader in five_values.readers(2, remainder="pad")]
    assert [list(map(len, batches)) for batches in ranks] == [[2, 2], [2, 2]]
    assert set(flat(flat(ranks))) == {1, 2, 3, 4, 5}


def test_five_values_on_two_ranks_drop_to_one_step_each(five_values):
    ranks = [ids_of(reader) for reader in five_values.readers(2, remainder="drop")]
    assert [list(map(len, batches)) for batches in ranks] == [[2], [2]]
    assert len(set(flat(flat(ranks)))) == 4


def test_five_values_come_once_each_when_masked(five_values):
    ranks = [list(reader) for reader in five_values.readers(2, remainder="mask")]
    assert list(map(len, ranks)) == [2, 2]
    assert sorted(map(id_of, real(flat(ranks)))) == [1, 2, 3, 4, 5]


def test_keep_lets_ranks_differ(five_values):
    readers = five_values.readers(2, remainder="keep")
    assert sorted(list(map(len, reader)) for reader in readers) == [[2], [2, 1]]
    assert sorted(map(len, readers)) == [1, 2]


def test_any_batch_can_be_asked_for_directly(five_values):
    reader = five_values.readers(2)[1]
    epochs = [list(reader) for _ in range(3)]
    assert [[reader.batch(epoch, step) for step in (0, 1)] for epoch in range(3)] == epochs
    with pytest.raises(shardtool.Error, match="no step 2: epoch 0 has 2 steps"):
        reader.batch(0, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"batch_size": 2, "remainder": "wrap"}, "even, pad, mask, drop, keep, not 'wrap'"),
        ({"batch_size": 2, "batch_format": "pandas"}, "samples, numpy, not 'pandas'"),
        ({"batch_size": 2, "lists": "torch"}, "python, numpy, not 'torch'"),
    ],
)
def test_wrong_arguments_are_refused_at_once(five_values, options, message):
    with pytest.raises(shardtool.Error, match=message):
        shardtool.Reader(five_values.manifest, local=five_values.folders[0], **options)


@pytest.mark.parametrize("format", FORMATS)
def test_a_staged_node_needs_neither_the_dataset_nor_torch(tmp_path, format):
    make_source(tmp_path / "raw", [30, 9], format)
    Cluster(shardtool.reshard(tmp_path / "raw", tmp_path / "even", world_size=1).manifest, tmp_path)
    shutil.rmtree(tmp_path / "raw")
    shutil.rmtree(tmp_path / "even")
    program = """
import sys, shardtool
assert not {"numpy", "pyarrow", "fsspec", "torch", "webdataset"} & set(sys.modules)
reader = shardtool.Reader("even/manifest.json", local="node-0", batch_size=3, accept=["local-copy"])
print(sorted(int(sample["id"]) for batch in reader for sample in batch))
assert not {"fsspec", "torch", "webdataset", "pandas", "shardtool.formats", "shardtool.storage"} & set(sys.modules)
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)) == list(range(39))


@pytest.mark.parametrize(
    ("format", "needless"),
    [("tar", {"reader.columns", "reader.layouts.tables"}), ("parquet", {"reader.layouts.dicts"})],
)
def test_the_reader_loads_few_lines_and_none_for_commands_or_other_formats(tmp_path, format, needless):
    make_source(tmp_path / "raw", [9], format)
    Cluster(shardtool.reshard(tmp_path / "raw", tmp_path / "even", world_size=1).manifest, tmp_path)
    program = """
import json, pathlib, sys
def lines():
    own = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "shardtool"}
    return {name: pathlib.Path(module.__file__).read_text().count("\\n") for name, module in own.items()}
from shardtool import Reader
imported = lines()
next(iter(Reader("even", local="node-0", batch_size=3)))
print(json.dumps([imported, lines()]))
"""
    imported, reading = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path))
    assert imported["shardtool.reader.reader"] < sum(imported.values()) <= 3400
    assert "shardtool.reader.shelf" in reading
    assert not {f"shardtool.{name}" for name in {"core.flags", "documents.index", *needless}} & set(reading)


@pytest.mark.parametrize("format", FORMATS)
def test_samples_larger_than_the_read_ahead_keep_their_bytes_and_order(tmp_path, format):
    make_source(tmp_path / "raw", [150, 50], format, width=60_000)
    manifest = shardtool.reshard(tmp_path / "raw", tmp_path / "even", world_size=1, shards=3).manifest
    (reader,) = Cluster(manifest, tmp_path).readers(8)
    batches = list(reader)
    assert batches == [reader.batch(0, step) for step in range(25)]
    texts = {id_of(sample): sample["txt"] if format != "tar" else sample["txt"].decode() for sample in flat(batches)}
    assert texts == {number: text_of(number, 60_000) for number in range(200)}


def test_numeric_lists_come_as_writable_arrays_and_nothing_else_changes(tmp_path):
    table = {
        "tokens": pa.array([[1, 2, 3], [], None, [4, None]], pa.list_(pa.int32())),
        "vector": pa.array([[0.5, 1.5]] * 4, pa.list_(pa.float32(), 2)),
        "grid": [[[1, 2], [3, 4]], [[1], [2, 3]], [[5]], [[6]]],
        "words": [["a"], ["b"], [], ["c"]],
        "id": [0, 1, 2, 3],
    }
    write_table(tmp_path / "raw/a.parquet", table)
    manifest = shardtool.plan(tmp_path / "raw", output=tmp_path / "plan.json", world_size=1).manifest
    first, empty, null, holed = read_back(manifest, tmp_path, lists="numpy")
    assert (first["tokens"].dtype, first["tokens"].tolist(), empty["tokens"].shape) == (np.int32, [1, 2, 3], (0,))
    assert (null["tokens"], holed["tokens"]) == (None, [4, None])
    assert (first["vector"].dtype, first["vector"].tolist()) == (np.float32, [0.5, 1.5])
    assert (first["grid"].tolist(), empty["grid"]) == ([[1, 2], [3, 4]], [[1], [2, 3]])
    assert (first["words"], type(first["id"])) == (["a"], int)
    first["vector"] += 1
    assert empty["vector"].tolist() == [0.5, 1.5]


def test_jsonl_gives_arrays_only_where_no_value_changes(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": [1, 2], "b": [1, 2.5], "c": [true], "d": [9007199254740993, 0.5]}\n')
    manifest = shardtool.plan(tmp_path / "a.jsonl", output=tmp_path / "plan.json", world_size=1).manifest
    (sample,) = read_back(manifest, tmp_path, lists="numpy")
    assert (sample["a"].dtype, sample["b"].tolist()) == (np.int64, [1.0, 2.5])
    assert (sample["c"], sample["d"]) == ([True], [9007199254740993, 0.5])


@sampled("shards", [500, 10_000], one_in=2)
def test_many_shards_need_few_files_maps_and_little_memory(tmp_path, shards):
    (tmp_path / "raw").mkdir()
    for shard in range(shards):
        (tmp_path / f"raw/{shard}.jsonl").write_text(f'{{"id": {2 * shard}}}\n{{"id": {2 * shard + 1}}}\n')
    program = f"""
import os, resource, psutil, shardtool
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
os.fsync = lambda descriptor: None  # 40,000 of them would take most of the suite's time
shardtool.plan("raw", output="plan.json", world_size=1)
shardtool.stage("plan.json", to="local", jobs=2)
process, ids, maps = psutil.Process(), [], 0
before = process.memory_info().rss
for step, batch in enumerate(shardtool.Reader("plan.json", local="local", batch_size=100)):
    ids += [sample["id"] for sample in batch]
    if (step + 1) % {shards // 250} == 0:
        maps = max(maps, open("/proc/self/maps").read().count("/local/shards/"))
        assert process.memory_info().rss - before < 150e6
assert sorted(ids) == list(range({2 * shards}))
assert 0 < maps < 12_000, maps
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
