"""The real reader against one that was written from the docs."""

import functools
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import shardtool
from shardtool.core.hashing import derive_key
from shardtool.core.permutation import Permutation
from tests.spec import independent_reader as spec
from tests.support import caches
from tests.support.cases import sampled
from tests.support.cluster import Cluster, epoch_of
from tests.support.data import flat, id_of, ids_of, make_source, read_shard, read_shards, write_table

TOPOLOGY = {"ranks_per_node": "2,4", "seed": -3}


def grouped(folder):
    write_table(folder / "users/a.parquet", {"id": range(400), "user": [int(n**0.5) for n in range(400)]})
    return shardtool.reshard(folder / "users", folder / "grouped", world_size=3, group_by="user").dataset


def in_order(folder):
    return shardtool.reshard(make_source(folder / "raw"), folder / "kept", world_size=5, shuffle=False).dataset


def three(folder):
    return [make_source(folder / f"{n}", [size], "jsonl", first=1000 * n) for n, size in enumerate([90, 20, 45])]


PLANS = {
    "long partitions": lambda folder: (make_source(folder / "raw", [6000, 147]), {}),
    "short partitions": lambda folder: (make_source(folder / "raw", format="tar"), {}),
    "several datasets": lambda folder: (three(folder), {}),
    "weights": lambda folder: (three(folder), {"weights": [0.2, 0.45, 0.35]}),
    "pins": lambda folder: (make_source(folder / "raw"), {"pin": {"part-0*": 4}}),
    "windows in files": lambda folder: (make_source(folder / "raw"), {"window": 6, "stride": 4}),
    "windows across shards": lambda folder: (in_order(folder), {"window": 9, "stride": 5}),
    "windows in groups": lambda folder: (grouped(folder), {"window": 4, "stride": 3}),
}


def by_the_docs(manifest, *arguments, **options):
    shard = functools.cache(read_shard)
    batches = spec.batches(manifest, *arguments, **options)
    return [[([id_of(shard(file)[row]) for file, row in rows], pads) for rows, pads in batch] for batch in batches]


def as_read(batches):
    def ids(sample):
        return sample["id"] if isinstance(sample["id"], list) else [id_of(sample)]

    return [[(ids(sample), sample.get("__padding__", False)) for sample in batch] for batch in batches]


def in_shards(folder):
    return [caches.resharded(folder, shards, 5, width=0, first=first) for first, shards in ((0, 50), (1000, 19))]


WITH_CACHE = {
    "blocks": lambda folder: (in_shards(folder)[0], {"cache": "90kB"}),
    "blocks of several datasets": lambda folder: (in_shards(folder), {"cache": "120kB"}),
    "blocks with weights": lambda folder: (in_shards(folder), {"cache": "120kB", "weights": [1, 2]}),
    "long blocks": lambda folder: (make_source(folder / "raw", [700] * 20), {"cache": "2MB"}),
    "blocks of windows": lambda folder: (grouped(folder), {"cache": "1MB", "window": 4, "stride": 3}),
}


@pytest.mark.parametrize("name", PLANS | WITH_CACHE)
def test_both_readers_agree(tmp_path, name, thorough):
    datasets, options = (PLANS | WITH_CACHE)[name](tmp_path)
    planned = shardtool.plan(datasets, output=tmp_path / "plan.json", **TOPOLOGY, **options)
    manifest = planned.manifest
    assert name not in WITH_CACHE or min(planned.block_shards) > 1
    cluster = Cluster(manifest, tmp_path)
    ways = [("mask", 4), ("drop", 4), ("keep", 4), *[("mask", 6)] * (name != "pins")]
    for remainder, ranks in ways[1:] if thorough else ways[:1]:
        reader = cluster.readers(5, [ranks // 2, ranks], remainder=remainder)[ranks // 2 + 2]
        expected = by_the_docs(manifest, 2, 1, 2, ranks, 5, remainder)
        assert expected
        assert as_read(epoch_of(reader, 2)) == expected


@pytest.mark.parametrize("cache", [None, "50kB"])
def test_both_readers_finish_a_carried_over_epoch_alike(tmp_path, cache):
    dataset = shardtool.reshard(make_source(tmp_path / "raw"), tmp_path / "even", nodes=3, shards=30).dataset
    old = shardtool.plan(dataset, output=tmp_path / "old.json", nodes=3, cache=cache).manifest
    reader = Cluster(old, tmp_path / "old").readers(8)[0]
    reader.set_epoch(1)
    next(batch for step, batch in enumerate(reader) if step == 9)
    state = reader.state_dict()
    reader.load_state_dict(state)
    assert [[([id_of(s)], False) for s in batch] for batch in reader][:-1] == by_the_docs(
        old, 1, 0, 0, 1, 8, consumed=state["consumed"]
    )[:-1]
    new = shardtool.plan(previous=old, output=tmp_path / "new.json", nodes=2, lost=[1], resume=state).manifest
    for node, reader in enumerate(Cluster(new, tmp_path / "new").readers(8, remainder="mask")):
        reader.load_state_dict(state)
        assert as_read(reader) == by_the_docs(new, 1, node, 0, 1, 8, carried=True)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    return [caches.resharded(folder, shards, 5, width=0, first=1000 * n) for n, shards in enumerate([30, 7, 11])]


@pytest.mark.parametrize("weights", [None, [3, 2]], ids=["plain", "weighted"])
@sampled("cache", ["150kB", None], one_in=2)
def test_both_readers_agree_through_changes_of_every_kind(tmp_path, datasets, weights, cache):
    manifest, state = (
        shardtool.plan(datasets[:2], output=tmp_path / "0.json", nodes=3, weights=weights, cache=cache).manifest,
        None,
    )
    changes = [
        {"nodes": 2, "lost": 1},
        {"add": datasets[2], "weights": weights and [0, 2, 1]},
        {"nodes": 3},
        {"nodes": 2, "cache": "120kB", "weights": weights and [1, 2, 1]},
    ]
    for number, change in enumerate(changes, 1):
        reader = Cluster(manifest, tmp_path).readers(2)[0]
        reader.load_state_dict(state) if state else reader.set_epoch(1)
        list(itertools.islice(reader, 6))
        state = reader.state_dict()
        manifest = shardtool.plan(
            previous=manifest, output=tmp_path / f"{number}.json", resume=state, **change
        ).manifest
        for node, reader in enumerate(Cluster(manifest, tmp_path).readers(7, remainder="mask")):
            reader.load_state_dict(state)
            assert as_read(reader) == by_the_docs(manifest, 1, node, 0, 1, 7, carried=True)
            assert as_read(epoch_of(reader, 3)) == by_the_docs(manifest, 3, node, 0, 1, 7)


def test_both_readers_finish_an_epoch_that_release_1_carried_over_alike(tmp_path):
    frozen = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "frozen")
    stopped, carried = (each["state"] for each in json.loads((frozen / "expected.json").read_text())["resumes"])
    again = shardtool.plan(previous=frozen / "carried.json", output=frozen / "again.json", nodes=2, resume=carried)
    for manifest, state in (frozen / "carried.json", stopped), (again.manifest, carried):
        for node, reader in enumerate(Cluster(manifest, tmp_path).readers(3, remainder="mask")):
            reader.load_state_dict(state)
            assert as_read(reader) == by_the_docs(manifest, 1, node, 0, 1, 3, carried=True)


def test_reshard_writes_the_documented_order(tmp_path):
    source = make_source(tmp_path / "raw", [30, 0, 50])
    shardtool.reshard(source, tmp_path / "plain", world_size=4, seed=9)
    assert flat(ids_of(read_shards(tmp_path / "plain"))) == [
        30 * (n > 0) + row for n, row in spec.reshard_order([30, 0, 50], 9)
    ]
    runs = [
        start // 20 for ((_, start, _),) in json.loads((tmp_path / "plain/manifest.json").read_text())["partitions"]
    ]
    assert runs == spec.permuted(range(4), spec.key(9, "runs", 0))
    shardtool.reshard(source, tmp_path / "aligned", world_size=4, seed=9, align_by="id")
    assert flat(ids_of(read_shards(tmp_path / "aligned"))) == sorted(
        range(80), key=lambda n: spec.keyed_place(str(n), 9)
    )


def test_golden_values():
    """If these change, every stored manifest changes its order."""
    key = derive_key(7, "epoch", 2, 0)
    assert key == 0x509501B81E03E5CA
    assert Permutation(10, key)(np.arange(10)).tolist() == [3, 4, 5, 7, 2, 9, 6, 0, 1, 8]
    assert Permutation(1024, key)(np.arange(4)).tolist() == [997, 187, 806, 352]
    assert Permutation(1_025, key)(np.arange(4)).tolist() == [648, 1015, 771, 848]
    assert Permutation(65_537, key)(np.arange(4)).tolist() == [56585, 10338, 25816, 52313]
    assert Permutation(1_000_000_000, key)(np.arange(4)).tolist() == [506622416, 4187330, 611678062, 825541733]
    assert Permutation(1_099_511_627_777, key)(np.arange(4)).tolist() == [
        317522643693,
        437594531447,
        232442701081,
        504464732958,
    ]
    assert spec.reshard_order([3, 3], 0) == [(1, 1), (1, 0), (0, 1), (0, 0), (1, 2), (0, 2)]
