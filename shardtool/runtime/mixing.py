"""Which dataset each position of a weighted stream draws from."""

import functools
import heapq
from collections.abc import Sequence

import numpy as np

from shardtool.permutation import Indices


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
