"""Whatever the selections that a pass goes through, what it has read stays read."""

import random
from collections import Counter

import pytest

import shardtool
from tests.history.simulation import as_released
from tests.support.cases import sampled
from tests.support.data import flat
from tests.support.selections import ids_read, scored

IDS = [*range(600), *range(5000, 5300)]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("selections")
    return scored(folder / "a", 600, shards=12), scored(folder / "b", 300, first=5000, shards=5)


def selection(chance):
    """The arguments, and the count that they give each sample."""
    low, high, times = chance.randint(0, 40), chance.randint(60, 99), chance.randint(1, 3)
    counts = Counter({n: 1 + n % times for n in IDS if low <= n % 100 <= high})
    return {"where": f"id % 100 between {low} and {high}", "repeat": f"1 + id % {times}"}, counts


def topology(chance):
    return {"ranks_per_node": [chance.randint(1, 2) for _ in range(chance.randint(1, 3))]}


@sampled("seed", range(24), one_in=8)
def test_each_change_gives_just_what_the_pass_still_owes(datasets, tmp_path, seed):
    chance, path = random.Random(seed), tmp_path / "run.json"
    options, wanted = selection(chance) if seed % 4 else ({}, Counter(IDS))
    shardtool.plan(*datasets, output=path, cache="2MB" if seed % 3 == 1 else None, **options, **topology(chance))
    if seed % 8 == 0:
        as_released(path)
    reading = {"shuffle": seed % 5 > 0, "batch_size": 4}
    read, state, checkpoints = Counter(), None, []
    for _ in range(4):
        batches, state = ids_read(path, tmp_path, state, steps=chance.randint(1, 5), **reading)
        assert Counter(flat(flat(batches))) <= wanted - read
        read += Counter(flat(flat(batches)))
        checkpoints.append((state, read.copy()))
        if chance.random() < 0.2:
            del checkpoints[chance.randint(1, len(checkpoints)) :]
            state, read = checkpoints[-1][0], checkpoints[-1][1].copy()
        options, wanted = selection(chance) if chance.random() < 0.7 else ({}, wanted)
        change = {"previous": path, "output": path, "resume": state, **options, **topology(chance)}
        shardtool.plan(**change)
        written = path.read_bytes()
        shardtool.plan(**change)
        assert path.read_bytes() == written
    batches, state = ids_read(path, tmp_path, state, **reading)
    assert len(set(map(len, batches))) == 1 and Counter(flat(flat(batches))) == wanted - read
    assert Counter(flat(flat(ids_read(path, tmp_path, state, **reading)[0]))) == wanted


@sampled("seed", range(12), one_in=6)
def test_with_weights_no_sample_is_repeated_before_the_pass_is_over(datasets, tmp_path, seed):
    chance, path, state, read = random.Random(seed), tmp_path / "run.json", None, Counter()
    shardtool.plan(*datasets, output=path, weights=[1, 1], where="score < 0.6", **topology(chance))
    for where in "score > 0.4", "score < 0.2", "score < 0.9":
        batches, state = ids_read(path, tmp_path, state, steps=2, batch_size=4)
        read += Counter(flat(flat(batches)))
        shardtool.plan(previous=path, output=path, resume=state, where=where, **topology(chance))
    owed = {n for n in IDS if n % 100 < 90} - set(read)
    batches, later = ids_read(path, tmp_path, state, batch_size=4)
    ranks = [
        flat(one + two) for one, two in zip(batches, ids_read(path, tmp_path, later, batch_size=4)[0], strict=True)
    ]
    for dataset in range(600), range(5000, 5300):
        left = owed.intersection(dataset)
        least = len(left) // len(ranks) * 31 // 32 - 1  # A node may be that far off its share, to save a shard.
        firsts = flat([n for n in own if n in dataset][:least] for own in ranks)
        assert len(set(firsts)) == len(firsts) and set(firsts) <= left <= set(flat(ranks))


def test_a_finished_epoch_gets_no_tail_of_newly_selected_samples(datasets, tmp_path):
    path = tmp_path / "run.json"
    shardtool.plan(datasets[0], output=path, nodes=2, where="id < 100")
    state = ids_read(path, tmp_path)[1]
    assert shardtool.plan(previous=path, output=path, resume=state, where="id < 200").remaining_samples == 0
    batches, state = ids_read(path, tmp_path, state)
    assert state["epoch"] == 1 and sorted(flat(flat(batches))) == list(range(200))


@pytest.mark.parametrize("options", [{"balance_by": "id % 10 = 0"}, {"repeat": "0.25"}], ids=str)
@pytest.mark.slow
def test_a_pass_with_fractions_keeps_its_length_and_balance_through_changes(tmp_path, options):
    path, state, read = tmp_path / "run.json", None, Counter()
    planned = shardtool.plan(scored(tmp_path, 4000), output=path, nodes=2, **options)
    for where in "id <> 1", "id % 100 <> 1", "true":
        batches, state = ids_read(path, tmp_path, state, steps=planned.samples // 64)
        read += Counter(flat(flat(batches)))
        shardtool.plan(previous=path, output=path, resume=state, where=where)
    read += Counter(flat(flat(ids_read(path, tmp_path, state)[0])))
    assert planned.samples <= read.total() <= planned.samples + 8  # Each shard rounds by itself.
    assert max(count for n, count in read.items() if n % 10) == 1
    assert "repeat" in options or abs(sum(n % 10 == 0 for n in read.elements()) - 2000) <= 8
