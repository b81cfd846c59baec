"""Data that was never shuffled is mixed as widely as the cache allows."""

import bisect

import pytest

import shardtool
from tests.history.simulation import SHARD_BYTES, Simulation, as_released, manifest_at, write_index
from tests.support import caches
from tests.support.command_line import invoke
from tests.support.data import flat, make_source
from tests.support.elastic import train, trained

TAR_BYTES = 614 * 10**6


def raw(folder, shards, number=0, shard_bytes=SHARD_BYTES):
    return write_index(folder, number, [10] * shards, "source", shard_bytes)


@pytest.mark.parametrize(("shards", "ranks", "block"), [(4000, 1, 400), (4000, 8, 50), (800, 8, 100), (800, 1, 800)])
def test_blocks_fill_the_cache(tmp_path, shards, ranks, block):
    dataset = raw(tmp_path, shards, shard_bytes=TAR_BYTES)
    plan = shardtool.plan(dataset, output=tmp_path / "a.json", nodes=1, ranks_per_node=ranks, cache="500GB")
    assert plan.block_shards == [block]
    assert (plan.nodes[0].epoch_bytes == 0) == (shards == 800)


def test_in_a_mix_resharded_data_keeps_its_blocks_and_the_others_share_the_room(tmp_path):
    shuffled, options = write_index(tmp_path, 0, [10] * 300), {"nodes": 1, "cache": 150 * SHARD_BYTES}
    datasets = shuffled, raw(tmp_path, 300, 1), raw(tmp_path, 6, 2), raw(tmp_path, 300, 3)
    plan = shardtool.plan(*datasets, output=tmp_path / "a.json", weights=[1, 2, 3, 4], **options)
    assert plan.block_shards == [3, 30, 6, 30]
    assert [each.name for each in plan.wide_blocks] == ["data-1", "data-2", "data-3"]


def test_the_shards_of_a_resharded_dataset_are_shuffled_under_any_name(tmp_path):
    dataset = caches.resharded(tmp_path, 40)
    plan = shardtool.plan(f"{dataset}/shards", output=tmp_path / "a.json", nodes=1, cache="300kB")
    assert plan.block_shards[0] <= 3 and not plan.wide_blocks


def test_the_advised_cache_is_accepted_and_so_is_every_larger_one(tmp_path):
    datasets = raw(tmp_path, 50), raw(tmp_path, 23, 1, 3 * SHARD_BYTES)
    options = {"output": tmp_path / "a.json", "nodes": 2, "ranks_per_node": 2, "overwrite": True}
    least = caches.least_cache(*datasets, **options)
    blocks = [shardtool.plan(*datasets, cache=least * n // 4, **options).block_shards for n in range(4, 14)]
    assert blocks == sorted(blocks) and blocks[0] < blocks[-1] == [13, 7]


def test_a_change_chooses_again_unless_the_order_can_stay(tmp_path):
    run = Simulation(tmp_path, True, raw(tmp_path, 240), nodes=2, cache=44 * SHARD_BYTES, remainder="even")
    run.train(4, steps=9)
    before = run.path.read_bytes()
    run.change()
    assert run.path.read_bytes() == before and run.manifest.cache.blocks == [20]
    larger = shardtool.plan(previous=run.path, output=tmp_path / "larger.json", cache="1GB")
    assert larger.keeps_order and larger.block_shards == [20]
    for change, blocks in (
        ({"cache": 90 * SHARD_BYTES}, 40),
        ({"nodes": 3}, 80),
        ({"nodes": 2, "ranks_per_node": 2}, 20),
    ):
        run.change(**change)
        assert run.manifest.cache.blocks == [blocks]
        run.check_outlooks(4)
        run.train(4, steps=9)
    run.train(4, 1)
    assert sorted(flat(flat(run.log.values()))) == list(range(2400))


def test_blocks_that_only_just_fit_survive_a_skip(tmp_path):
    dataset = raw(tmp_path, 24)

    def block(cache):
        return shardtool.plan(dataset, output=tmp_path / "a.json", nodes=1, cache=cache, overwrite=True).block_shards[0]

    sizes = range(12 * SHARD_BYTES, 14 * SHARD_BYTES, 100)
    run = Simulation(tmp_path, True, dataset, nodes=1, cache=sizes[bisect.bisect_left(sizes, 6, key=block)])
    run.train(4, steps=9)
    run.change(skip_steps=2)
    assert run.manifest.cache.blocks == [6] and not run.manifest.rest


def test_a_releases_manifest_keeps_its_narrow_blocks(tmp_path, monkeypatch):
    dataset, options = raw(tmp_path, 60), {"output": tmp_path / "a.json", "nodes": 2, "cache": 25 * SHARD_BYTES}
    with monkeypatch.context() as released:
        released.setattr("shardtool.planning.capacity.is_unshuffled", lambda _: False)
        before = as_released(tmp_path / shardtool.plan(dataset, **options).manifest).read_bytes()
    assert shardtool.plan(dataset, **options).block_shards == [2]
    assert options["output"].read_bytes() == before
    assert shardtool.plan(previous=options["output"], output=tmp_path / "b.json", cache="1GB").keeps_order
    assert manifest_at(tmp_path / "b.json").order == "blocks-1"


def test_batches_draw_on_all_the_shards_of_a_block_within_the_cache(tmp_path, monkeypatch):
    source = make_source(tmp_path / "raw", [20] * 48, "jsonl", 0, 1000)
    screen = invoke("plan", source, "-o", tmp_path / "shown.json", "--world-size", 2, "--cache", "750kB").stdout
    assert "raw was never shuffled, so a rank mixes 8 of its 24 shards at a time." in screen
    plan = shardtool.plan(source, output=tmp_path / "a.json", world_size=2, cache="750kB")
    fetches = caches.counting_fetches(monkeypatch, tmp_path / "node-0")
    with caches.Watch(tmp_path / "node-0") as watch:
        steps = train(caches.readers(plan, tmp_path, 8))
    assert len({sample // 20 for sample in trained(batches[:1] for batches in steps)}) == 16
    assert sorted(trained(steps)) == list(range(960)) and 0 < watch.peak <= 750_000
    assert fetches.total() <= 48 + 16  # The next pass's first blocks are fetched ahead.
