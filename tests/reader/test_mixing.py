"""Several datasets in one manifest, with and without --weights."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import shardtool
from shardtool.legacy.orders.mixing import Interleaving
from shardtool.order.weights import Mixer
from shardtool.planning.choices import parse_weights
from tests.support import caches
from tests.support.cluster import Cluster, epoch_of, real
from tests.support.data import flat, id_of, make_source
from tests.support.guarantees import (
    batch_sizes,
    check_even_sizes,
    check_reading,
    check_resuming,
    formats,
    fresh_folder,
    node_lists,
    seeds,
    spread,
)
from tests.support.series import write_series


def worst_stretch(choices, weights):
    """The most samples by which any dataset misses its share, over every stretch of `choices`."""
    drawn = np.equal.outer(choices, range(len(weights)))
    ahead = np.cumsum(np.vstack([np.zeros(len(weights)), drawn - np.array(weights) / sum(weights)]), axis=0)
    return np.ptp(ahead, axis=0).max()


def name_of(sample):
    return sample["__dataset__"], id_of(sample)


def write_datasets(folder, kinds):
    """From (samples, format, whether resharded) triples."""
    datasets = []
    for number, (size, format, resharded) in enumerate(kinds):
        dataset = make_source(folder / f"raw-{number}", [size // 3, size - size // 3], format, width=20 + number)
        if resharded:
            dataset = shardtool.reshard(dataset, folder / f"even-{number}", world_size=2, shards=4).dataset
        datasets.append(dataset)
    return datasets


kinds = st.tuples(st.integers(9, 40), formats, st.booleans())
fewer = settings(max_examples=settings().max_examples * 2 // 3)


@settings(max_examples=4 * settings().max_examples)
@given(st.lists(st.integers(1, 5) | st.integers(1, 500), min_size=1, max_size=8), st.integers(0, 2**50))
def test_any_stretch_follows_the_weights_within_two_samples(weights, start):
    choices, earlier = Mixer(weights)(start + np.arange(3 * sum(weights)))
    assert worst_stretch(choices, weights) < 2
    for dataset in range(len(weights)):
        assert (np.diff(earlier[choices == dataset]) == 1).all()


@settings(max_examples=4 * settings().max_examples)
@given(st.lists(st.integers(1, 5) | st.integers(1, 3000), min_size=2, max_size=8))
def test_interleaving_holds_each_sample_once_and_follows_the_sizes(sizes):
    order, positions = Interleaving(sizes, range(len(sizes))), np.arange(sum(sizes))
    places = order(positions)
    assert (np.sort(places) == positions).all() and (order.positions_of(places) == positions).all()
    assert worst_stretch(np.searchsorted(np.cumsum(sizes), places, "right"), sizes) < (len(sizes) - 1).bit_length()


def test_interleaving_works_beyond_32_bits():
    order, positions = Interleaving([3 * 10**12, 10**12], [1, 2]), 4 * 10**12 - np.arange(1, 401)
    assert (order(positions) < 3 * 10**12).sum() == 300 and (order.positions_of(order(positions)) == positions).all()


def test_the_order_of_a_mix_never_changes():
    assert "".join(map(str, Mixer([7, 3])(np.arange(10))[0])) == "0100010010"
    assert "".join(map(str, Mixer([5, 1, 3, 2, 1])(np.arange(12))[0])) == "020320104023"


@fewer
@given(st.lists(st.tuples(kinds, st.floats(0.05, 1)), min_size=2, max_size=8), node_lists, batch_sizes, seeds)
def test_a_mix_keeps_its_weights_and_passes_over_each_dataset_across_epochs(mix, ranks, batch_size, seed):
    kinds, weights = zip(*mix, strict=True)
    sizes = [size for size, _, _ in kinds]
    with fresh_folder() as folder:
        options = {"ranks_per_node": ranks, "seed": seed, "weights": weights}
        planned = shardtool.plan(*write_datasets(folder, kinds), output=folder / "plan.json", **options)
        cluster = Cluster(planned.manifest, folder)
        epochs = [[epoch_of(reader, e) for e in range(3)] for reader in cluster.readers(batch_size, remainder="mask")]
        check_resuming(cluster, batch_size, [own[0] + own[1] for own in epochs], remainder="mask")
        partitions = cluster.readers(1)[0].manifest.partitions

    assert len({len(batches) for own in epochs for batches in own}) == 1
    assert {len(batch) for batch in flat(flat(epochs))} == {batch_size}
    for epoch in zip(*epochs, strict=True):
        lengths = [len(real(batches)) for batches in epoch]
        assert sum(lengths) == sum(sizes) and spread(lengths) <= 1
    owners = {}
    for rank, own in enumerate(epochs):
        stream = list(map(name_of, real(flat(own))))
        assert worst_stretch([dataset for dataset, _ in stream], weights) <= 2
        assert all(owners.setdefault(name, rank) == rank for name in stream)
        for dataset in range(len(sizes)):
            drawn = [name for name in stream if name[0] == dataset]
            held = sum(stop - start for number, start, stop in partitions[rank] if number == dataset)
            passes = [drawn[first : first + held] for first in range(0, len(drawn), held)]
            assert all(len(set(each)) == len(each) and set(each) <= set(passes[0]) for each in passes)
            assert held < 10 or len(drawn) < 2 * held or passes[0] != passes[1]


@fewer
@given(st.lists(kinds, min_size=2, max_size=8), node_lists, batch_sizes, seeds)
def test_without_weights_an_epoch_holds_every_sample_of_every_dataset_once(kinds, ranks, batch_size, seed):
    expected = [(dataset, n) for dataset, (size, _, _) in enumerate(kinds) for n in range(size)]
    with fresh_folder() as folder:
        options = {"ranks_per_node": ranks, "seed": seed}
        planned = shardtool.plan(*write_datasets(folder, kinds), output=folder / "plan.json", **options)
        held = check_reading(planned, folder, batch_size, expected, name_of)
    assert spread(map(len, held)) <= 1
    for own in held:
        choices = [sample["__dataset__"] for sample in own]
        assert worst_stretch(choices, np.bincount(choices)) < (len(kinds) - 1).bit_length()
    for dataset in range(len(kinds)):
        assert spread(sum(sample["__dataset__"] == dataset for sample in own) for own in held) <= 1


@pytest.fixture
def pair(tmp_path):
    return write_datasets(tmp_path, [(90, "tar", True), (10, "parquet", False)])


def planned_cluster(datasets, folder, weights, nodes=2):
    output = folder / f"plan-{len(list(folder.glob('plan-*')))}.json"
    return Cluster(shardtool.plan(*datasets, output=output, nodes=nodes, weights=weights).manifest, folder)


def test_a_large_dataset_with_a_small_weight_is_read_whole_before_any_of_it_repeats(pair, tmp_path):
    readers = planned_cluster(pair, tmp_path, "0.1,0.9").readers(5)
    names = [name_of(sample) for epoch in range(9) for reader in readers for sample in flat(epoch_of(reader, epoch))]
    assert sorted(n for dataset, n in names if dataset == 0) == list(range(90))
    assert len(names) == 900


def test_new_weights_fetch_nothing_and_refuse_an_old_state(pair, tmp_path):
    states = []
    for weights in None, "0.7,0.3", [0.5, 0.5]:
        cluster = planned_cluster(pair, tmp_path, weights)
        assert all(bool(each.fetched_bytes) == (weights is None) for each in cluster.staged)
        for state in states:
            with pytest.raises(shardtool.Error, match="weights"):
                cluster.readers(4)[0].load_state_dict(state)
        states.append(cluster.readers(4)[0].state_dict())


def test_only_the_proportions_of_weights_matter(pair, tmp_path):
    spellings = "0.7,0.3", [7, 3], "70, 30", "7/3,1", np.array([1.4, 0.6])
    assert len({planned_cluster(pair, tmp_path, each).readers(1)[0].identity for each in spellings}) == 1


@pytest.mark.parametrize("resharded", [False, True])
def test_a_dataset_with_one_sample_for_each_rank_is_enough(tmp_path, resharded):
    """Even after a dataset of groups has left the ranks uneven."""
    users = write_series(tmp_path / "series", [50, 1, 1, 1, 2], "jsonl")
    grouped = shardtool.reshard(users, tmp_path / "grouped", nodes=1, group_by="user").dataset
    datasets = [grouped, *write_datasets(tmp_path, [(9, "jsonl", False), (4, "jsonl", resharded)])]
    readers = planned_cluster(datasets, tmp_path, [1, 1, 1], nodes=4).readers(3, remainder="keep")
    found = [{n for dataset, n in map(name_of, flat(reader)) if dataset == 2} for reader in readers]
    assert sorted(map(sorted, found)) == [[0], [1], [2], [3]]


@pytest.mark.parametrize("is_cached", [False, True], ids=["staged", "cached"])
@pytest.mark.parametrize("weights", [None, [3, 1]], ids=str)
def test_a_mix_may_hold_a_dataset_with_fewer_samples_than_ranks(tmp_path, weights, is_cached):
    datasets = caches.resharded(tmp_path, 25, per_shard=5), make_source(tmp_path / "tiny", [2, 1], "tar", first=125)
    options = {"output": tmp_path / "plan.json", "ranks_per_node": [2, 2], "weights": weights}
    size = caches.least_cache(*datasets, **options) if is_cached else None
    plan = shardtool.plan(*datasets, cache=size, **options)
    readers = caches.readers(plan, tmp_path, 4) if is_cached else Cluster(plan.manifest, tmp_path).readers(4)
    with caches.Watch(tmp_path / "node-0") as watch:
        epochs = [[epoch_of(reader, epoch) for reader in readers] for epoch in range(2)]
    assert not is_cached or 0 < watch.peak <= size
    for ranks in epochs:
        check_even_sizes(ranks, 4)
        counts = Counter(map(id_of, flat(flat(ranks))))
        if weights:
            tiny = [counts.pop(number) for number in (125, 126, 127)]
            assert (sum(tiny), spread(tiny), counts.total()) == (32, 1, 96)
            assert all(worst_stretch([sample["__dataset__"] for sample in flat(own)], weights) <= 2 for own in ranks)
        else:
            assert counts == Counter(range(128))
    assert set(map(id_of, flat(flat(flat(epochs))))) == set(range(128))


def test_single_files_are_datasets_when_they_have_weights(tmp_path):
    files = sorted(make_source(tmp_path / "raw", [6, 6]).iterdir())
    (reader,) = planned_cluster(files, tmp_path, [3, 1], nodes=1).readers(12)
    assert sorted(sample["__dataset__"] for sample in reader.batch(0, 0)) == [0] * 9 + [1] * 3


@pytest.mark.parametrize(
    ("weights", "nodes", "message"),
    [
        ("1", 2, "1 value for 2 datasets"),
        *((each, 2, "must be positive numbers") for each in ("1,0", "1,-1", "1,nan", "1,inf", "1,x", "1,", [1, None])),
        ("1,1e-9", 2, "cannot each be kept to a thousandth"),
    ],
)
def test_a_mix_that_cannot_be_kept_is_refused(pair, tmp_path, weights, nodes, message):
    with pytest.raises(shardtool.Error, match=message):
        shardtool.plan(*pair, output=tmp_path / "plan.json", nodes=nodes, weights=weights)


@given(st.lists(st.floats(-6, 0).map(lambda power: 10**power), min_size=2, max_size=5))
@example([1, 6e-6])
@example([1, 1.5e-5])
@example([0.7, 0.2997, 0.00031234])
def test_each_weight_is_kept_to_a_thousandth_or_refused_with_weights_that_are(weights):
    try:
        whole = parse_weights(weights, list(map(str, weights)))
    except shardtool.Error as refusal:
        assert min(weights) < 0.005 * sum(weights)
        weights = list(map(int, str(refusal).rpartition("--weights ")[2].rstrip(".").split(",")))
        whole = parse_weights(weights, list(map(str, weights)))
    assert [each / sum(whole) for each in whole] == pytest.approx([each / sum(weights) for each in weights], rel=0.001)
    assert sum(whole) <= 100_000
