import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from shardtool.core.hashing import derive_key
from shardtool.core.permutation import Permutation


@pytest.mark.parametrize("size", [1, 2, 3, 5, *(2**bits + step for bits in (10, 11, 16, 17) for step in (-1, 0, 1))])
def test_it_is_a_bijection_with_an_inverse_around_powers_of_two(size):
    permutation, positions = Permutation(size, derive_key(size)), np.arange(size)
    values = permutation(positions)
    assert np.array_equal(np.sort(values), positions)
    assert np.array_equal(permutation.positions_of(values), positions)


def test_every_order_of_a_tiny_partition_is_equally_likely():
    counts = Counter(tuple(Permutation(4, derive_key(0, epoch))(np.arange(4))) for epoch in range(4800))
    assert sum((counts[order] - 200) ** 2 / 200 for order in itertools.permutations(range(4))) < 60


@pytest.mark.parametrize("size", [1025, 100_003])
def test_neighbours_are_scattered(size):
    values = Permutation(size, derive_key(7))(np.arange(size))
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 4 / size**0.5
    assert abs(np.corrcoef(values, np.arange(size))[0, 1]) < 4 / size**0.5


def test_seed_and_epoch_do_not_collide():
    assert derive_key(1, "epoch", 2, 0) != derive_key(2, "epoch", 1, 0)


def test_a_billion_samples_need_no_long_array():
    tracemalloc.start()
    values = Permutation(10**9, derive_key(0))(np.arange(10**9 - 4096, 10**9))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(values.tolist())) == 4096
    assert 0 <= values.min() < values.max() < 10**9
    assert peak < 10**6
