"""Seeded hashes of numbers. Stored manifests depend on every constant here, and spec/order.md specifies them."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardtool.core.runs import Indices

Words = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive_key(*parts: int | str) -> int:
    """A 64-bit key for one purpose. Joining the parts keeps (1, 2) apart from (2, 1), unlike a sum."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())


def mix(words: Words) -> Words:
    """SplitMix64's finaliser: a bijection in which every input bit affects every output bit."""
    words = words ^ (words >> np.uint64(30))
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def hash_numbers(key: int | Words, numbers: Indices) -> Words:
    """Distinct numbers get distinct hashes, unrelated to those under another key."""
    return mix(mix(numbers.astype(np.uint64) + _GOLDEN) ^ np.asarray(key, np.uint64))
