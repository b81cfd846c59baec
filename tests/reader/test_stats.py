"""`stats()`."""

import time

import pytest

import shardtool
from tests.support import caches
from tests.support.cluster import Cluster
from tests.support.data import flat, make_source

WAYS = ["reader", *(pytest.param(workers, marks=pytest.mark.frameworks) for workers in (0, 2))]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stats")
    return Cluster(
        shardtool.plan(make_source(folder / "raw", [30]), output=folder / "m.json", nodes=1).manifest, folder
    )


def through(way, reader):
    return reader if way == "reader" else shardtool.Loader(reader, num_workers=way, collate_fn=list)


def counts(source):
    return [source.stats()[name] for name in ("samples", "padding", "skipped", "fetched_bytes")]


@pytest.mark.parametrize("batch_format", ["samples", "numpy"])
@pytest.mark.parametrize(("further", "tokens"), [({}, 15), ({"attention_mask": [1, 1, 0]}, 10)])
def test_a_datasets_counts_leave_all_padding_out(tmp_path, batch_format, further, tokens):
    rows = [{"input_ids": [n, 1, 0], **further} for n in range(5)]
    cluster = Cluster(shardtool.reshard(rows, tmp_path / "web", world_size=1).manifest, tmp_path)
    list(reader := cluster.readers(4, remainder="pad", batch_format=batch_format)[0])
    assert [reader.stats()[name] for name in ("samples", "samples/web", "tokens/web")] == [8, 5, tokens]


def two_in_three(sample):
    return sample if sample["id"] % 3 else None


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("remainder", "expected"), [("mask", [32, 12, 10, 0]), ("keep", [20, 0, 10, 0])])
def test_the_counts_are_those_of_the_batches_in_all_iterations(cluster, way, remainder, expected):
    source = through(way, cluster.readers(4, remainder=remainder, transform=two_in_three)[0])
    assert set(source.stats().values()) == {0}
    samples = flat(source)
    assert counts(source) == expected
    assert expected[:2] == [len(samples), sum(each.get("__padding__", False) for each in samples)]
    list(source)
    assert counts(source) == [2 * each for each in expected]


@pytest.mark.parametrize("way", WAYS)
def test_batches_that_were_only_prepared_do_not_count(cluster, way):
    (reader,) = cluster.readers(4, batch_format="numpy")
    reader.batch(0, 3)
    next(iter(source := through(way, reader)))
    assert counts(source) == counts(reader) == [4, 0, 0, 0]


def test_waiting_is_the_time_in_the_reader_and_not_in_the_loop(cluster, monkeypatch):
    now = [0.0]

    def taking_a_second(sample):
        now[0] += 1
        return sample

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    (reader,) = cluster.readers(10, transform=taking_a_second)
    for _ in reader:
        now[0] += 30
    now[0] += 1000
    assert (reader.stats()["waited_seconds"], reader.stats()["seconds"]) == (30, 120)
    assert (reader.statistics.recent_waiting(), reader.statistics.recent_waiting()) == (0.25, 0)


@pytest.mark.parametrize("way", WAYS)
def test_the_bytes_that_a_cache_fetches_are_counted_once(tmp_path, way):
    plan = caches.planned(tmp_path, caches.resharded(tmp_path, 4, per_shard=64), share=100)
    source = through(way, caches.readers(plan, tmp_path, 8)[0])
    for _ in range(2):
        list(source)
        assert source.stats()["fetched_bytes"] == plan.nodes[0].fetch_bytes
