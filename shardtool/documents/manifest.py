"""The manifest: which samples each partition holds, and which partitions each node reads."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from msgspec.structs import replace

from shardtool.core import limits
from shardtool.core.arguments import Topology
from shardtool.core.runs import Indices, find_runs, running_totals
from shardtool.documents.buckets import Buckets
from shardtool.documents.budget import Budget, Quotas
from shardtool.documents.codec import Count, Document, Part, Positive, Record, fingerprint
from shardtool.documents.dataset import Dataset
from shardtool.documents.history import EarlierPlan, Rest, Start

# (dataset, start, stop), in that dataset's own numbering of entries
Range = tuple[Count, Count, Count]
Partition = list[Range]

LONGEST_MIX_PERIOD = 100_000


def length(partition: Partition) -> int:
    return sum(stop - start for _, start, stop in partition)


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


class Expressions(Record, kw_only=True):
    """The SQL that `plan` has evaluated. It is kept for people, and for datasets that are added later."""

    where: str = ""
    repeat: str = ""
    balance_by: str = ""
    exclude: list[str] = []
    length: str = ""
    bucket_by: str = ""

    @property
    def selection(self) -> dict[str, str]:
        """Those that decide the entries, by their flags."""
        given = {"--where": self.where, "--repeat": self.repeat, "--balance-by": self.balance_by}
        return {flag: sql for flag, sql in given.items() if sql}

    @property
    def buckets(self) -> dict[str, str]:
        return {flag: sql for flag, sql in (("--length", self.length), ("--bucket-by", self.bucket_by)) if sql}


def _shortened(flags: dict[str, str]) -> str:
    return " ".join(f"{flag} {sql!r:.80}" for flag, sql in flags.items())


class Manifest(Document, kw_only=True):
    KIND: ClassVar[str] = "manifest"
    VERSION: ClassVar[int] = 3

    order: Literal["lanes-1", "feistel-1", "blocks-1"]
    seed: int
    cache: Cache | None = None
    window: Window | None = None
    weights: list[Count] | None = None
    budget: Budget | None = None
    quotas: Quotas | None = None
    pins: dict[str, Count] = {}
    sql: Expressions | None = None
    buckets: Buckets | None = None
    accepted: list[str] = []  # the codes of the doubts that were accepted
    nodes: list[Node]
    partitions: list[Partition]
    history: list[EarlierPlan] = []
    lineage: str = ""  # a hash of the latest change that earlier states may not be loaded across
    start: Start | None = None
    rest: Rest | None = None
    progress: dict[str, Any] | None = None  # The earlier orders have these two instead, which `legacy` opens.
    carryover: dict[str, Any] | None = None
    datasets: list[Dataset]

    @property
    def topology(self) -> Topology:
        return Topology(tuple(node.ranks for node in self.nodes))

    @property
    def is_weighted(self) -> bool:
        """Whether each dataset's passes run on by themselves, whatever the epochs do."""
        return bool(self.weights or self.budget)

    @property
    def lengths(self) -> list[int]:
        """The positions that each partition has in a whole epoch."""
        return self.quotas.by_partition().sum(axis=1).tolist() if self.quotas else list(map(length, self.partitions))

    @property
    def is_assigned(self) -> bool:
        """Whether --rank-by has tied some of its samples to ranks."""
        return any(dataset.rank_shards for dataset in self.datasets)

    @property
    def is_aligned(self) -> bool:
        return any(dataset.arrangement == "aligned" for dataset in self.datasets)

    @property
    def has_lanes(self) -> bool:
        """Whether it has today's order, and not that of an earlier release."""
        return self.order == "lanes-1"

    @property
    def parts(self) -> list[Part]:
        rest = [self.rest.bitmaps, *self.rest.overread] if self.rest else []
        return [*(part for dataset in self.datasets for part in dataset.parts), *filter(None, rest), *self.tallies]

    @property
    def tallies(self) -> list[Part]:
        return [each.part for each in (self.buckets.epoch, self.buckets.rest) if each] if self.buckets else []

    @property
    def exclusions(self) -> list[str]:
        """A hash of what is excluded from each dataset that has lost any."""
        return [dataset.excluded.part.hash for dataset in self.datasets if dataset.excluded]

    @property
    def block_lanes(self) -> list[int]:
        """For each dataset, the most lanes in a block, or 0 for all. No party's cache may change an aligned order."""
        blocks = self.cache.blocks if self.cache else [0] * len(self.datasets)
        return [1 if each.arrangement == "aligned" else most for each, most in zip(self.datasets, blocks, strict=True)]

    def key_digest(self) -> str | None:
        """A hash of all that aligned parties must share. It ignores their columns, formats and shards."""
        if not any(dataset.alignment for dataset in self.datasets):
            return None
        if self.has_lanes:
            blocks: object = self.block_lanes
            # Which shards are visited differs between parties, and so may the way that their zlib packs the lanes.
            rest = self.rest and replace(
                self.rest,
                visits="",
                lanes=np.stack(self.rest.table()).astype("<i8").tobytes(),
                bitmaps=self.rest.bitmaps and Part(hash=self.rest.bitmaps.hash, sizes=[]),
                overread=[],
                quotas=None,
            )
            resumed: object = [rest, self.start and (self.start.epoch, self.start.consumed)]
        else:
            blocks = self.cache and [self.cache.blocks, [[each.rows for each in one.shards] for one in self.datasets]]
            resumed = self.progress and [self.progress.get(name) for name in ("epoch", "read", "remaining")]
        alignments = [dataset.alignment for dataset in self.datasets]
        alignments += [each.digest for one in self.datasets for each in (one.selection, one.excluded) if each]
        alignments += [self.buckets.digest, str(self.buckets.edges)] if self.buckets else []
        quotas = filter(None, [self.quotas, self.rest.quotas if self.rest else None])
        alignments += [fingerprint([each.samples, each.by_partition().tolist()]) for each in quotas]
        return fingerprint([alignments, self.seed, self.partitions, self.nodes, self.weights, blocks, resumed])

    @property
    def rest_name(self) -> str | None:
        """What a state holds as its `carryover` in the epoch that another manifest began and this one finishes."""
        if self.progress or self.carryover:
            return str(self.progress.get("name") if self.progress else (self.carryover or {}).get("state"))
        return self.lineage if self.rest else None

    def data_identity(self) -> str:
        """A hash of the samples and their mix. It ignores where they lie, partitions, columns and exclusions."""
        shards = [[(shard.hash, shard.rows) for shard in dataset.shards] for dataset in self.datasets]
        selections = [each.selection and (each.selection.entries, each.selection.part.hash) for each in self.datasets]
        mix = self.budget or self.weights
        return fingerprint([shards, self.window, mix, *(selections if any(selections) else ())])

    def partitions_identity(self) -> str:
        """A hash of the partitions and how they are shuffled. It ignores which nodes read them."""
        parts: list[object] = [self.order, self.seed, self.partitions]
        if self.has_lanes:
            parts.append(self.block_lanes)
        elif self.cache:
            parts.append(self.cache.blocks)
        if self.buckets:
            parts += [self.buckets.edges, [each.kinds and each.kinds.hash for each in self.datasets]]
        if self.progress and self.weights:  # Passes run on across epochs, so every later epoch depends on it.
            parts.append(self.rest_name)
        return fingerprint(parts)

    def plan_identity(self) -> str:
        """A hash of all that decides each partition's order."""
        further = [*filter(None, [self.lineage]), *([self.quotas.samples] if self.quotas else ())]
        return fingerprint([self.partitions_identity(), *further]) if further else self.partitions_identity()

    def summary(self, url: str) -> EarlierPlan:
        sql = self.sql or Expressions()
        return EarlierPlan(
            manifest=url,
            data=self.data_identity(),
            plan=self.plan_identity(),
            carryover=self.rest_name,
            nodes=len(self.nodes),
            world_size=self.topology.world_size,
            datasets=len(self.datasets),
            taken_in=sum(len(each.shards) - each.first_shards for each in self.datasets if each.first_shards),
            weights=self.weights,
            budget=f"{self.budget.total:,} {self.budget.unit}" if self.budget else "",
            phases=fingerprint([self.budget.phases, self.budget.max_passes])[:16] if self.budget else "",
            cache=self.cache.bytes if self.cache else None,
            selection=_shortened(sql.selection),
            buckets=_shortened(sql.buckets),
            exclusions=len(sql.exclude),
        )

    def check(self) -> None:
        for dataset in self.datasets:
            dataset.check()
        sizes = dataset_sizes(self)
        if sum(sizes) >= 2**62:
            raise ValueError(f"the datasets have {sum(sizes):,} samples")
        check_partitions(self.partitions, sizes)
        count, world = len(self.partitions), self.topology.world_size
        if sorted(number for node in self.nodes for number in node.partitions) != list(range(count)):
            raise ValueError("the nodes do not hold each partition once")
        if world > limits.RANKS or any(len(node.partitions) * world != count * node.ranks for node in self.nodes):
            raise ValueError("the nodes do not hold partitions in proportion to their ranks")
        if self.weights is not None:
            if len(self.weights) != len(sizes) or not 0 < sum(self.weights) <= LONGEST_MIX_PERIOD:
                raise ValueError("the weights do not fit the datasets")
            needed = {dataset for dataset, size in enumerate(sizes) if size >= count or not self.has_lanes}
            if not all(needed.issubset([dataset for dataset, _, _ in partition]) for partition in self.partitions):
                raise ValueError("a partition lacks one of the weighted datasets")
        if not self.has_lanes and ((self.order == "blocks-1") != bool(self.cache) or not all(self.partitions)):
            raise ValueError("the order does not fit the cache or the partitions")
        if not self.has_lanes and any(dataset.selection for dataset in self.datasets):
            raise ValueError("the order does not fit the selection")
        if any(bool(dataset.kinds) != bool(self.buckets) for dataset in self.datasets):
            raise ValueError("the buckets do not fit the datasets")
        spans_shards = self.window and any(each.sequences for each in self.datasets)
        if self.cache and (len(self.cache.blocks) != len(sizes) or spans_shards):
            raise ValueError("the blocks do not fit the datasets")
        self._check_budget()
        self._check_past(sizes)

    def _check_budget(self) -> None:
        budget, count = self.budget, len(self.datasets)
        for quotas in self.quotas, *([self.rest.quotas] if self.rest else ()):
            if bool(quotas) != bool(budget):
                raise ValueError("the budget does not fit the quotas")
            if quotas and budget:
                quotas.check(len(budget.phases), len(self.partitions), count)
        widths = {len(budget.max_passes), *(len(each.weights) for each in budget.phases)} if budget else {count}
        if widths != {count} or (budget and (self.weights or not self.has_lanes)):
            raise ValueError("the budget does not fit the datasets")

    def _check_past(self, sizes: list[int]) -> None:
        for earlier in self.history:
            if earlier.datasets > len(sizes) or {len(earlier.read), len(earlier.weights or ())} - {0, earlier.datasets}:
                raise ValueError("the history does not fit the datasets")
        if (self.progress or self.carryover) if self.has_lanes else (self.lineage or self.start or self.rest):
            raise ValueError("the interrupted epoch does not fit the order")
        if self.rest:
            self.rest.check(running_totals(sizes), len(self.partitions), bool(self.weights))
        if self.start and self.start.is_carried and not (self.rest and self.rest.epoch == self.start.epoch):
            raise ValueError("the start does not fit the interrupted epoch")


def check_partitions(partitions: list[Partition], sizes: list[int]) -> None:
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
        self.spans_shards = self.segment_row_starts is not self.row_starts

    def shard_starts(self) -> Indices:
        """The first sample that begins in each shard, and then the number of samples."""
        if not (self.window and self.spans_shards):
            return self.segment_sample_starts
        segments, rows = find_runs(self.segment_row_starts, self.row_starts)
        firsts = np.append(self.segment_sample_starts, self.samples)
        starts: Indices = np.minimum(firsts[segments] - (-rows // self.window.stride), firsts[segments + 1])
        return starts

    def last_shards(self, numbers: Indices) -> Indices:
        """The shard in which each of these samples ends."""
        segments, places = find_runs(self.segment_sample_starts, numbers)
        if not (self.window and self.spans_shards):
            return segments
        rows = self.segment_row_starts[segments] + places * self.window.stride + self.window.length - 1
        return find_runs(self.row_starts, rows)[0]


def entry_starts(dataset: Dataset, window: Window | None) -> Indices:
    """Each shard's first entry, and then their number. Without a selection, each sample is one entry."""
    return running_totals(dataset.selection.entries) if dataset.selection else Numbering(dataset, window).shard_starts()


def dataset_sizes(manifest: Manifest) -> list[int]:
    """The entries of each dataset."""
    return [int(entry_starts(dataset, manifest.window)[-1]) for dataset in manifest.datasets]


def dataset_starts(manifest: Manifest) -> Indices:
    """The id of each dataset's first entry, and then the number of entries."""
    return running_totals(dataset_sizes(manifest))


def range_table(manifest: Manifest, partitions: Sequence[int]) -> Indices:
    """Three rows, with a column for each range of these partitions: its partition, first id and end."""
    chosen = [manifest.partitions[number] for number in partitions]
    numbers = itertools.chain.from_iterable(itertools.chain.from_iterable(chosen))
    datasets, starts, stops = np.fromiter(numbers, np.int64).reshape(-1, 3).T
    firsts = dataset_starts(manifest)[datasets]
    return np.stack([np.repeat(partitions, list(map(len, chosen))), firsts + starts, firsts + stops])
