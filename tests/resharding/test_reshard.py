import json
import os
import random

import pytest

import shardtool
from tests.support.cases import sampled
from tests.support.data import contents, flat, ids_of, make_source, read_shards, write_table
from tests.support.workers import reshard_with_workers


def incompressible(folder, sizes, format):
    """A Parquet file of made-up text would be mostly footer."""
    if format != "parquet":
        return make_source(folder, sizes, format)
    noise = random.Random(0)
    for part, size in enumerate(sizes):
        write_table(folder / f"part-{part}.parquet", {"noise": [noise.randbytes(1000) for _ in range(size)]})
    return folder


def test_the_output_is_shards_a_manifest_and_an_index(tmp_path):
    result = shardtool.reshard(
        make_source(tmp_path / "raw", format="tar"), tmp_path / "even", nodes=2, ranks_per_node=2
    )
    assert (result.samples, result.shards, result.format) == (1003, 4, "tar")
    assert sorted(contents(tmp_path / "even")) == [
        *(f"annotations/origins/0000{n}.annotation" for n in range(4)),
        "index.json",
        "manifest.json",
        *(f"shards/shard-0000{n}.tar" for n in range(4)),
    ]
    assert sorted(os.listdir(tmp_path / "even")) == ["annotations", "index.json", "manifest.json", "shards"]


@pytest.mark.parametrize("format", ["tar", "parquet", "jsonl"])
def test_shard_size_gives_a_multiple_of_the_ranks_near_that_size(tmp_path, format):
    source = incompressible(tmp_path / "raw", [3000, 1000], format)
    size = sum(path.stat().st_size for path in source.iterdir()) // 8
    result = shardtool.reshard(source, tmp_path / "even", world_size=3, shard_size=size)
    assert result.shards == 9
    assert all(size / 2 < path.stat().st_size < 1.2 * size for path in tmp_path.glob("even/shards/*"))


@pytest.mark.parametrize(
    ("reshard", "memory"), [(shardtool.reshard, None), (shardtool.reshard, "1kB"), (reshard_with_workers, None)]
)
@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_no_shuffle_keeps_the_order_of_the_source(tmp_path, format, reshard, memory):
    source = make_source(tmp_path / "raw", format=format, width=300)
    reshard(source, tmp_path / "even", world_size=3, shards=6, shuffle=False, memory=memory)
    assert flat(ids_of(read_shards(tmp_path / "even"))) == list(range(1003))


def test_data_far_larger_than_memory_takes_several_rounds_to_the_same_bytes(tmp_path):
    source = make_source(tmp_path / "raw", [4000, 1000], width=1000)
    assert shardtool.reshard(source, tmp_path / "roomy", world_size=2).rounds == 1
    assert shardtool.reshard(source, tmp_path / "tight", world_size=2, memory="300kB").rounds >= 3
    assert contents(tmp_path / "tight") == contents(tmp_path / "roomy")


def test_another_seed_gives_another_order(tmp_path):
    source = make_source(tmp_path / "raw", [50])
    for seed in (0, 1):
        shardtool.reshard(source, tmp_path / f"{seed}", world_size=1, seed=seed)
    assert read_shards(tmp_path / "0") != read_shards(tmp_path / "1")
    assert json.loads((tmp_path / "1/manifest.json").read_text())["seed"] == 1


def test_the_manifest_is_the_one_that_plan_writes(tmp_path):
    options = {"nodes": 2, "ranks_per_node": 3, "seed": 5}
    shardtool.reshard(make_source(tmp_path / "raw"), tmp_path / "even", shards=12, **options)
    shardtool.plan(tmp_path / "even", output=tmp_path / "even/again.json", **options)
    assert (tmp_path / "even/again.json").read_bytes() == (tmp_path / "even/manifest.json").read_bytes()


def test_progress_runs_to_the_total_of_each_phase(tmp_path):
    reports = []
    shardtool.reshard(make_source(tmp_path / "raw"), tmp_path / "even", world_size=4, jobs=2, progress=reports.append)
    last = {report.phase: report for report in reports}
    assert list(last) == ["Scanning", "Reading", "Writing"]
    assert all(report.done == report.total > 0 for report in last.values())
    assert any(0 < report.done < report.total for report in reports if report.phase == "Writing")


@sampled("format", ["tar", "parquet"], one_in=2)
@pytest.mark.slow
def test_from_s3_to_s3_each_source_is_read_once_in_few_requests(tmp_path, s3, proxy, format):
    source = tmp_path / "raw"
    incompressible(source, [1200, 200, 600], format)
    bucket = s3.new_bucket()
    s3.upload(source, f"{bucket}/raw")
    shardtool.reshard(f"{bucket}/raw", f"{bucket}/even", world_size=2, jobs=2)
    read = sum(request.response_bytes for request in proxy.requests if "/raw/part-" in request.path)
    assert 1 <= read / sum(path.stat().st_size for path in source.iterdir()) < 1.1
    assert len(proxy.requests) < 100
    shardtool.reshard(source, tmp_path / "even", world_size=2)
    remote, local = s3.contents(f"{bucket}/even"), contents(tmp_path / "even")
    assert remote.keys() == local.keys()
    assert all(remote[name] == local[name] for name in local if name != "index.json")  # it has a hash of the URLs
