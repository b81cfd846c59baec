"""The design's guarantees under a cache, on readers that fetch as they go."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.manifest import Cache, Manifest, Node
from shardtool.legacy.orders.passes import PassFactory
from shardtool.partitioning.dealing import deal
from shardtool.schedule.orders import order_of
from tests.support import caches
from tests.support.cases import examples, sampled
from tests.support.cluster import Cluster, epoch_of, real
from tests.support.data import flat, id_of, ids_of, make_source, write_table
from tests.support.elastic import trained
from tests.support.guarantees import check_even_sizes, formats, fresh_folder, node_lists, seeds

ORDERS = ["lanes-1", "blocks-1"]


@st.composite
def manifests(draw, order):
    """In memory, of one to three datasets whose shards differ in size."""
    ranks, seed = draw(st.integers(1, 3)), draw(seeds)
    sizes = draw(st.lists(st.lists(st.integers(3, 40), min_size=1, max_size=25), min_size=1, max_size=3))
    datasets = [
        Dataset(
            root=".",
            format="tar",
            arrangement="source",
            shards=[Shard(path="a", bytes=1, rows=n, hash="", staged_bytes=1) for n in rows],
        )
        for rows in sizes
    ]
    each = st.lists(st.integers(1, 5), min_size=len(sizes), max_size=len(sizes))
    return Manifest(
        order=order,
        seed=seed,
        cache=Cache(bytes=1, blocks=draw(each)),
        weights=draw(st.none() | each),
        nodes=[Node(ranks=ranks, partitions=list(range(ranks)))],
        partitions=deal(datasets, ranks, seed),
        datasets=datasets,
    )


def first_ids(manifest):
    return np.cumsum([0, *(shard.rows for dataset in manifest.datasets for shard in dataset.shards)])


@pytest.mark.parametrize("name", ORDERS)
@examples(60)
@given(st.data(), st.booleans(), st.integers(0, 10**6))
def test_each_pass_holds_each_sample_once_and_leaves_each_shard_once(name, data, shuffle, epoch):
    manifest = data.draw(manifests(name))
    order, starts = order_of(manifest, shuffle), np.cumsum([0, *(each.rows for each in manifest.datasets)])
    size, epochs = int(order.lengths[0]), range(4) if manifest.weights else [epoch]
    ids = np.concatenate([order.ids(0, each, np.arange(size)) for each in epochs])
    for dataset, block in enumerate(manifest.cache.blocks):
        own = sorted(
            starts[d] + n for d, start, stop in manifest.partitions[0] if d == dataset for n in range(start, stop)
        )
        drawn = ids[(starts[dataset] <= ids) & (ids < starts[dataset + 1])]
        for first in range(0, len(drawn) - len(own) + 1, len(own)):
            one_pass = drawn[first : first + len(own)]
            assert sorted(one_pass) == own
            shards = np.searchsorted(first_ids(manifest), one_pass, side="right").tolist()
            assert max(len(set(shards[: n + 1]) & set(shards[n:])) for n in range(len(own))) <= block


@given(manifests("blocks-1"), st.booleans(), st.integers(0, 10**6))
def test_a_pass_of_the_earlier_order_tells_the_turn_of_each_sample(manifest, shuffle, epoch):
    passes = PassFactory(manifest)
    one_pass = passes.of(passes.ordinary(0, 0, epoch, shuffle))
    turns = np.arange(one_pass.samples)
    assert one_pass.turns(one_pass.ids(turns)).tolist() == turns.tolist()


@pytest.mark.parametrize("name", ORDERS)
@examples(60)
@given(st.booleans(), st.integers(0, 50), st.data())
def test_the_outlook_names_all_that_is_needed_until_it_changes(name, shuffle, epoch, data):
    manifest = data.draw(manifests(name))
    order = order_of(manifest, shuffle)
    size = int(order.lengths[0])
    position = data.draw(st.integers(0, size + 3))
    now, following, until = order.outlook(0, epoch, position)

    def shards(epoch, start, stop):
        return set(np.searchsorted(first_ids(manifest), order.ids(0, epoch, np.arange(start, stop)), side="right") - 1)

    assert until > position
    # Padding is the start of the next epoch, which is fetched ahead.
    assert shards(epoch, position, min(until, size)) <= set(now)
    may_follow = name == "lanes-1" or manifest.weights
    assert shards(epoch, position, min(until, size + 20)) <= {*now, *(following if may_follow else ())}
    assert shards(*((epoch, until, until + 1) if until < size else (epoch + 1, 0, 1))) <= {*now, *following}
    assert len(now) <= sum(manifest.cache.blocks) >= len(following)


@sampled("remainder", ["even", "mask"], one_in=2)
@examples(10)
@given(formats, node_lists, st.integers(1, 40), seeds, st.sampled_from([1, 1.5, 100]), st.booleans())
def test_readers_keep_every_guarantee_in_any_cache(remainder, format, nodes, batch_size, seed, room, is_resharded):
    batch_size += remainder == "even"  # Batches of one sample cannot be made smaller.
    with fresh_folder() as folder:
        dataset = make_source(folder / "raw", [5 + n % 4 for n in range(24)], format, width=600)
        if is_resharded:
            dataset = shardtool.reshard(
                dataset, folder / "even", ranks_per_node=nodes, shards=sum(nodes) * 5, jobs=1
            ).dataset
        options = {"output": folder / "plan.json", "ranks_per_node": nodes, "seed": seed}
        size = int(room * caches.least_cache(dataset, **options))
        plan = shardtool.plan(dataset, cache=size, **options)
        with caches.Watch(folder / "node-0") as watch:
            readers = caches.readers(plan, folder, batch_size, remainder=remainder)
            first, second = (list(zip(*zip(*readers, strict=True), strict=True)) for _ in range(2))
        assert 0 < watch.peak <= size
        assert trained(first) == list(range(plan.samples))
        check_even_sizes(first + second, batch_size)
        assert remainder == "even" or {len(batch) for batch in flat(first + second)} == {batch_size}
        for one, two in zip(first, second, strict=True):
            assert trained([one]) == trained([two])

        steps = len(first[0]) // 2
        saver = caches.readers(plan, folder, batch_size, remainder=remainder)[0]
        list(zip(range(steps), saver, strict=False))
        resumed = caches.readers(plan, folder / "empty", batch_size, remainder=remainder)[-1]
        resumed.load_state_dict(json.loads(json.dumps(saver.state_dict())))
        assert [*resumed, *resumed] == [*first[-1][steps:], *second[-1]]
        del readers, saver, resumed
        caches.settle()  # The folder is about to go.


def test_columns_are_the_same_however_small_the_cache(tmp_path):
    for part in range(12):
        numbers = range(5 * part, 5 * part + 5)
        columns = {
            "id": list(numbers),
            "score": pa.array([None if part % 3 == 0 else n / 2 for n in numbers], pa.float32()),
            "tokens": [[n] * (2 + part % 2) for n in numbers],
            "text": ["x" * 900] * 5,
            "unused": ["y" * 900] * 5,
        }
        write_table(tmp_path / f"raw/{part}.parquet", columns)
    options = {"output": tmp_path / "plan.json", "nodes": 1, "columns": "id,score,tokens,text"}
    plan = shardtool.plan(tmp_path / "raw", cache=caches.least_cache(tmp_path / "raw", **options), **options)
    (samples,), (batches,) = (caches.readers(plan, tmp_path, 20, batch_format=each) for each in ("samples", "numpy"))
    for rows, columns in zip(samples, batches, strict=True):
        assert columns["score"].dtype == np.float32 and "unused" not in columns
        assert [{name: np.ma.asarray(each[n]).tolist() for name, each in columns.items()} for n in range(20)] == rows


@sampled("remainder", ["even", "mask"], one_in=2)
def test_a_transform_that_skips_samples_needs_no_other_shards(tmp_path, monkeypatch, remainder):
    plan = caches.planned(tmp_path, caches.resharded(tmp_path, 64), share=0.4)
    fetches = caches.counting_fetches(monkeypatch, tmp_path)
    (reader,) = caches.readers(
        plan, tmp_path, 4, remainder=remainder, transform=lambda each: each if each["id"] % 3 else None
    )
    read, kept = trained([reader]), [n for n in range(512) if n % 3]
    stand_ins = reader.stats()["padding"] if remainder == "even" else 0  # which nothing marks
    assert (sorted(set(read)), len(read)) == (kept, len(kept) + stand_ins)
    assert fetches.total() <= 64 + plan.block_shards[0]


def test_other_ranks_on_the_same_partitions_get_the_same_global_batches(tmp_path):
    plan = caches.planned(tmp_path, caches.resharded(tmp_path, 64), nodes=2, ranks_per_node=2)
    fewer = shardtool.plan(previous=plan.manifest, output=tmp_path / "fewer.json", nodes=1, ranks_per_node=2)
    assert fewer.kept_partitions and fewer.cache_bytes == plan.cache_bytes
    before, after = caches.readers(plan, tmp_path, 3), caches.readers(fewer, tmp_path / "new", 6)
    for one, other in zip(zip(*before, strict=True), zip(*after, strict=True), strict=True):
        assert Counter(map(id_of, flat(one))) == Counter(map(id_of, flat(other)))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return caches.resharded(tmp_path_factory.mktemp("dataset"), 48)


@pytest.mark.parametrize(("was_cached", "nodes"), [(True, 3), (False, 2), (False, 3)])
def test_an_epoch_carries_over_to_other_nodes_or_into_a_cache(tmp_path, dataset, was_cached, nodes):
    old = caches.planned(tmp_path, dataset, nodes=2)
    size = old.cache_bytes
    if not was_cached:
        old = shardtool.plan(dataset, output=tmp_path / "whole.json", nodes=2)
    running = caches.readers(old, tmp_path, 4) if was_cached else Cluster(old.manifest, tmp_path).readers(4)
    read = [
        id_of(sample) for reader in running for _, batch in zip(range(30), reader, strict=False) for sample in batch
    ]
    state = running[0].state_dict()
    new = shardtool.plan(previous=old.manifest, output=tmp_path / "new.json", nodes=nodes, cache=size, resume=state)
    for reader in caches.readers(new, tmp_path / "new", 4):
        reader.load_state_dict(state)
        read += flat(ids_of(reader))
    assert sorted(read) == list(range(384))


def test_groups_stay_whole_and_windows_within_them(tmp_path):
    write_table(
        tmp_path / "raw/a.parquet", {"id": range(600), "user": [n // 6 for n in range(600)], "text": ["x" * 300] * 600}
    )
    dataset = shardtool.reshard(
        tmp_path / "raw", tmp_path / "even", nodes=2, shards=20, group_by="user", order_by="id"
    ).dataset
    options = {"output": tmp_path / "plan.json", "nodes": 2, "window": 4, "stride": 2}
    plan = shardtool.plan(dataset, cache=caches.least_cache(dataset, **options), **options)
    for epoch in range(2):
        windows = flat(real(epoch_of(reader, epoch)) for reader in caches.readers(plan, tmp_path, 7, remainder="mask"))
        assert sorted(each["id"] for each in windows) == [list(range(n, n + 4)) for n in range(600) if n % 6 in (0, 2)]


def test_a_weighted_mix_fetches_a_shard_at_most_once_in_each_pass(tmp_path, monkeypatch):
    large, small = caches.resharded(tmp_path, 60), caches.resharded(tmp_path, 15, first=1000)
    plan = shardtool.plan(large, small, weights=[2, 3], output=tmp_path / "plan.json", nodes=1, cache="150kB")
    fetches = caches.counting_fetches(monkeypatch, tmp_path)
    (reader,) = caches.readers(plan, tmp_path, 4)
    counts = Counter(flat(ids_of([*reader, *reader])))  # which are one pass over the large, and six over the small
    assert {(number >= 1000, count) for number, count in counts.items()} == {(False, 1), (True, 6)}
    assert (
        max(count for url, count in fetches.items() if url.startswith(large)) <= 2
    )  # with the next pass's first block
    assert max(count for url, count in fetches.items() if url.startswith(small)) <= 7


@sampled(("shards", "format"), [(30, "jsonl"), (6, "jsonl"), (30, "parquet"), (100, "jsonl")], one_in=4)
def test_aligned_parties_stay_in_line_whatever_their_shards(tmp_path, monkeypatch, shards, format):
    def party(name, shards, format):
        source = make_source(tmp_path / f"raw-{name}", [601], format, width=1000)
        return shardtool.reshard(source, tmp_path / name, nodes=2, shards=shards, align_by="id", jobs=1)

    staged, own = (
        Cluster(party("other", 4, "arrow").manifest, tmp_path / "staged").readers(8),
        party("own", shards, format),
    )
    options = {"output": tmp_path / "plan.json", "nodes": 2}
    plan = shardtool.plan(own.dataset, cache=caches.least_cache(own.dataset, **options), **options)
    assert bool(plan.nodes[0].epoch_bytes) == (shards > 6)
    fetches, readers = caches.counting_fetches(monkeypatch, tmp_path / "node-0"), caches.readers(plan, tmp_path, 8)
    assert readers[0].key_digest == staged[0].key_digest
    with caches.Watch(tmp_path / "node-0") as watch:
        for _ in range(3):
            assert list(map(ids_of, readers)) == list(map(ids_of, staged))
    assert 0 < watch.peak <= plan.cache_bytes
    # The first lane of a fourth pass is fetched ahead. It has 18 samples, which lie in at most four shards.
    assert max(fetches.values()) <= 4 and sum(count == 4 for count in fetches.values()) <= 4
