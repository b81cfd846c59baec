"""Which samples and shards a manifest's partitions need. Both are numbered through all of its datasets."""

import functools
import itertools

import numpy as np

from shardtool.core.runs import Indices, by_value, find_runs, numbers_in_runs, running_totals
from shardtool.documents.history import LaneTable
from shardtool.documents.manifest import Manifest, Numbering, range_table

_ALIGNED_LANES = 16  # in a partition, so that a cache needs about an eighth of it
_ALIGNED_LANE_SAMPLES = 16, 65_536


class Holdings:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._numberings = [Numbering(dataset, manifest.window) for dataset in manifest.datasets]
        self.first_ids = running_totals([each.samples for each in self._numberings])
        self.first_shards = running_totals([len(dataset.shards) for dataset in manifest.datasets])
        self.are_aligned = np.array([dataset.arrangement == "aligned" for dataset in manifest.datasets])
        # A weighted dataset that is too small for every partition to have a sample is common to all of them.
        self.are_common = (np.diff(self.first_ids) < len(manifest.partitions)) & bool(manifest.weights)
        self._shard_starts = self._joined([each.shard_starts() for each in self._numberings])

    def _joined(self, starts: list[Indices]) -> Indices:
        firsts = (first + each[:-1] for first, each in zip(self.first_ids, starts, strict=False))
        return np.concatenate([*firsts, self.first_ids[-1:]])

    @functools.cached_property
    def lane_edges(self) -> Indices:
        """The ids at which lanes end. Aligned parties have different shards, so theirs are cut by number."""
        edges = []
        for numbering, is_aligned in zip(self._numberings, self.are_aligned, strict=True):
            size = np.clip(numbering.samples // len(self.manifest.partitions) // _ALIGNED_LANES, *_ALIGNED_LANE_SAMPLES)
            edges.append(np.arange(0, numbering.samples + size, size) if is_aligned else numbering.shard_starts())
        return np.unique(self._joined(edges))

    @functools.cached_property
    def remnants(self) -> LaneTable:
        """The lanes that the latest change left."""
        rest = self.manifest.rest
        return rest.table() if rest else LaneTable._make(np.zeros((len(LaneTable._fields), 0), np.int64))

    def borrowed(self, partition: int) -> int:
        """The sample that an empty partition pads with."""
        return partition % int(self.first_ids[-1])

    def lent(self, partitions: range) -> Indices:
        """As `range_table`, for the common datasets and the borrowed samples."""
        common = [(self.first_ids[each], self.first_ids[each + 1]) for each in np.flatnonzero(self.are_common)]
        lent = [(partition, *ids) for partition in partitions for ids in common]
        empty = (partition for partition in partitions if not self.manifest.partitions[partition])
        lent += [(partition, self.borrowed(partition), self.borrowed(partition) + 1) for partition in empty]
        return np.array(lent, np.int64).reshape(-1, 3).T

    def ranges(self, partitions: range) -> Indices:
        """As `range_table`, for all that the partitions may read."""
        left = self.remnants.of(partitions)
        parts = range_table(self.manifest, partitions), self.lent(partitions), [left.partition, left.start, left.stop]
        return np.concatenate(parts, axis=1)

    def shards_of(self, starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
        """The shards that hold these ranges of ids. It returns the number of the range beside each shard."""
        firsts, lasts = find_runs(self._shard_starts, starts)[0], np.empty_like(starts)
        datasets, numbers = find_runs(self.first_ids, stops - 1)
        for dataset, some in by_value(datasets):
            lasts[some] = self.first_shards[dataset] + self._numberings[dataset].last_shards(numbers[some])
        return np.repeat(np.arange(len(starts)), lasts + 1 - firsts), numbers_in_runs(firsts, lasts + 1 - firsts)

    def by_partition(self, ranges: Indices) -> list[list[int]]:
        """Each partition's shards in rising order, from a table like `range_table`."""
        which, shards = self.shards_of(ranges[1], ranges[2])
        count = self.first_shards[-1]
        partitions, shards = np.divmod(np.unique(ranges[0][which] * count + shards), count)
        cuts, listed = partitions.searchsorted(np.arange(len(self.manifest.partitions) + 1)).tolist(), shards.tolist()
        return [listed[start:stop] for start, stop in itertools.pairwise(cuts)]

    @functools.cached_property
    def needed(self) -> list[list[int]]:
        """Each partition's shards."""
        return self.by_partition(self.ranges(range(len(self.manifest.partitions))))

    @functools.cached_property
    def keys(self) -> list[tuple[int, int]]:
        """Each shard's dataset, and its number there."""
        return [(d, s) for d, dataset in enumerate(self.manifest.datasets) for s in range(len(dataset.shards))]

    def of_node(self, node: int) -> list[tuple[int, int]]:
        """The keys of the shards that a node reads, in order."""
        shards = {shard for partition in self.manifest.nodes[node].partitions for shard in self.needed[partition]}
        return [self.keys[shard] for shard in sorted(shards)]
