"""A stream is what a partition reads of one dataset: the lanes that a change has left, and then pass after pass."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from shardtool.core.hashing import derive_key, hash_numbers
from shardtool.core.runs import Indices, distinct, find_runs, numbers_in_runs, running_totals
from shardtool.documents.history import LaneTable, Rest
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import range_table
from shardtool.order import NEVER
from shardtool.order.lanes import Blocks, Lanes, keys_of
from shardtool.order.timetable import BySize

if TYPE_CHECKING:
    from shardtool.order.weights import ByWeight

LanesOf = Callable[[LaneTable], Lanes]


def own_lanes(holdings: Holdings, partitions: Sequence[int]) -> LaneTable:
    """The partitions' ranges, cut where lanes end."""
    owners, starts, stops = range_table(holdings.manifest, partitions)
    edges = holdings.lane_edges
    firsts = find_runs(edges, starts)[0]
    counts = edges.searchsorted(stops) - firsts
    cells, ranges = numbers_in_runs(firsts, counts), np.repeat(np.arange(len(starts)), counts)
    starts, stops = np.maximum(starts[ranges], edges[cells]), np.minimum(stops[ranges], edges[cells + 1])
    zeros, sizes = np.zeros_like(starts), stops - starts
    return LaneTable(owners[ranges], zeros, starts, stops, zeros, sizes, zeros, sizes, zeros)


class Streams:
    """Those of some consecutive partitions, numbered by partition and then by dataset.

    A lap is one of a stream's whole passes, counted from the latest change. Lap -1 is what that change left.
    """

    def __init__(
        self, holdings: Holdings, partitions: range, shuffle: bool, rest: Rest | None, lanes_of: LanesOf
    ) -> None:
        manifest, own = holdings.manifest, own_lanes(holdings, partitions)
        self._holdings, self._shuffle, self._lanes_of = holdings, shuffle, lanes_of
        self.datasets = len(manifest.datasets)
        self.own = own
        left = holdings.remnants.of(partitions) if rest else own.take(slice(0))
        table = LaneTable._make(map(np.concatenate, zip(left, own, strict=True)))
        streams = (table.partition - partitions.start) * self.datasets + find_runs(holdings.first_ids, table.start)[0]
        # Each stream has two slots of lanes: those that were left, and its own.
        slots = 2 * streams + (np.arange(len(streams)) >= len(left.start))
        order = np.argsort(slots, kind="stable")
        self._table = table.take(order)
        self._slot_starts = slots[order].searchsorted(np.arange(2 * len(partitions) * self.datasets + 1))
        samples = np.diff(running_totals(self._table.last - self._table.first)[self._slot_starts])
        self.left, self.sizes = samples[::2], samples[1::2]
        self.first_passes = np.array(rest.passes if rest else [0] * self.datasets)
        self.timetable: BySize | ByWeight
        if manifest.weights:
            from shardtool.order import weights

            self.timetable = weights.ByWeight(manifest.weights, rest.turn if rest else 0)
        elif manifest.quotas:
            from shardtool.order.phases import phase_table

            period = phase_table(manifest.quotas, partitions)
            lead = phase_table(rest.quotas, partitions) if rest and rest.quotas else period[:, :0]
            self.timetable = BySize(lead, period)
        else:
            self.timetable = BySize(*(each.reshape(-1, 1, self.datasets) for each in (self.left, self.sizes)))
        self._latest: tuple[bytes, tuple[Blocks, Indices]] | None = None

    def laps(self, streams: Indices, draws: Indices) -> tuple[Indices, Indices]:
        """The lap of each draw, and its position in that."""
        left, sizes = self.left.take(streams), np.maximum(1, self.sizes.take(streams))
        laps = np.maximum(-1, (draws - left) // sizes)
        return laps, draws - (laps >= 0) * (left + laps * sizes)

    def blocks(self, streams: Indices, laps: Indices) -> tuple[Blocks, Indices]:
        """These laps one after another, and the lane at which each begins. The latest serve many batches."""
        latest, name = self._latest, streams.tobytes() + laps.tobytes()
        if latest is None or latest[0] != name:
            latest = self._latest = name, self._arranged(streams, laps)
        return latest[1]

    def _arranged(self, streams: Indices, laps: Indices) -> tuple[Blocks, Indices]:
        manifest, slots = self._holdings.manifest, 2 * streams + (laps >= 0)
        counts = self._slot_starts[slots + 1] - self._slot_starts[slots]
        table = self._table.take(numbers_in_runs(self._slot_starts[slots], counts))
        which, firsts = np.repeat(np.arange(len(slots)), counts), running_totals(counts)
        datasets = streams[which] % self.datasets
        table = table._replace(
            number=np.where(laps[which] < 0, table.number, self.first_passes[datasets] + laps[which])
        )
        places, most = np.arange(len(which)), np.ones_like(which)
        if self._shuffle:
            edges = self._holdings.lane_edges
            by_hash = keys_of(manifest.seed, "lanes", table.number, edges[find_runs(edges, table.start)[0]])
            # Aligned lanes only rotate. However a party's shards cut them, each shard is then needed for one stretch.
            turns = hash_numbers(derive_key(manifest.seed, "rotation"), table.number) >> np.uint64(1)
            rotated = (places - firsts[which] + turns.view(np.int64) % counts[which]) % counts[which]
            places = np.where(self._holdings.are_aligned[datasets], rotated.view(np.uint64), by_hash)
            most = np.array([lanes or NEVER for lanes in manifest.block_lanes])[datasets]
        table = table.take(np.lexsort((places, table.stage, which)))
        stages = np.cumsum((np.diff(which, prepend=0) != 0) | (np.diff(table.stage, prepend=0) != 0))
        return Blocks(self._lanes_of(table), stages, most), firsts

    def ids(self, streams: Indices, draws: Indices) -> Indices:
        if (streams == streams[0]).all() and (np.diff(draws) == 1).all():
            (lap, last_lap), (start, _) = self.laps(streams[:1], draws[[0, -1]])
            if lap == last_lap:
                return self.blocks(streams[:1], np.array([lap]))[0].ids_between(start, start + len(draws))
        laps, positions = self.laps(streams, draws)
        codes = (laps + 1) * len(self.sizes) + streams
        different = np.sort(distinct(codes))
        blocks, firsts = self.blocks(different % len(self.sizes), different // len(self.sizes) - 1)
        return blocks.ids(blocks.merge.starts[firsts].take(different.searchsorted(codes)) + positions)
