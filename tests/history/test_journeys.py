"""Once, Traceable and Pinned, through random changes, skips and rollbacks."""

import random

import pytest

import shardtool
from tests.history.journey import Journey
from tests.history.simulation import SHARD_BYTES, Simulation, write_index
from tests.support import caches
from tests.support.cases import sampled
from tests.support.data import flat, make_source, read_shards, write_table
from tests.support.elastic import GROUP_OF, SAMPLES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("journeys")
    make_source(folder / "files", (25, 3, 46, 19, 32, 57, 28))
    table = {"id": range(SAMPLES), "user": GROUP_OF, "client": [n % 4 for n in range(SAMPLES)]}
    ways = {"grouped": {"group_by": "user", "shards": 8}, "assigned": {"rank_by": "client"}}
    for name, options in ways.items():
        shardtool.reshard(write_table(folder / "users.parquet", table), folder / name, world_size=4, jobs=1, **options)
    keys = make_source(folder / "keys", [1500], "jsonl")
    for shards in 6, 25, 64:
        shardtool.reshard(keys, folder / f"aligned-{shards}", world_size=1, shards=shards, align_by="id", jobs=1)
    return folder


@sampled("seed", range(60), one_in=13)
def test_each_sample_comes_once_and_every_step_can_be_looked_up(tmp_path, seed):
    journey = Journey(tmp_path, seed, remainder="mask" if seed % 5 == 4 else "even", is_weighted=seed % 3 == 0)
    journey.travel(7)
    journey.check_lookups()
    journey.check_inspect(8)
    journey.check_find(journey.random.choice([3, 1000]))


@sampled("seed", range(12), one_in=12)
def test_a_group_stays_on_one_rank(data, tmp_path, seed):
    groups = [row["user"] for row in flat(read_shards(data / "grouped"))]
    journey = Journey(tmp_path, seed, data / "grouped", remainder=("even", "mask")[seed % 2])

    def check():
        manifest = journey.run.manifest
        places = [number for number, node in enumerate(manifest.nodes) for _ in range(node.ranks)]
        if len(places) == len(manifest.partitions):  # Ranks that share partitions share their groups too.
            places = range(len(places))
        for owners in journey.owners().values():
            pairs = {(groups[sample], places[rank]) for sample, rank in owners.items()}
            assert len(pairs) == len(dict(pairs))

    journey.travel(6, check)
    journey.check_inspect(4)


@sampled("seed", range(8), one_in=8)
def test_pinned_files_stay_on_their_rank(data, tmp_path, seed):
    journey = Journey(tmp_path, seed, data / "files", pin={"part-0*": 0})

    def check():
        assert {rank for each in journey.owners().values() for sample, rank in each.items() if sample < 25} <= {0}

    journey.travel(6, check)


@sampled("seed", range(8), one_in=8)
def test_assigned_samples_stay_on_their_rank(data, tmp_path, seed):
    clients = [row["client"] for row in flat(read_shards(data / "assigned"))]
    journey = Journey(tmp_path, seed, data / "assigned", ranks_per_node=[2, 2])

    def check():
        assert all(clients[sample] == rank for each in journey.owners().values() for sample, rank in each.items())

    journey.travel(6, check)


@sampled("seed", range(8), one_in=8)
def test_each_window_comes_once(data, tmp_path, seed):
    journey = Journey(tmp_path, seed, data / ("files", "grouped")[seed % 2], window=2, stride=1)
    journey.travel(6)
    journey.check_lookups()


@sampled("seed", range(10), one_in=10)
def test_aligned_parties_stay_aligned_whatever_their_shards_and_caches(data, tmp_path, seed):
    chance, parties = random.Random(seed), []

    def nodes():
        return [chance.randint(1, 2) for _ in range(chance.randint(1, 4))]

    ranks, remainder = nodes(), ("even", "mask")[seed % 2]
    for shards, cache in (6, None), (25, "400kB"), (64, "200kB"):
        (folder := tmp_path / str(shards)).mkdir()
        options = {"remainder": remainder, "ranks_per_node": ranks, "cache": cache}
        parties.append(Simulation(folder, seed % 5 < 4, data / f"aligned-{shards}", **options))
    for _ in range(5):
        part, lost = chance.choice([0.1, 0.3, 1]), chance.choice([None, 0])
        change = {"ranks_per_node": nodes(), "lost": lost, "skip_steps": chance.choice([None, None, 2])}
        for party in parties:
            party.train(5, part)
            party.change(**change)
        assert len({party.manifest.key_digest() for party in parties}) == 1
        assert parties[0].log == parties[1].log == parties[2].log


@sampled("seed", range(10), one_in=10)
def test_the_cache_that_is_advised_for_a_changed_mix_is_accepted(tmp_path, seed):
    chance = random.Random(seed)
    datasets = [
        write_index(tmp_path, n, [rows] * shards) for n, (rows, shards) in enumerate([(9, 48), (1, 5), (4, 12)])
    ]
    run = Simulation(
        tmp_path, True, *datasets, nodes=4, weights=[3, 1, 2] if seed % 2 else None, cache=40 * SHARD_BYTES
    )
    for _ in range(5):
        run.train(2, chance.random() / 2)
        change = {"nodes": chance.choice([2, 3, 5, 7, 8]), "lost": 0}
        advised = caches.least_cache(previous=run.path, output=run.path, resume=run.state, **change)
        run.change(cache=advised, **change)
        assert run.manifest.cache.bytes == advised
        run.check_outlooks(2)


def test_a_changed_mix_whose_cache_is_too_small_for_more_ranks_is_told_the_least(tmp_path):
    """Its blocks are the smallest already, although the small shards alone would allow larger ones."""
    datasets = write_index(tmp_path, 0, [9] * 60), write_index(tmp_path, 1, [4] * 600, shard_bytes=1000)
    cache = caches.least_cache(*datasets, output=tmp_path / "unused.json", nodes=3)
    run = Simulation(tmp_path, True, *datasets, nodes=3, cache=cache)
    run.train(2, 0.1)
    run.change(nodes=2, cache=caches.least_cache(previous=run.path, output=run.path, resume=run.state, nodes=2))
    run.train(2, 0.1)
    assert run.manifest.cache.blocks == [1, 1]
    change = {"nodes": 3, "ranks_per_node": 2}
    least = caches.least_cache(previous=run.path, output=run.path, resume=run.state, **change)
    with pytest.raises(shardtool.Error, match=f"Pass --cache {least / 1000:g}kB or more"):
        run.change(**change)
    run.change(cache=least, **change)


class TestSkipping:
    @pytest.fixture
    def run(self, tmp_path):
        run = Simulation(tmp_path, True, write_index(tmp_path, 0, [20] * 12), nodes=3, remainder="even")
        run.train(4, steps=5)
        return run

    def test_after_a_lost_node_it_counts_the_steps_that_followed_the_state(self, run):
        state, planned = run.state, run.run(4)
        skipped = [planned.draws(place, planned.find(0, 5), 3).ids.tolist() for place in planned.places()]
        run.change(nodes=5, lost=1)
        for count in 9, 3:
            run.change(state=state, skip_steps=count)
        run.train(4, 1)
        assert sorted(flat(flat(run.log.values())) + flat(skipped)) == list(range(240))
        assert sorted(run.log) == [(0, step) for step in range(5 + 8)]

    def test_steps_that_are_passed_over_at_an_epochs_end_cannot_be_inspected(self, run):
        run.change(skip_steps=17)
        with pytest.raises(shardtool.Error, match="no step 5 of epoch 0, since --skip-steps has passed over it"):
            shardtool.inspect(run.path, epoch=0, step=5, batch_size=4)
        run.train(4, 1)
        assert [name for name in sorted(run.log) if name[0]] == [(1, step) for step in range(18)]

    def test_it_names_an_earlier_plan_that_is_gone(self, run):
        state = run.state
        run.change(nodes=2)
        next(run.path.parent.glob("manifest.*.json")).unlink()
        with pytest.raises(shardtool.Error, match=r"belongs to .*manifest\.\w+\.json, an earlier plan .* is gone"):
            run.change(state=state, skip_steps=1)


class TestLookingUp:
    @pytest.fixture
    def run(self, tmp_path):
        return Simulation(tmp_path, True, write_index(tmp_path, 0, [20] * 12), nodes=4, remainder="even")

    def test_an_epoch_that_other_nodes_read_is_not_shown_at_todays_pace(self, run):
        run.train(5, 1)
        run.train(5, 0)
        run.change(nodes=2)
        with pytest.raises(shardtool.Error, match="step 1 of epoch 0 belongs to an earlier plan"):
            run.run(5).find(0, 1)

    def test_steps_that_are_taken_again_after_a_rollback_belong_to_the_present_plan(self, run):
        run.train(5, steps=2)
        state, log = run.state, dict(run.log)
        run.train(5, steps=4)
        run.change(nodes=2)
        run.log = log
        run.change(state=state)
        run.train(5, steps=1)
        listed = shardtool.inspect(run.path, epoch=0, step=2, batch_size=5).step_samples
        assert [20 * int(each.shard[7:-4]) + each.row for each in listed] == flat(run.log[0, 2])

    def test_later_epochs_can_have_any_batch_size_after_a_skip_that_is_bound_to_its_own(self, run):
        run.change(nodes=2)
        run.train(3, steps=1)
        run.change(skip_steps=2)
        assert run.cursor.state.is_bound(4)
        assert len(shardtool.inspect(run.path, epoch=1, step=0, batch_size=8).step_samples) == 16
