"""Cutting a node's partitions into steps, and each step into one batch for each rank."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardtool.core.runs import Indices, find_runs, map_by_value, running_totals
from shardtool.documents.manifest import Manifest
from shardtool.reader.launchers import Place
from shardtool.reader.orders import Order


class Draws(NamedTuple):
    """One rank's samples for some steps. Each array has a row for each step."""

    ids: Indices
    padding: NDArray[np.bool_]
    partitions: Indices


class Schedule:
    """Positions in an epoch are counted in samples consumed by all ranks together."""

    def __init__(self, manifest: Manifest, order: Order, place: Place, batch_size: int, remainder: str) -> None:
        self.order = order
        self.global_batch_size = place.world_size * batch_size
        self._partitions = np.array(manifest.nodes[place.node].partitions)
        self._place = place
        self._batch_size = batch_size
        self._remainder = remainder

    def steps(self, consumed: int = 0) -> int:
        """How many steps of the epoch are left."""
        lengths = self.order.lengths
        if self._remainder == "drop":
            return max(0, (len(lengths) * int(lengths.min()) - consumed) // self.global_batch_size)
        if self._remainder == "keep":
            partitions, positions = self._positions(consumed, 1)
            return max(0, int((-((positions - lengths[partitions]) // (self.global_batch_size // len(lengths)))).max()))
        return max(0, -((consumed - len(lengths) * int(lengths.max())) // self.global_batch_size))

    def _positions(self, consumed: int, steps: int) -> tuple[Indices, Indices]:
        """The partition of each of this rank's samples, and its position in that partition's order."""
        count, per_step = len(self._partitions), self._place.ranks_per_node * self._batch_size
        # The node draws from its partitions in turn, so after t turns the j-th has given ceil((t - j) / count).
        turns = consumed * count // len(self.order.lengths) + np.arange(steps + 1) * per_step
        given = -((np.arange(count) - turns[:, None]) // count)  # [steps + 1, count]
        mine = (
            np.arange(steps)[:, None] * per_step
            + self._place.local_rank * self._batch_size
            + np.arange(self._batch_size)
        )
        cells, places = find_runs(running_totals(np.diff(given, axis=0).ravel()), mine.ravel())
        return self._partitions[cells % count], given.ravel()[cells] + places

    def draws(self, epoch: int, consumed: int, steps: int) -> Draws:
        partitions, positions = self._positions(consumed, steps)
        ids = map_by_value(partitions, lambda partition, some: self.order.ids(partition, epoch, positions[some]))
        padding = positions >= self.order.lengths[partitions]
        return Draws(ids.reshape(steps, -1), padding.reshape(steps, -1), partitions.reshape(steps, -1))
