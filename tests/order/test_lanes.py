"""The merge and the shuffle of lanes, at sizes that no test of files reaches."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardtool.order.lanes import Lanes
from shardtool.order.merge import Merge
from shardtool.order.standing import Remnant, remnants_in, selected, tabled
from tests.spec import independent_reader as spec
from tests.support.cases import examples


def merged(sizes, positions):
    """The merge, its bounds for each position, and the list and turn at each."""
    merge, bounds = Merge(np.array(sizes)), [np.full_like(positions, bound) for bound in (0, len(sizes))]
    return merge, bounds, *merge.items(*bounds, positions)


@examples(100)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=9).filter(any))
def test_a_merge_is_as_specified(sizes):
    _, _, lists, turns = merged(sizes, np.arange(sum(sizes)))
    expected = spec.merge([[(number, turn) for turn in range(size)] for number, size in enumerate(sizes)])
    assert list(zip(lists, turns, strict=True)) == expected


@examples(100)
@given(st.lists(st.integers(0, 30) | st.integers(0, 2**56), min_size=1, max_size=9).filter(any), st.data())
def test_a_merge_of_any_size_is_even_and_can_be_undone(sizes, data):
    positions = np.array(data.draw(st.lists(st.integers(0, sum(sizes) - 1), min_size=1, max_size=5)))
    merge, bounds, lists, turns = merged(sizes, positions)
    assert (merge.positions(*bounds, lists, turns) == positions).all()
    assert (merge.counts(*bounds, lists, positions) == turns).all()
    for position, number, turn in zip(positions.tolist(), lists.tolist(), turns.tolist(), strict=True):
        assert turn < sizes[number]
        assert abs(turn * sum(sizes) - position * sizes[number]) <= (len(sizes) - 1).bit_length() * sum(sizes)


def lanes_of(remnants, seed):
    table, bitmaps = tabled(remnants)
    return Lanes(table, bitmaps.__getitem__, seed)


def lane(size, number=0, start=0):
    return Remnant(0, 0, start, start + size, number, size, 0, size)


@pytest.mark.parametrize("size", [1, 2, 3, 1000, 2**20 + 1, 10**10, (2**26 + 1) ** 2 - 1, 2**40])
def test_a_lane_of_any_size_is_shuffled_as_specified(size):
    turns = np.unique(np.linspace(0, size - 1, 50).astype(np.int64))
    key = spec.hash_of(spec.hash_of(spec.key(-7, "samples"), 3), 2**45)
    found = lanes_of([lane(size, 3, 2**45)], -7).ids(np.zeros_like(turns), turns)
    assert (found - 2**45).tolist() == [spec.shuffle(size, key, turn) for turn in turns.tolist()]


def test_every_lane_gives_each_of_its_samples_once():
    sizes = np.arange(1, 200)
    starts = np.cumsum(sizes) - sizes
    lanes = lanes_of([lane(size, start=start) for size, start in zip(sizes, starts, strict=True)], 0)
    which = np.repeat(np.arange(len(sizes)), sizes)
    assert (np.sort(lanes.ids(which, np.arange(len(which)) - starts[which])) == np.arange(len(which))).all()


@pytest.mark.parametrize("size", [2, 5, 12, 50])
def test_each_sample_of_a_small_lane_comes_first_about_equally_often(size):
    passes = 400 * size
    lanes = lanes_of([lane(size, number) for number in range(passes)], 0)
    counts = Counter(lanes.ids(np.arange(passes), np.zeros(passes, np.int64)).tolist())
    assert len(counts) == size and 300 < min(counts.values()) <= max(counts.values()) < 500


@examples(50)
@given(st.lists(st.sets(st.integers(0, 70), min_size=1), min_size=1, max_size=4), st.none() | st.integers(0, 9))
def test_lanes_with_bitmaps_give_just_their_samples(selections, seed):
    remnants = [selected(0, 0, np.array(sorted(ids))) for ids in selections]
    table, bitmaps = tabled(remnants)
    assert remnants_in(table, bitmaps.__getitem__) == remnants
    lanes = lanes_of(remnants, seed)
    for number, ids in enumerate(selections):
        assert sorted(lanes.ids(np.full(len(ids), number), np.arange(len(ids)))) == sorted(ids)
