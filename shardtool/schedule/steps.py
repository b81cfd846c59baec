"""Cutting a node's partitions into steps, and each step into one batch for each rank."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardtool.core.arguments import Topology
from shardtool.core.errors import Error, UsageError
from shardtool.core.runs import Indices, find_runs, map_by_value, running_totals
from shardtool.documents.manifest import Manifest, length
from shardtool.order import Order
from shardtool.schedule.places import Place


class DrawnSamples(NamedTuple):
    """One rank's samples for some steps. Each array has a row for each step."""

    ids: Indices
    padding: NDArray[np.bool_]
    partitions: Indices
    positions: Indices


class Schedule:
    """Positions in an epoch are counted in samples consumed by all ranks together."""

    def __init__(self, manifest: Manifest, order: Order, place: Place, batch_size: int, remainder: str) -> None:
        self.order = order
        self.global_batch_size = place.world_size * batch_size
        self._partitions = np.array(manifest.nodes[place.node].partitions)
        self._place = place
        self.batch_size = batch_size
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

    def _positions(self, consumed: int, steps: int, stride: int = 1) -> tuple[Indices, Indices]:
        """The partition of each of this rank's samples, and its position in that partition's order."""
        count, per_step = len(self._partitions), self._place.ranks_per_node * self.batch_size
        turns = consumed * count // len(self.order.lengths) + np.arange(steps)[:, None] * stride * per_step
        mine = self._place.local_rank * self.batch_size + np.arange(self.batch_size)
        if count == 1:
            return np.full(steps * self.batch_size, self._partitions[0]), (turns + mine).ravel()
        # The node draws from its partitions in turn, so after t turns the j-th has given ceil((t - j) / count).
        before, after = (-((np.arange(count) - t) // count) for t in (turns, turns + per_step))  # [steps, count]
        wanted = np.arange(steps)[:, None] * per_step + mine
        cells, places = find_runs(running_totals((after - before).ravel()), wanted.ravel())
        return self._partitions[cells % count], before.ravel()[cells] + places

    def draws(self, epoch: int, consumed: int, steps: int, stride: int = 1) -> DrawnSamples:
        """For `steps` steps that lie `stride` apart."""
        partitions, positions = self._positions(consumed, steps, stride)
        ids = map_by_value(partitions, lambda partition, some: self.order.ids(partition, epoch, positions[some]))
        padding = positions >= self.order.lengths[partitions]
        return DrawnSamples._make(each.reshape(steps, -1) for each in (ids, padding, partitions, positions))


def check_fit(manifest: Manifest, name: str, place: Place, batch_size: int, remainder: str) -> None:
    """Refuse ranks and batches that would part data from the rank that it is tied to, or leave no step."""
    plan, partitions = manifest.topology, len(manifest.partitions)
    actual = Topology(tuple(ranks * place.world_size // plan.world_size for ranks in plan.ranks))
    if actual != plan and manifest.is_assigned:
        raise Error(
            f"{name} was planned for {plan.flags}, and --rank-by ties its data to those ranks. Launch as planned."
        )
    if actual != plan and (manifest.pins or remainder == "keep"):
        cause = "its pins" if manifest.pins else 'remainder="keep"'
        raise Error(
            f"{name} was planned for {plan.flags}, and {cause} ties data to those ranks. Launch as planned, "
            f"or run: shardtool plan --from {name} -o new-manifest.json {actual.flags}"
        )
    if remainder == "keep" and place.world_size * batch_size % partitions:
        raise UsageError(
            f'remainder="keep" needs a global batch size that is a multiple of the {partitions} partitions of '
            f"{name}. Change batch_size, or plan the dataset afresh for {actual.flags}."
        )
    per_rank = partitions * min(map(length, manifest.partitions)) // place.world_size
    if remainder == "drop" and per_rank < batch_size:
        raise UsageError(
            f'With remainder="drop" every epoch would be empty: {name} has only {per_rank:,} samples '
            f'for each rank, and batch_size is {batch_size:,}. Lower batch_size, or use remainder="pad" or "mask".'
        )
