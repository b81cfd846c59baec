"""Ranges that are taken from memory together are those that slicing gives."""

import ctypes
import mmap
import random

import numpy as np
import pytest

from shardtool.core.mapping import libc
from shardtool.documents import checks
from shardtool.reader.memory import View, address_of

PAGES = 300


@pytest.fixture(scope="module")
def memory():
    """Random bytes between two pages that kill whoever touches them."""
    whole = mmap.mmap(-1, (PAGES + 2) * mmap.PAGESIZE)
    whole[:] = random.Random(0).randbytes(len(whole))
    for page in 0, PAGES + 1:
        assert not libc.mprotect(ctypes.c_void_p(address_of(whole) + page * mmap.PAGESIZE), mmap.PAGESIZE, 0)
    return memoryview(whole)[mmap.PAGESIZE : -mmap.PAGESIZE]


@pytest.mark.parametrize(
    ("usual", "rare", "is_packed"),
    [
        ([0], [0], True),
        ([0, 1], [2], True),
        ([9], [9], True),
        ([0, 31, 32, 33], [255, 256, 257], True),
        ([999, 1000, 1001], [400_000, 400_000], True),
        ([5], [1_000_000], False),
        ([5000], [0], False),
    ],
    ids=str,
)
def test_ranges_of_any_sizes_and_at_the_ends_of_a_map(memory, usual, rare, is_packed):
    chance = np.random.default_rng(0)
    sizes = np.append(chance.choice(usual, 1000), rare)
    starts = chance.integers(len(memory) + 1 - sizes)
    starts[:20], starts[20:40] = 0, len(memory) - sizes[20:40]
    expected = [bytes(memory[start : start + size]) for start, size in zip(starts, sizes, strict=True)]
    view = View(address_of(memory) + starts)
    packed = view.packed(sizes)
    assert packed.is_packed == is_packed
    for each in view, packed:
        assert each.pieces(sizes) == expected
        assert bytes(each.joined(sizes)) == b"".join(expected)
        assert each.hashes(sizes).tolist() == checks.hashes(expected).tolist()
    # The first byte of one range and the last of the next leave the widest gaps.
    ones, are_last = np.minimum(sizes, 1), np.arange(len(sizes)) % 2
    ends = packed._replace(starts=packed.starts + are_last * (sizes - ones)).pieces(ones)
    assert ends == [piece[-1:] if is_last else piece[:1] for piece, is_last in zip(expected, are_last, strict=True)]


@pytest.mark.parametrize("alignment", [1, 2, 4, 8])
def test_items_of_any_size_are_taken_from_any_address(alignment):
    data = np.random.default_rng(0).bytes(4096)
    starts = alignment * np.random.default_rng(1).integers(0, 400, 50)
    for size in range(1, 42):
        taken = View(address_of(data) + starts).items(size)
        assert bytes(taken) == b"".join(data[start : start + size] for start in starts)
