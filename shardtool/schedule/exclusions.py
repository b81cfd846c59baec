"""What --exclude has taken out of a run. The order still has those samples, so that no other moves."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shardtool.core.errors import BadInput, Error
from shardtool.core.runs import Indices, by_value, find_run, find_runs, running_totals
from shardtool.documents.dataset import Dataset
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest, range_table
from shardtool.documents.parts import Parts
from shardtool.order import Order
from shardtool.schedule.draws import DrawnSamples
from shardtool.schedule.orders import order_of

WHOLE = -1  # in place of a document's number
_FIRST_LOOK, _LONGEST_LOOK = 16, 2**20  # positions

LostDocuments = tuple[Indices, Dataset]  # their numbers in a pack, and its dataset


def encode_pairs(pairs: Indices) -> bytes:
    """Each pair is a sample's number in its shard, and the number of a document in that."""
    return np.unique(pairs, axis=0).astype("<i8").tobytes()


def decode_pairs(piece: bytes) -> Indices:
    return np.frombuffer(piece, "<i8").reshape(-1, 2)


class Exclusions:
    def __init__(self, holdings: Holdings, parts: Parts) -> None:
        self._holdings, self._parts = holdings, parts
        self._pairs: dict[int, Indices] = {}
        sizes = (
            dataset.excluded.part.sizes if dataset.excluded else [0] * len(dataset.shards)
            for dataset in holdings.manifest.datasets
        )
        self.are_touched: NDArray[np.bool_] = np.concatenate(list(sizes)) > 0  # for each shard

    def _of_shard(self, shard: int) -> Indices:
        """Its samples and their documents, as two rows."""
        if shard not in self._pairs:
            dataset, place = find_run(self._holdings.first_shards, shard)
            excluded = self._holdings.manifest.datasets[dataset].excluded
            assert excluded
            self._pairs[shard] = decode_pairs(self._parts.piece(excluded.part, place)).T.copy()
        return self._pairs[shard]

    def _found(self, ids: Indices) -> Iterator[tuple[int, Indices, Indices, Indices]]:
        """Each shard that has excluded some of these, their places, and where the pairs of each begin and end."""
        shards, numbers = find_runs(self._holdings.sample_starts, ids)
        touched = np.flatnonzero(self.are_touched[shards])
        for shard, some in by_value(shards[touched]):
            samples, places = self._of_shard(shard)[0], touched[some]
            first, last = samples.searchsorted(numbers[places]), samples.searchsorted(numbers[places], "right")
            yield shard, places[first < last], first[first < last], last[first < last]

    def are_gone(self, ids: Indices) -> NDArray[np.bool_]:
        are_gone = np.zeros(len(ids), np.bool_)
        for shard, places, first, _ in self._found(ids):
            are_gone[places] = self._of_shard(shard)[1, first] == WHOLE
        return are_gone

    def documents(self, ids: Indices) -> dict[int, LostDocuments]:
        """Of each pack that has lost some, by its place among `ids`."""
        datasets, firsts = self._holdings.manifest.datasets, self._holdings.first_shards
        return {
            int(place): (self._of_shard(shard)[1, start:stop], datasets[find_run(firsts, shard)[0]])
            for shard, places, first, last in self._found(ids)
            for place, start, stop in zip(places, first, last, strict=True)
        }

    def left_of(self, draws: DrawnSamples, orders: Sequence[Order], epoch: int, remainder: str) -> DrawnSamples:
        """Batches get shorter, but one sample is repeated as padding in each that would be empty.

        With "mask" they keep their length, and with "keep" they may be empty.
        """
        are_gone = self.are_gone(draws.ids)
        for step in np.flatnonzero(np.diff(running_totals(are_gone)[draws.bounds]) * (remainder != "keep")):
            first, stop = draws.bounds[step : step + 2]
            gaps, left = first + np.flatnonzero(are_gone[first:stop]), draws.ids[first:stop][~are_gone[first:stop]]
            if remainder != "mask":
                gaps = gaps[:0] if len(left) else gaps[:1]
            partition = int(draws.partitions[first])
            other = left[0] if len(left) else self.stand_in(orders, partition, epoch, int(draws.positions[first]))
            if other is None:
                raise Error(f"--exclude has left partition {partition} nothing in epoch {epoch}. Use --where instead.")
            draws.ids[gaps], draws.padding[gaps], are_gone[gaps] = other, True, False
        return draws.only(~are_gone)

    def stand_in(self, orders: Sequence[Order], partition: int, epoch: int, position: int) -> int | None:
        """The partition's next sample that is not excluded. A cache has that at hand."""
        for order in orders:
            length, done, count = max(1, int(order.lengths[partition])), 0, _FIRST_LOOK
            while done < length:
                ids = order.ids(partition, epoch, (position + np.arange(done, min(length, done + count))) % length)
                if len(left := ids[~self.are_gone(ids)]):
                    return int(left[0])
                done, count = done + count, min(4 * count, _LONGEST_LOOK)
        return None


def refuse_emptied_partitions(manifest: Manifest, parts: Parts) -> None:
    """Their ranks would have nothing to stand in for the excluded samples."""
    if not manifest.exclusions:
        return
    holdings, order = Holdings(manifest), order_of(manifest, True, parts)
    exclusions = Exclusions(holdings, parts)
    own = holdings.by_partition(range_table(manifest, range(len(manifest.partitions))))
    for partition, shards in enumerate(own):
        if exclusions.are_touched[shards].all() and exclusions.stand_in([order], partition, 0, 0) is None:
            raise BadInput(
                f"--exclude leaves partition {partition} no sample, and it moves no others. To share the remaining "
                'samples out anew, use --where "NOT (...)" instead.'
            )
