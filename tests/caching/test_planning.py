import re

import pytest

import shardtool
from tests.support import caches
from tests.support.cases import sampled
from tests.support.command_line import invoke
from tests.support.data import files_in
from tests.support.elastic import saved, train, trained


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return caches.resharded(tmp_path_factory.mktemp("dataset"), 8, per_shard=100, world_size=4)


def test_a_block_is_a_tenth_of_a_ranks_part_of_the_cache(tmp_path, dataset):
    origins = sum(path.stat().st_size for path in files_in(f"{dataset}/annotations"))
    shard = (shardtool.plan(dataset, output=tmp_path / "a.json", nodes=1).nodes[0].disk_bytes - origins) // 8
    plan = shardtool.plan(dataset, output=tmp_path / "b.json", world_size=2, cache=70 * shard)
    assert plan.block_shards == [3]
    assert shardtool.plan(dataset, output=tmp_path / "c.json", nodes=1, cache="1PB").block_shards[0] * shard <= 2**30


def test_too_small_a_cache_is_refused_with_two_ways_out(tmp_path, dataset):
    options = {"output": tmp_path / "a.json", "world_size": 2}
    with pytest.raises(shardtool.Error) as refusal:
        shardtool.plan(dataset, cache="300kB", **options)
    size, shard_size = re.search(
        r"--cache (\S+) or more, or reshard with --shard-size (\S+)\.$", str(refusal.value)
    ).groups()
    assert not (tmp_path / "a.json").exists()
    assert shardtool.plan(dataset, cache=size, **options).block_shards == [1]
    smaller = shardtool.reshard(dataset, tmp_path / "smaller", world_size=2, shard_size=shard_size).dataset
    assert shardtool.plan(smaller, cache="300kB", overwrite=True, **options).cache_bytes == 300_000


def test_the_advised_cache_has_room_for_the_margins_of_its_files(tmp_path, dataset, monkeypatch):
    options = {"output": tmp_path / "a.json", "world_size": 2}
    without_margins = caches.least_cache(dataset, **options)
    monkeypatch.setattr("shardtool.partitioning.residency._LEAST_CACHE_WITH_MARGINS", without_margins)
    advised = caches.least_cache(dataset, **options)
    assert advised > without_margins and shardtool.plan(dataset, cache=advised, **options).block_shards == [1]


@sampled("weights", [None, [1, 2]], one_in=2, ids=str)
def test_the_advised_cache_is_accepted_and_kept_to_after_each_change(tmp_path, monkeypatch, weights):
    datasets = caches.resharded(tmp_path, 30, per_shard=6), caches.resharded(tmp_path, 12, per_shard=5, first=180)
    options = {"output": tmp_path / "0.json", "nodes": 3, "weights": weights}
    state, read = None, []
    for number, nodes in enumerate([2, 4, 3, None], 1):
        size = caches.least_cache(*datasets, **options)
        with pytest.raises(shardtool.Error, match="Pass --cache"):
            shardtool.plan(*datasets, cache=int(0.98 * size), **options)
        plan = shardtool.plan(*datasets, cache=size, **options)
        readers = caches.readers(plan, tmp_path / str(number), 4)
        for reader in readers if state else ():
            reader.load_state_dict(state)
        fetches = caches.counting_fetches(monkeypatch, tmp_path / str(number) / "node-0")
        with caches.Watch(tmp_path / str(number) / "node-0") as watch:
            read += trained(train(readers, 3 if nodes else None))
        assert 0 < watch.peak <= size
        # Only the next pass's first shard of each dataset may be fetched again.
        assert weights or fetches.total() <= len(fetches) + 2 * plan.partitions // len(plan.nodes)
        datasets, state = (), saved(readers)
        options = {"previous": plan.manifest, "output": tmp_path / f"{number}.json", "nodes": nodes, "resume": state}
    assert len(read) == 240 and (weights or sorted(read) == list(range(240)))


def test_disk_offers_a_cache_and_bounds_it(tmp_path, dataset):
    options = {"output": tmp_path / "a.json", "nodes": 1, "disk": "400kB"}
    with pytest.raises(shardtool.Error, match="pass --cache with that size"):
        shardtool.plan(dataset, **options)
    assert shardtool.plan(dataset, cache="400kB", **options).warnings == []
    with pytest.raises(shardtool.Error, match=r"--cache is 500\.0 kB, but --disk is only 400\.0 kB"):
        shardtool.plan(dataset, cache="500kB", **options)


def test_windows_that_span_shards_are_refused(tmp_path):
    dataset = caches.resharded(tmp_path, 4, shuffle=False)
    with pytest.raises(shardtool.Error, match="span its shards, so --cache would fetch each shard twice"):
        shardtool.plan(dataset, output=tmp_path / "a.json", nodes=1, window=3, cache="1GB")


def test_another_size_keeps_the_order_where_its_blocks_fit(tmp_path):
    old = caches.planned(tmp_path, caches.resharded(tmp_path, 128))
    state = caches.readers(old, tmp_path, 4)[0].state_dict()
    larger = shardtool.plan(previous=old.manifest, output=tmp_path / "a.json", cache=2 * old.cache_bytes)
    assert (larger.kept_partitions, larger.block_shards) == (True, old.block_shards)
    caches.readers(larger, tmp_path, 4)[0].load_state_dict(state)
    smaller = shardtool.plan(previous=old.manifest, output=tmp_path / "b.json", cache=old.cache_bytes // 6)
    with pytest.raises(shardtool.Error, match=r"--resume state\.json"):
        caches.readers(smaller, tmp_path, 4)[0].load_state_dict(state)


def test_the_command_shows_what_each_node_fetches_and_keeps(tmp_path, dataset, monkeypatch):
    monkeypatch.chdir(tmp_path)
    screen = invoke("plan", dataset, "-o", "a.json", "--nodes", 2, "--cache", "350kB").stdout
    assert re.search(r"share +before step 0 +kept +each later epoch\n +0 +1 +400 +4 +4\d\d\.\d kB +10\d\.\d kB", screen)
    assert "Next, in Python: shardtool.Reader('a.json', local='DIR'" in screen
