"""A run with buckets through changes of nodes, batches, selections and caches."""

import itertools
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import shardtool
from shardtool.inspection.stretches import Timeline
from shardtool.order import buckets
from shardtool.schedule.run import Step
from shardtool.storage import Storage
from tests.support.buckets import check_batches, utterances
from tests.support.cases import sampled
from tests.support.data import flat, ids_of, write_table
from tests.support.selections import readers_of

IDS = [*range(900), *range(5000, 5400)]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buckets")
    return utterances(folder / "a", 900, shards=18), utterances(folder / "b", 400, shards=5, first=5000)


@sampled("seed", range(30), one_in=15)
def test_each_sample_comes_once_through_any_changes(datasets, tmp_path, monkeypatch, seed):
    chance, path = random.Random(seed), tmp_path / "run.json"
    monkeypatch.setattr(buckets, "LARGEST_BATCH", chance.choice([100, 2**16]))
    weights, shuffle = [9, 4] if seed % 3 == 0 else None, seed % 7 != 3

    def choices():
        return {
            "ranks_per_node": [chance.randint(1, 2) for _ in range(chance.randint(1, 3))],
            "cache": chance.choice([None, None, "300kB"]),
        }

    def train(state, steps):
        pace = chance.choice([{"batch_size": 6}, {"batch_size": None, "batch_budget": chance.randint(60, 90)}])
        readers = readers_of(path, tmp_path, state, shuffle=shuffle, **pace)
        ranks = [list(itertools.islice(reader, steps)) for reader in readers]
        check_batches(ranks, pace.get("batch_budget"), pace["batch_size"], has_one_language=bool(bucket_by))
        assert all(reader.state_dict() == readers[0].state_dict() for reader in readers)
        return ranks, readers[0].state_dict()

    bucket_by = chance.choice(["", "lang"])
    shardtool.plan(*datasets, output=path, length="duration", bucket_by=bucket_by, weights=weights, **choices())
    read, state, wanted = Counter(), None, Counter(IDS)
    for _ in range(3):
        ranks, state = train(state, chance.randint(1, 7))
        read += Counter(flat(ids_of(flat(ranks))))
        change = choices() if chance.random() < 0.8 else {}
        if chance.random() < 0.3:
            change["bucket_by"] = bucket_by = chance.choice(["", "lang"])
        if chance.random() < 0.3 and not weights:
            modulus = chance.randint(3, 9)
            change["where"], wanted = f"id % {modulus} > 0", Counter(n for n in IDS if n % modulus)
        planned = shardtool.plan(previous=path, output=path, resume=state, **change)
        assert sum(each.read for each in planned.datasets) == read.total()
        written = path.read_bytes()
        shardtool.plan(previous=path, output=path, resume=state, **change)
        assert path.read_bytes() == written
    ranks, state = train(state, None)
    rest, following = (Counter(flat(ids_of(flat(each)))) for each in (ranks, train(state, None)[0]))
    if weights:  # These make an epoch one pass over each, give or take a sample on each rank.
        assert rest.total() == len(IDS) - read.total() and len(wanted - read - rest) <= len(IDS) // 25
        assert not wanted - read - rest - following and max(read.values()) == 1
    else:
        assert rest == wanted - read and following == wanted


@sampled(("left", "change"), list(itertools.product([1, 0, 2], [{"nodes": 3}, {}, {"length": ""}])), one_in=9)
def test_a_change_at_the_end_of_an_epoch_loses_and_repeats_nothing(datasets, tmp_path, left, change):
    path = shardtool.plan(datasets[0], output=tmp_path / "run.json", nodes=2, length="duration").manifest
    readers = readers_of(path, tmp_path, batch_size=None, batch_budget=400)
    read = [list(itertools.islice(reader, len(reader) - left)) for reader in readers]
    state = readers[0].state_dict()
    shardtool.plan(previous=path, output=path, resume=state, **change)
    ranks = list(map(list, readers_of(path, tmp_path, state, batch_size=20)))
    check_batches(ranks, batch_size=20)
    assert sorted(flat(ids_of(flat(ranks + read * bool(left))))) == list(range(900))


@pytest.mark.parametrize("release", ["format-2", "format-3"])
def test_a_run_of_an_earlier_release_gains_buckets_within_an_epoch(tmp_path, release):
    old = shutil.copytree(Path(__file__).parents[1] / "spec" / release / "jsonl", tmp_path / "old") / "manifest.json"
    readers = readers_of(old, tmp_path, batch_size=3)
    read = [list(itertools.islice(reader, 2)) for reader in readers]
    state = readers[0].state_dict()
    path = shardtool.plan(previous=old, output=tmp_path / "new.json", resume=state, length="1 + id % 7").manifest
    ranks = list(map(list, readers_of(path, tmp_path, state, batch_size=None, batch_budget=14)))
    assert len(ranks[0]) == len(ranks[1]) and sorted(flat(ids_of(flat(read + ranks)))) == list(range(300, 323))


def steps_of_each_rank(path, epochs):
    """They are worked out without reading, since the runs have to be long."""
    manifest = shardtool.Reader(path, local=Path(path).parent, batch_size=1).manifest
    run = Timeline.of(manifest, path, Storage(None), None, 200).planned_run(manifest)
    count = run.steps_left(Step(0, 0))
    return run, {len(run.draws(place, Step(epoch, 0), count).bounds) for epoch in epochs for place in run.places()}


@pytest.mark.slow
def test_no_rank_runs_out_of_steps_on_the_sorted_lanes_that_a_change_has_left_it(tmp_path):
    for number, durations in enumerate(np.linspace(1, 30, 160_000).reshape(16, -1)):
        ids = range(10_000 * number, 10_000 * (number + 1))
        write_table(tmp_path / f"s/p{number:02}.parquet", {"id": ids, "duration": durations})
    write_table(tmp_path / "t/a.parquet", {"id": range(160_000, 320_000), "duration": np.ones(160_000)})
    options = {"output": tmp_path / "run.json", "accept": "skewed"}
    path = shardtool.plan(
        tmp_path / "s", tmp_path / "t", weights=[1, 9], length="duration", nodes=8, **options
    ).manifest
    run, _ = steps_of_each_rank(path, [])
    shardtool.plan(previous=path, resume=run.state_at(run.after(Step(0, 0), 20)).to_dict(), nodes=7, **options)
    assert len(steps_of_each_rank(path, [4])[1]) == 1


@pytest.mark.slow
def test_no_rank_runs_out_of_steps_when_a_cache_brings_all_the_repeats_of_a_long_sample(tmp_path):
    datasets = [utterances(tmp_path / str(first), 40_000, shards=32, first=first) for first in (0, 50_000)]
    sql = {"repeat": "if(id < 3, 9000, 1)", "length": "if(id < 3, 30, least(duration, 5))"}
    path = shardtool.plan(
        *datasets, output=tmp_path / "run.json", nodes=2, weights=[1, 5], cache="600kB", **sql
    ).manifest
    assert len(steps_of_each_rank(path, [1, 2])[1]) == 1
