"""Seeded permutations that need no memory and no library's random stream.

Stored manifests depend on every constant here. docs/order.md specifies them.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardtool.core.runs import Indices

Words = NDArray[np.uint64]

_ROUNDS = 8
# A Feistel network shuffles a few items unevenly, so short ranges are sorted by hash.
_LONGEST_SORTED = 1024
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


def hash_numbers(key: int, numbers: Indices) -> Words:
    """Distinct numbers get distinct hashes, unrelated to those under another key."""
    return mix(mix(numbers.astype(np.uint64) + _GOLDEN) ^ np.uint64(key))


class Permutation:
    """A bijection of range(size), evaluated at any positions."""

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        self._table = None
        if size <= _LONGEST_SORTED:
            self._table = np.argsort(hash_numbers(key, np.arange(size)))
        bits = (size - 1).bit_length()
        self._low_bits = np.uint64(bits // 2)
        self._masks = np.uint64(2 ** (bits - bits // 2) - 1), np.uint64(2 ** (bits // 2) - 1)
        self._rounds = list(enumerate(hash_numbers(key, np.arange(_ROUNDS))))

    def __call__(self, positions: Indices) -> Indices:
        return self._walk(positions, self._rounds) if self._table is None else self._table[positions]

    def positions_of(self, values: Indices) -> Indices:
        """The inverse."""
        return self._walk(values, self._rounds[::-1]) if self._table is None else np.argsort(self._table)[values]

    def _walk(self, start: Indices, rounds: list[tuple[int, np.uint64]]) -> Indices:
        # The network permutes the next power of two; stepping until a value is in range keeps it a bijection.
        values = self._feistel(start.astype(np.uint64), rounds)
        outside = np.flatnonzero(values >= np.uint64(self._size))
        while outside.size:
            stepped = values[outside] = self._feistel(values[outside], rounds)
            outside = outside[stepped >= np.uint64(self._size)]
        return values.astype(np.int64)

    def _feistel(self, values: Words, rounds: list[tuple[int, np.uint64]]) -> Words:
        halves = [values >> self._low_bits, values & self._masks[1]]
        for number, key in rounds:
            side = number % 2
            halves[side] ^= mix(halves[1 - side] ^ key) & self._masks[side]
        joined: Words = (halves[0] << self._low_bits) | halves[1]
        return joined


def shuffled(size: int, *key_parts: int | str) -> list[int]:
    order: list[int] = Permutation(size, derive_key(*key_parts))(np.arange(size)).tolist()
    return order
