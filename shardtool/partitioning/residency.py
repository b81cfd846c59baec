"""How a node spends its cache: which shards it keeps for good, and the room that the others pass through."""

import functools
import itertools
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardtool.core.runs import find_runs
from shardtool.documents import codec
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest, length, range_table
from shardtool.documents.shard_files import ShardFile, files_of
from shardtool.order.streams import own_lanes

ShardKey = tuple[int, int]  # a dataset, and a shard's number in it

_COMPRESSED = re.compile(r"\.(t?gz|t?zstd?|t?xz|t?bz2|lz4)$", re.IGNORECASE)
_RECEIPT_MARGIN, _PIECE_MARGIN = 256, 64
_COLUMNS_MARGIN = 0.15  # The size of some columns alone is only estimated.
_DISK_BLOCK_BYTES = 4096
_LEAST_CACHE_WITH_MARGINS = 10**7  # A smaller cache cannot fill a disk, and margins would take up much of it.
FILES_AT_REST = 2  # a shard's data and its offsets file
FILES_IN_PASSING = 2  # its download and a temporary copy, while it is being staged


def may_serve_unchanged(dataset: Dataset, *, in_place: bool) -> bool:
    """Whether the reader can use the dataset's files as they are, provided that they are not compressed."""
    formats = ("tar", "jsonl", "arrow") if in_place else ("tar", "jsonl")
    return dataset.format in formats and dataset.columns is None


def is_rewritten(dataset: Dataset, shard: Shard, *, in_place: bool = False) -> bool:
    """Whether staging will rewrite the shard. This is a guess, since only its first bytes show if it is compressed."""
    may_serve = may_serve_unchanged(dataset, in_place=in_place)
    return not may_serve or bool(_COMPRESSED.search(shard.path)) or shard.staged_bytes > 2 * shard.bytes


def passing_bytes(dataset: Dataset, shard: Shard, *, in_place: bool = False) -> int:
    """The extra disk space that a shard takes while it is being staged."""
    if not is_rewritten(dataset, shard, in_place=in_place):
        return 0
    # A compressed tar is scanned in a temporary copy.
    is_spooled = dataset.format == "tar" and shard.staged_bytes > shard.bytes
    return (0 if in_place else shard.bytes) + (shard.staged_bytes if is_spooled else 0)


def resting_bytes(file: ShardFile) -> int:
    """The disk space that is set aside for one of a shard's files once it is staged."""
    shard, is_estimated = file.shard, file.dataset.columns is not None and not file.annotation
    groups = 8 * shard.rows if shard.groups_hash else 0
    margin = int(_COLUMNS_MARGIN * shard.staged_bytes) if is_estimated else 0
    return file.disk_bytes + groups + margin + _RECEIPT_MARGIN


def most_lanes(manifest: Manifest) -> list[int]:
    """For each dataset, the most lanes that a partition has. A block of so many mixes all of them."""
    holdings, count = Holdings(manifest), len(manifest.partitions)
    own, lanes = own_lanes(holdings, range(count)), np.zeros((count, len(manifest.datasets)), np.int64)
    np.add.at(lanes, (own.partition, find_runs(holdings.first_ids, own.start)[0]), 1)
    most: list[int] = lanes.max(axis=0, initial=1).tolist()
    return most


@dataclass(frozen=True)
class Residency:
    room: int  # for shards: the cache, less the folder's copy of the manifest
    file_margin: int  # added to each file's length, because a disk stores files in whole blocks
    working: int  # the room for the blocks that are being read and fetched
    kept: list[ShardKey]  # the most valuable first
    refetched: dict[ShardKey, float]  # how often each other shard is fetched in an epoch


class _Needs(NamedTuple):
    """What a node cannot do without. Shards are numbered through all datasets."""

    sizes: dict[int, int]  # of all its shards
    always: set[int]  # those that it must keep
    working: int
    passing: int
    overhead: int  # its copies of the manifest and of the parts
    least: int


class Residencies:
    def __init__(self, manifest: Manifest) -> None:
        assert manifest.cache
        self._manifest, self._cache = manifest, manifest.cache
        self._holdings = holdings = Holdings(manifest)
        everyone = range(len(manifest.partitions))
        self._owned = holdings.by_partition(range_table(manifest, everyone))
        self._lent = holdings.by_partition(holdings.lent(everyone))
        self._file_margin = _DISK_BLOCK_BYTES if manifest.cache.bytes >= _LEAST_CACHE_WITH_MARGINS else 0
        self._overhead = len(codec.encode(manifest)) + 2 * self._file_margin  # The node's marker is a file too.
        self._has_files_of_parts = not all(part.data for part in manifest.parts)
        self._aligned_at_once: dict[int, int] = {}
        for dataset in np.flatnonzero(holdings.are_aligned & manifest.has_lanes):
            # Two lanes, however the shards cut them, and the shard in which the pass began.
            first, end = holdings.first_ids[dataset : dataset + 2]
            edges = holdings.lane_edges[(first <= holdings.lane_edges) & (holdings.lane_edges <= end)]
            in_a_lane = int(np.bincount(holdings.shards_of(edges[:-1], edges[1:])[0]).max())
            self._aligned_at_once[int(dataset)] = 2 * in_a_lane + 1
        self._dealt = manifest.quotas.by_partition() if manifest.quotas else None
        self._bytes = functools.cache(self._resting_and_passing)

    def _resting_and_passing(self, number: int) -> tuple[int, int]:
        """A shard's files are all held together, but can be unpacked one at a time."""
        files, margin = files_of(*self._at(number)), self._file_margin
        passing = max(passing_bytes(each.dataset, each.shard) for each in files)
        return sum(resting_bytes(each) + FILES_AT_REST * margin for each in files), passing + FILES_IN_PASSING * margin

    def _at(self, number: int) -> tuple[Dataset, int]:
        dataset, shard = self._holdings.keys[number]
        return self._manifest.datasets[dataset], shard

    def _hash(self, number: int) -> str:
        dataset, shard = self._at(number)
        return dataset.shards[shard].hash

    def _pieces_bytes(self, node: int) -> int:
        wanted = self._holdings.pieces_of_node(node) if self._has_files_of_parts else []
        sizes = [part.sizes[number] + _PIECE_MARGIN for part, numbers in wanted if not part.data for number in numbers]
        return sum(sizes) + self._file_margin * bool(sizes)

    def _needs(self, node: int, blocks: list[int]) -> _Needs:
        partitions, holdings = self._manifest.nodes[node].partitions, self._holdings
        sizes = {shard: self._bytes(shard)[0] for each in partitions for shard in holdings.needed[each]}
        # A shard that two partitions read would otherwise be fetched twice in every pass.
        readers = Counter(shard for each in partitions for shard in self._owned[each])
        always = {shard for shard, count in readers.items() if count > 1}.union(
            *(self._lent[each] for each in partitions)
        )
        working = extra = 0
        for partition in partitions:
            owned = Counter(holdings.keys[shard][0] for shard in self._owned[partition])
            for dataset, group in itertools.groupby(holdings.needed[partition], lambda shard: holdings.keys[shard][0]):
                shards, at_once = list(group), self._aligned_at_once.get(dataset, 2 * blocks[dataset])
                if len(shards) == owned[dataset] <= at_once:
                    always.update(shards)
                    continue
                # The shards that a change has left to finish are needed only once, so a small cache may wait for them.
                wanted, largest = min(len(shards), at_once), max(map(sizes.__getitem__, shards))
                needed = min(wanted, max(owned[dataset], -(-at_once // 2)))
                working, extra = working + needed * largest, extra + (wanted - needed) * largest
        others = sum(size for shard, size in sizes.items() if shard not in always)
        passing = max(self._bytes(shard)[1] for shard in sizes)
        overhead = self._overhead + self._pieces_bytes(node)
        least = overhead + passing + min(working, others) + sum(sizes[shard] for shard in always)
        working = min(working + min(extra, max(0, self._cache.bytes - least)), others)
        return _Needs(sizes, always, working, passing, overhead, least)

    def least(self, blocks: list[int]) -> int:
        """The smallest cache in which every node can work with these blocks."""
        return max(self._needs(node, blocks).least for node in range(len(self._manifest.nodes)))

    def of_node(self, node: int) -> Residency:
        manifest, keys = self._manifest, self._holdings.keys
        sizes, always, working, passing, overhead, _ = self._needs(node, self._cache.blocks)
        partitions, passes = manifest.nodes[node].partitions, dict.fromkeys(sizes, 0.0)  # over a shard in an epoch
        for partition in partitions:
            counts = self._passes_of(partition)
            for shard in self._owned[partition]:
                passes[shard] += counts[keys[shard][0]]
        # Each pass has a new order, so keeping a fixed set of shards is as good as any eviction rule. Ties are broken
        # by hash, which spreads the kept shards evenly.
        twice = self._met_twice(partitions)
        ranked = sorted(
            sizes,
            key=lambda each: (each not in always, each not in twice, -round(passes[each], 2), self._hash(each)),
        )
        room, total = self._cache.bytes - overhead, sum(sizes.values())
        free = total if total + passing <= room else room - passing - working
        kept = []
        for shard in ranked:
            if shard not in always and sizes[shard] > free:
                break
            kept.append(keys[shard])
            free -= sizes[shard]
        refetched = {keys[shard]: passes[shard] for shard in ranked[len(kept) :]}
        return Residency(room, self._file_margin, working, kept, refetched)

    def _passes_of(self, partition: int) -> dict[int, float]:
        """The passes that an epoch makes over each of a partition's datasets."""
        ranges, weights = self._manifest.partitions[partition], self._manifest.weights
        sizes: Counter[int] = Counter()
        for dataset, start, stop in ranges:
            sizes[dataset] += stop - start
        if self._dealt is not None:
            return {each: self._dealt[partition, each] / size for each, size in sizes.items()}
        total = length(ranges)
        return {each: total * weights[each] / sum(weights) / size if weights else 1.0 for each, size in sizes.items()}

    @functools.cached_property
    def _left(self) -> list[list[tuple[int, int]]]:
        """For each partition, the first shard and the pass of each lane that a change has left."""
        lanes = self._holdings.remnants
        left: list[list[tuple[int, int]]] = [[] for _ in self._manifest.partitions]
        shards = self._holdings.shards_of(lanes.start, lanes.start + 1)[1]
        for partition, shard, number in zip(
            lanes.partition.tolist(), shards.tolist(), lanes.number.tolist(), strict=True
        ):
            left[partition].append((shard, number))
        return left

    def _met_twice(self, partitions: list[int]) -> set[int]:
        """The shards that one pass visits twice, because a change has cut their lanes."""
        meetings = Counter(lane for partition in partitions for lane in self._left[partition])
        return {shard for (shard, _), count in meetings.items() if count > 1}
