"""One rank's samples for some steps, end to end."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardtool.core.runs import Indices, running_totals


class DrawnSamples(NamedTuple):
    ids: Indices
    padding: NDArray[np.bool_]
    partitions: Indices
    positions: Indices
    bounds: Indices  # where each step's samples begin, and then where the last one's end

    def of_steps(self, first: int, stop: int) -> "DrawnSamples":
        bounds = self.bounds[first : stop + 1]
        return DrawnSamples._make([*(each[bounds[0] : bounds[-1]] for each in self[:-1]), bounds - bounds[0]])

    def only(self, are_kept: NDArray[np.bool_]) -> "DrawnSamples":
        return DrawnSamples._make([*(each[are_kept] for each in self[:-1]), running_totals(are_kept)[self.bounds]])

    def filled(self, size: int) -> "DrawnSamples":
        """Each step repeats its own samples, as padding, until it has so many."""
        sizes, turns = np.diff(self.bounds)[:, None], np.arange(size)
        ids, padding, partitions, positions = (
            each[(self.bounds[:-1, None] + turns % sizes).ravel()] for each in self[:-1]
        )
        return DrawnSamples(
            ids, padding | (turns >= sizes).ravel(), partitions, positions, np.arange(len(self.bounds)) * size
        )
