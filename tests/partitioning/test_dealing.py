"""Dealing datasets to ranks, on descriptions alone and so at any size."""

import bisect
import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.manifest import length
from shardtool.partitioning.cuts import even_cuts
from shardtool.partitioning.dealing import deal
from tests.support.data import flat
from tests.support.guarantees import seeds, spread

many = settings(max_examples=4 * settings().max_examples)


def described(arrangement, rows):
    shards = [Shard(path=f"{n}", bytes=1, rows=count, hash="", staged_bytes=1) for n, count in enumerate(rows)]
    return Dataset(root=".", format="tar", arrangement=arrangement, shards=shards)


def resharded(arrangement, samples, shards):
    return described(arrangement, np.diff(even_cuts(samples, shards)).tolist())


def shards_by_node(dataset, partitions, ranks_per_node):
    edges = list(itertools.accumulate((shard.rows for shard in dataset.shards), initial=0))
    return [
        {
            shard
            for _, start, stop in flat(partitions[first : first + ranks_per_node])
            for shard in range(bisect.bisect(edges, start) - 1, bisect.bisect_left(edges, stop))
        }
        for first in range(0, len(partitions), ranks_per_node)
    ]


sample_counts = st.integers(24, 60) | st.integers(24, 10**12)
datasets = st.builds(described, st.just("source"), st.lists(sample_counts, min_size=1, max_size=9)) | st.builds(
    resharded, st.sampled_from(["shuffled", "sequential", "aligned"]), sample_counts, st.integers(1, 24)
)


@many
@given(st.lists(datasets, min_size=1, max_size=8), st.integers(1, 24), seeds)
def test_every_rank_gets_an_even_part_of_the_whole_and_of_each_dataset(datasets, ranks, seed):
    partitions = deal(datasets, ranks, seed)
    assert spread(map(length, partitions)) <= 1
    for number, dataset in enumerate(datasets):
        own = [[each for each in partition if each[0] == number] for partition in partitions]
        assert spread(map(length, own)) <= 1
        ranges = sorted(flat(own))
        assert [0] + [stop for _, _, stop in ranges] == [start for _, start, _ in ranges] + [dataset.rows]
        assert len(ranges) <= len(dataset.shards) + ranks


@many
@given(st.integers(1, 6), st.integers(1, 8), st.integers(1, 5), st.integers(100, 10**9), seeds)
def test_nodes_share_no_shard_if_their_number_divides_the_shards(nodes, ranks_per_node, per_node, samples, seed):
    dataset = resharded("shuffled", samples, nodes * per_node)
    held = shards_by_node(dataset, deal([dataset], nodes * ranks_per_node, seed), ranks_per_node)
    assert list(map(len, held)) == [per_node] * nodes


@many
@given(st.integers(1, 6), st.sampled_from([1, 2, 4, 8]), st.integers(1, 5), st.integers(100, 10**9), seeds)
def test_aligned_data_is_dealt_alike_for_any_shard_count(nodes, ranks_per_node, per_node, samples, seed):
    dataset = resharded("aligned", samples, nodes * per_node)
    partitions = deal([dataset], nodes * ranks_per_node, seed)
    assert partitions == deal([resharded("aligned", samples, 7)], nodes * ranks_per_node, seed)
    assert list(map(len, shards_by_node(dataset, partitions, ranks_per_node))) == [per_node] * nodes


def test_the_seed_deals_every_kind_of_dataset():
    for arrangement, shards in itertools.product(["source", "shuffled", "sequential", "aligned"], [4, 12]):
        dataset = resharded(arrangement, 1200, shards)
        assert len({deal([dataset], 12, seed)[0][0] for seed in range(12)}) >= 3
