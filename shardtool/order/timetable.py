"""Which dataset a partition draws from at each moment.

A moment numbers a partition's samples across epochs. A draw numbers those that it takes from one dataset.
"""

import numpy as np

from shardtool.core.runs import Indices
from shardtool.order.merge import Merge


class BySize:
    """A row of segments, each of which merges so many draws from each dataset. A segment is an epoch, or a phase.

    The `lead` finishes the epoch that a change has interrupted. The `period` follows it, and repeats for ever.
    """

    def __init__(self, lead: Indices, period: Indices) -> None:
        """The axes of both are the partitions, the segments and the datasets."""
        self._counts, self._lead = np.concatenate([lead, period], axis=1), lead.shape[1]
        self._merge, self._datasets = Merge(self._counts.ravel()), self._counts.shape[2]
        self._draws = np.concatenate([np.zeros_like(period[:, :1]), self._counts], axis=1).cumsum(axis=1)
        self._moments = self._draws.sum(axis=2)  # These two are those before each segment.
        self._period = period.sum(axis=1)

    def _find(self, numbers: Indices, starts: Indices) -> tuple[Indices, Indices, Indices]:
        """For each moment or draw: the whole periods before it, its segment, and its place in that."""
        lead, period = starts[:, self._lead], starts[:, -1] - starts[:, self._lead]
        repeats = np.maximum(0, (numbers - lead) // np.maximum(1, period))
        numbers = numbers - repeats * period
        segments = (starts[:, 1:-1] <= numbers[:, None]).sum(axis=1)
        return repeats, segments, numbers - starts[np.arange(len(starts)), segments]

    def __call__(self, moments: Indices) -> tuple[Indices, Indices]:
        """The dataset at each moment of the first partition, and how many samples it has given before."""
        if self._datasets == 1:
            return np.zeros_like(moments), moments
        repeats, segments, positions = self._find(moments, self._moments[:1])
        low = segments * self._datasets
        lists, turns = self._merge.items(low, low + self._datasets, positions)
        datasets = lists - low
        return datasets, repeats * self._period[0][datasets] + self._draws[0].take(lists) + turns

    def draws_before(self, moments: Indices) -> Indices:
        """How many samples each dataset has given before a moment, for each partition."""
        (repeats, segments, positions), rows = self._find(moments, self._moments), np.arange(len(moments))
        low = (rows * self._counts.shape[1] + segments)[:, None] * self._datasets
        turns = self._merge.counts(low, low + self._datasets, low + np.arange(self._datasets), positions[:, None])
        draws: Indices = repeats[:, None] * self._period + self._draws[rows, segments] + turns
        return draws

    def moments_of(self, datasets: Indices, draws: Indices) -> Indices:
        """The inverse of a call."""
        repeats, segments, turns = self._find(draws, self._draws[0].T[datasets])
        low, earlier = segments * self._datasets, repeats * self._period[0].sum() + self._moments[0][segments]
        moments: Indices = earlier + self._merge.positions(low, low + self._datasets, low + datasets, turns)
        return moments
