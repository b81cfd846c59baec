"""How the datasets of a mix without weights take turns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardtool.core.permutation import Permutations
from shardtool.core.runs import Indices, find_runs, running_totals


class Interleaving:
    """A permutation of datasets that lie end to end, which spreads each one evenly over the positions.

    The first half of the datasets takes turns with the second, and so on within each half. Each halving can put a
    dataset less than one sample off its share of a stretch. All positions go through one level of halving at once,
    so a position costs little more among many datasets than among two.
    """

    def __init__(self, sizes: Sequence[int], keys: Sequence[int] | None) -> None:
        """`keys` shuffle each dataset's own samples."""
        self._starts = running_totals(list(sizes))
        self._levels = (len(sizes) - 1).bit_length()
        self._shuffles = Permutations(sizes, keys) if keys else None

    def _halve(self, low: Indices, high: Indices) -> tuple[Indices, Any, Any]:
        """For the datasets from `low` up to `high`: where the second half begins, the first one's samples, and all.

        A single dataset is its own first half, which leaves its positions as they are.
        """
        middle = low + np.maximum(1, (high - low) // 2)
        first, total = self._starts[middle] - self._starts[low], self._starts[high] - self._starts[low]
        if self._starts[-1] >= 2**31:  # a product of two could overflow
            return middle, first.astype(object), total.astype(object)
        return middle, first, total

    def __call__(self, positions: Indices) -> Indices:
        if not self._levels:
            return self._shuffles(np.zeros_like(positions), positions) if self._shuffles else positions
        low, high = np.zeros_like(positions), np.full_like(positions, len(self._starts) - 1)
        for _ in range(self._levels):
            middle, first, total = self._halve(low, high)
            scaled = positions * first + total // 2
            before = (scaled // total).astype(np.int64)  # how many earlier positions the first half has
            in_first = (scaled + first) // total > before
            positions = np.where(in_first, before, positions - before)
            low, high = np.where(in_first, low, middle), np.where(in_first, middle, high)
        return self._starts[low] + (self._shuffles(low, positions) if self._shuffles else positions)

    def counts(self, position: int) -> list[int]:
        """How many samples each dataset has before a position."""
        starts = self._starts.tolist()

        def among(low: int, high: int, count: int) -> list[int]:
            if high - low == 1 or not count:
                return [count] * (high - low)
            middle, total = low + (high - low) // 2, starts[high] - starts[low]
            first = (count * (starts[middle] - starts[low]) + total // 2) // total
            return among(low, middle, first) + among(middle, high, count - first)

        return among(0, len(starts) - 1, position)

    def positions_of(self, places: Indices) -> Indices:
        """The positions that give these places: the inverse of a call."""
        datasets, within = find_runs(self._starts, places)
        low, high = np.zeros_like(places), np.full_like(places, len(self._starts) - 1)
        halvings = []
        for _ in range(self._levels):
            middle, first, total = self._halve(low, high)
            in_first = datasets < middle
            halvings.append((in_first, first, total))
            low, high = np.where(in_first, low, middle), np.where(in_first, middle, high)
        turns = self._shuffles.positions_of(datasets, within) if self._shuffles else within
        for in_first, first, total in reversed(halvings):
            scaled = np.where(in_first, (turns + 1) * total - total // 2 - 1, turns * total + total // 2)
            turns = (scaled // np.where(in_first, first, total - first)).astype(np.int64)
        return turns
