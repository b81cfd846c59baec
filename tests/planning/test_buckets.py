"""plan --length and --bucket-by, and the Reader's batch_budget"""

import itertools
import re
import shlex
from collections import Counter

import numpy as np
import pytest

import shardtool
from shardtool.order import buckets
from tests.support import caches
from tests.support.buckets import check_batches, padded, utterances
from tests.support.cluster import epoch_of
from tests.support.command_line import invoke
from tests.support.data import flat, ids_of, write_table
from tests.support.selections import readers_of

SAMPLES = 2001


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return utterances(tmp_path_factory.mktemp("speech"), SAMPLES)


def plan(folder, *datasets, **options):
    return shardtool.plan(
        *datasets, output=folder / "run.json", **{"nodes": 2, "ranks_per_node": 2, **options}
    ).manifest


def read(path, folder, epoch=0, batch_size=None, **options):
    return [epoch_of(reader, epoch) for reader in readers_of(path, folder, batch_size=batch_size, **options)]


def everything(ranks):
    return sorted(flat(ids_of(flat(ranks))))


def test_a_budget_is_filled_with_little_padding_and_no_straggler(tmp_path):
    path = plan(tmp_path, utterances(tmp_path, 40_000), length="duration", nodes=8, ranks_per_node=1)
    ranks = read(path, tmp_path, batch_budget=200)
    check_batches(ranks, budget=200)
    assert everything(ranks) == list(range(40_000))
    real = sum(sample["duration"] for sample in flat(flat(ranks)))
    costs = np.array([list(map(padded, own)) for own in ranks])
    assert 1 - real / costs.sum() <= 0.08 and real / (200 * costs.size) >= 0.75
    assert costs.max(axis=0).sum() <= 1.15 * costs.mean(axis=0).sum()


@pytest.mark.parametrize("pools", [1, 4])
def test_ranks_take_similar_lengths_in_a_shuffled_order_and_new_batches(data, tmp_path, monkeypatch, pools):
    monkeypatch.setattr(buckets, "LARGEST_BATCH", 504 // pools)
    path = plan(tmp_path, data, length="duration")
    first, second = (read(path, tmp_path, epoch, batch_size=8) for epoch in (0, 1))
    check_batches(first, batch_size=8)
    assert everything(first) == everything(second) == list(range(SAMPLES))
    assert min(map(len, flat(first))) >= 4 and len(first[0]) < SAMPLES / 4 / 8 + pools
    longest = np.array([[padded(batch) / len(batch) for batch in own] for own in first])
    assert np.corrcoef(longest).min() > 0.9 and abs(np.corrcoef(longest[0], range(len(longest[0])))[0, 1]) < 0.4
    assert sum(sample["duration"] for sample in flat(flat(first))) > 0.8 * sum(map(padded, flat(first)))
    old, new = ({frozenset(batch) for batch in ids_of(flat(ranks))} for ranks in (first, second))
    assert len(old & new) < len(old) / 20


@pytest.mark.parametrize("options", [{"batch_size": 16}, {"batch_budget": 90}, {"batch_budget": 90, "batch_size": 5}])
def test_each_batch_has_one_value_and_rare_ones_come_once(data, tmp_path, options):
    ranks = read(plan(tmp_path, data, length="duration", bucket_by="lang"), tmp_path, **options)
    check_batches(ranks, options.get("batch_budget"), options.get("batch_size"), has_one_language=True)
    assert everything(ranks) == list(range(SAMPLES))


def test_one_dataset_in_each_batch_follows_the_weights(data, tmp_path):
    path = plan(tmp_path, data, utterances(tmp_path, 399, first=5000), bucket_by="__dataset__", weights=[1, 1])
    for epoch in range(3):
        ranks = read(path, tmp_path, epoch, batch_size=16)
        check_batches(ranks, batch_size=16)
        assert all(len({sample["__dataset__"] for sample in batch}) == 1 for batch in flat(ranks))
        assert Counter(sample["__dataset__"] for sample in flat(flat(ranks))) == {0: 1200, 1: 1200}


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_budget_holds_whatever_a_weighted_epoch_draws_from_sorted_data(data, tmp_path, shuffle):
    write_table(tmp_path / "sorted/a.parquet", {"id": range(5000, 9000), "duration": np.linspace(1, 30, 4000)})
    path = plan(tmp_path, data, tmp_path / "sorted", length="duration", weights=[9, 1], repeat="0.9")
    for epoch in range(0, 9, 2):
        ranks = read(path, tmp_path, epoch, batch_budget=120, shuffle=shuffle)
        check_batches(ranks, budget=120)
        assert len(everything(ranks)) == 5401


def test_values_that_cannot_each_have_a_step_are_named(data, tmp_path):
    with pytest.raises(
        shardtool.Error, match=r"one rank 501 values.*only 500 samples.*rarest values are 0 \(1\), 1 \(1\)"
    ):
        plan(tmp_path, data, bucket_by="id")


def test_a_sample_that_cannot_fit_is_refused_with_the_command_that_leaves_it_out(data, tmp_path):
    path = plan(tmp_path, data, length="duration", where="id % 2 = 0")
    with pytest.raises(shardtool.Error, match="length 30, which cannot fit batch_budget=25") as refusal:
        read(path, tmp_path, batch_budget=25)
    invoke(*shlex.split(re.search("shardtool (plan .*)", str(refusal.value))[1]))
    ranks = read(path, tmp_path, batch_budget=25)
    check_batches(ranks, budget=25)
    assert 900 < len(everything(ranks)) < 1000 and all(n % 2 == 0 for n in everything(ranks))


def test_that_command_also_works_on_a_float32_that_is_just_too_long(tmp_path):
    write_table(tmp_path / "raw/a.parquet", {"id": range(9), "duration": np.float32([20.1, *[3] * 8])})
    path = plan(tmp_path, tmp_path / "raw", length="duration")
    with pytest.raises(shardtool.Error, match=r"length 20\.1000004.*--resume STATE") as refusal:
        read(path, tmp_path, batch_budget=20.1)
    invoke(*shlex.split(re.search("shardtool (plan .*)", str(refusal.value))[1]))
    assert everything(read(path, tmp_path, batch_budget=20.1)) == list(range(1, 9))


@pytest.mark.parametrize("change", [{"exclude": "duration > 40 and id % 5 = 0"}, {"weights": [1, 0]}], ids=str)
def test_a_sample_that_is_never_delivered_need_not_fit(data, tmp_path, change):
    write_table(tmp_path / "long/a.parquet", {"id": range(5000, 5020), "duration": [3600.0, 2, 2, 2, 2] * 4})
    path = plan(tmp_path, data, tmp_path / "long", length="duration", weights=[99, 1])
    with pytest.raises(shardtool.Error, match="length 3600"):
        read(path, tmp_path, batch_budget=60)
    shardtool.plan(previous=path, output=path, **change)
    check_batches(read(path, tmp_path, batch_budget=60), budget=60)
    with pytest.raises(shardtool.Error, match="length 30"):
        read(path, tmp_path, batch_budget=29)


def test_rows_that_are_padded_already_are_not_taken_for_their_tokens(tmp_path):
    for name, real in ("plain", 8), ("padded", 3):
        mask = [[1] * real + [0] * (8 - real)] * 12
        write_table(tmp_path / name / "a.parquet", {"input_ids": [[5] * 8] * 12, "attention_mask": mask})
    assert plan(tmp_path, tmp_path / "plain", length="__tokens__")
    with pytest.raises(shardtool.Error, match=r"rows hold filler.*len\(input_ids\).*--accept ambiguous"):
        plan(tmp_path, tmp_path / "padded", length="__tokens__", overwrite=True)
    assert plan(tmp_path, tmp_path / "padded", length="__tokens__", overwrite=True, accept="ambiguous")


def test_a_length_that_is_missing_is_refused_with_a_way_out(data, tmp_path):
    with pytest.raises(shardtool.Error, match="--length is null for a sample of shards/") as refusal:
        plan(tmp_path, data, length="nullif(id, 7)")
    where = shlex.split(str(refusal.value).partition("--where ")[2])[0]
    assert (
        len(everything(read(plan(tmp_path, data, length="nullif(id, 7)", where=where), tmp_path, batch_size=9))) == 2000
    )


def test_the_budget_is_kept_to_the_last_digit():
    for edge, budget in itertools.combinations_with_replacement(np.arange(1, 80) / 10, 2):
        (count,) = buckets.capacities([edge], 1000, budget)
        assert count * edge <= budget < (count + 1) * edge + 1e-9


@pytest.mark.parametrize(
    ("planned", "options", "message"),
    [
        ({"bucket_by": "lang"}, {"batch_budget": 90}, "needs the samples' lengths.*--length"),
        ({}, {"batch_budget": 90}, "needs the samples' lengths"),
        ({"length": "duration"}, {"batch_budget": -1}, "batch_budget must be a positive number"),
        ({"length": "duration"}, {}, "batch_size must be a whole number"),
        ({"length": "duration"}, {"batch_size": 4, "remainder": "drop"}, "leave no sample over"),
        ({"length": "duration"}, {"batch_size": 4, "world_size": 8}, "buckets tie the steps.*--ranks-per-node 4"),
        ({"length": "duration"}, {"batch_size": 1}, 'more batches than another has samples.*"mask"'),
    ],
)
def test_settings_that_cannot_work_are_refused(data, tmp_path, planned, options, message):
    with pytest.raises(shardtool.Error, match=message):
        len(
            shardtool.Reader(plan(tmp_path, data, **planned), local=tmp_path, **{"rank": 0, "world_size": 4, **options})
        )


@pytest.mark.parametrize("batch_size", [1, 16])
def test_masked_batches_are_full_and_keep_one_value(data, tmp_path, batch_size):
    path = plan(tmp_path, data, bucket_by="lang", exclude="id % 5 = 0")
    transform = {"transform": lambda sample: sample if sample["id"] % 7 else None}
    ranks = read(path, tmp_path, batch_size=batch_size, remainder="mask", **transform)
    check_batches(ranks, has_one_language=True)
    assert set(map(len, flat(ranks))) == {batch_size}
    real = [sample["id"] for sample in flat(flat(ranks)) if not sample["__padding__"]]
    assert sorted(real) == [n for n in range(SAMPLES) if n % 5 and n % 7]


@pytest.mark.frameworks
def test_any_step_is_resumed_at_any_worker_count(data, tmp_path):
    path = plan(tmp_path, data, length="duration", bucket_by="lang")
    reader, *_ = readers_of(path, tmp_path, batch_size=None, batch_budget=300)
    states, batches = zip(*((reader.state_dict(), batch) for _ in range(2) for batch in reader), strict=True)
    assert len(batches) == 2 * len(reader)
    for step in 0, 5, len(reader) - 2, len(reader) - 1:
        fresh = readers_of(path, tmp_path, states[step], batch_size=None, batch_budget=300)[0]
        loader = shardtool.Loader(fresh, num_workers=2 * (step == 5), collate_fn=list)
        assert tuple(itertools.islice(itertools.chain(loader, loader), 9)) == batches[step + 1 : step + 10]
    with pytest.raises(shardtool.Error, match=r"another batch_size, batch_budget.*plan --from"):
        readers_of(path, tmp_path, states[5], batch_size=None, batch_budget=200)
    other = readers_of(path, tmp_path, states[len(reader) - 1], batch_size=None, batch_budget=200)[0]
    assert next(iter(other)) == other.batch(1, 0)


@pytest.mark.parametrize("weights", [None, [1, 2]])
@pytest.mark.slow
def test_the_smallest_cache_fetches_each_shard_once_a_pass(tmp_path, weights):
    datasets = utterances(tmp_path / "a", 900, shards=23), utterances(tmp_path / "b", 600, shards=11, first=5000)
    options = {"nodes": 1, "ranks_per_node": 1, "weights": weights, "output": tmp_path / "run.json"}
    options |= {"length": "duration", "bucket_by": "lang"}
    planned = shardtool.plan(*datasets, cache=caches.least_cache(*datasets, **options), **options)
    (reader,) = readers_of(planned.manifest, tmp_path, batch_size=None, batch_budget=100)
    check_batches([list(reader)], budget=100, has_one_language=True)
    assert reader.stats()["samples"] == 1500
    assert reader.stats()["fetched_bytes"] <= planned.nodes[0].fetch_bytes * (1.3 if weights else 1.2)


def test_pools_are_joined_where_one_rank_alone_would_run_out_of_steps(tmp_path):
    for number, first in enumerate(range(0, 600, 20)):
        write_table(tmp_path / f"raw/large-{number}.parquet", {"id": range(first, first + 20)})
    write_table(tmp_path / "raw/small.parquet", {"id": range(600, 608)})
    options = {"output": tmp_path / "run.json", "nodes": 2, "pin": {"large*": 0, "small*": 1}, "length": "id"}
    planned = shardtool.plan(tmp_path / "raw", cache=caches.least_cache(tmp_path / "raw", **options), **options)
    assert readers_of(planned.manifest, tmp_path)[0].manifest.buckets.epoch.pools > 8
    ranks = read(planned.manifest, tmp_path, batch_size=200)
    assert list(map(len, ranks)) == [8, 8] and everything(ranks) == list(range(608))


@pytest.mark.slow
def test_aligned_parties_agree_whatever_their_shards_and_caches_or_their_digests_differ(tmp_path):
    def party(name, shards=4, has_cache=False, **options):
        datasets = [utterances(tmp_path / f"{name}-{n}", 900, shards, first=n, align_by="id") for n in (0, 5000)]
        options |= {"output": tmp_path / name / "run.json", "nodes": 2, "accept": "unaligned"}
        cache = caches.least_cache(*datasets, **options) if has_cache else None
        planned = shardtool.plan(*datasets, cache=cache, **options)
        return planned.key_digest, [ids_of(own) for own in read(planned.manifest, tmp_path / name, 1, batch_budget=90)]

    mixed = {"weights": [2, 1], "length": "round(duration)"}
    assert party("a", **mixed) == party("b", 14, has_cache=True, **mixed)
    # These lengths have the same grades.
    digests, batches = zip(
        party("c", length="round(duration)"), party("d", length="round(duration) + 0.001"), strict=True
    )
    assert batches[0] != batches[1] and digests[0] != digests[1]


def test_the_values_are_counted_again_after_a_selection(data, tmp_path):
    path = plan(tmp_path, data, bucket_by="lang")
    (first, samples), *_ = readers_of(path, tmp_path)[0].manifest.buckets.values
    shardtool.plan(previous=path, output=path, where=f"lang is distinct from {first} or id % 2 = 0")
    assert dict(readers_of(path, tmp_path)[0].manifest.buckets.values)[first] < samples
