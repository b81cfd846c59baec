"""Cutting samples and groups into parts."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardtool.core.runs import running_totals
from shardtool.documents.manifest import length
from shardtool.partitioning.cuts import balanced_cuts, cut, even_shares, level
from tests.support.guarantees import spread

many = settings(max_examples=4 * settings().max_examples)
group_sizes = st.integers(1, 9) | st.integers(1, 1000)
loads = st.lists(st.integers(0, 30), min_size=1, max_size=6)


def part_sizes(groups, shares, **options):
    boundaries = running_totals(groups)
    return np.diff(boundaries[balanced_cuts(boundaries, shares, **options)]).tolist()


@many
@given(st.lists(group_sizes, min_size=4, max_size=11), st.integers(1, 4))
def test_no_other_cuts_leave_the_fullest_part_smaller(groups, parts):
    ends = running_totals(groups).tolist()
    choices = itertools.combinations(ends[1:-1], parts - 1)
    sizes = part_sizes(groups, [1] * parts)
    assert max(sizes) == min(np.diff([0, *choice, ends[-1]]).max() for choice in choices)
    assert sum(sizes) == sum(groups) and min(sizes) > 0
    assert spread(sizes) <= max(groups)


def test_a_giant_group_does_not_starve_the_parts_before_or_after_it():
    assert part_sizes([1] * 6 + [100] + [1] * 6, [1] * 5) == [3, 3, 100, 3, 3]


@many
@given(st.lists(group_sizes, min_size=12, max_size=30), st.lists(st.integers(0, 50), min_size=3, max_size=3))
def test_a_share_of_nothing_gets_nothing_and_the_others_get_enough_groups(groups, shares):
    shares = [*shares, 1]
    counts = np.diff(balanced_cuts(running_totals(groups), shares, least=3)).tolist()
    assert sum(counts) == len(groups)
    assert all(count >= 3 if share else count == 0 for share, count in zip(shares, counts, strict=True))


def test_with_too_few_groups_each_is_still_placed_once():
    assert sorted(part_sizes([5, 7], [1] * 4)) == [0, 0, 5, 7]


@many
@given(loads, st.integers(0, 100))
def test_levelling_gives_only_to_the_emptiest(loads, amount):
    shares = level(loads, amount)
    totals = [load + share for load, share in zip(loads, shares, strict=True)]
    assert sum(shares) == amount and min(shares) >= 0
    assert all(total <= min(totals) + 1 for total, share in zip(totals, shares, strict=True) if share)


def test_levelling_nearly_equal_loads_leaves_no_one_out():
    assert level([3, 2, 2, 2], 4) == [1, 1, 1, 1]


@many
@given(loads, st.integers(0, 100))
def test_even_shares_never_widen_a_gap_beyond_one(loads, amount):
    shares = even_shares(loads, amount)
    assert sum(shares) == amount and spread(shares) <= 1
    assert spread(map(sum, zip(loads, shares, strict=True))) <= max(1, spread(loads))


def test_ranges_are_cut_in_order_and_neighbours_joined():
    assert cut([(0, 10, 14), (0, 14, 16), (0, 0, 3)], [5, 0, 4]) == [[(0, 10, 15)], [], [(0, 15, 16), (0, 0, 3)]]


def test_ranges_are_cut_only_where_groups_start():
    parts = cut([(0, 10, 20), (0, 0, 10)], [7, 7, 6], np.array([0, 4, 10, 16, 20]))
    assert parts == [[(0, 10, 16)], [(0, 16, 20), (0, 0, 4)], [(0, 4, 10)]]
    assert list(map(length, parts)) == [6, 8, 6]
