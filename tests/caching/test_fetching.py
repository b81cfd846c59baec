"""What a reader with a cache fetches, and when."""

import os
import shutil
from pathlib import Path

import pytest

import shardtool
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest
from tests.support import caches
from tests.support.cluster import epoch_of
from tests.support.data import flat, ids_of, make_source, read_shard
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return caches.resharded(tmp_path_factory.mktemp("dataset"), 128, width=4000)


@pytest.fixture
def fetches(monkeypatch, tmp_path):
    return caches.counting_fetches(monkeypatch, tmp_path)


def ids_in(url):
    return {sample["id"] for sample in read_shard(url)}


@pytest.mark.slow
def test_later_epochs_fetch_what_the_plan_says(tmp_path, dataset, fetches):
    plan = caches.planned(tmp_path, dataset)
    (node,), (reader,) = plan.nodes, caches.readers(plan, tmp_path, 4)
    assert 0.5 < node.epoch_bytes / node.fetch_bytes <= 0.65
    block = plan.block_shards[0]
    with caches.Watch(tmp_path / "node-0") as watch:
        for epoch in range(3):
            assert sorted(flat(ids_of(epoch_of(reader, epoch)))) == list(range(1024))
    assert 0.8 * plan.cache_bytes < watch.peak <= plan.cache_bytes
    again = [url for url, count in fetches.items() if count > 1]
    assert len(fetches) == 128 and sum(map(os.path.getsize, again)) <= node.epoch_bytes
    assert fetches.total() <= 128 + 2 * len(again) + block  # The last is fetched for epoch 3.


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
@pytest.mark.slow
def test_the_blocks_that_the_disk_allocates_stay_within_the_cache(tmp_path, format):
    dataset = caches.resharded(tmp_path, 120, per_shard=2, format=format, width=50_000)
    plan = shardtool.plan(dataset, output=tmp_path / "plan.json", nodes=1, cache="10MB")
    assert plan.nodes[0].epoch_bytes
    shardtool.stage(plan.manifest, to=tmp_path / "node-0")
    with caches.Watch(tmp_path / "node-0", caches.allocated) as watch:
        assert sorted(flat(ids_of(caches.readers(plan, tmp_path, 4)[0]))) == list(range(240))
    assert 0.9 * plan.cache_bytes < watch.peak <= plan.cache_bytes


def test_padding_fetches_no_shard_again_however_small_some_are(tmp_path, fetches):
    source = make_source(tmp_path / "raw", [1] * 21 + [200] * 6, "jsonl", width=1000)
    options = {"output": tmp_path / "plan.json", "nodes": 1, "seed": 2}
    plan = shardtool.plan(source, cache=caches.least_cache(source, **options), **options)
    (reader,) = caches.readers(plan, tmp_path, 60, remainder="pad")
    assert {len(batch) for _ in range(4) for batch in reader} == {60}
    assert max(fetches.values()) <= 5 and fetches.total() <= 4 * 27 + 1  # The last is fetched for epoch 4.


@pytest.mark.parametrize("step", [0, 1023])
def test_the_next_block_is_fetched_ahead_also_across_an_epochs_end(tmp_path, dataset, monkeypatch, step):
    plan, fetches = caches.planned(tmp_path, dataset), caches.counting_fetches(monkeypatch, tmp_path / "own")
    (reader,), (other,) = (caches.readers(plan, tmp_path / name, 1) for name in ("own", "other"))
    assert len(reader) == 1024 and not fetches
    ahead = set(flat(ids_of(other.batch(*divmod(n, 1024)) for n in range(step, step + 41))))
    reader.batch(0, step)
    wait_until(lambda: ahead <= set(flat(map(ids_in, list(fetches)))), seconds=60)
    assert len(fetches) <= 2 * plan.block_shards[0]


@pytest.mark.parametrize(("shuffle", "steps"), [(True, 129), (True, 200), (False, 77)])
def test_a_resume_fetches_nothing_that_came_before(tmp_path, dataset, monkeypatch, shuffle, steps):
    plan = caches.planned(tmp_path, dataset)
    (reader,) = caches.readers(plan, tmp_path, 4, shuffle=shuffle)
    batches = iter(reader)
    before = set(flat(ids_of(next(batches) for _ in range(steps))))
    state, rest = reader.state_dict(), [next(batches) for _ in range(20)]
    fetches = caches.counting_fetches(monkeypatch, tmp_path / "empty")
    (resumed,) = caches.readers(plan, tmp_path / "empty", 4, shuffle=shuffle)
    resumed.load_state_dict(state)
    assert [batch for _, batch in zip(rest, resumed, strict=False)] == rest
    assert fetches and not [url for url in list(fetches) if ids_in(url) <= before]


def test_stage_fills_the_cache_and_a_whole_share_needs_no_source(tmp_path, fetches):
    dataset = caches.resharded(tmp_path, 32, format="parquet")
    for share in 0.6, 1.5:
        plan = caches.planned(tmp_path, dataset, share)
        assert shardtool.stage(plan.manifest, to=tmp_path / "node-0", dry_run=True).needed_bytes and not fetches
        staged = shardtool.stage(plan.manifest, to=tmp_path / "node-0")
        assert staged.disk_bytes >= plan.nodes[0].kept_bytes and staged.fetched_shards == len(fetches)
        assert caches.held_bytes(tmp_path / "node-0") <= plan.cache_bytes
        assert shardtool.stage(plan.manifest, to=tmp_path / "node-0").fetched_bytes == 0
        assert shardtool.verify(plan.manifest, local=tmp_path / "node-0").problems == []
        fetches.clear()
    shutil.rmtree(dataset)
    os.remove(plan.manifest)
    reader = shardtool.Reader(
        plan.manifest, local=tmp_path / "node-0", batch_size=8, node="staged", accept="local-copy"
    )
    assert plan.nodes[0].epoch_bytes == 0 and sorted(flat(ids_of([*reader, *reader]))) == sorted(2 * list(range(256)))


def test_a_smaller_cache_trims_what_a_larger_one_left(tmp_path, dataset):
    shardtool.stage(caches.planned(tmp_path, dataset, 0.9).manifest, to=tmp_path / "node-0")
    plan = caches.planned(tmp_path, dataset, 0.3)
    caches.readers(plan, tmp_path, 4)[0].batch(0, 0)
    assert caches.held_bytes(tmp_path / "node-0") <= plan.cache_bytes


def test_damaged_and_removed_files_are_fetched_again(tmp_path):
    plan = caches.planned(tmp_path, caches.resharded(tmp_path, 8), 2)
    (reader,) = caches.readers(plan, tmp_path, 4)
    expected = epoch_of(reader, 0)
    files = sorted((tmp_path / "node-0").glob("cache/*/*.jsonl"))
    os.truncate(files[0], 100)
    files[1].unlink()
    files[2].with_suffix(".idx").write_bytes(b"rubbish")
    assert epoch_of(reader, 0) == expected
    with files[3].open("r+b") as file:  # If it were cut first, the reader's look ahead might mend it at once.
        file.write(files[3].read_bytes().replace(b"sample", b"simple"))
    assert "is damaged" in shardtool.verify(plan.manifest, local=tmp_path / "node-0").problems[0].message
    assert shardtool.stage(plan.manifest, to=tmp_path / "node-0", verify=True).fetched_shards == 1
    assert epoch_of(reader, 0) == expected


def test_a_shard_that_has_changed_is_an_error_that_names_it(tmp_path):
    plan = caches.planned(tmp_path, dataset := caches.resharded(tmp_path, 16))
    shard = Path(dataset, "shards/shard-00007.jsonl")
    shard.write_bytes(shard.read_bytes().replace(b"sample", b"simple"))
    with pytest.raises(shardtool.Error, match=r"shard-00007\.jsonl has changed or been damaged"):
        list(caches.readers(plan, tmp_path, 4)[0])


def understated(plan, factor):
    manifest = codec.decode(Path(plan.manifest).read_bytes(), Manifest, "")
    for shard in manifest.datasets[0].shards:
        shard.staged_bytes = int(shard.staged_bytes * factor)
    Path(plan.manifest).write_bytes(codec.encode(manifest))
    return plan


def test_shards_that_are_larger_than_planned_stay_within_the_cache(tmp_path):
    dataset = caches.resharded(tmp_path, 24, format="parquet", width=4000)
    plan = understated(caches.planned(tmp_path, dataset, 0.3), 0.3)
    with caches.Watch(tmp_path / "node-0") as watch:
        assert sorted(flat(ids_of(caches.readers(plan, tmp_path, 4)[0]))) == list(range(192))
    assert watch.peak <= plan.cache_bytes
    understated(shardtool.plan(dataset, output=tmp_path / "whole.json", nodes=1), 0.01)
    tiny = shardtool.plan(previous=tmp_path / "whole.json", output=tmp_path / "tiny.json", cache="25kB")
    with pytest.raises(shardtool.Error, match=r"more than was planned.*larger --cache"):
        list(caches.readers(tiny, tmp_path / "tiny", 4)[0])


@pytest.mark.slow
def test_idle_readers_hold_up_nobody_and_keep_no_bytes(tmp_path):
    dataset = caches.resharded(tmp_path, 24, width=4000)
    options = {"output": tmp_path / "plan.json", "nodes": 1}
    plan = shardtool.plan(dataset, cache=caches.least_cache(dataset, **options), **options)
    expected = epoch_of(caches.readers(plan, tmp_path / "other", 2)[0], 0)
    running = [iter(caches.readers(plan, tmp_path, 2)[0]) for _ in range(4)]
    with caches.Watch(tmp_path / "node-0") as watch:
        heads = [[next(batches) for _ in range(1 + 20 * number)] for number, batches in enumerate(running)]
        assert [[*head, *batches] for head, batches in zip(heads, running, strict=True)] == [expected] * 4
    assert watch.peak <= plan.cache_bytes
