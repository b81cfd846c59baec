"""Which dataset each position of a partition draws from."""

import functools
import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardtool.core.permutation import Permutations
from shardtool.core.runs import Indices, find_runs, running_totals


class Mixer:
    """Tijdeman's solution to the chairman assignment problem, repeated with the period sum(weights).

    After any number of draws, each dataset is less than one sample from its exact share. Weights may be 0.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._weights = np.array(weights)
        choices, self._earlier = _one_period(tuple(filter(None, weights)))
        self._choices = choices if all(weights) else np.flatnonzero(weights)[choices]

    def __call__(self, positions: Indices) -> tuple[Indices, Indices]:
        """The dataset at each position, and how many samples it has given before."""
        periods, places = np.divmod(positions, len(self._choices))
        datasets = self._choices[places]
        return datasets, periods * self._weights[datasets] + self._earlier[places]

    def counts(self, position: int) -> Indices:
        """How many samples each dataset has given before a position."""
        periods, place = divmod(position, len(self._choices))
        counts: Indices = periods * self._weights + np.bincount(self._choices[:place], minlength=len(self._weights))
        return counts

    def positions_of(self, dataset: int, draws: Indices) -> Indices:
        """The positions at which one dataset makes these draws."""
        periods, earlier = np.divmod(draws, self._weights[dataset])
        positions: Indices = periods * len(self._choices) + np.flatnonzero(self._choices == dataset)[earlier]
        return positions


@functools.lru_cache(4)
def _one_period(weights: tuple[int, ...]) -> tuple[Indices, Indices]:
    """The dataset of each draw in one period, and how many samples it has given before.

    Among the datasets that are behind their share, each draw takes the one that would soonest be too far behind.
    """
    period, margin = sum(weights), max(2, 2 * len(weights) - 2)
    drawn = [0] * len(weights)
    choices, earlier = [], []

    def release(dataset: int) -> tuple[int, int]:
        """The first draw, counting from 1, at which the dataset is 1/margin of a sample behind."""
        return -(-(drawn[dataset] * margin + 1) * period // (weights[dataset] * margin)), dataset

    waiting = sorted(map(release, range(len(weights))))
    ready: list[tuple[int, int]] = []
    for draw in range(1, period + 1):
        while waiting and waiting[0][0] <= draw:
            dataset = heapq.heappop(waiting)[1]
            deadline = ((drawn[dataset] + 1) * margin - 1) * period // (weights[dataset] * margin)
            heapq.heappush(ready, (deadline, dataset))
        dataset = heapq.heappop(ready)[1]
        choices.append(dataset)
        earlier.append(drawn[dataset])
        drawn[dataset] += 1
        heapq.heappush(waiting, release(dataset))
    return np.array(choices), np.array(earlier)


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
