"""Which entries and shards a manifest's partitions need. Both are numbered through all of its datasets."""

import functools
import itertools

import numpy as np

from shardtool.core.runs import Indices, by_value, find_runs, numbers_in_runs, running_totals
from shardtool.documents.codec import Part
from shardtool.documents.history import LaneTable
from shardtool.documents.manifest import Manifest, Numbering, entry_starts, range_table

_ALIGNED_LANES = 16  # in a partition, so that a cache needs about an eighth of it
_ALIGNED_LANE_SAMPLES = 16, 65_536


class Holdings:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._numberings = [Numbering(dataset, manifest.window) for dataset in manifest.datasets]
        self._entries = [entry_starts(dataset, manifest.window) for dataset in manifest.datasets]
        self.first_ids = running_totals([int(each[-1]) for each in self._entries])
        self.first_shards = running_totals([len(dataset.shards) for dataset in manifest.datasets])
        self.are_aligned = np.array([dataset.arrangement == "aligned" for dataset in manifest.datasets])
        sizes = np.diff(self.first_ids)
        # A weighted dataset that is too small for every partition to have a sample is common to all of them.
        self.are_common = (sizes > 0) & (sizes < len(manifest.partitions)) & manifest.is_weighted
        if manifest.budget:  # Only a sample's one owner can tell how often it has been read.
            self.are_common &= np.array([most is None for most in manifest.budget.max_passes])
        self.entry_starts = self._joined(self._entries)  # of each shard

    def _joined(self, starts: list[Indices]) -> Indices:
        firsts = (first + each[:-1] for first, each in zip(self.first_ids, starts, strict=False))
        return np.concatenate([*firsts, self.first_ids[-1:]])

    @functools.cached_property
    def sample_starts(self) -> Indices:
        """The id of each shard's first sample. It is that of its first entry unless there is a selection."""
        return running_totals(np.concatenate([np.diff(each.shard_starts()) for each in self._numberings]))

    @functools.cached_property
    def lane_edges(self) -> Indices:
        """The ids at which lanes end. Aligned parties have different shards, so theirs are cut by number."""
        edges = []
        for starts, is_aligned in zip(self._entries, self.are_aligned, strict=True):
            size = np.clip(starts[-1] // len(self.manifest.partitions) // _ALIGNED_LANES, *_ALIGNED_LANE_SAMPLES)
            edges.append(np.arange(0, starts[-1] + size, size) if is_aligned else starts)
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
        firsts, lasts = (find_runs(self.entry_starts, each)[0] for each in (starts, stops - 1))
        are_needed = np.ones(self.first_shards[-1], np.bool_)
        datasets, numbers = find_runs(self.first_ids, stops - 1)
        for dataset, some in by_value(datasets):
            numbering, first = self._numberings[dataset], self.first_shards[dataset]
            if not (selection := self.manifest.datasets[dataset].selection):
                lasts[some] = first + numbering.last_shards(numbers[some])
            elif numbering.spans_shards:  # The last entry may be any window that begins in its shard.
                lasts[some] = first + numbering.last_shards(numbering.shard_starts()[lasts[some] - first + 1] - 1)
            else:
                are_needed[first : first + len(selection.entries)] = selection.entries
        which, shards = (
            np.repeat(np.arange(len(starts)), lasts + 1 - firsts),
            numbers_in_runs(firsts, lasts + 1 - firsts),
        )
        return which[are_needed[shards]], shards[are_needed[shards]]

    def by_partition(self, ranges: Indices) -> list[list[int]]:
        """Each partition's shards in rising order, from a table like `range_table`."""
        which, shards = self.shards_of(ranges[1], ranges[2])
        count = self.first_shards[-1]
        codes = np.sort(ranges[0][which] * count + shards)  # np.unique is many times slower.
        partitions, shards = np.divmod(codes[np.diff(codes, prepend=-1) > 0], count)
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

    def pieces_of_node(self, node: int) -> list[tuple[Part, list[int]]]:
        """The numbers of the pieces that a node reads of each part."""
        manifest, keys, lanes = self.manifest, self.of_node(node), self.remnants
        wanted = [
            (part, [shard for each, shard in keys if each == number])
            for number, dataset in enumerate(manifest.datasets)
            for part in dataset.parts
        ]
        if manifest.rest and manifest.rest.bitmaps:
            own = np.isin(lanes.partition, manifest.nodes[node].partitions) & (lanes.size < lanes.stop - lanes.start)
            wanted.append((manifest.rest.bitmaps, lanes.bitmap[own].tolist()))
        return wanted + [(part, [0]) for part in manifest.tallies]

    def of_node(self, node: int) -> list[tuple[int, int]]:
        """The keys of the shards that a node reads, in order."""
        shards = {shard for partition in self.manifest.nodes[node].partitions for shard in self.needed[partition]}
        return [self.keys[shard] for shard in sorted(shards)]
