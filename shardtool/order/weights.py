"""The timetable of a mix with weights."""

import functools
import heapq
from collections.abc import Sequence

import numpy as np

from shardtool.core.runs import Indices


class ByWeight:
    """A mix with weights, from one of its turns on. It is the same for all partitions, and has BySize's methods."""

    def __init__(self, weights: Sequence[int], turn: int) -> None:
        self._mixer, self._turn = Mixer(weights), turn
        self._skipped = self._mixer.counts(turn)

    def __call__(self, moments: Indices) -> tuple[Indices, Indices]:
        datasets, draws = self._mixer(moments + self._turn)
        return datasets, draws - self._skipped[datasets]

    def draws_before(self, moments: Indices) -> Indices:
        different, which = np.unique(moments, return_inverse=True)
        draws: Indices = np.array([self._mixer.counts(each + self._turn) for each in different.tolist()])
        return draws[which] - self._skipped

    def moments_of(self, datasets: Indices, draws: Indices) -> Indices:
        pairs = zip(datasets, draws + self._skipped[datasets], strict=True)
        return np.array([self._mixer.positions_of(*pair) - self._turn for pair in pairs], np.int64)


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
