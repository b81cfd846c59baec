"""A run is in as good a shape after many changes as after none."""

import re

import pytest

import shardtool
from shardtool.core.flags import parse_size
from shardtool.documents.holdings import Holdings
from tests.history.simulation import SHARD_BYTES, Simulation, write_index

pytestmark = pytest.mark.slow


def smallest_cache(run):
    change = {"previous": run.path, "output": run.path.with_name("tried.json"), "resume": run.state, "overwrite": True}
    with pytest.raises(shardtool.Error, match="Pass --cache") as refusal:
        shardtool.plan(cache=1000, **change)
    advised = re.search(r"Pass --cache (\S+)", str(refusal.value))[1]
    shardtool.plan(cache=advised, **change)
    return parse_size("--cache", advised)


@pytest.mark.parametrize(
    ("ranks", "shards", "cache", "weights"),
    [
        (2, 32, 30 * SHARD_BYTES, None),
        pytest.param(1, 16, None, None, marks=pytest.mark.thorough),
        pytest.param(8, 64, None, None, marks=pytest.mark.thorough),
        pytest.param(8, 64, 30 * SHARD_BYTES, None, marks=pytest.mark.thorough),
        pytest.param(8, 256, 100 * SHARD_BYTES, None, marks=pytest.mark.thorough),
        pytest.param(2, 64, 100 * SHARD_BYTES, [2, 1], marks=pytest.mark.thorough),
    ],
)
def test_a_hundred_changes_between_eight_nodes_and_seven(tmp_path, ranks, shards, cache, weights):
    datasets = [write_index(tmp_path, number, [1000] * shards) for number in range(len(weights or [1]))]
    options = {"nodes": 8, "ranks_per_node": ranks, "cache": cache, "weights": weights}
    run = Simulation(tmp_path, True, *datasets, remainder="even", **options)
    first_size, first_cache, read = run.path.stat().st_size, smallest_cache(run), []
    for change in range(100):
        read += [sample for samples in run.train(4, steps=2).values() for sample in samples]
        run.change(nodes=7 + change % 2, ranks_per_node=ranks, lost=[] if change % 2 else [change % 8])
    assert len(set(read)) == len(read)
    assert run.path.stat().st_size <= 2 * first_size
    assert smallest_cache(run) <= 1.5 * first_cache
    assert max(len(Holdings(run.manifest).of_node(node)) for node in range(8)) <= 2 * len(datasets) * shards / 8 + 2
    assert [each.number for each in run.planned.history] == list(range(1, 101))
    listed = shardtool.inspect(run.path, batch_size=4, step=101).step_samples
    rows = [
        sum(run.starts[each.dataset : each.dataset + 1]) + 1000 * int(each.shard[7:-4]) + each.row for each in listed
    ]
    assert rows == [sample for batch in run.log[0, 101] for sample in batch]


def test_one_more_node_among_many_is_not_left_with_a_sliver_of_every_shard(tmp_path):
    run = Simulation(tmp_path, True, write_index(tmp_path, 0, [1000] * 400), nodes=100)
    run.train(4, 0.1)
    run.change(nodes=101)
    assert max(node.shards for node in run.planned.nodes) <= 8
