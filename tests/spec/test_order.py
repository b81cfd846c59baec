"""The order that `reshard` writes, and values that must never change."""

import json

import numpy as np

import shardtool
from shardtool.core.hashing import derive_key
from shardtool.core.permutation import Permutation
from tests.spec import independent_reader as spec
from tests.support.data import flat, ids_of, make_source, read_shards


def test_reshard_writes_the_documented_order(tmp_path):
    source = make_source(tmp_path / "raw", [30, 0, 50])
    shardtool.reshard(source, tmp_path / "plain", world_size=4, seed=9)
    assert flat(ids_of(read_shards(tmp_path / "plain"))) == [
        30 * (n > 0) + row for n, row in spec.reshard_order([30, 0, 50], 9)
    ]
    runs = [
        start // 20 for ((_, start, _),) in json.loads((tmp_path / "plain/manifest.json").read_text())["partitions"]
    ]
    assert runs == spec.permuted(range(4), spec.key(9, "runs", 0))
    shardtool.reshard(source, tmp_path / "aligned", world_size=4, seed=9, align_by="id")
    assert flat(ids_of(read_shards(tmp_path / "aligned"))) == sorted(
        range(80), key=lambda n: spec.keyed_place(str(n), 9)
    )


def test_golden_values():
    """If these change, every stored manifest changes its order."""
    key = derive_key(7, "epoch", 2, 0)
    assert key == 0x509501B81E03E5CA
    assert Permutation(10, key)(np.arange(10)).tolist() == [3, 4, 5, 7, 2, 9, 6, 0, 1, 8]
    assert Permutation(1024, key)(np.arange(4)).tolist() == [997, 187, 806, 352]
    assert Permutation(1_025, key)(np.arange(4)).tolist() == [648, 1015, 771, 848]
    assert Permutation(65_537, key)(np.arange(4)).tolist() == [56585, 10338, 25816, 52313]
    assert Permutation(1_000_000_000, key)(np.arange(4)).tolist() == [506622416, 4187330, 611678062, 825541733]
    assert Permutation(1_099_511_627_777, key)(np.arange(4)).tolist() == [
        317522643693,
        437594531447,
        232442701081,
        504464732958,
    ]
    assert spec.reshard_order([3, 3], 0) == [(1, 1), (1, 0), (0, 1), (0, 0), (1, 2), (0, 2)]
    assert [spec.shuffle(10, key, turn) for turn in range(10)] == [0, 2, 7, 3, 4, 5, 6, 9, 1, 8]
    assert [spec.shuffle(10**9, key, turn) for turn in range(3)] == [983636325, 13360215, 435347914]
