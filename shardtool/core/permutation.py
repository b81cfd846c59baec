"""Seeded permutations that need no memory and no library's random stream.

Stored manifests depend on every constant here. spec/order.md specifies them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtool.core.hashing import derive_key, hash_numbers, mix
from shardtool.core.runs import Indices, running_totals

_ROUNDS = 8
# A Feistel network shuffles a few items unevenly, so short ranges are sorted by hash.
_LONGEST_SORTED = 1024


@functools.lru_cache(4096)
def _sorted_by_hash(size: int, key: int) -> NDArray[np.int16]:
    return np.argsort(hash_numbers(key, np.arange(size))).astype(np.int16)


class Permutations:
    """Bijections of range(size), one for each size and key. A call evaluates any of them at any positions."""

    def __init__(self, sizes: Sequence[int], keys: Sequence[int]) -> None:
        self._sizes = np.array(sizes, np.int64)
        pairs = zip(sizes, keys, strict=True)
        tables = [_sorted_by_hash(size if size <= _LONGEST_SORTED else 0, key) for size, key in pairs]
        self._table_starts = running_totals(list(map(len, tables)))
        self._tables = np.concatenate(tables)
        bits = np.array([(size - 1).bit_length() for size in sizes])
        self._low_bits = bits // 2
        self._masks = 2 ** np.stack([bits - self._low_bits, self._low_bits]) - 1  # of the high half and the low
        self._round_keys = hash_numbers(np.array(keys, np.uint64), np.arange(_ROUNDS)[:, None])  # [rounds, sizes]

    def __call__(self, which: Indices, positions: Indices) -> Indices:
        return self._evaluate(which, positions, self._tables, range(_ROUNDS))

    def positions_of(self, which: Indices, values: Indices) -> Indices:
        """The positions at which these values stand: the inverse of a call."""
        inverses = np.concatenate(list(map(np.argsort, np.split(self._tables, self._table_starts[1:-1]))))
        return self._evaluate(which, values, inverses, range(_ROUNDS)[::-1])

    def _evaluate(self, which: Indices, numbers: Indices, tables: NDArray[Any], rounds: range) -> Indices:
        if not len(tables):
            return self._walk(which, numbers, rounds)
        short = self._sizes[which] <= _LONGEST_SORTED
        result = np.empty(len(numbers), np.int64)
        result[short] = tables[self._table_starts[which[short]] + numbers[short]]
        if not short.all():
            result[~short] = self._walk(which[~short], numbers[~short], rounds)
        return result

    def _walk(self, which: Indices, numbers: Indices, rounds: range) -> Indices:
        """The network permutes the next power of two. Stepping until a value is in range keeps it a bijection."""
        scramble = self._scrambler(len(numbers))
        result, pending = np.empty(len(numbers), np.int64), np.arange(len(numbers))
        while len(pending):
            own = which[pending] if len(self._sizes) > 1 else 0
            halves = [numbers >> self._low_bits[own], numbers & self._masks[1, own]]
            for number in rounds:
                halves[number % 2] ^= scramble(number, own, halves[1 - number % 2])
            result[pending] = numbers = (halves[0] << self._low_bits[own]) | halves[1]
            outside = np.flatnonzero(numbers >= self._sizes[own])
            pending, numbers = pending[outside], numbers[outside]
        return result

    def _scramble(self, number: Any, which: Any, half: Indices) -> Indices:
        """What one round of the network adds to the other half."""
        hashed = mix(half.view(np.uint64) ^ self._round_keys[number, which])
        masked: Indices = hashed.view(np.int64) & self._masks[number % 2, which]
        return masked

    def _scrambler(self, count: int) -> Callable[[int, Any, Indices], Indices]:
        """The function for one round. It uses a table if a half has few values compared with the `count` positions."""
        values = int(self._masks[0, 0]) + 1
        if len(self._sizes) > 1 or values > 2 * count + 2048:
            return self._scramble
        tables = list(self._scramble(np.arange(_ROUNDS)[:, None], 0, np.arange(values)))
        return lambda number, _, half: tables[number].take(half)


class Permutation:
    """A seeded bijection of range(size)."""

    def __init__(self, size: int, key: int) -> None:
        self._only = Permutations([size], [key])

    def __call__(self, positions: Indices) -> Indices:
        return self._only(np.zeros_like(positions), positions)

    def positions_of(self, values: Indices) -> Indices:
        return self._only.positions_of(np.zeros_like(values), values)


def shuffled(size: int, *key_parts: int | str) -> list[int]:
    order: list[int] = Permutation(size, derive_key(*key_parts))(np.arange(size)).tolist()
    return order
