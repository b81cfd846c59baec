"""The manifest: which samples each partition holds, and which partitions each node reads."""

import functools
from typing import ClassVar, Literal

import msgspec
import numpy as np

from shardtool.core import limits
from shardtool.core.arguments import Topology
from shardtool.core.runs import Indices, find_runs, running_totals
from shardtool.core.spans import Span, divided
from shardtool.documents.codec import Count, Document, Positive, Record, fingerprint
from shardtool.documents.dataset import Dataset
from shardtool.documents.history import Carryover, EarlierPlan, PassProgress

# (dataset, start, stop), in that dataset's own numbering of samples
Range = tuple[Count, Count, Count]
Partition = list[Range]

LONGEST_MIX_PERIOD = 100_000


def length(partition: Partition) -> int:
    return sum(stop - start for _, start, stop in partition)


def spans_by_dataset(partition: Partition) -> dict[int, list[Span]]:
    """The datasets come in order, and the spans of each as they are listed."""
    found: dict[int, list[Span]] = {}
    for dataset, start, stop in sorted(partition, key=lambda each: each[0]):
        found.setdefault(dataset, []).append((start, stop))
    return found


class Window(Record, kw_only=True):
    length: Positive
    stride: Positive

    def counts(self, sequences: Indices) -> Indices:
        """The windows in sequences of these lengths."""
        return np.maximum(0, (sequences - self.length) // self.stride + 1)


class Node(Record, kw_only=True):
    ranks: Positive
    partitions: list[Count]


class Cache(Record, kw_only=True):
    bytes: Positive  # that a node may hold
    blocks: list[Positive]  # for each dataset, the most shards in a block


class Manifest(Document, kw_only=True):
    KIND: ClassVar[str] = "manifest"
    VERSION: ClassVar[int] = 3

    order: Literal["feistel-1", "blocks-1"]
    seed: int
    cache: Cache | None = None
    window: Window | None = None
    weights: list[Count] | None = None
    pins: dict[str, Count] = {}
    accepted: list[str] = []  # the codes of the doubts that were accepted
    nodes: list[Node]
    partitions: list[Partition]
    history: list[EarlierPlan] = []
    progress: PassProgress | None = None
    carryover: Carryover | None = None
    datasets: list[Dataset]

    @property
    def topology(self) -> Topology:
        return Topology(tuple(node.ranks for node in self.nodes))

    @property
    def is_assigned(self) -> bool:
        """Whether --rank-by has tied some of its samples to ranks."""
        return any(dataset.rank_shards for dataset in self.datasets)

    @property
    def is_aligned(self) -> bool:
        return any(dataset.arrangement == "aligned" for dataset in self.datasets)

    def key_digest(self) -> str | None:
        """A hash of all that aligned parties must share. It ignores their columns, formats and shards."""
        if not any(dataset.alignment for dataset in self.datasets):
            return None
        blocks = self.cache and [self.cache.blocks, [[shard.rows for shard in each.shards] for each in self.datasets]]
        resumed = self.progress and [self.progress.epoch, self.progress.read, self.progress.remaining]
        alignments = [dataset.alignment for dataset in self.datasets]
        return fingerprint([alignments, self.seed, self.partitions, self.nodes, self.weights, blocks, resumed])

    @property
    def interrupted(self) -> PassProgress | Carryover | None:
        """The epoch that another manifest began and this one finishes."""
        return self.progress or self.carryover

    def data_identity(self) -> str:
        """A hash of the samples and their mix. It ignores where they lie, the partitions and the columns."""
        shards = [[(shard.hash, shard.rows) for shard in dataset.shards] for dataset in self.datasets]
        return fingerprint([shards, self.window, self.weights])

    def plan_identity(self) -> str:
        """A hash of what decides each partition's order. It ignores which nodes read the partitions."""
        parts: list[object] = [self.order, self.seed, self.partitions]
        if self.cache:
            parts.append(self.cache.blocks)
        if self.progress and self.weights:  # Passes run on across epochs, so every later epoch depends on it.
            parts.append(self.progress.name)
        return fingerprint(parts)

    def summary(self, url: str) -> EarlierPlan:
        return EarlierPlan(
            manifest=url,
            data=self.data_identity(),
            plan=self.plan_identity(),
            carryover=self.interrupted.name if self.interrupted else None,
            nodes=len(self.nodes),
            world_size=self.topology.world_size,
            datasets=len(self.datasets),
            weights=self.weights,
            cache=self.cache.bytes if self.cache else None,
        )

    def with_cache(self, cache: Cache | None) -> "Manifest":
        return msgspec.structs.replace(self, order="blocks-1" if cache else "feistel-1", cache=cache)

    def check(self) -> None:
        for dataset in self.datasets:
            dataset.check()
        sizes = dataset_sizes(self)
        if sum(sizes) >= 2**62:
            raise ValueError(f"the datasets have {sum(sizes):,} samples")
        _check_partitions(self.partitions, sizes)
        count, world = len(self.partitions), self.topology.world_size
        if sorted(number for node in self.nodes for number in node.partitions) != list(range(count)):
            raise ValueError("the nodes do not hold each partition once")
        if world > limits.RANKS or any(len(node.partitions) * world != count * node.ranks for node in self.nodes):
            raise ValueError("the nodes do not hold partitions in proportion to their ranks")
        if self.weights is not None:
            if len(self.weights) != len(sizes) or not 0 < sum(self.weights) <= LONGEST_MIX_PERIOD:
                raise ValueError("the weights do not fit the datasets")
            if any(len({dataset for dataset, _, _ in partition}) != len(sizes) for partition in self.partitions):
                raise ValueError("a partition lacks one of the weighted datasets")
        if (self.order == "blocks-1") != bool(self.cache):
            raise ValueError("the order does not fit the cache")
        spans_shards = self.window and any(each.sequences for each in self.datasets)
        if self.cache and (len(self.cache.blocks) != len(sizes) or spans_shards):
            raise ValueError("the blocks do not fit the datasets")
        self._check_past(sizes)

    def _check_past(self, sizes: list[int]) -> None:
        for earlier in self.history:
            if earlier.datasets > len(sizes) or {len(earlier.read), len(earlier.weights or ())} - {0, earlier.datasets}:
                raise ValueError("the history does not fit the datasets")
        if carry := self.carryover:
            _check_partitions(carry.partitions, sizes)
            fits = (len(carry.consumed), len(carry.remaining)) == (len(carry.partitions), len(self.partitions))
            if not fits or self.weights or self.cache or self.progress:
                raise ValueError("the interrupted epoch does not fit the partitions")
        if self.progress:
            held = [[each.get(d, []) for d in range(len(sizes))] for each in map(spans_by_dataset, self.partitions)]
            self.progress.check(held, sizes, bool(self.weights))
            if self.cache and any(len(stage) > 1 for row in self.progress.queues for q in row for stage in q.stages):
                raise ValueError("the progress does not fit the blocks")
            if carry := self.progress.carryover:
                datasets = {dataset for partition in carry.partitions for dataset, _, _ in partition}
                _check_partitions(carry.partitions, sizes[: len(datasets)])
                carried = {shuffle.dataset for shuffle in self.progress.shuffles if shuffle.is_carried}
                if len(carry.consumed) != len(carry.partitions) or carried - datasets:
                    raise ValueError("the interrupted epoch does not fit the partitions")


def _check_partitions(partitions: list[Partition], sizes: list[int]) -> None:
    if not partitions or not all(partitions):
        raise ValueError("a partition is empty")
    covered = [0] * len(sizes)
    for dataset, start, stop in sorted(each for partition in partitions for each in partition):
        if dataset >= len(sizes) or start != covered[dataset] or stop <= start:
            raise ValueError("the partitions overlap or leave samples out")
        covered[dataset] = stop
    if covered != sizes:
        raise ValueError("the partitions do not cover the datasets")


class Numbering:
    """How a dataset's samples, which are rows or windows of rows, lie in its shards."""

    def __init__(self, dataset: Dataset, window: Window | None) -> None:
        self.window = window
        self.row_starts = running_totals([shard.rows for shard in dataset.shards])
        # A segment is a shard, or a sequence that may span shards. No sample lies in two segments.
        self.segment_row_starts = running_totals(dataset.sequences) if window and dataset.sequences else self.row_starts
        self.windows_need_groups = window is not None and dataset.arrangement == "grouped"
        if window is None:
            self.segment_sample_starts = self.row_starts
        elif self.windows_need_groups:
            self.segment_row_starts = self.row_starts
            self.segment_sample_starts = running_totals([shard.windows for shard in dataset.shards])
        else:
            self.segment_sample_starts = running_totals(window.counts(np.diff(self.segment_row_starts)))
        self.samples = int(self.segment_sample_starts[-1])

    def shards_of(self, start: int, stop: int) -> range:
        """The shards that hold the samples from `start` up to `stop`."""
        segments, places = find_runs(self.segment_sample_starts, np.array([start, stop - 1]))
        if self.window and not self.windows_need_groups:
            rows = self.segment_row_starts[segments] + places * self.window.stride + [0, self.window.length - 1]
            segments = find_runs(self.row_starts, rows)[0]
        return range(segments[0], segments[1] + 1)


def dataset_sizes(manifest: Manifest) -> list[int]:
    """The samples of each dataset."""
    return [Numbering(dataset, manifest.window).samples for dataset in manifest.datasets]


def dataset_starts(manifest: Manifest) -> Indices:
    """The id of each dataset's first sample, and then the number of samples."""
    return running_totals(dataset_sizes(manifest))


class NodeShards:
    """Which shards each node of a manifest needs."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.numberings = [Numbering(dataset, manifest.window) for dataset in manifest.datasets]

    @functools.cached_property
    def _edges(self) -> list[list[int]]:
        return [numbering.segment_sample_starts.tolist() for numbering in self.numberings]

    def pieces(self, dataset: int, spans: list[Span]) -> dict[int, list[Span]]:
        """Cut the spans at the edges of shards and group them by shard. No sample may lie in two shards."""
        found: dict[int, list[Span]] = {}
        for shard, span in divided(spans, self._edges[dataset]):
            found.setdefault(shard, []).append(span)
        return found

    def of_node(self, node: int) -> list[tuple[int, int]]:
        """The shards that a node reads, as sorted (dataset, shard) pairs."""
        partitions = (self._manifest.partitions[number] for number in self._manifest.nodes[node].partitions)
        return sorted(
            {
                (dataset, shard)
                for partition in partitions
                for dataset, start, stop in partition
                for shard in self.numberings[dataset].shards_of(start, stop)
            }
        )
