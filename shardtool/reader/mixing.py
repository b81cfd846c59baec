"""Which dataset each position of a partition draws from."""

import functools
import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardtool.core.permutation import Permutation
from shardtool.core.runs import Indices


class Mixer:
    """Tijdeman's solution to the chairman assignment problem, repeated with the period sum(weights).

    After any number of draws, each dataset is less than one sample from its exact share.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._weights = np.array(weights)
        self._choices, self._earlier = _one_period(tuple(weights))

    def __call__(self, positions: Indices) -> tuple[Indices, Indices]:
        """The dataset at each position, and how many samples it has given before."""
        periods, places = np.divmod(positions, len(self._choices))
        datasets = self._choices[places]
        return datasets, periods * self._weights[datasets] + self._earlier[places]


@functools.lru_cache(4)
def _one_period(weights: tuple[int, ...]) -> tuple[Indices, Indices]:
    """Of the datasets that are behind at each draw, it takes the one that would first fall too far behind."""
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
    dataset less than one sample off its share of a stretch.
    """

    def __init__(self, sizes: Sequence[int], keys: Sequence[int] | None) -> None:
        """`keys` shuffle each dataset's own samples."""
        half = len(sizes) // 2
        self._first, self._total = sum(sizes[:half]), sum(sizes)
        parts = (slice(half), slice(half, None)) if half else ()
        self._halves = [Interleaving(sizes[part], keys and keys[part]) for part in parts]
        self._own = Permutation(self._total, keys[0]) if keys and not half else None

    def _widened(self, numbers: Indices) -> Any:
        """So that a product of two does not overflow."""
        return numbers.astype(object) if self._total >= 2**31 else numbers

    def __call__(self, positions: Indices) -> Indices:
        if not self._halves:
            return self._own(positions) if self._own else positions
        scaled = self._widened(positions) * self._first + self._total // 2
        before = (scaled // self._total).astype(np.int64)  # how many earlier positions the first half has
        first = (scaled + self._first) // self._total > before
        places = np.empty_like(positions)
        places[first] = self._halves[0](before[first])
        places[~first] = self._first + self._halves[1]((positions - before)[~first])
        return places

    def positions_of(self, places: Indices) -> Indices:
        """The inverse."""
        if not self._halves:
            return self._own.positions_of(places) if self._own else places
        first, total = places < self._first, self._total
        positions = np.empty_like(places)
        turns = self._widened(self._halves[0].positions_of(places[first]))
        positions[first] = ((turns + 1) * total - total // 2 - 1) // self._first
        turns = self._widened(self._halves[1].positions_of(places[~first] - self._first))
        positions[~first] = (turns * total + total // 2) // (total - self._first)
        return positions
