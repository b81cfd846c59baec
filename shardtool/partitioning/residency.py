"""How a node spends its cache: which shards it keeps for good, and the room that the others pass through."""

import re
from collections import Counter
from dataclasses import dataclass

from shardtool.core.spans import size_of
from shardtool.documents import codec
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.manifest import Manifest, NodeShards, length, spans_by_dataset

ShardKey = tuple[int, int]  # a dataset, and a shard's number in it

_COMPRESSED = re.compile(r"\.(t?gz|t?zstd?|t?xz|t?bz2|lz4)$", re.IGNORECASE)
_RECEIPT_MARGIN = 128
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


def resting_bytes(dataset: Dataset, shard: Shard) -> int:
    """The disk space that is set aside for a shard once it is staged."""
    groups = 8 * shard.rows if shard.groups_hash else 0
    margin = int(_COLUMNS_MARGIN * shard.staged_bytes) if dataset.columns is not None else 0
    return shard.staged_bytes + groups + margin + _RECEIPT_MARGIN


@dataclass(frozen=True)
class Residency:
    room: int  # for shards: the cache, less the folder's copy of the manifest
    file_margin: int  # added to each file's length, because a disk stores files in whole blocks
    least: int  # the smallest cache that the node can work with
    working: int  # the room for the blocks that are being read and fetched
    kept: list[ShardKey]  # the most valuable first
    refetched: dict[ShardKey, float]  # how often each other shard is fetched in an epoch


class Residencies:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._shares = NodeShards(manifest)
        has_margins = manifest.cache and manifest.cache.bytes >= _LEAST_CACHE_WITH_MARGINS
        self._file_margin = _DISK_BLOCK_BYTES if has_margins else 0
        self._overhead = len(codec.encode(manifest)) + 2 * self._file_margin  # The node's marker is a file too.

    def of_node(self, node: int) -> Residency:
        manifest, cache, margin = self._manifest, self._manifest.cache, self._file_margin
        assert cache
        passes: dict[ShardKey, float] = {}  # over the shard in an epoch
        sizes: dict[ShardKey, int] = {}
        always: set[ShardKey] = set()
        working = 0
        for partition in manifest.nodes[node].partitions:
            for dataset, keys, count in self._passes_of(partition):
                # A shard that two partitions read would otherwise be fetched twice in one pass.
                always.update(key for key in keys if key in sizes)
                sizes |= {key: resting_bytes(*self._at(key)) + FILES_AT_REST * margin for key in keys}
                passes |= {key: passes.get(key, 0) + count for key in keys}
                if len(keys) <= 2 * cache.blocks[dataset]:
                    always.update(keys)
                else:
                    working += 2 * cache.blocks[dataset] * max(sizes[key] for key in keys)
        room = cache.bytes - self._overhead
        passing = max(passing_bytes(*self._at(key)) for key in sizes) + FILES_IN_PASSING * margin
        total = sum(sizes.values())
        working = min(working, total - sum(sizes[key] for key in always))
        least = self._overhead + passing + working + sum(sizes[key] for key in always)
        # Each pass has a new order, so keeping a fixed set of shards is as good as any eviction rule. Ties are broken
        # by hash, which spreads the kept shards evenly.
        twice = {key for partition in manifest.nodes[node].partitions for key in self._met_twice(partition)}
        ranked = sorted(
            sizes,
            key=lambda key: (
                key not in always,
                key not in twice,
                -round(passes[key], 2),
                self._at(key)[1].hash,
            ),
        )
        free = total if total + passing <= room else room - passing - working
        kept = []
        for key in ranked:
            if key not in always and sizes[key] > free:
                break
            kept.append(key)
            free -= sizes[key]
        refetched = {key: passes[key] for key in ranked[len(kept) :]}
        return Residency(room, margin, least, working, kept, refetched)

    def _at(self, key: ShardKey) -> tuple[Dataset, Shard]:
        dataset = self._manifest.datasets[key[0]]
        return dataset, dataset.shards[key[1]]

    def _passes_of(self, partition: int) -> list[tuple[int, list[ShardKey], float]]:
        """Each dataset, its shards in the partition, and the passes that an epoch makes over them."""
        held, weights = spans_by_dataset(self._manifest.partitions[partition]), self._manifest.weights
        total = length(self._manifest.partitions[partition])
        return [
            (
                dataset,
                [(dataset, shard) for shard in self._shares.pieces(dataset, spans)],
                total * weights[dataset] / sum(weights) / size_of(spans) if weights else 1.0,
            )
            for dataset, spans in held.items()
        ]

    def _met_twice(self, partition: int) -> set[ShardKey]:
        """The shards that one pass visits twice. After a change, a shard's samples may lie in several strands."""
        progress = self._manifest.progress
        if progress is None:
            return set()
        meetings = Counter(
            (dataset, shard, progress.shuffles[strand.shuffle].number)
            for dataset, queue in enumerate(progress.queues[partition])
            for stage in queue.stages
            for strand in stage
            for shard in self._shares.pieces(dataset, strand.spans)
        )
        return {(dataset, shard) for (dataset, shard, _), count in meetings.items() if count > 1}
