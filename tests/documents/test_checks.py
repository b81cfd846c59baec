"""The checks are those that spec/formats.md specifies, and they catch what a disk does."""

import itertools
import random

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

import shardtool
from shardtool.documents import checks
from tests.support.data import write_tar


def specified_sum(data):
    if not 0 < len(data) <= 1024:
        return xxh3_64_intdigest(data) % 2**32
    words = [int.from_bytes(data[at : at + 4], "little") for at in range(0, len(data), 4)]
    return ((sum(word * xxh3_64_intdigest(bytes([n])) for n, word in enumerate(words)) >> 32) + len(data)) % 2**32


def test_sums_follow_the_specification():
    data, sizes = random.Random(0).randbytes(2000), np.array([0, 1, 3, 4, 5, 4, 511, 1023, 1024, 1025])
    expected = [specified_sum(data[start : start + size]) for start, size in enumerate(sizes)]
    assert checks.sums_in(data, np.arange(len(sizes)), sizes).tolist() == expected


@pytest.mark.parametrize(("size", "flips"), [(1024, 1), (33, 2)])
def test_sums_change_with_any_flip_or_pair_of_flips(size, flips):
    row = np.random.default_rng(0).integers(0, 256, (1, size), np.uint8)
    places = np.array(list(itertools.combinations(range(8 * size), flips)))
    flipped = np.repeat(row, len(places), axis=0)
    for bits in places.T:
        flipped[np.arange(len(places)), bits // 8] ^= (1 << bits % 8).astype(np.uint8)
    assert (checks.sums(flipped) != checks.sums(row)).all()


def test_a_wiped_check_does_not_match_a_wiped_row():
    assert checks.sums(np.zeros((1, 16), np.uint8)).all()


def test_samples_of_any_size_get_checks_that_the_reader_accepts(tmp_path):
    values = [random.Random(size).randbytes(size) for size in (0, 2**20, 5, 2**20 + 1, 3 * 2**20 + 7, 2**20 - 1)]
    source = write_tar(tmp_path / "a.tar", [(f"{n}.bin", value) for n, value in enumerate(values)])
    manifest = shardtool.plan(source, output=tmp_path / "plan.json", nodes=1).manifest
    shardtool.stage(manifest, to=tmp_path / "local")
    (batch,) = shardtool.Reader(manifest, local=tmp_path / "local", batch_size=6, shuffle=False)
    assert [sample["bin"] for sample in batch] == values
