"""What `inspect` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardtool.core.arguments import counted
from shardtool.documents.index import Field, OperationRecord, Skipped
from shardtool.formats.base import Problem
from shardtool.partitioning.overview import BucketShares, Change, DatasetShare, PhaseShares

_BINS = 6


@dataclass(frozen=True)
class Bin:
    least: int
    most: int
    shards: int


@dataclass(frozen=True)
class Spread:
    least: int
    median: int
    most: int
    histogram: list[Bin]

    @classmethod
    def of(cls, values: Sequence[int]) -> "Spread":
        ordered = np.sort(np.array(values or [0]))
        least, most = int(ordered[0]), int(ordered[-1])
        width = (most - least) // _BINS + 1
        counts = np.bincount((ordered - least) // width).tolist() if values else []
        bins = [Bin(least + n * width, min(most, least + (n + 1) * width - 1), count) for n, count in enumerate(counts)]
        return cls(least, int(ordered[len(ordered) // 2]), most, bins)

    @property
    def drawn(self) -> list[Bin]:
        """The bins to draw. Values within a tenth of each other get one, since more would only show noise."""
        if self.most > 1.1 * self.least:
            return self.histogram
        return [Bin(self.least, self.most, sum(each.shards for each in self.histogram))]


@dataclass(frozen=True)
class ValueSpread:
    samples: int  # those that were looked at. Of a large dataset, they are those of some of its shards.
    nulls: int  # NaN and the infinities count too.
    least: float
    median: float
    most: float
    starts: Sequence[float]  # These two have an item for each bin.
    counts: list[int]


@dataclass(frozen=True)
class AnnotationColumn:
    type: str
    spread: ValueSpread | None  # if it holds numbers


@dataclass(frozen=True)
class Steps:
    batch_size: int | None  # It is None only with a budget.
    per_rank: list[int]
    hangs: bool  # The ranks differ, so DDP waits for ever once the first has run out.
    planned: bool = False  # read through a manifest, and not as whole files dealt in turn
    padding: int = 0  # samples that each epoch repeats, under a remainder that pads
    needs_remainder: bool = False  # A Reader would refuse its default, so these are the steps with padding.
    batch_budget: float | None = None


@dataclass(frozen=True)
class Coverage:
    """The part of a source that estimates rest on."""

    files: int  # those that were opened
    whole_files: int  # Of the others, only the start was read.
    samples: int
    bytes: int  # that were fetched


@dataclass(frozen=True)
class PublishedCounts:
    origins: list[str]  # the files that they were read from
    shards: int  # those that have a count
    checked: int  # those that were counted too
    wrong: int


@dataclass(frozen=True, kw_only=True)
class Origin:
    file: str  # below the sources' common folder
    row: int
    document: int | None = None  # its place in the stored pack
    tokens: int | None = None
    kept: dict[str, Any] = field(default_factory=dict)  # the columns of `reshard --keep`


@dataclass(frozen=True)
class StepSample:
    rank: int
    dataset: int
    shard: str
    row: int
    padding: bool
    origins: list[Origin] | None  # one for each document of a pack, or None if they are unknown


@dataclass(frozen=True)
class FoundSample(StepSample):
    """If a document has matched, `origins` has only that one."""

    epoch: int
    step: int


@dataclass(frozen=True, kw_only=True)
class ShownSample:
    file: str  # below the root of its source or dataset
    row: int | None  # None for loose files. Of a window, this is the first row, and the only one that is shown.
    fields: dict[str, str]  # shortened, with media described
    split: str | None = None
    rank: int | None = None  # These three are of a manifest.
    dataset: int | None = None
    padding: bool = False
    origins: list[Origin] | None = None
    texts: list[str] = field(default_factory=list)  # its tokens, decoded document by document


@dataclass(frozen=True, kw_only=True)
class StagedManifest:
    name: str  # the start of the hash that its markers are named by
    origins: list[str]  # where it was staged from, the latest first. An earlier release did not record that.
    last_used: str  # when it was last staged or read here, in ISO 8601
    copy: str | None  # None if another manifest from the same place has replaced it
    datasets: list[str]  # empty if the copy does not tell where they lie
    format: str
    samples: int | None  # on all nodes
    topology: str | None
    nodes: list[int]  # those that are staged here
    shards: int
    missing_shards: int
    bytes: int  # A shard that two manifests share counts for both.
    cache: str | None
    in_use: bool
    prune_command: str | None  # It keeps only this manifest and what is in use.
    prune_bytes: int | None  # what that command frees


@dataclass(frozen=True)
class StagedCache:
    name: str  # of its folder
    origins: list[str]  # the manifests that have used it, the latest first
    last_used: str
    shards: int
    bytes: int
    in_use: bool


@dataclass(frozen=True, kw_only=True)
class Staging:
    manifests: list[StagedManifest]  # Those in use come first, and then those that were used last.
    caches: list[StagedCache]
    in_use_bytes: int
    idle_bytes: int  # all the rest, which pruning for a manifest of other data frees
    freeable_bytes: int  # the most that pruning for one of its manifests frees


@dataclass(frozen=True, kw_only=True)
class Inspection:
    kind: str  # "files", "dataset", "manifest" or "staging"
    format: str
    shards: int
    samples: int
    bytes: int
    shard_samples: Spread
    shard_bytes: Spread
    problems: list[Problem]
    next_command: str | None
    plan_command: str | None = None  # for files that can be trained on as they are
    advice: str = ""  # how to choose between the two commands, or why there is only one
    estimated: list[str] = field(default_factory=list)  # the names of the fields here that are estimates
    coverage: Coverage | None = None  # if only some files were read. `problems` are then those of these files.
    published_counts: PublishedCounts | None = None
    arrangement: str = "source"
    fields: dict[str, Field] = field(default_factory=dict)
    annotations: dict[str, AnnotationColumn] = field(default_factory=dict)  # These are among the fields too.
    ignored: dict[str, int] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    class_samples: dict[str, dict[str, int]] = field(default_factory=dict)  # by column and class, the largest first
    key_digest: str | None = None
    skipped: list[Skipped] = field(default_factory=list)
    topology: str | None = None
    steps: Steps | None = None
    step_samples: list[StepSample] | None = None
    step_batch_size: int | None = None  # Before a change, these two are those that the run stopped with.
    step_batch_budget: float | None = None
    found: list[FoundSample] | None = None  # These three are of `find`.
    matches: int | None = None
    unread: int | None = None  # the matches that no step of the epoch holds
    warnings: list[str] = field(default_factory=list)
    saved_index: str | None = None
    read_as: str = ""  # how files are read, in one line
    # If the source has splits, the counts above are their totals, but the steps and class_samples are the first one's.
    splits: dict[str, "Inspection"] = field(default_factory=dict)
    made_by: list[OperationRecord] = field(default_factory=list)  # by `reshard`
    datasets: list[DatasetShare] = field(default_factory=list)  # These two are of a manifest.
    phases: list[PhaseShares] = field(default_factory=list)
    buckets: BucketShares | None = None
    history: list[Change] = field(default_factory=list)
    cache_bytes: int | None = None  # of a manifest. Its `next_command` is then Python, since nothing has to be staged.
    shown: list[ShownSample] | None = None  # with `show`
    html: str | None = None  # the page that was written
    staging: Staging | None = None

    @classmethod
    def of(cls, shards: Sequence[tuple[int, int]], **facts: Any) -> "Inspection":
        """`shards` has the samples and bytes of each. The totals follow from them, unless `facts` has others."""
        counts, sizes = [count for count, _ in shards], [size for _, size in shards]
        facts = {"shards": len(shards), "samples": sum(counts), "bytes": sum(sizes), **facts}
        return cls(shard_samples=Spread.of(counts), shard_bytes=Spread.of(sizes), **facts)

    @property
    def is_traced(self) -> bool:
        return self.step_samples is not None or self.found is not None

    @property
    def objection(self) -> str | None:
        """Why a strict inspection fails."""
        if self.problems:
            return f"{self.problems[0].message} ({counted(len(self.problems), 'problem')} in all.)"
        if self.steps and self.steps.hangs:
            counts = self.steps.per_rank
            return f"Ranks would take {min(counts):,} to {max(counts):,} steps, so DDP would hang."
        return next((each.objection for each in self.splits.values() if each.objection), None)
