"""Sharing a run's draws out among the partitions, so that all have as many and no sample is read too often."""

import bisect
import math
from collections.abc import Sequence

import numpy as np

from shardtool.core.runs import Indices, find_runs
from shardtool.documents.holdings import Holdings
from shardtool.order.streams import Streams

_ENDLESS = 2**40  # draws of one partition


class Supply:
    """What the partitions can draw from each dataset, counted from the latest change."""

    def __init__(self, holdings: Holdings, streams: Streams, limits: Sequence[float | None]) -> None:
        self._are_common, self._first_passes = holdings.are_common, streams.first_passes
        self._left, self._sizes = (each.reshape(-1, streams.datasets).T for each in (streams.left, streams.sizes))
        self._most = np.where((self._sizes > 0) | self._are_common[:, None], _ENDLESS, self._left)
        lanes = holdings.remnants
        datasets = find_runs(holdings.first_ids, lanes.start)[0]
        for dataset, passes in ((number, math.ceil(limit)) for number, limit in enumerate(limits) if limit):
            allowed = lanes.take((datasets == dataset) & (lanes.number < passes))
            laps = min(max(0, passes - self._first_passes[dataset]), _ENDLESS // max(1, self._sizes[dataset].max()))
            self._most[dataset] = laps * self._sizes[dataset]
            np.add.at(self._most[dataset], allowed.partition, allowed.last - allowed.first)
        self.room: Indices = self._most.sum(axis=1)

    def dealt(self, totals: Indices) -> Indices:
        """A row for each partition. They all end in the same pass, unless that would leave their lengths uneven."""
        in_step = _levelled(totals, *self._one_pass(totals))
        if np.ptp(in_step.sum(axis=1)) <= 1:
            return in_step
        return _levelled(totals, np.zeros_like(self._most), self._most)

    def _one_pass(self, totals: Indices) -> tuple[Indices, Indices]:
        """The draws with which each partition begins and ends the pass that a dataset's total ends in."""
        laps = np.maximum(-1, (totals - self._left.sum(axis=1)) // np.maximum(1, self._sizes.sum(axis=1)))[:, None]
        low, high = (laps >= 0) * (self._left + laps * self._sizes), self._left + (laps + 1) * self._sizes
        count, common = low.shape[1], self._are_common
        low[common] = high[common] = (totals[common, None] - np.arange(count) + count - 1) // count
        return np.minimum(low, self._most), np.minimum(high, self._most)


def _levelled(totals: Indices, low: Indices, high: Indices) -> Indices:
    """Draws within these bounds. The datasets that have most choice come last, and make up for the others."""
    dealt, loads, amounts = low.copy(), low.sum(axis=0), totals - low.sum(axis=1)
    for dataset in np.argsort(np.minimum(amounts, high.sum(axis=1) - totals), kind="stable"):
        added = _filled(loads, high[dataset] - low[dataset], int(amounts[dataset]))
        dealt[dataset] += added
        loads += added
    return dealt.T


def _filled(loads: Indices, room: Indices, amount: int) -> Indices:
    """Share `amount` out so that the loads become as equal as their room allows."""
    heights = range(int(loads.min()), int(loads.max()) + amount + 1)
    height = heights[bisect.bisect_left(heights, amount, key=lambda each: (each - loads).clip(0, room).sum())]
    shares: Indices = (height - loads).clip(0, room)
    at_the_top = np.flatnonzero((shares > 0) & (loads + shares == height))
    shares[at_the_top[::-1][: shares.sum() - amount]] -= 1
    return shares
